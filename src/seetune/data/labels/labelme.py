"""LabelMe: a JSON file for each picture, with its shapes."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pydantic import Field

from seetune.config.datasets import LabelSet
from seetune.config.label_files import PICTURE_SUFFIXES, files_in, glance, is_picture
from seetune.data.labels.labelled import (
    Checked,
    Coordinate,
    Corners,
    LabelFile,
    Labelled,
    Name,
    Shape,
    around,
    small_text,
    stated_size,
)
from seetune.data.labels.pictures import likeliest, one_for_each_picture
from seetune.data.sources.json_values import parse_json


class _Shape(Checked):
    label: Name
    shape_type: str | None = None
    points: list[tuple[Coordinate, Coordinate]]
    group_id: int | None = None
    difficult: bool | None = None

    def corners(self) -> Corners | None:
        """Returns None for points and lines, which enclose nothing."""
        if self.shape_type in ("point", "points", "line", "linestrip") or not self.points:
            return None
        if self.shape_type == "circle":  # its centre, and a point on its edge
            (x, y), radius = self.points[0], math.dist(self.points[0], self.points[-1])
            return x - radius, y - radius, x + radius, y + radius
        return around(self.points)


class _File(Checked):
    shapes: list[_Shape]
    flags: dict[Name, bool] | None = None
    path: str | None = Field(None, alias="imagePath")
    data: str | None = Field(None, alias="imageData")
    width: Coordinate | None = Field(None, alias="imageWidth")
    height: Coordinate | None = Field(None, alias="imageHeight")


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    files = [file for file in files_in(part, (".json",)) if _is_meant(file, encoding)]
    return one_for_each_picture(files, part, partial(read_file, encoding=encoding))


def _is_meant(file: Path, encoding: str) -> bool:
    """A list of the classes is no label file, but a damaged file beside its picture is one."""
    if re.search(r'"(shapes|imagePath)"|"version":[^,]{0,40},\s*"flags"', glance(file, encoding)):
        return True
    return any(file.with_suffix(suffix).exists() for one in PICTURE_SUFFIXES for suffix in (one, one.upper()))


def read_file(file: Path, named: tuple[str, ...], encoding: str) -> Iterator[Labelled]:
    read = _File.read(parse_json(small_text(file, encoding)), "the file")
    written = file.absolute().parent / (read.path or "").replace("\\", "/")
    own = [str(written)] if written.stem == file.stem and is_picture(written.name) else []
    copy = [f"data:image/png;base64,{read.data}"] if read.data else []
    places = [*own, *likeliest(named, read.path, file), *copy]
    classes = [name for name, is_set in (read.flags or {}).items() if is_set and name != "__ignore__"]
    labelled = Labelled(places, size=stated_size(read.width, read.height), classes=classes)
    objects: dict[object, Shape] = {}
    for number, shape in enumerate(read.shapes):
        if (corners := shape.corners()) is None:
            labelled.warnings.append(("unused_label", f"the {shape.shape_type} {shape.label:.100} is no box"))
        elif shape.label != "__ignore__":
            # The polygons of one group are the visible pieces of one object.
            key = number if shape.group_id is None or shape.shape_type == "rectangle" else (shape.label, shape.group_id)
            other = objects[key].corners if key in objects else corners
            joined = around([corners[:2], corners[2:], other[:2], other[2:]])
            objects[key] = Shape(shape.label, joined, "difficult" if shape.difficult else None)
    # A picture with only points or lines is not empty.
    labelled.shapes = list(objects.values()) if objects or not labelled.warnings else None
    yield labelled
