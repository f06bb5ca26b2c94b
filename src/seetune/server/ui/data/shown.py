"""What the workers hand to the Data view's templates. It is small, however many rows there are."""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from seetune.core.findings import Problem
from seetune.core.results import CheckResult
from seetune.reporting.gallery import CROWDED, Outline

PAGE_ROWS = 12
FIRST_PAGES = 20
"""These can be shown before the whole set is read."""
MOST_FIELDS, LONGEST_VALUE = 100, 300


class Group(NamedTuple):
    """The problems of one kind."""

    severity: str
    kind: str
    rows: int


class Remark(NamedTuple):
    """A problem of a row that is shown."""

    severity: str
    message: str


@dataclass(frozen=True)
class Checked:
    """A check as far as it has come."""

    started: float
    result: CheckResult
    """Without its problems."""
    problems_file: str | None = None
    """It is None if the data could not be read."""
    groups: list[Group] = field(default_factory=list)
    general: list[Problem] = field(default_factory=list)
    """The problems of no single row."""
    has_code: bool = False
    """Whether the settings name reward code, which was not tried."""
    own_validation: bool = False
    """Whether `val_size` takes the place of the data's own validation split."""


class Wish(NamedTuple):
    """The rows that an address asks for."""

    only: str
    """`train`, `held_out`, a group such as `error:missing_media`, or nothing for all rows."""
    page: int
    row: int
    """If it is not 0, the page is the one with that row."""


@dataclass(frozen=True)
class Medium:
    """A picture or a video as the model gets it."""

    name: str
    size: tuple[int, int]
    file_size: tuple[int, int]
    frames: int | None
    """Of a video."""
    pictures: list[str]
    """JPEG files in base64."""
    outlines: list[Outline]
    fault: str = ""

    @cached_property
    def usual_class(self) -> str | None:
        """The class that is named once, in place of each of its boxes."""
        names = Counter(outline.label for outline in self.outlines)
        return names.most_common(1)[0][0] if len(self.outlines) > CROWDED and "" not in names else None

    @property
    def is_crowded(self) -> bool:
        """Whether its boxes' names would hide a small picture."""
        return sum(outline.label not in ("", self.usual_class) for outline in self.outlines) > CROWDED


class Span(NamedTuple):
    text: str
    is_learned: bool
    media_tokens: int
    """If it is not 0, the span is one picture or video."""


@dataclass(frozen=True)
class Fed:
    """One sequence of a row."""

    spans: list[Span]
    tokens: int
    learned: int
    media_tokens: int
    media: list[Medium]
    """It is empty if the sequence before it has the same."""
    more_media: int


@dataclass(frozen=True)
class Card:
    """One row, or one piece of a long text."""

    number: int
    """Counted from 1 through all files."""
    place: str
    piece: int
    use: str
    """`train`, `held_out`, `bad` or `dropped`. It is empty until the whole set is read."""
    remarks: list[Remark]
    fields: dict[str, str]
    sequences: list[Fed] = field(default_factory=list)
    is_good: bool | None = None
    is_prompt: bool = False
    solution: str | None = None
    augmented: str | None = None


@dataclass(frozen=True)
class Page:
    cards: list[Card]
    number: int
    pages: int
    rows: int | None
    """It is None until the whole set is read."""


def field_texts(record: Any) -> dict[str, str]:
    """Returns the start of each field of a row. What is no object has none."""
    fields = islice(record.items(), MOST_FIELDS) if isinstance(record, dict) else ()
    return {str(name).strip(): _cut(as_text(value)) for name, value in fields}


def as_text(value: Any) -> str:
    def other(inner: Any) -> str:
        return f"<{len(inner):,} bytes>" if isinstance(inner, bytes) else str(inner)

    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True, default=other)


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…"
