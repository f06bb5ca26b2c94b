"""A turn as the file has it, before its media are found."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from typing import Any

from seetune.core.conversation import Call, MediaKind, Role, Thought
from seetune.core.errors import BadRow
from seetune.data.sources.json_values import parse_json
from seetune.data.sources.limits import MAX_NESTING, MAX_ROW_VALUES

LARGEST_NUMBER = 10**9
_ITEM = re.compile(r"""('(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|[}\]])(\s++(?=b?['"{\[]))?|['"].*""", re.DOTALL)
"""The end of an item, and the space after it if another follows. A quote that is never closed takes all the rest."""


@dataclass(frozen=True)
class Slot:
    """A place for media. Without a source, it takes the next one from the row's list."""

    kind: MediaKind
    source: Any = None
    options: dict[str, float] = field(default_factory=dict)
    """Its own settings, such as `fps`."""
    captioned: bool = False
    page: int | None = None
    """From 0, if it stands for one page of its file and not for all."""


Piece = str | Slot | Thought | Call


@dataclass
class Message:
    """One turn of a row, with places for its media."""

    role: Role
    parts: list[Piece]
    learn: bool = True
    accepted: tuple[str, ...] = ()
    """Further right answers."""


def text_of(messages: Iterable[Message]) -> str:
    return "".join(part for message in messages for part in message.parts if isinstance(part, str))


def is_blank(value: Any) -> bool:
    """Missing, null and empty are alike. Tables write a missing value as NaN."""
    return value is None or value == "" or value == [] or value == {} or value != value


def folded(record: Any, what: str) -> dict[str, Any]:
    """An object's filled fields, by their lower-case names."""
    record = unquoted(record, what)
    if not isinstance(record, dict):
        raise BadRow("invalid_row", f"{what} must be an object with named fields, not {record!r:.60}")
    return {str(name).strip().casefold(): value for name, value in record.items() if not is_blank(value)}


def unquoted(value: Any, what: str, strict: bool = True) -> Any:
    """A list or object that was stored as text, as in a spreadsheet's cell. Unless `strict`, other text stays text."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        if (literal := parse_literal(value)) is not None:
            return literal
        if strict:
            raise BadRow("invalid_row", f"{what} is not valid JSON ({error}); check its quotes and brackets") from None
        return value


def parse_literal(text: str) -> list[Any] | dict[Any, Any] | None:
    """Reads a list or object as pandas prints it into a cell. Returns None for any other text."""
    # NumPy prints no commas, and Python would join ['a' 'b'] into one name.
    source = _ITEM.sub(lambda found: f"{found[1]}," if found[2] else found[0], text.strip())
    if source.count(",") > MAX_ROW_VALUES:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes, as in Windows paths
            return _as_data(ast.literal_eval(source), MAX_NESTING)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _as_data(value: Any, levels: int) -> Any:
    if levels < 0:
        raise ValueError
    if isinstance(value, dict):
        return {name: _as_data(item, levels - 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item, levels - 1) for item in value]
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    raise ValueError  # such as the dots with which NumPy shortens a long array


def as_list(value: Any, what: str) -> list[Any]:
    """A single value counts as a list of one."""
    value = unquoted(value, what)
    if is_blank(value):
        return []
    return value if isinstance(value, list) else [value]


def as_json(value: Any) -> str:
    """As `json.dumps` spaces it, with numbers as the file wrote them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(name))}: {as_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, str | date | time):
        return json.dumps(as_text(value), ensure_ascii=False)
    if isinstance(value, float | Decimal):
        return str(value) if math.isfinite(value) else "null"
    if value is None or isinstance(value, int):
        return json.dumps(value)
    raise BadRow("invalid_row", f"{value!r:.60} cannot be written as JSON; give text, numbers, lists and objects")


def as_text(value: Any) -> str:
    # Spreadsheets and JSON writers turn an answer such as 7 into a number.
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | date | time):
        raise BadRow("invalid_row", f"text was expected, not {value!r:.60}; put it in quotes")
    text = str(value)
    try:
        text.encode()
    except UnicodeError:
        raise BadRow("invalid_row", "the text has half of a character, as from a cut emoji; remove it") from None
    return text


def as_number(value: Any, what: str, lowest: float = 0) -> float:
    try:
        if lowest <= (number := float(value)) <= LARGEST_NUMBER:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow("invalid_row", f"{what} must be a number from {lowest:g} up, not {value!r:.60}")
