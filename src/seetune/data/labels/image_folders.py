"""Hugging Face's imagefolder: a metadata file that names each picture under file_name, with its labels."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from seetune.config.datasets import LabelSet
from seetune.core.errors import BadRow
from seetune.data.formats.columns import FIELDS, OTHER_HEADERS, USUAL_NAMES
from seetune.data.formats.media_names import medium_of
from seetune.data.formats.message import as_text, is_blank, unquoted
from seetune.data.labels.labelled import (
    INVALID_LABEL,
    Checked,
    Coordinate,
    LabelFile,
    Labelled,
    Name,
    Shape,
    stated_size,
)
from seetune.data.sources.files import read_records
from seetune.data.sources.json_values import parse_json

_FILE_NAME = re.compile("(.+_)?file[_ ]names?")
_LABELS = ("objects", "ground_truth", "caption", "captions", "label", "labels", "text")
_OF_A_CONVERSATION = {name for column in FIELDS.keys() - {"objects"} for name in FIELDS[column]}
_OF_A_CONVERSATION |= {"problem", "prefix", "answers", "solution", "suffix"}


class _Objects(Checked):
    bbox: list[tuple[Coordinate, Coordinate, Coordinate, Coordinate]]
    category: list[Name] = Field(validation_alias=AliasChoices("category", "categories", "label", "category_id"))


class _Box(Checked):
    bbox: tuple[Coordinate, Coordinate, Coordinate, Coordinate]
    category: Name = Field(validation_alias=AliasChoices("category", "label", "category_id"))


class _Row(Checked):
    width: Coordinate | None = None
    height: Coordinate | None = None
    label: Name | list[Name] = []


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    yield LabelFile(str(part), partial(_read, part, labels, encoding))


def _read(file: Path, labels: LabelSet, encoding: str) -> Iterator[Labelled | BadRow | dict[str, Any]]:
    left_out = {name.casefold() for name in labels.left_out}
    for record, _ in read_records(str(file), {*USUAL_NAMES, *OTHER_HEADERS, *_LABELS}, encoding):
        try:
            yield _row(record, left_out) if isinstance(record, dict) else record
        except BadRow as bad:
            yield bad


def _row(record: dict[str, Any], left_out: set[str]) -> Labelled | dict[str, Any]:
    """A row that has a question, an answer or several pictures is an ordinary one."""
    names = {name: key for key in record if (name := key.strip().casefold()) not in left_out}
    files = [key for name, key in names.items() if _FILE_NAME.fullmatch(name) and not is_blank(record[key])]
    column = next((name for name in _LABELS if name in names), None)
    if column is None or len(files) != 1 or files[0].strip().lower().endswith("s") or names.keys() & _OF_A_CONVERSATION:
        if files in ([], [names.get("file_name")]) or names.keys() & {"image", "images"}:
            return record
        listed = [unquoted(record[key], key, strict=False) for key in files]
        media = [name for one in listed for name in (one if isinstance(one, list) else [one])]
        kind = "videos" if all(medium_of(name) == "video" for name in media) else "images"
        return {key: value for key, value in record.items() if key not in files} | {kind: media}
    if medium_of(record[files[0]]) == "video":
        return record
    fields = {key: value for key, value in record.items() if key not in (files[0], names[column])}
    labelled, value = Labelled([str(record[files[0]])], fields=fields), record[names[column]]
    if column == "objects" and value not in (None, ""):
        size = _Row.read({key: fields.pop(key, None) or None for key in ("width", "height")}, "the row")
        labelled.shapes, labelled.size = _shapes(unquoted(value, "objects")), stated_size(size.width, size.height)
    elif is_blank(value):
        return labelled
    elif column in ("label", "labels") and not isinstance(value, dict):
        label = _Row.read({"label": _plain(unquoted(value, column, strict=False))}, "the row").label
        labelled.classes = [label] if isinstance(label, str) else label
    else:
        labelled.answer = _parsed(value) if column == "ground_truth" else value
    return labelled


def _plain(label: Any) -> Any:
    return as_text(label) if isinstance(label, int | float) else label


def _shapes(objects: Any) -> list[Shape]:
    """The boxes are x, y, width and height, as in COCO and in the examples of the `datasets` package."""
    if isinstance(objects, list):
        boxes = [_Box.read(one, "objects") for one in objects]
        pairs = [(box.category, box.bbox) for box in boxes]
    else:
        read = _Objects.read(objects, "objects")
        if len(read.bbox) != len(read.category):
            raise BadRow(INVALID_LABEL, "objects has more or fewer boxes than categories; give each box one")
        pairs = list(zip(read.category, read.bbox, strict=True))
    return [Shape(name, (x, y, x + width, y + height)) for name, (x, y, width, height) in pairs]


def _parsed(truth: Any) -> Any:
    """Donut keeps a document's fields as JSON text, under gt_parse."""
    with suppress(ValueError):
        truth = parse_json(truth) if isinstance(truth, str) and truth.lstrip().startswith("{") else truth
    if isinstance(truth, dict) and "gt_parses" in truth:
        raise BadRow(INVALID_LABEL, "gt_parses holds several questions; give each a row with question and answer")
    return truth.get("gt_parse", truth) if isinstance(truth, dict) else truth
