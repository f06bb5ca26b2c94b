"""Rows of cells under a header: CSV and its kin here, and the rules that they share with workbooks."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from statistics import multimode
from typing import Any

from seetune.core.errors import BadRow
from seetune.core.text import is_sound
from seetune.data.sources.limits import MAX_ROW_BYTES, MAX_ROW_VALUES, TOO_MANY
from seetune.data.sources.text_file import TextFile

MAX_TITLE_LINES = 10
MAX_HEADER_BYTES = 2**20
"""Only so much of a file's start is searched for the header."""
DELIMITERS = ",;\t|"


class UnknownHeader(ValueError):
    """No line of a table has a known name. `cells` are those of the line that is most like a header."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.cells = [*filter(None, cells)]
        super().__init__(
            f"no header names the columns that rows need, only {self.cells!r:.200}; map yours with the key columns, as "
            "in columns: {prompt: q, response: a, images: photo}, or start with a line such as question,answer,image"
        )


class Header:
    """The header line of a table, which gives each cell of a row its field name."""

    def __init__(self, cells: Sequence[str], known_fields: Collection[str]) -> None:
        self._cells = [cell.strip() for cell in cells]
        self._own: list[str] = []
        """A name for each column, also for one that has none or that shares it."""
        seen = Counter[str]()
        for number, name in enumerate(self._cells, start=1):
            key = name.casefold()
            if seen[key] and key in known_fields:
                raise ValueError(f"two columns are named {name!r}; rename one of them")
            self._own.append(name if name and not seen[key] else f"{name} column {number}".strip())
            seen[key] += 1

    def __len__(self) -> int:
        return len(self._cells)

    def name(self, column: int) -> str:
        return self._own[column] if column < len(self) else f"column {column + 1}"

    def record(self, cells: Sequence[str]) -> dict[str, str] | None:
        """None for a blank row, and for the header again, as tables that were joined have it."""
        if not any(map(str.strip, cells)):
            return None
        if cells[0].lstrip("\ufeff").strip() == self._cells[0] and [c.strip() for c in cells[1:]] == self._cells[1:]:
            return None
        record = dict(zip(self._own, cells, strict=False))
        return record | {self.name(i): cells[i] for i in range(len(self), len(cells)) if cells[i].strip()}


def is_header(cells: Sequence[str], known_fields: Collection[str]) -> bool:
    known = {cell.strip().casefold() for cell in cells}.intersection(known_fields)
    return len(known) >= 2 or bool(known & {"messages", "conversations"})


def find_header(candidates: Sequence[Sequence[str]], known_fields: Collection[str]) -> int:
    """Which of a table's first rows names its columns. What stands above it is a title."""
    for number, cells in enumerate(candidates):
        if is_header(cells, known_fields):
            return number
    names = [{cell.strip().casefold() for cell in cells} - {""} for cells in candidates]
    known = [own.intersection(known_fields) for own in names]
    # With one known name, the rows' own errors say best what is missing.
    best = max(range(len(names)), key=lambda number: (bool(known[number]), len(names[number])))
    if not known[best]:
        # A title has fewer cells than most rows, and a faulty row may have more than the header.
        widths = [sum(bool(cell.strip()) for cell in cells) for cells in candidates]
        usual = max(multimode(width for width in widths if width > 1), default=0)
        raise UnknownHeader(next(cells for cells, width in zip(candidates, widths, strict=True) if width >= usual))
    return best


def csv_rows(file: TextFile, known_fields: Collection[str]) -> Iterator[Any]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = _checked(file)
    start = _first_lines(lines)
    candidates = sorted(chain.from_iterable(_first_rows(start, delimiter) for delimiter in DELIMITERS))
    if not candidates:
        return
    line, _, delimiter, cells = candidates[find_header([cells for *_, cells in candidates], known_fields)]
    header = Header(cells, known_fields)
    rows = csv.reader(chain(start[line:], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                fix = f"quote cells that hold {delimiter!r}"
                yield BadRow("invalid_csv", f"the row has more cells than the header; {fix}")
            elif record := header.record(cells):
                yield record
    except csv.Error as error:
        fix = "put a cell that starts with a quote in quotes, and double the quotes within it"
        raise ValueError(f"line {line + rows.line_num} is not CSV ({error}); {fix}") from None


def _checked(file: TextFile) -> Iterator[str]:
    for number, line in enumerate(file.lines(), start=1):
        if not is_sound(line) or (number == 1 and "\0" in line):
            raise file.undecodable(f"line {number}")
        if len(line) > MAX_ROW_VALUES and max(map(line.count, DELIMITERS)) > MAX_ROW_VALUES:
            raise ValueError(TOO_MANY)
        yield line


def _first_lines(lines: Iterator[str]) -> list[str]:
    start, size = [], 0
    for line in islice(lines, 10 * MAX_TITLE_LINES):
        start.append(line)
        size += len(line)
        if size > MAX_HEADER_BYTES:
            break
    return start


def _first_rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, int, str, list[str]]]:
    """Each with the line on which it ends, and with its delimiter's rank among those of one line."""
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        for cells in islice((cells for cells in rows if any(map(str.strip, cells))), MAX_TITLE_LINES):
            yield rows.line_num, -len(cells), delimiter, cells
