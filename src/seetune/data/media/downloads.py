"""Media that are not files yet: URLs, base64 and embedded bytes. They become files in the cache."""

import base64
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from seetune.core.cache import cache_folder, cache_writing, written_since
from seetune.core.errors import BadRow
from seetune.core.files import replacing

_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]{32,}={0,2}")
_FILE_STARTS = ("/9j/", "_9j_", "iVBORw0KGg", "R0lGOD", "UklGR", "SUkqA", "TU0AK", "JVBERi0")
"""JPEG in both alphabets, PNG, GIF, WebP, TIFF in both byte orders, and PDF."""


def _place(key: bytes) -> Path:
    name = hashlib.sha256(key).hexdigest()[:32]
    return cache_folder(f"media/{name[:2]}") / name


def place_of(url: str) -> Path:
    return _place(url.encode())


def store(path: Path, content: bytes, not_before: float = 0, check: Callable[[str], object] | None = None) -> None:
    """Nothing is kept that `check` refuses. It gets the name of the unfinished file."""
    with cache_writing(path), replacing(path) as partial:
        partial.write_bytes(content)
        if check:
            check(str(partial))
        # If another rank was faster, its file stays: a new stamp would make that rank's index stale.
        if written_since(path, not_before):
            partial.unlink()


def store_bytes(content: bytes) -> str:
    path = _place(content)
    if not path.exists():
        store(path, content)
    return str(path)


def is_bare_base64(text: str) -> bool:
    """Its letters may also be a path's, so it must start as a picture does, or be longer than any path in use."""
    return "." not in text and bool(_BASE64.fullmatch(text)) and (len(text) > 1024 or text.startswith(_FILE_STARTS))


def store_base64(text: str) -> str:
    """A data URI, or its content alone."""
    encoded = text.partition(";base64,")[2] if text[:5].lower() == "data:" else text
    try:
        # Writers of the alphabet for URLs often leave the padding out, and too much does no harm.
        return store_bytes(base64.urlsafe_b64decode(f"{encoded}==" if encoded else "A"))
    except ValueError:
        raise BadRow("damaged_media", f"{text[:40]!r}... is not whole base64; encode it again") from None
