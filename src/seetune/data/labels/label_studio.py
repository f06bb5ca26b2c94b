"""Label Studio's JSON export: a list of tasks, each with a picture and what annotators made of it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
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

_REGIONS = {"rectanglelabels", "polygonlabels", "ellipselabels"}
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
    tasks: list[tuple[str, Labelled]] = []
    faults = []
    with closing(TextFile(file, "", encoding)) as text:
        stream = JsonStream(text)
        for number, item in enumerate(stream.items() if stream.peek() == "[" else [stream.value()], start=1):
            try:
                tasks.append(_labelled(_in_full(item), f"task {number}"))
            except BadRow as bad:
                faults.append(bad)
        if stream.peek():
            raise ValueError("more follows after its tasks; give each export a file of its own")
    controls = {name for _, one in tasks for name in one.answer or ()}
    # Two uploads may have had the same name, which then tells neither.
    uses = Counter(end for written in {written for written, _ in tasks} for end in _ends(written))
    for written, one in sorted(tasks, key=lambda task: by_picture(_ends(task[0])[-1])):
        one.places = _places(written, [end for end in _ends(written) if uses[end] == 1], file.absolute())
        if len(controls) > 1:  # the answer has a field for each
            one.classes = ()
        elif one.answer:
            one.answer = None if one.classes else next(iter(one.answer.values()))
        yield one
    yield from faults


def _in_full(item: Any) -> Any:
    """The export JSON-MIN has a task's data and its regions side by side."""
    if not isinstance(item, dict) or "data" in item:
        return item
    listed = {key: value for key, value in item.items() if isinstance(value, list)}
    regions = [one for value in listed.values() for one in value if isinstance(one, dict) and one.keys() & _REGIONS]
    results = [one | {"type": min(one.keys() & _REGIONS), "value": one} for one in regions]
    done = [{"result": results}] if item.get("annotation_id") else []
    return {"data": {key: value for key, value in item.items() if key not in listed}, "annotations": done}


def _labelled(item: Any, where: str) -> tuple[str, Labelled]:
    """Returns the picture's path on the server too."""
    task = _Task.read(item, where)
    pictures = {key: value for key, value in task.data.items() if isinstance(value, str) and _is_picture(key, value)}
    if len(pictures) != 1:
        raise BadRow(INVALID_LABEL, f"{where} has {len(pictures)} pictures in its data; give each task one")
    (written,) = pictures.values()
    name = _ends(written)[-1]
    labelled = Labelled([], in_fractions=True, fields={k: v for k, v in task.data.items() if k not in pictures})
    if not (done := [one for one in task.annotations if not one.was_cancelled]):
        return written, labelled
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
    if not regions and any(one.type not in ("choices", "textarea") for one in results):
        labelled.shapes = None  # a picture with only masks or points is not empty
    return written, labelled


def _is_picture(key: str, value: str) -> bool:
    return medium_of(value) == "image" or (key.lower() in ("image", "img", "ocr") and bool(value.strip()))


def _ends(written: str) -> list[str]:
    """Returns the path on the server with fewer and fewer of its folders, and last the name that it was uploaded by."""
    if written.startswith("data:"):
        return ["a picture"]
    path = written.partition("/local-files/?d=")[2] or (written.partition("?")[0] if "://" in written else written)
    ends = []
    for spelling in (path, unquote(path)):
        steps = re.split(r"[/\\]+", spelling.strip("/"))[-4:]
        ends += ["/".join(steps[start:]) for start in range(len(steps))]
    return list(dict.fromkeys([*ends, _UPLOAD_PREFIX.sub("", ends[-1])]))


def _places(written: str, ends: list[str], file: Path) -> list[str]:
    """A copy on this machine comes before the address."""
    if written.startswith("data:"):
        return [written]
    folders = [file.parent / one for one in (file.stem, f"images/{file.stem}") if split_of(file.stem)]
    folders += [file.parent, file.parent / "images", file.parent.parent / "images"]
    near = [str(folder / end) for end in ends for folder in folders]
    return [*near, *ends, written] if is_url(written) else [written, *near, *ends]
