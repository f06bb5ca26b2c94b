"""Data files to plain records, one row at a time. No schema is inferred, so rows may differ in shape."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, AnyStr, BinaryIO

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from seetune.core.errors import BadRow

MAX_ROW_BYTES = 64 * 2**20
MAX_ROW_VALUES = 1_000_000
MAX_NESTING = 64
MAX_TITLE_LINES = 10
UNREADABLE = "unreadable_file"
"""The kind of problem after which the rest of a file is lost, so that it can never be skipped."""

TOO_LARGE = f"the row is above the limit of {MAX_ROW_BYTES >> 20} MB; keep media in files and name them by path"
TOO_MANY = f"the row holds more than {MAX_ROW_VALUES:,} values; keep media in files and name them by path"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep; flatten it"


def read_records(file: str, known_fields: Collection[str]) -> Iterator[tuple[Any, float]]:
    """Each row's record, or a `BadRow` in its place, with the share of the file read so far. Blank lines give none."""
    path = Path(file)
    suffix = path.suffix.lower()
    readers: dict[str, Callable[[Any], Iterator[Any]]] = {
        ".json": _json,
        **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
        **dict.fromkeys((".csv", ".tsv"), partial(_csv, known_fields=known_fields)),
        ".parquet": lambda stream: rows_of(pq.ParquetFile(stream).iter_batches(batch_size=64)),
        ".arrow": lambda stream: rows_of(_arrow_batches(stream)),
    }
    try:
        size = path.stat().st_size
        with pa.memory_map(file) if suffix == ".arrow" else path.open("rb") as stream:
            for record in readers[suffix](stream):
                for row in record if _is_pack(record) else [record]:
                    yield row, stream.tell() / size
    except UnicodeError:
        yield BadRow(UNREADABLE, "the file is not UTF-8 text from about here on; save it as UTF-8"), 1
    except (OSError, ValueError, ArithmeticError, csv.Error, ijson.JSONError, pa.ArrowException) as error:
        # The parser's further lines quote the file, which may be in the middle of a signed URL there.
        text = re.split(r"\n|\\n", str(error))[0] if isinstance(error, ijson.JSONError) else str(error)
        cause = " ".join(text.split())
        yield BadRow(UNREADABLE, f"the file cannot be read from this row on: {cause}"), 1


def _is_pack(record: Any) -> bool:
    """Qwen's packing script stores several rows as one entry."""
    rows = record if isinstance(record, list) else []
    return bool(rows) and all(isinstance(row, dict) and "conversations" in row for row in rows)


def parse_json(text: str) -> Any:
    """A JSON value within the limits."""
    # Counted before parsing, since parsed values take twenty times the memory of their text.
    if len(text) > MAX_ROW_VALUES and text.count(",") > MAX_ROW_VALUES:
        raise BadRow("limit", TOO_MANY)
    try:
        value = json.loads(text)
    except RecursionError:
        raise BadRow("limit", TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
            level = [child for children in nested for child in children]
        if any(map(_nests, level)):
            raise BadRow("limit", TOO_DEEP)
    return value


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


def _skip_byte_order_mark(stream: BinaryIO) -> None:
    start = stream.read(3)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UnicodeError
    stream.seek(3 if start == codecs.BOM_UTF8 else 0)


def _within_limit(line: AnyStr) -> AnyStr:
    if len(line) > MAX_ROW_BYTES:
        raise ValueError(TOO_LARGE)
    return line


def _json_lines(stream: BinaryIO) -> Iterator[Any]:
    _skip_byte_order_mark(stream)
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES + 1), b""), start=1):
        _within_limit(line)
        try:
            if text := line.decode("utf-8-sig").strip():
                yield parse_json(text)
        except UnicodeError:
            yield BadRow("invalid_json", f"line {number} is not UTF-8 text; save the file as UTF-8")
        except ValueError as error:
            if number == 1 and text[:2] in ("[", "[{"):
                raise ValueError("it is one JSON array, not an object per line; rename it to end in .json") from None
            cause = str(error).replace("line 1 ", "")
            yield BadRow("invalid_json", f"line {number} is not JSON ({cause}); write one whole object per line")
        except BadRow as bad:
            yield bad


class _MeteredStream:
    """Stops the streaming parser within one row's limit, before it has built an endless string."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.row_start = 0

    def read(self, size: int) -> bytes:
        if self._stream.tell() - self.row_start > MAX_ROW_BYTES + size:
            raise ValueError(TOO_LARGE)
        return self._stream.read(size)


def _json(stream: BinaryIO) -> Iterator[Any]:
    """The items of a top-level array, or top-level objects one after another, in constant memory."""
    _skip_byte_order_mark(stream)
    metered = _MeteredStream(stream)
    builder, depth, values, in_array = ijson.ObjectBuilder(), 0, 0, False
    for event, value in ijson.basic_parse(metered, multiple_values=True, buf_size=2**20):
        if depth == 0 and event == ("end_array" if in_array else "start_array"):
            in_array = not in_array
            continue
        builder.event(event, value)
        depth += (event in ("start_map", "start_array")) - (event in ("end_map", "end_array"))
        values += event not in ("map_key", "end_map", "end_array")
        if depth > MAX_NESTING or values > MAX_ROW_VALUES:
            raise ValueError(TOO_DEEP if depth > MAX_NESTING else TOO_MANY)
        if depth == 0:
            yield builder.value
            builder, values, metered.row_start = ijson.ObjectBuilder(), 0, stream.tell()


def _csv(binary: BinaryIO, known_fields: Collection[str]) -> Iterator[Any]:
    csv.field_size_limit(MAX_ROW_BYTES)
    with io.TextIOWrapper(binary, encoding="utf-8-sig", newline="") as stream:
        lines = map(_within_limit, iter(lambda: stream.readline(MAX_ROW_BYTES + 1), ""))
        header, delimiter = _find_header(lines, known_fields)
        for cells in csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True):
            if any(cell.strip() for cell in cells[len(header) :]):
                yield BadRow(
                    "invalid_csv", f"the row has more cells than the header; quote cells that hold '{delimiter}'"
                )
            elif any(cell.strip() for cell in cells):
                yield dict(zip(header, cells, strict=False))


def _find_header(lines: Iterator[str], known_fields: Collection[str]) -> tuple[list[str], str]:
    """The first line that names the fields of a row, and its separator. What stands above it is a title."""
    for line in islice(filter(str.strip, lines), MAX_TITLE_LINES):
        for delimiter in ",;\t":
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            names = {cell.casefold() for cell in cells}
            if len(names.intersection(known_fields)) >= 2 or names & {"messages", "conversations"}:
                return cells, delimiter
    raise ValueError("no header names the columns; start with a line such as instruction,output,images")


def _arrow_batches(source: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    if source.read_at(6, 0) == b"ARROW1":
        reader = pa.ipc.open_file(source)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(source)


def rows_of(batches: Iterator[pa.RecordBatch]) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and damaged ones would crash the process
        row_type = pa.struct(batch.schema)
        holds_json = "arrow.json" in str(row_type)
        for rows in [batch] if batch.nbytes <= MAX_ROW_BYTES else (batch.slice(i, 1) for i in range(len(batch))):
            if rows.nbytes > MAX_ROW_BYTES:
                yield BadRow("limit", TOO_LARGE)
                continue
            for row in rows.to_pylist():
                try:
                    yield _without_json(row, row_type) if holds_json else row
                except BadRow as bad:
                    yield bad


def _without_json(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores a field of mixed types as JSON text."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return parse_json(value)
    if pa.types.is_struct(kind):
        return {field.name: _without_json(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_without_json(item, kind.value_type) for item in value]
    return value
