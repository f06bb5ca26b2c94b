"""Data files to plain records, one row at a time. No schema is inferred, so rows may differ in shape."""

import csv
import lzma
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from seetune.config.datasets import CSV_SUFFIXES, JSON_LINES_SUFFIXES, KEPT_ROWS, file_type
from seetune.core.errors import BadRow
from seetune.data.sources.arrow import arrow_rows, parquet_rows
from seetune.data.sources.json_files import json_lines, json_rows, kept_rows
from seetune.data.sources.limits import UNREADABLE
from seetune.data.sources.plain_text import text_lines
from seetune.data.sources.tables import UnknownHeader, csv_rows
from seetune.data.sources.text_file import TextFile

_OF_TEXT = {
    ".json": json_rows,
    **dict.fromkeys(JSON_LINES_SUFFIXES, json_lines),
    **dict.fromkeys(CSV_SUFFIXES, csv_rows),
    KEPT_ROWS: kept_rows,
}
DAMAGE = (OSError, ValueError, ArithmeticError, EOFError, csv.Error, zlib.error, lzma.LZMAError, pa.ArrowException)


def read_records(
    file: str, known_fields: Collection[str], encoding: str = "utf-8", sheet: str | None = None, plain: bool = False
) -> Iterator[tuple[Any, float]]:
    """Each row's record, or a `BadRow` in its place, with the share of the file read so far. Blank lines give none."""
    try:
        for record, share in _records(Path(file), known_fields, encoding, sheet, plain):
            for row in record if _is_pack(record) else [record]:
                yield row, share
    except (BadRow, *DAMAGE) as error:
        yield BadRow(UNREADABLE, f"the file cannot be read from this row on: {' '.join(str(error).split())}"), 1


def unknown_header(file: str, known_fields: Collection[str], encoding: str, sheet: str | None) -> list[str]:
    """Returns the names of a table's columns, if it cannot be read because none of them is known."""
    try:
        next(_records(Path(file), known_fields, encoding, sheet, plain=False), None)
    except (BadRow, *DAMAGE) as error:
        return error.cells if isinstance(error, UnknownHeader) else []
    return []


def _records(
    path: Path, known_fields: Collection[str], encoding: str, sheet: str | None, plain: bool
) -> Iterator[tuple[Any, float]]:
    suffix, compression = file_type(path.name)
    if suffix in _OF_TEXT:
        read = text_lines if plain and suffix == ".txt" else _OF_TEXT[suffix]
        with closing(TextFile(path, compression, "utf-8" if suffix == KEPT_ROWS else encoding)) as text:
            yield from ((record, text.share_read) for record in read(text, known_fields))
    elif suffix == ".parquet":
        yield from parquet_rows(path)
    elif suffix == ".arrow":
        yield from arrow_rows(path)
    else:
        from seetune.data.sources.workbooks import workbook_rows  # only here, since openpyxl's import takes a while

        yield from workbook_rows(path, known_fields, sheet)


def _is_pack(record: Any) -> bool:
    """Qwen's packing script stores several rows as one entry."""
    rows = record if isinstance(record, list) else []
    return bool(rows) and all(isinstance(row, dict) and "conversations" in row for row in rows)
