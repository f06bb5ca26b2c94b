"""Where the rows of a JSON or JSONL file lie."""

import base64
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from seetune.core.errors import BadRow
from seetune.core.text import is_sound
from seetune.core.values import as_written
from seetune.data.sources.json_values import JsonStream, parse_json
from seetune.data.sources.limits import MAX_ROW_VALUES
from seetune.data.sources.text_file import TextFile

BYTES_KEY = "$base64"
"""Marks bytes in the copy of rows that were given in memory."""
_ONE_DOCUMENT = re.compile(r"\s*(\{[ \t]*[\r\n]|\[(?=[\s\[]*\{|\s*\]\s*$)(?![^\r\n]*\][ \t]*[\r\n]\s*\S))")
"""An indented object, or an array of rows that is not the first of several lines of arrays."""
_ANNOTATIONS = {"COCO": {"images", "annotations", "categories"}, "LabelMe": {"shapes", "imagePath"}}


def json_lines(file: TextFile, known_fields: Collection[str]) -> Iterator[Any]:
    if _ONE_DOCUMENT.match(next(file.chunks(), "")):
        yield from json_rows(file, known_fields)
        return
    for number, line in enumerate(file.lines(), start=1):
        try:
            if not is_sound(line) or "\0" in line:
                yield BadRow("invalid_json", str(file.undecodable(f"line {number}")))
            elif text := line.removeprefix("\ufeff").strip():
                yield parse_json(text)
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            yield BadRow("invalid_json", f"line {number} is not JSON ({cause}); write one whole object per line")
        except BadRow as bad:
            yield bad


def kept_rows(file: TextFile, known_fields: Collection[str]) -> Iterator[Any]:
    def with_bytes(fields: dict[str, Any]) -> Any:
        return base64.b64decode(fields[BYTES_KEY]) if fields.keys() == {BYTES_KEY} else fields

    decoder = json.JSONDecoder(parse_float=as_written, object_hook=with_bytes)
    for line in file.lines():
        try:
            yield parse_json(line, decoder)
        except BadRow as bad:
            yield bad


def json_rows(file: TextFile, known_fields: Collection[str]) -> Iterator[Any]:
    """In constant memory: the items of an array, objects one after another, or the rows that one object holds."""
    outer, stream = _survey(JsonStream(file), known_fields), JsonStream(file)
    if outer and outer.lists:
        yield from _rows_under_a_key(stream, outer)
    elif outer:  # each row stands under its id
        for key in stream.keys():  # noqa: SIM118
            row = stream.value()
            yield {"id" if row.get("id", key) == key else "key": key} | row
    while sign := stream.peek():
        yield from stream.items() if sign == "[" else _transposed(stream.value())


@dataclass
class _Outer:
    """An object that is a whole file, and no row itself."""

    lists: dict[str, bool] = field(default_factory=dict)
    """Its lists of objects, each with whether the first has a field that rows have."""
    others: dict[str, Any] = field(default_factory=dict)
    """Its other keys, with their values where those are single."""


def _survey(stream: JsonStream, known_fields: Collection[str]) -> _Outer | None:
    if stream.peek() != "{":
        return None
    outer, known, only_rows = _Outer(), list[str](), True
    for key in stream.keys():  # noqa: SIM118 (no dict)
        # One single value, such as a system prompt, makes no row. COCO has a list `images` too.
        if key.strip().casefold() in known_fields:
            known.append(key)
            if len(known) > 1 or (key != "images" and stream.peek() in "[{"):
                return None
        is_list = stream.peek() == "["
        first = _first_item(stream) if is_list else stream.value()
        only_rows &= not is_list and isinstance(first, dict) and not _is_column(first)
        if is_list and isinstance(first, dict):
            outer.lists[key] = any(name.strip().casefold() in known_fields for name in first)
        elif len(outer.others) < MAX_ROW_VALUES:
            outer.others[key] = "..." if is_list or isinstance(first, dict) else first
    for name, keys in _ANNOTATIONS.items():
        if keys <= outer.lists.keys() | outer.others.keys():
            raise ValueError(f"it holds {name} annotations; unpack it as a .json file, and name it by itself")
    if known:
        holds_rows = known != ["images"] and any(outer.lists.values())
    else:
        holds_rows = bool(outer.lists or (outer.others and only_rows))
    return outer if holds_rows and not stream.peek() else None


def _first_item(stream: JsonStream) -> Any:
    """It reads the whole array."""
    items = stream.items()
    first = next(items, None)
    for number, _ in enumerate(items):
        if number > MAX_ROW_VALUES and not isinstance(first, dict):
            raise ValueError(f"it has a list of more than {MAX_ROW_VALUES:,} values that are no rows; remove it")
    return first


def _rows_under_a_key(stream: JsonStream, outer: _Outer) -> Iterator[Any]:
    """The other keys become fields of each row, so that they are accounted for."""
    wanted = [key for key, like_rows in outer.lists.items() if like_rows] or list(outer.lists)
    if len(wanted) > 1:
        raise ValueError(f"it has rows under each of the keys {wanted!r:.200}; save each list as a file of its own")
    beside = outer.others | dict.fromkeys(outer.lists.keys() - wanted, "...")
    for key in stream.keys():  # noqa: SIM118
        if key in wanted:
            yield from (beside | row if isinstance(row, dict) else row for row in stream.items())
        elif stream.peek() == "[":
            _first_item(stream)
        else:
            stream.value()


def _is_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def _transposed(record: Any) -> list[Any]:
    """pandas' `to_json` writes an object per column by default, with the row numbers as its keys."""
    if not (isinstance(record, dict) and record and all(map(_is_column, record.values()))):
        return [record]
    numbers = dict.fromkeys(number for column in record.values() for number in column)
    return [{name: column.get(number) for name, column in record.items()} for number in numbers]
