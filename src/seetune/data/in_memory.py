"""Rows that were given in Python, as files in the cache. Other ranks and later commands read those like any data."""

import base64
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from seetune.config.datasets import IN_MEMORY, KEPT_ROWS
from seetune.core.cache import cache_folder, cache_writing
from seetune.core.digests import digest_of, file_digest
from seetune.core.errors import ConfigError, DataError
from seetune.core.values import Number
from seetune.data.media.downloads import as_file
from seetune.data.sources.arrow import moment_text
from seetune.data.sources.json_files import BYTES_KEY
from seetune.data.sources.limits import MAX_NESTING, TOO_DEEP

_ACCEPTED = "Give paths, a list of rows as dicts, a datasets.Dataset or DatasetDict, or a pandas DataFrame."


def as_paths(key: str, given: Any) -> list[str]:
    """A list of rows is one data set. Any other list holds several, by name or in memory."""
    if isinstance(given, Iterator):
        given = list(given)
    several = isinstance(given, list | tuple) and not any(map(_is_a_row, given))
    sets = given if several else [given]
    return [os.fspath(one if isinstance(one, str | os.PathLike) else _kept(key, one)) for one in sets]


def _is_a_row(item: Any) -> bool:
    return isinstance(item, Mapping) and not _is_a(item, "datasets", "DatasetDict")


def _is_a(value: Any, package: str, name: str) -> bool:
    """Without importing the package, which is optional and slow."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def _kept(key: str, given: Any) -> Path:
    """It is named by its content, so the same rows find their index again."""
    with tempfile.TemporaryDirectory(".partial", dir=cache_folder("rows")) as scratch, cache_writing(Path(scratch)):
        if _is_a(given, "datasets", "DatasetDict"):
            files = _write_splits(key, given, Path(scratch))
            digests = {str(file.relative_to(scratch)): file_digest(file) for file in files}
            kept = cache_folder(f"rows/{IN_MEMORY}{digest_of(digests)[:16]}")
            for name, digest in digests.items():
                (kept / name).parent.mkdir(exist_ok=True)
                _move(Path(scratch, name), kept / name, digest)
        else:
            file = _write(key, given, Path(scratch))
            digest = file_digest(file)
            kept = cache_folder("rows") / f"{IN_MEMORY}{digest[:16]}{file.suffix}"
            _move(file, kept, digest)
    return kept


def _move(file: Path, place: Path, digest: str) -> None:
    if not (place.is_file() and file_digest(place) == digest):  # another rank may be reading it
        file.replace(place)


def _write_splits(key: str, splits: Mapping[Any, Any], folder: Path) -> list[Path]:
    """Laid out as a saved DatasetDict."""
    names = [re.sub(r"\W", "_", str(split)) for split in splits]
    (listing := folder / "dataset_dict.json").write_text(json.dumps({"splits": names}), "ascii")
    for name in names:
        (folder / name).mkdir()
    return [*(_write(key, rows, folder / name) for name, rows in zip(names, splits.values(), strict=True)), listing]


def _write(key: str, rows: Any, folder: Path) -> Path:
    is_dataset = _is_a(rows, "datasets", "Dataset")
    if is_dataset and rows.format["type"] != "custom":  # a transform runs only when rows are asked for
        _write_table(rows, path := folder / "rows.arrow")
        return path
    if _is_a(rows, "pandas", "DataFrame"):
        rows = _rows_of_frame(key, rows)
    elif not (is_dataset or isinstance(rows, list | tuple)):
        raise ConfigError(f"{key}: a value of the type {type(rows).__name__} is not allowed. {_ACCEPTED}")
    _write_rows(key, rows, path := folder / f"rows{KEPT_ROWS}")
    return path


def _write_table(dataset: Any, path: Path) -> None:
    """As Arrow, so that its pictures are not decoded."""
    schema = dataset.features.arrow_schema
    with pa.ipc.new_stream(str(path), schema) as writer:
        for table in dataset.with_format("arrow").iter(64):
            writer.write_table(table.combine_chunks().cast(schema))


def _rows_of_frame(key: str, frame: Any) -> Iterator[dict[Any, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # a named index is a column that `set_index` has moved
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"{key}: two columns are named {name!r}. Rename one of them.")
    # By column, since pandas' own rows widen float32.
    for cells in zip(*(_cells(column) for _, column in frame.items()), strict=True):
        yield dict(zip(frame.columns, cells, strict=True))


def _cells(column: Any) -> Iterable[Any]:
    """One missing value makes pandas turn a column of whole numbers into floats, and 7 would be learned as 7.0."""
    widened = column.dtype.kind == "f" and column.hasnans
    return (column.convert_dtypes() if widened else column).array


def _write_rows(key: str, rows: Iterable[Any], path: Path) -> None:
    with path.open("w", encoding="ascii", newline="\n") as file:
        for number, row in enumerate(rows, start=1):
            try:
                file.write(_as_json(row, "", 0) + "\n")
            except ValueError as error:
                raise DataError(f"{key}, row {number}: {error}.") from None


def _as_json(value: Any, field: str, depth: int) -> str:
    """`field` names the nearest key above the value."""
    if depth > MAX_NESTING:
        raise ValueError(TOO_DEEP)
    value = _plain(value, field)
    if isinstance(value, Mapping):
        members = (f"{json.dumps(str(name))}:{_as_json(item, str(name), depth + 1)}" for name, item in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_as_json(item, field, depth + 1) for item in value)}]"
    return str(value) if isinstance(value, Number) else json.dumps(value)


def _plain(value: Any, field: str) -> Any:
    """One step towards what JSON has."""
    if isinstance(value, np.floating):  # else a float32 of 9.1 would be 9.100000381469727
        return float(str(value))
    if value is None or isinstance(value, str | int | float | list | tuple | Mapping):
        return value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4):
        raise ValueError(f"the field {field!r} holds an array of pixels; give PIL.Image.fromarray of it, in RGB order")
    if isinstance(value, Image.Image):
        picture = {"bytes": None, "path": as_file(value)}  # as `datasets` names a picture
        return {"type": "image", "image": picture} if field.casefold() == "content" else picture
    if isinstance(value, bytes | bytearray):
        return {BYTES_KEY: base64.b64encode(value).decode()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if "pandas" in sys.modules and (value is sys.modules["pandas"].NA or value is sys.modules["pandas"].NaT):
        return None
    if isinstance(value, date | time | timedelta | np.datetime64):
        return moment_text(value)
    if isinstance(value, Decimal):
        return Number(f"{value:f}") if value.is_finite() else float(value)
    if isinstance(value, np.ndarray) and value.ndim:
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's single values, and tensors
        return _plain(value.tolist(), field)
    raise ValueError(
        f"the field {field!r} holds a value of the type {type(value).__name__}; give text, numbers, lists, dicts, "
        "bytes, paths or PIL images"
    )
