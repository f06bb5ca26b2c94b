"""The pictures and videos that a row lists beside its text."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from seetune.core.conversation import MediaKind, Warn
from seetune.core.errors import BadRow
from seetune.data.formats.columns import MEDIA_NAME, NUMBERED_IMAGE, Row
from seetune.data.formats.media_names import is_url, medium_of, unwrapped
from seetune.data.formats.message import Message, Slot, as_list, unquoted
from seetune.data.formats.parts import read_slot
from seetune.data.formats.placeholders import place_inline_media, place_media, placeholder_tags

STILL_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


def place_all_media(
    row: Row, messages: list[Message], prefix: str, count_pages: Callable[[Any], int], warn: Warn
) -> None:
    place_inline_media(messages, row.has("images"))
    in_parts = any(isinstance(part, Slot) and part.source is not None for one in messages for part in one.parts)
    for kind, tag in placeholder_tags().items():
        column = f"{prefix}{kind}s" if prefix and row.has(f"{prefix}{kind}s") else f"{kind}s"
        paths = row.paths(column) if column in row.mapped else row.paths(column)[:1]
        if not (paths or column in row.mapped or in_parts or row.has("images") or row.has("videos")):
            paths = _by_other_names(row, kind)
        if paths and row.spec.registered and row.spec.columns and column == f"{kind}s" and column not in row.mapped:
            warn(
                "unmapped_media", f"the field '{paths[0]}' is used although the entry's columns do not list it; add it"
            )
        listed = [slot for path in paths for slot in _slots(row, path, kind, column)]
        try:
            unplaced = place_media(messages, kind, tag, listed, warn, _numbers(paths))
        except BadRow:  # each page of a file may have a tag of its own
            pages = [
                replace(slot, page=n) for slot in listed if kind == "image" for n in range(count_pages(slot.source))
            ]
            if len(pages) <= len(listed):
                raise
            unplaced = place_media(messages, kind, tag, pages, warn)
        row.ledger.passed_over += [(row.written(paths[0]), slot.source) for slot in unplaced]


def _numbers(paths: list[str]) -> list[int]:
    """Of fields such as `image_2`."""
    return [int(match[1]) for path in paths if (match := NUMBERED_IMAGE.fullmatch(path.casefold()))]


def _slots(row: Row, path: str, kind: MediaKind, column: str) -> list[Slot]:
    value = row.take(path, column)
    # A file's name may begin with a bracket too.
    sources = [value] if isinstance(value, str) and medium_of(value) else as_list(value, column)
    if kind == "video" and sources and all(str(item).lower().endswith(STILL_SUFFIXES) for item in sources):
        return [Slot(kind, sources)]
    return [read_slot(kind, source, row.place(column, path)) for source in sources]


@lru_cache(maxsize=256)
def _candidates(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    numbers = {name: int(match[1]) for name in names if (match := NUMBERED_IMAGE.fullmatch(name.casefold()))}
    return sorted(numbers, key=numbers.__getitem__), [name for name in names if MEDIA_NAME.fullmatch(name.casefold())]


def _by_other_names(row: Row, kind: MediaKind) -> list[str]:
    """Such as `image_path` or `file_name`. The name alone is too weak a sign, so the value must agree."""
    numbered, named = _candidates(tuple(row.fields.values))
    numbered, named = ([name for name in names if _kind_in(row, name) == kind] for names in (numbered, named))
    # A copy on this machine comes before its address.
    return numbered or sorted(named, key=lambda name: is_url(row.peek(name)))[:1]


def _kind_in(row: Row, name: str) -> str | None:
    if not row.is_free(name):
        return None
    value: Any = unquoted(row.peek(name), name, strict=False)
    first = unwrapped(value[0] if isinstance(value, list) and value else value)
    medium, name = medium_of(first), name.casefold()
    if name.startswith("file"):
        return medium
    if medium or is_url(first) or (isinstance(first, str) and "path" in name):
        return "video" if name.startswith("video") else "image"
    return None
