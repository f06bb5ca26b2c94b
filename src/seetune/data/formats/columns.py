"""Which field of a row holds which column."""

import re
from functools import lru_cache
from typing import Any

from seetune.config.datasets import DatasetSpec
from seetune.data.formats.fields import LEFT_OUT, SEEN, Fields, Ledger, Place, keys_of, names_in, plain_path, values_at
from seetune.data.formats.message import is_blank, unquoted

FIELDS = {
    "messages": ("conversations", "messages", "conversation"),
    "exchanges": ("texts",),
    "prompt": ("instruction", "prompt", "question"),
    "query": ("input", "query"),
    "response": ("output", "response", "completion", "answer"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "audios": ("audios", "audio"),
    "objects": ("objects",),
    "options": ("options", "choices"),
    "chosen": ("chosen", "chosen_messages", "chosen_response"),
    "rejected": ("rejected", "rejected_messages", "rejected_response"),
    "rejected_images": ("rejected_images",),
    "rejected_videos": ("rejected_videos",),
    "kto_tag": ("kto_tag",),
}
"""The usual field names of each column."""
SECOND_NAMES = {
    "prompt": ("problem", "prefix"),
    "response": ("answers", "solution", "suffix", "caption", "captions", "label"),
}
"""Rows use these for other things too, so they count only in a row without any of the column's usual names."""
MEDIA_NAME = re.compile(r"((image|img|picture|photo|video)s?|file)[_ -]?((path|url|name|file|filename)s?)?")
NUMBERED_IMAGE = re.compile(r"(?:image|img)[_ ]?(\d{1,4})")
USUAL_NAMES = {name for table in (FIELDS, SECOND_NAMES) for names in table.values() for name in names}
_COLUMN_OF = {name: column for column, names in FIELDS.items() for name in names}
OTHER_HEADERS = {"text", "image_path", "image_url", "image_name", "img", "file_name", "filename", "video_path"}


def known_fields(spec: DatasetSpec) -> set[str]:
    """Those that mark a line of a table as its header."""
    paths = {plain_path(path) for names in spec.columns.values() for path in (names, *names_in(names))}
    return USUAL_NAMES | OTHER_HEADERS | paths | {path.partition(".")[0] for path in paths}


@lru_cache(maxsize=256)
def _usual(names: tuple[str, ...], taken: tuple[str, ...]) -> dict[str, list[str]]:
    """The rows of a set mostly have the same names, so this is worked out once for them."""
    free = {name.casefold() for name in names} - {name.casefold() for name in taken}
    columns = {_COLUMN_OF[name] for name in free if name in _COLUMN_OF}
    return {column: [name for name in FIELDS[column] if name in free] for column in columns}


class Row:
    """A record, read by column. A field counts as read once its value has been asked for."""

    def __init__(self, record: Any, spec: DatasetSpec, ledger: Ledger) -> None:
        self.spec, self.ledger = spec, ledger
        self.fields = Fields(_unwrapped(unquoted(record, "a row")), "a row", Place(ledger))
        self._nested: dict[str, Any] = {}
        self.mapped = {column: self.locate(names) for column, names in spec.columns.items()}
        """The paths of the filled fields, for each column that `columns` names."""
        self._taken = tuple(path for paths in self.mapped.values() for path in paths)
        self._paths = _usual(tuple(self.fields.values), self._taken) | self.mapped

    def locate(self, names: str) -> list[str]:
        """The paths of the filled fields among those that a setting names."""
        if names in self.fields.values:
            self.ledger.note(names, SEEN)
            return [names]
        paths = []
        is_one_name = self.fields.declares(plain_path(names))
        for path in [names.strip()] if is_one_name else names_in(names):
            found = list(values_at(self.fields.record, path))
            filled = [value for value in found if not is_blank(value)]
            if found:
                self.ledger.note(path, LEFT_OUT if plain_path(path) in self.ledger.left_out else SEEN)
            if not filled or plain_path(path) in self.ledger.left_out:
                continue
            if (written := self.fields.find(path)) is None:
                self._nested[path] = filled[0] if len(filled) == 1 else filled
                self.ledger.mapped.add(plain_path(path))
            paths.append(written or path)
        return paths

    def paths(self, column: str) -> list[str]:
        """Of the filled fields that may hold it, the best first."""
        if column in self._paths:
            return self._paths[column]
        if column not in SECOND_NAMES or self.fields.declares(*FIELDS[column]):
            return []
        names = [name for name in SECOND_NAMES[column] if self.is_free(name)]
        if self.fields.declares("question"):  # a caption describes the picture, and does not answer that
            names = [name for name in names if name not in ("caption", "captions")]
        return names[:1]

    def is_free(self, name: str) -> bool:
        """Filled, and not mapped to a column."""
        written = self.fields.find(name)
        return written is not None and written not in self._taken

    def reserve(self, names: list[str]) -> None:
        """Keeps those fields from being taken for a column by their names."""
        self._taken += tuple(names)

    def has(self, column: str) -> bool:
        return bool(self.paths(column))

    def peek(self, path: str) -> Any:
        return self._nested[path] if path in self._nested else self.fields.values[self.written(path)]

    def written(self, path: str) -> str:
        return self.fields.find(path) or path

    def take(self, path: str, column: str) -> Any:
        if path not in self._nested:
            return self.fields.take(path, column=column)
        self.ledger.note(path, column)
        return self._nested[path]

    def __getitem__(self, column: str) -> Any:
        paths = self.paths(column)
        return self.take(paths[0], column) if paths else None

    def place(self, column: str, path: str | None = None) -> Place:
        return Place(self.ledger, self.written(path or next(iter(self.paths(column)), "")), column)

    def listing(self) -> str:
        return f"{list(self.fields.values)!r:.200}"


def _unwrapped(record: Any) -> Any:
    """RLHF-V keeps its question and answers as JSON, in the field `text`."""
    text = record.get("text") if isinstance(record, dict) else None
    if text is None or "chosen" not in keys_of(inner := unquoted(text, "text", strict=False)):
        return record
    return {name: value for name, value in record.items() if name != "text"} | inner
