"""YOLO: a text file for each picture, with a class's number and a box in fractions on each line."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from seetune.config.datasets import LabelSet
from seetune.config.dialects.class_names import found_from
from seetune.config.label_files import PICTURE_SUFFIXES, entries_of, files_in, format_of
from seetune.core.digests import file_stamp
from seetune.core.errors import BadRow, LeftOut
from seetune.core.folders import is_in_sight
from seetune.data.labels.labelled import (
    INVALID_LABEL,
    Checked,
    Coordinate,
    LabelFile,
    Labelled,
    Shape,
    around,
    by_picture,
    class_numbered,
    small_text,
)
from seetune.data.labels.split_lists import listed_in

_LABEL_FOLDERS = ("labels", "Labels", "annotations", "Annotations")


class _Line(Checked):
    number: int
    values: list[Coordinate]


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    if part.is_dir():
        pictures = files_in(part, PICTURE_SUFFIXES, with_splits=os.path.abspath(part) != labels.folder)  # noqa: PTH100
    else:
        pictures = [found_from([part.parent], line) or part.parent / line for line in listed_in(part, encoding)]
    files = {picture: _label_file(picture) for picture in sorted(pictures, key=by_picture)}
    folders = {file.parent for file in files.values() if file_stamp(file)}
    for picture, file in files.items():
        # The pictures of a test split without labels, or of a folder of previews, are not all empty.
        is_apart = file.parent != picture.parent
        is_labelled = file.parent in folders or (is_apart and bool(folders or file.parent.is_dir()))
        place = str(picture.absolute())
        read = partial(_read, file, place, labels, encoding, is_labelled)
        yield LabelFile(str(file), read, (place,), basis=(str(is_labelled),))
    used = {file.absolute() for file in files.values()}
    for folder in sorted(folders) if part.is_dir() else ():
        for file in (folder / name for name in entries_of(folder)[1]):
            if file.absolute() not in used and file.suffix == ".txt" and format_of(file, encoding):
                yield LabelFile(str(file), _without_picture, ())


def _without_picture() -> Iterator[BadRow]:
    yield LeftOut("no_picture", "no picture has this file's name, so its boxes are left out")


def _label_file(picture: Path) -> Path:
    """The last folder named images becomes labels. Darknet and labelImg keep the file beside its picture instead."""
    beside = picture.parent / f"{picture.stem}.txt"
    for path in (beside, beside.absolute()):
        if images := next((one for one in path.parents if one.name.lower() in ("images", "jpegimages")), None):
            twins = [images.with_name(name) / path.relative_to(images) for name in _LABEL_FOLDERS]
            places = [*filter(is_in_sight, twins), beside]
            return next(filter(file_stamp, places), places[0])
    return beside


def _read(file: Path, place: str, labels: LabelSet, encoding: str, is_labelled: bool) -> Iterator[Labelled]:
    """Without a file, the picture has no objects."""
    lines = small_text(file, encoding).split("\n") if os.path.lexists(file) else []
    shapes = [_shape(line.split(), f"line {n}", labels) for n, line in enumerate(lines, start=1) if line.strip()]
    yield Labelled([place], shapes if is_labelled else None, in_fractions=True)


def _shape(words: list[str], where: str, labels: LabelSet) -> Shape:
    line = _Line.read({"number": words[0], "values": words[1:]}, where)
    name, values = class_numbered(line.number, labels.names, where), line.values
    # Each key point has a third number, 0, 1 or 2, for whether it can be seen.
    is_pose = len(values) % 3 == 1 and 2 in values[6::3] and {*values[6::3]} <= {0, 1, 2}
    if len(values) == 4 or (len(values) > 4 and (labels.has_poses or is_pose)):
        x, y, width, height = values[:4]
        return Shape(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    if len(values) < 6 or len(values) % 2:
        fix = "write the class and then cx cy w h, or a polygon's points, with no confidence"
        raise BadRow(INVALID_LABEL, f"{where} has {len(values)} numbers after its class; {fix}")
    return Shape(name, around(list(zip(values[::2], values[1::2], strict=True))))
