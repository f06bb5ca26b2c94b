"""Where one data set lies and how its rows are laid out."""

from pathlib import PurePath

from pydantic import BaseModel, ConfigDict

TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")
DATA_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".arrow")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
KEPT_ROWS = ".rows"
"""The suffix of the copy of rows that were given in Python."""
IN_MEMORY = "in-memory-"
"""How the name of such a copy starts."""


def file_type(name: str) -> tuple[str, str]:
    """The suffix that tells the format, and that of a compression. Both are empty if it is no data file."""
    path = PurePath(name.lower())
    if path.suffix in COMPRESSIONS and (inner := PurePath(path.stem).suffix) in TEXT_SUFFIXES:
        return inner, path.suffix
    return path.suffix if path.suffix in (*DATA_SUFFIXES, KEPT_ROWS) else "", ""


class HubSource(BaseModel):
    model_config = ConfigDict(frozen=True)

    repository: str
    on_modelscope: bool = False
    subset: str | None = None
    split: str = "train"
    folder: str | None = None


class DatasetSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    files: tuple[str, ...]
    """For a hub set, one name that stands for it in messages."""
    hub: HubSource | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    """Of a workbook."""
    folder_splits: bool = True
    first_rows: int | None = None
    """The set ends after so many rows of its files."""
    media_roots: tuple[str, ...]
    """Tried in order for a relative media path."""
    registered: bool = False
    """Whether it comes from dataset_info.json. A plain path also looks for media beside each file, first."""
    columns: dict[str, str] = {}
    tags: dict[str, str] = {}
    num_samples: int | None = None
    share: float = 1
    """Of the rows, drawn at random."""
