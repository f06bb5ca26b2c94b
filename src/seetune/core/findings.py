"""What was found in the data, row by row and in total, and on the machine."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["error", "warning"]

EXAMPLES_PER_KIND = 20


@dataclass(frozen=True)
class Problem:
    """Something that was found in one row.

    An error makes the row unusable. A warning says what was changed in the row, or why it was left out.
    """

    file: str
    row: int
    severity: Severity
    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.file} row {self.row}: {self.message}"


@dataclass
class Account:
    """The counts of one data set's rows. `read` equals `kept` plus all of `dropped`."""

    dataset: str
    read: int = 0
    kept: int = 0
    held_out: int = 0
    """Kept rows that are evaluated on, not trained on."""
    repeated: int = 0
    """Further uses of kept rows within one epoch."""
    dropped: dict[str, int] = field(default_factory=dict)
    changed: dict[str, int] = field(default_factory=dict)
    """Kept rows with a warning, by its kind."""
    with_media: int = 0
    """Kept rows that have a picture or a video."""
    fields: dict[str, list[str]] = field(default_factory=dict)
    """The paths of the fields that were read, by what they were read as."""
    ignored: dict[str, int] = field(default_factory=dict)
    """The paths of those that were not, each with the number of rows that have it."""
    left_out: list[str] = field(default_factory=list)
    """The paths of those that `ignore_columns` names."""

    def drop(self, reason: str, count: int) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + count
            self.kept -= count


@dataclass(frozen=True)
class Finding:
    """One result of `seetune doctor`."""

    name: str
    status: Literal["ok", "warning", "error"]
    detail: str
    source: str = ""
    """Where a known fault is known from."""


def describe(problems: Iterable[Problem], examples: int = EXAMPLES_PER_KIND) -> str:
    """Lists the problems grouped by kind, so that a million of them still fit on a screen."""
    kinds: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        kinds[problem.kind].append(problem)
    lines = []
    for kind, group in kinds.items():
        lines.append(f"{kind}: {counted(len(group), 'row')}")
        lines += [f"  {problem}" for problem in group[:examples]]
        if len(group) > examples:
            lines.append(f"  and {len(group) - examples:,} more")
    return "\n".join(lines)


def gigabytes(size: float) -> str:
    value = size / 2**30
    return f"{value:,.1f} GB" if value >= 1 else f"{value:.3g} GB"


def counted(count: int, noun: str) -> str:
    """Returns the number with its noun, as in "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
