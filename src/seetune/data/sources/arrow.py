"""Parquet and Arrow, with each value as the one who wrote it meant it."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from seetune.core.errors import BadRow
from seetune.core.values import Number
from seetune.data.sources.json_values import parse_json
from seetune.data.sources.limits import MAX_ROW_BYTES, TOO_LARGE

Reading = Callable[[Any], Any]
"""Gives a stored value, which is not None, its meaning."""


def parquet_rows(path: Path) -> Iterator[tuple[Any, float]]:
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream)
        rows = rows_of(file.iter_batches(batch_size=64), features_of(file.schema_arrow))
        yield from ((row, number / file.metadata.num_rows) for number, row in enumerate(rows, start=1))


def arrow_rows(path: Path) -> Iterator[tuple[Any, float]]:
    with pa.memory_map(str(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(source)
        yield from ((row, source.tell() / source.size()) for row in rows_of(batches, features_of(reader.schema)))


def features_of(schema: pa.Schema) -> Any:
    """What `datasets` says about the columns."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return _member(_member(described, "info"), "features")


def rows_of(batches: Iterable[pa.RecordBatch], features: Any) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and damaged ones would crash the process
        read = _reading(pa.struct(batch.schema), features)
        for rows in [batch] if batch.nbytes <= MAX_ROW_BYTES else (batch.slice(i, 1) for i in range(len(batch))):
            if rows.nbytes > MAX_ROW_BYTES:
                yield BadRow("limit", TOO_LARGE)
                continue
            for row in rows.to_pylist():
                try:
                    yield read(row) if read else row
                except BadRow as bad:
                    yield bad


def _member(described: Any, name: str) -> Any:
    return described.get(name) if isinstance(described, dict) else None


def _reading(kind: pa.DataType, feature: Any) -> Reading | None:
    """None if all values of that type are right as they are."""
    # Lists are followed in the Arrow type alone, since older releases store a list of objects as an object of lists.
    while _member(feature, "_type") in ("List", "LargeList", "Sequence") or (feature and isinstance(feature, list)):
        feature = feature[0] if isinstance(feature, list) else feature.get("feature")
    if isinstance(kind, pa.JsonType):  # `datasets` stores a field of mixed types as JSON text
        return parse_json
    if isinstance(kind, pa.BaseExtensionType):
        return _reading(kind.storage_type, None) if hasattr(kind.storage_type, "value_type") else None
    if pa.types.is_struct(kind):
        members = {own.name: read for own in kind if (read := _reading(own.type, _member(feature, own.name)))}
        if not members:
            return None
        return lambda fields: fields | {name: _read(read, fields[name]) for name, read in members.items()}
    if pa.types.is_map(kind):
        read_item = _reading(kind.item_type, None)
        return lambda entries: {key: _read(read_item, item) for key, item in entries}
    if pa.types.is_dictionary(kind):
        return _reading(kind.value_type, feature)
    if hasattr(kind, "value_type"):
        read_item = _reading(kind.value_type, feature)
        return (lambda items: [_read(read_item, item) for item in items]) if read_item else None
    return _single_reading(kind, feature)


def _single_reading(kind: pa.DataType, feature: Any) -> Reading | None:
    names = _member(feature, "names")
    if _member(feature, "_type") == "ClassLabel" and isinstance(names, list) and pa.types.is_integer(kind):
        return partial(_class_name, names)
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):  # else 9.1 would be 9.100000381469727
        narrow = np.float16 if pa.types.is_float16(kind) else np.float32
        return lambda value: float(str(narrow(value)))
    if pa.types.is_decimal(kind):
        return lambda value: Number(f"{value:f}") if kind.scale > 0 else int(value)
    if pa.types.is_temporal(kind):
        return moment_text
    return None


def moment_text(value: Any) -> str:
    """pandas stores a date as its midnight."""
    return str(value).removesuffix(" 00:00:00")


def _read(read: Reading | None, value: Any) -> Any:
    return value if read is None or value is None else read(value)


def _class_name(names: list[Any], number: int) -> Any:
    if not -1 <= number < len(names):
        raise BadRow("invalid_row", f"the class {number} is none of the column's {len(names)} classes; correct it")
    return None if number == -1 else names[number]
