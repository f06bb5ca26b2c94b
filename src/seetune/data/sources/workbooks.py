"""One sheet of an Excel workbook, with each cell as the text that it shows."""

import re
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse
from zipfile import BadZipFile, ZipFile

from openpyxl import load_workbook
from openpyxl.utils import coordinate_to_tuple, get_column_letter, range_boundaries
from openpyxl.xml.constants import SHEET_MAIN_NS

from seetune.core.errors import BadRow
from seetune.data.sources.cell_text import cell_text
from seetune.data.sources.tables import MAX_TITLE_LINES, Header, find_header, is_header

MAX_UNPACKED_BYTES = 2**30
_FORMULA, _VALUE, _CELL, _ROW, _MERGED = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("f", "v", "c", "row", "mergeCell"))
_STALE = re.compile(rb'fullCalcOnLoad="(1|true)"')

# They are about parts that would be lost on saving.
warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")


def workbook_rows(path: Path, known_fields: Collection[str], sheet: str | None) -> Iterator[tuple[Any, float]]:
    with _opened(path) as (archive, book):
        chosen = _only_sheet_of_rows(book, known_fields, path) if sheet is None else _sheet_named(book, sheet)
        yield from _records(chosen, _survey(archive, chosen), known_fields)


def sheets_left_out(path: Path, known_fields: Collection[str]) -> list[str]:
    """If no sheet is named, those that have content and are not read."""
    with suppress(OSError, ValueError), _opened(path) as (_, book):  # reading its rows will name the fault
        chosen = _only_sheet_of_rows(book, known_fields, path)
        return [sheet.title for sheet in book.worksheets if sheet is not chosen and _first_rows(sheet)]
    return []


@contextmanager
def _opened(path: Path) -> Iterator[tuple[ZipFile, Any]]:
    try:
        with ZipFile(path) as archive, path.open("rb") as file:
            _refuse_archive(archive)
            with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
                for sheet in book.worksheets:
                    sheet.reset_dimensions()  # some programs write a size that is too small
                yield archive, book
    except (BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is no workbook ({error}); save it again as .xlsx, without a password") from None
    except (LookupError, TypeError, AttributeError, SyntaxError, RuntimeError) as error:  # openpyxl has none of its own
        raise ValueError(f"the workbook is damaged ({error}); save it again as .xlsx or as CSV") from None


def _refuse_archive(archive: ZipFile) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise ValueError(f"the workbook is above the limit of {MAX_UNPACKED_BYTES >> 30} GB unpacked; save it as CSV")
    # A picture floats over the cells, so the row that it belongs to would be a guess.
    if any(name.startswith("xl/media/") and not name.endswith("/") for name in archive.namelist()):
        raise ValueError(
            "the workbook has embedded pictures, which are not read; save them as files, write their paths in a "
            "column named image, and delete them from the workbook"
        )


def _sheet_named(book: Any, name: str) -> Any:
    for sheet in book.worksheets:
        if sheet.title.strip().casefold() == name.strip().casefold():
            return sheet
    raise ValueError(f"it has no sheet {name!r}, only {book.sheetnames!r:.200}")


def _only_sheet_of_rows(book: Any, known_fields: Collection[str], path: Path) -> Any:
    """A cover or a sheet of remarks has no header."""
    starts = {sheet: _first_rows(sheet) for sheet in book.worksheets}
    filled = [sheet for sheet, rows in starts.items() if rows]
    sheets = [sheet for sheet in filled if any(is_header(row, known_fields) for row in starts[sheet])] or filled
    if len(sheets) > 1:
        raise ValueError(
            f"it has the sheets {[sheet.title for sheet in sheets]!r:.200}; name each one that you want, as in "
            f"{path}@{sheets[0].title}"
        )
    return (sheets or book.worksheets)[0]


def _first_rows(sheet: Any) -> list[list[str]]:
    rows = ([str(cell) for cell in row if cell is not None] for row in sheet.values)
    return list(islice((row for row in rows if any(map(str.strip, row))), MAX_TITLE_LINES))


@dataclass
class _Survey:
    """What openpyxl does not tell while it streams. Places are a row and a column, from 1."""

    rows: int = 0
    uncomputed: dict[int, list[int]] = field(default_factory=dict)
    """The columns of each row's formulas that have no result."""
    merged: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """By their first row, the column and the last row of merged cells."""


def _survey(archive: ZipFile, sheet: Any) -> _Survey:
    # XlsxWriter stores 0 for every result, and asks for all of them to be computed.
    unknown = (None, "", "0") if _STALE.search(archive.read("xl/workbook.xml")) else (None, "")
    survey = _Survey()
    with archive.open(sheet._worksheet_path) as source:
        for _, element in iterparse(source):
            if element.tag == _CELL and element.find(_FORMULA) is not None:
                # An empty text is a result.
                if element.findtext(_VALUE) in unknown and element.get("t") not in ("str", "inlineStr"):
                    row, column = coordinate_to_tuple(element.get("r"))
                    survey.uncomputed.setdefault(row, []).append(column)
            elif element.tag == _MERGED:
                column, first, _, last = range_boundaries(element.get("ref"))
                survey.merged.setdefault(first, []).append((column, last))
            elif element.tag == _ROW:
                survey.rows += 1
                element.clear()
    return survey


@dataclass(frozen=True)
class _Line:
    number: int
    texts: list[str]
    faults: dict[int, str]
    """By column, from 0: why a cell has no value."""


def _lines(sheet: Any, survey: _Survey) -> Iterator[_Line]:
    """Those that are not blank. A cell that is merged over several rows stands in each."""
    spanning: dict[int, tuple[str, int]] = {}
    for number, cells in enumerate(sheet.rows, start=1):
        texts = [cell_text(cell.value, cell.number_format) for cell in cells]
        faults = {i: f"holds the error {texts[i]}; correct it" for i, cell in enumerate(cells) if cell.data_type == "e"}
        for column in survey.uncomputed.get(number, ()):
            texts[column - 1] = "=..."
            faults[column - 1] = "is a formula without a result; open the file in Excel and save it, or make it text"
        spanning |= {c - 1: (texts[c - 1], last) for c, last in survey.merged.get(number, ()) if c <= len(texts)}
        spanning = {column: span for column, span in spanning.items() if span[1] >= number}
        if any(map(str.strip, texts)):
            for column, (text, _) in spanning.items():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
            yield _Line(number, texts, faults)


def _records(sheet: Any, survey: _Survey, known_fields: Collection[str]) -> Iterator[tuple[Any, float]]:
    lines = _lines(sheet, survey)
    start = list(islice(lines, MAX_TITLE_LINES))
    if not start:
        return
    found = find_header([line.texts for line in start], known_fields)
    header = Header(start[found].texts, known_fields)
    for line in chain(start[found + 1 :], lines):
        share = min(line.number / survey.rows, 1)
        if faulty := [column for column in line.faults if header.name(column).casefold() in known_fields]:
            cell = f"{get_column_letter(faulty[0] + 1)}{line.number}"
            yield BadRow("invalid_row", f"the cell {cell} {line.faults[faulty[0]]}"), share
        elif record := header.record(line.texts):
            yield record, share
