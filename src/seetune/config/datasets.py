"""Where one data set lies and how its rows are laid out."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, WithJsonSchema

from seetune.config.stages.base import STAGE_COLUMNS
from seetune.config.values import Word, as_word, parsed
from seetune.core.task import ClassList

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
TEXT_SUFFIXES = (".json", *JSON_LINES_SUFFIXES, *CSV_SUFFIXES)
DATA_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".arrow")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
KEPT_ROWS = ".rows"
"""The suffix of the copy of rows that were given in Python."""
IN_MEMORY = "in-memory-"
"""How the name of such a copy starts."""
COLUMNS = (
    *("prompt", "query", "response", "history", "messages", "system", "tools", "images", "videos", "audios"),
    *("objects", "options", "answer_index", "answer_number", *STAGE_COLUMNS),
)


def _field_names(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _columns(value: Any) -> Any:
    value = parsed(value)
    if not isinstance(value, dict):
        raise ValueError("write each column with its field, as in {prompt: q, response: a}")
    value = {"response" if as_word(column) == "solution" else column: field for column, field in value.items()}
    for column, field in value.items():
        if as_word(column) not in COLUMNS and as_word(field) in COLUMNS:
            raise ValueError(f"the column comes first and then its field, as in {{{field}: {column}}}")
    return {column: field for column, field in value.items() if field}  # null is unset, as in dataset_info.json


Column: TypeAlias = Literal[COLUMNS]  # type: ignore[valid-type]
FieldNames = Annotated[str, BeforeValidator(_field_names), WithJsonSchema({"type": ["string", "array"]})]
"""The field of a row that holds a column. Some columns may have several, with commas between."""
Columns = Annotated[dict[Annotated[Column, Word], FieldNames], BeforeValidator(_columns)]


def file_type(name: str) -> tuple[str, str]:
    """Returns the suffix that tells the format, and that of a compression. Both are empty if it is no data file."""
    path = PurePath(name.lower())
    inner = PurePath(path.stem).suffix
    if path.suffix in COMPRESSIONS and inner in TEXT_SUFFIXES:
        return inner, path.suffix
    if path.suffix in (*DATA_SUFFIXES, KEPT_ROWS):
        return path.suffix, ""
    return "", ""


class HubSource(BaseModel):
    """The place of a data set on a hub."""

    model_config = ConfigDict(frozen=True)

    repository: str
    on_modelscope: bool = False
    subset: str | None = None
    split: str = "train"
    folder: str | None = None


LabelFormat: TypeAlias = Literal[
    "Pascal VOC",
    "COCO",
    "YOLO",
    "LabelMe",
    "Label Studio",
    "class folders",
    "imagefolder",
    "caption pairs",
    "WebDataset",
]


class LabelSet(BaseModel):
    """Labelled pictures with all their splits, in the format of a labelling tool."""

    model_config = ConfigDict(frozen=True)

    format: LabelFormat
    folder: str
    parts: tuple[str, ...]
    """The files and folders of every split. The set's classes are taken from all of them."""
    names: dict[int, str] = {}
    """The name of each class, in formats that give classes as numbers."""
    classes: ClassList | None = None
    """Those of its question, once the run's sets have been read."""
    by_lists: bool = False
    """Whether each part is a text file that lists some of the folder's pictures by name."""
    held_out: tuple[str, ...] = ()
    """The lists whose pictures are taken out of trainval.txt, where that stands in for train.txt."""
    has_poses: bool = False
    """Whether the numbers after a YOLO box are key points."""
    left_out: tuple[str, ...] = ()
    """The fields that `ignore_columns` names, which are no labels."""


class DatasetSpec(BaseModel):
    """A data set that has been found: its files, how they are read and how many of its rows are used."""

    model_config = ConfigDict(frozen=True)

    name: str
    files: tuple[str, ...]
    """For a hub set, one name that stands for it in messages. With `labels`, some may be folders."""
    labels: LabelSet | None = None
    hub: HubSource | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    """The sheet of a workbook."""
    folder_splits: bool = True
    first_rows: int | None = None
    """The set ends after so many rows of its files."""
    media_roots: tuple[str, ...]
    """The folders that are tried in order for a relative media path."""
    registered: bool = False
    """Whether it comes from dataset_info.json. A plain path also looks for media beside each file, first."""
    columns: dict[str, str] = {}
    tags: dict[str, str] = {}
    num_samples: int | None = None
    share: float = 1
    """The share of the rows that is drawn at random."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The files and folders that are read for it, but for its media."""
        return (*self.files, self.labels.folder, *self.labels.parts) if self.labels else self.files
