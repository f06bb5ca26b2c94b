"""Label Studio's JSON export: a list of tasks, each with a picture and what annotators made of it."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from pydantic import AliasChoices, Field

from seetune.config.datasets import LabelSet
from seetune.config.split_names import split_of
from seetune.core.errors import BadRow
from seetune.data.formats.media_names import is_url, medium_of
from seetune.data.labels.labelled import (
    INVALID_LABEL,
    Checked,
    Coordinate,
    Corners,
    LabelFile,
    Labelled,
    Name,
    Shape,
    around,
    by_picture,
    stated_size,
)
from seetune.data.sources.json_values import JsonStream
from seetune.data.sources.text_file import TextFile

_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")
"""The server puts this before the name of an uploaded file."""


class _Value(Checked):
    """All lengths are in percent of the picture's width or height."""

    x: Coordinate | None = None
    y: Coordinate | None = None
    width: Coordinate | None = None
    height: Coordinate | None = None
    radius_x: Coordinate | None = Field(None, alias="radiusX")
    radius_y: Coordinate | None = Field(None, alias="radiusY")
    rotation: Coordinate = 0
    points: list[tuple[Coordinate, Coordinate]] = []
    labels: list[Name] = Field(
        [], validation_alias=AliasChoices("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
    )
    choices: list[Name] = []
    text: list[str] | str = []


class _Result(Checked):
    id: str | None = None
    type: str
    from_name: str = ""
    original_width: Coordinate | None = None
    original_height: Coordinate | None = None
    value: _Value = _Value.model_validate({})

    @property
    def is_region(self) -> bool:
        return self.type.startswith(("rectangle", "polygon", "ellipse"))

    def corners(self, where: str) -> Corners:
        """Returns the upright box around the region, in fractions. A region turns clockwise about its x and y."""
        value = self.value
        if value.points:
            return around([(x / 100, y / 100) for x, y in value.points])
        wide, high = (value.width, value.height) if value.radius_x is None else (value.radius_x, value.radius_y)
        size = stated_size(self.original_width, self.original_height)
        if value.x is None or value.y is None or wide is None or high is None or (value.rotation and not size):
            raise BadRow(INVALID_LABEL, f"{where} has a region without its place or size; export the labels again")
        # Angles hold in pixels, and not in percent of two different sides.
        aspect = size[0] / size[1] if size else 1
        cos, sin = math.cos(math.radians(value.rotation)), math.sin(math.radians(value.rotation))
        across, down = (wide * cos, wide * sin * aspect), (-high * sin / aspect, high * cos)
        if value.radius_x is None:
            offsets = [(0.0, 0.0), across, down, (across[0] + down[0], across[1] + down[1])]
        else:
            reach = math.hypot(across[0], down[0]), math.hypot(across[1], down[1])
            offsets = [reach, (-reach[0], -reach[1])]
        return around([((value.x + dx) / 100, (value.y + dy) / 100) for dx, dy in offsets])


class _Annotation(Checked):
    result: list[_Result]
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | None = None


class _Task(Checked):
    """Its `predictions` are a model's guesses, and no labels."""

    data: dict[str, Any]
    annotations: list[_Annotation] = Field([], validation_alias=AliasChoices("annotations", "completions"))


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    yield LabelFile(str(part), partial(_read, part, encoding))


def _read(file: Path, encoding: str) -> Iterator[Labelled | BadRow]:
    found: list[tuple[str, Labelled | BadRow]] = []
    with closing(TextFile(file, "", encoding)) as text:
        stream = JsonStream(text)
        for number, item in enumerate(stream.items() if stream.peek() == "[" else [stream.value()], start=1):
            try:
                found.append(_labelled(item, f"task {number}", file))
            except BadRow as bad:
                found.append(("", bad))
        if stream.peek():
            raise ValueError("more follows after its tasks; give each export a file of its own")
    asked = {name for _, one in found if isinstance(one, Labelled) for name in one.answer or ()}
    for _, one in sorted(found, key=lambda pair: by_picture(pair[0])):
        if isinstance(one, Labelled) and one.answer and len(asked) == 1:
            one.answer = None if one.classes else next(iter(one.answer.values()))
        elif isinstance(one, Labelled):  # the answer has a field for each of the project's controls
            one.classes = ()
        yield one


def _labelled(item: Any, where: str, file: Path) -> tuple[str, Labelled]:
    task = _Task.read(item, where)
    pictures = {key: value for key, value in task.data.items() if isinstance(value, str) and _is_picture(key, value)}
    if len(pictures) != 1:
        raise BadRow(INVALID_LABEL, f"{where} has {len(pictures)} pictures in its data; give each task one")
    name, places = _places(next(iter(pictures.values())), file.absolute())
    labelled = Labelled(places, in_fractions=True, fields={k: v for k, v in task.data.items() if k not in pictures})
    if not (done := [one for one in task.annotations if not one.was_cancelled]):
        return name, labelled
    if len(done) > 1 and not any(one.ground_truth for one in done):
        labelled.warnings.append(
            ("several_annotations", f"{name:.200} has {len(done)} annotations; the latest is used")
        )
    results = max(reversed(done), key=lambda one: (bool(one.ground_truth), one.updated_at or "")).result
    regions = [one for one in results if one.is_region]
    # A project with separate controls for shapes and labels writes both under the region's id.
    names = {one.id: one.value.labels for one in results if one.type == "labels" and one.id}
    labelled.shapes, labelled.answer = [], {}
    for region in regions:
        labelled.size = stated_size(region.original_width, region.original_height) or labelled.size
        if not (own := region.value.labels or names.get(region.id or "")):
            raise BadRow(INVALID_LABEL, f"{where} has a region of {name:.200} without a class; give it one")
        labelled.shapes += [Shape(one, region.corners(where)) for one in own]
    of_regions = {one.id for one in regions if one.id}
    for one in results:
        texts = one.value.choices or one.value.text
        if one.type in ("choices", "textarea") and one.id not in of_regions:
            labelled.classes = [*labelled.classes, *one.value.choices]
            lines = [texts] if isinstance(texts, str) else texts
            labelled.answer[one.from_name] = (", " if one.type == "choices" else "\n").join(lines)
        elif not one.is_region and one.type != "labels":
            labelled.warnings.append(("unused_label", f"a label of the type {one.type:.40} of {name:.200} is not used"))
    return name, labelled


def _is_picture(key: str, value: str) -> bool:
    return medium_of(value) == "image" or (is_url(value) and key.lower() in ("image", "img"))


def _places(written: str, file: Path) -> tuple[str, list[str]]:
    """Returns the picture's own name, and where it may be. The export has the path on the server."""
    if written.startswith("data:"):
        return "a picture", [written]
    path = written.partition("/local-files/?d=")[2] or (written.partition("?")[0] if "://" in written else written)
    steps = [step for step in PureWindowsPath(unquote(path)).parts[-4:] if not step.endswith("\\")] or [""]
    name = _UPLOAD_PREFIX.sub("", steps[-1])
    ends = [*("/".join(steps[start:]) for start in range(len(steps))), name, PureWindowsPath(path).name]
    folders = [file.parent / one for one in (file.stem, f"images/{file.stem}") if split_of(file.stem)]
    folders += [file.parent, file.parent / "images", file.parent.parent / "images"]
    near = [str(folder / end) for end in dict.fromkeys(ends) for folder in folders]
    return name, list(dict.fromkeys([*near, *ends, written]))
