"""A prompt's row as reward functions get it: plain values, with files in the place of embedded media."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import xxhash

from seetune.core.conversation import Written
from seetune.core.errors import BadRow
from seetune.data.formats.columns import Row
from seetune.data.formats.fields import plain_path
from seetune.data.formats.media_names import unwrapped
from seetune.data.formats.prompt_rows import Asked
from seetune.data.media.finder import File, MediaFinder

LONGEST_BYTES = 1024
"""More bytes than these are kept as a file, even if the model is not shown them."""


def written_row(row: Row, asked: Asked, finder: MediaFinder, lists_prompt: bool) -> Written:
    """Call it once the row's media are measured. With `lists_prompt`, its field `prompt` holds the messages."""
    fed = {source for source in row.ledger.media if isinstance(source, str | bytes)}
    not_shown = {*map(plain_path, (*row.fields.unread, *row.ledger.read_as("solution"))), "solution"}

    def file_of(value: Any, path: str) -> File | None:
        # An id or a solution that repeats a picture's name stays as it is.
        is_medium = plain_path(path).partition(".")[0] not in not_shown or plain_path(path) in row.ledger.mapped
        is_wrapped = isinstance(value, dict) and value.keys() in ({"bytes", "path"}, {"bytes"})
        source = unwrapped(value) if is_wrapped else value
        if isinstance(source, str | bytes) and ((is_medium and source in fed) or _is_embedded(source, is_wrapped)):
            with suppress(BadRow):  # a folder of frames keeps its name
                return finder.find(source, lambda _: None)
        return None

    def plain(value: Any, path: str, named: Callable[[File], str]) -> Any:
        if file := file_of(value, path):
            return named(file)
        if isinstance(value, dict):
            paths = {name: f"{path}.{name}" if path else str(name) for name in value}
            kept = [name for name in value if plain_path(paths[name]) not in row.ledger.left_out]
            return {name: plain(value[name], paths[name], named) for name in kept}
        if isinstance(value, list | tuple):
            return [plain(item, path, named) for item in value]
        if isinstance(value, float):  # not one that remembers its spelling
            return float(value)
        return value if value is None or isinstance(value, int | bytes) else str(value)

    record = {str(name).strip(): value for name, value in row.fields.record.items()}
    # By their content, files are the same on a machine that keeps them elsewhere.
    by_content = json.dumps(_sorted(plain(record, "", lambda file: file.digest)), default=bytes.hex)
    fields = plain(record, "", lambda file: file.path)
    own = fields.get("prompt") if lists_prompt else None
    prompt = own if isinstance(own, list) else asked.prompt
    solution = plain(asked.solution, "solution", lambda file: file.path)
    return Written(fields, prompt, solution, xxhash.xxh3_64_intdigest(by_content.encode()))


def _is_embedded(source: str | bytes, is_wrapped: bool) -> bool:
    if isinstance(source, bytes):
        return is_wrapped or len(source) > LONGEST_BYTES
    # A PIL image has become a file of the cache already.
    return PurePath(source).is_absolute() if is_wrapped else source.startswith(("data:image/", "data:video/"))


def _sorted(value: Any) -> Any:
    """Neither the order of a row's fields counts, nor the nulls that a table adds for other rows' fields."""
    if isinstance(value, dict):
        return {str(name): _sorted(value[name]) for name in sorted(value, key=str) if value[name] is not None}
    return list(map(_sorted, value)) if isinstance(value, list) else value
