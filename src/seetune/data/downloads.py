"""Media that are not files yet: URLs, data URIs and embedded bytes. They become files in the cache."""

import base64
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from seetune.core.cache import cache_folder, cache_writing, written_since
from seetune.core.errors import BadRow


def _place(key: bytes) -> Path:
    name = hashlib.sha256(key).hexdigest()[:32]
    return cache_folder(f"media/{name[:2]}") / name


def place_of(url: str) -> Path:
    return _place(url.encode())


def store(path: Path, content: bytes, not_before: float = 0, check: Callable[[str], object] | None = None) -> None:
    """Nothing is kept that `check` refuses. It gets the name of the unfinished file."""
    partial = path.with_suffix(f".{os.getpid()}")
    with cache_writing(partial):
        partial.write_bytes(content)
        if check:
            check(str(partial))
        # If another rank was faster, its file stays: a new stamp would make that rank's index stale.
        if written_since(path, not_before):
            partial.unlink()
        else:
            partial.replace(path)


def store_bytes(content: bytes) -> str:
    path = _place(content)
    if not path.exists():
        store(path, content)
    return str(path)


def store_data_uri(uri: str) -> str:
    try:
        return store_bytes(base64.b64decode(uri.partition(";base64,")[2] or "="))
    except ValueError:
        raise BadRow("damaged_media", f"{uri[:40]!r}... is not a whole base64 data URI; encode it again") from None
