"""The scores of answers in JSON, field by field, so that the order of the keys and the spacing do not count."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from seetune.metrics.attempts import Attempt, Measured, ratio_of

_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
Fields = Counter[tuple[str, str]]
"""How often each dotted path has each value."""


class Field(NamedTuple):
    """One path of an answer and its label. In a list, a path has several values."""

    path: str
    label: list[str]
    answer: list[str]
    right: bool


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def parsed(text: str, parse_float: type = float) -> Any:
    """Returns the object or list that the text is or has in a code fence, or None."""
    for written in (text, *_FENCE.findall(text)[:1]):
        try:
            value = json.loads(written, parse_float=parse_float, parse_constant=_refuse)
        except (ValueError, ArithmeticError, RecursionError):
            continue
        return value if isinstance(value, dict | list) else None
    return None


def _as_text(value: Any) -> str:
    if isinstance(value, Decimal):  # 9.10 is 9.1
        return format(value, "f").rstrip("0").rstrip(".") if -30 < value.as_tuple().exponent < 0 else str(value)  # type: ignore[operator]
    return unicodedata.normalize("NFC", value).strip() if isinstance(value, str) else json.dumps(value)


def fields_of(text: str) -> Fields:
    """Flattens the JSON as Donut's evaluator does: without the positions in lists, and without empty values."""
    fields: Fields = Counter()
    waiting = [("", parsed(text, Decimal))]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict):
            waiting += [(f"{path}.{key}" if path else key, inner) for key, inner in reversed(value.items())]
        elif isinstance(value, list):
            waiting += [(path, inner) for inner in reversed(value)]
        elif value is not None and (written := _as_text(value)):
            fields[path, written] += 1
    return fields


def _by_path(fields: Fields) -> dict[str, list[str]]:
    values = defaultdict(list)
    for path, value in fields.elements():
        values[path].append(value)
    return values


def compared(answer: str, label: str) -> list[Field]:
    """Returns every path of the label, and then those that only the answer has."""
    said, meant = _by_path(fields_of(answer)), _by_path(fields_of(label))
    paths = dict.fromkeys([*meant, *said])
    return [Field(path, meant[path], said[path], sorted(meant[path]) == sorted(said[path])) for path in paths]


def _nearest(attempt: Attempt) -> tuple[Fields, Fields]:
    """Returns the fields of the answer, and those of the right answer that it is nearest to."""
    said = fields_of(attempt.text)

    def f1(meant: Fields) -> float:
        return 2 * (said & meant).total() / (said.total() + meant.total()) if said or meant else 1

    return said, max(map(fields_of, attempt.right), key=f1)


def valid_json(attempt: Attempt) -> float:
    return float(parsed(attempt.text) is not None)


def all_fields_right(attempt: Attempt) -> float:
    said, meant = _nearest(attempt)
    return float(said == meant) * valid_json(attempt)


def field_f1(attempts: Sequence[Attempt]) -> Measured:
    pairs = list(map(_nearest, attempts))
    right = np.array([(said & meant).total() for said, meant in pairs])
    return ratio_of(2 * right, np.array([said.total() + meant.total() for said, meant in pairs]), if_nothing=np.nan)


def details(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Returns the scores of each path, the most frequent first."""
    true: Counter[str] = Counter()
    given: Counter[str] = Counter()
    right: Counter[str] = Counter()
    for said, meant in map(_nearest, attempts):
        for counts, fields in ((true, meant), (given, said), (right, said & meant)):
            counts.update(path for path, _ in fields.elements())
    return {
        "fields": [
            {
                "name": path,
                "count": true[path],
                "precision": right[path] / max(given[path], 1),
                "recall": right[path] / max(true[path], 1),
                "f1": 2 * right[path] / (true[path] + given[path]),
            }
            for path in sorted(true + given, key=lambda path: -true[path])
        ]
    }
