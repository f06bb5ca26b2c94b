"""Media that are not files yet: URLs, base64, embedded bytes and PIL images. They become files in the cache."""

import base64
import hashlib
import io
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, ImageOps

from seetune.core.cache import cache_folder, cache_writing, written_since
from seetune.core.errors import BadRow
from seetune.core.files import replacing

_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]{32,}={0,2}")
_FILE_STARTS = ("/9j/", "_9j_", "iVBORw0KGg", "R0lGOD", "UklGR", "SUkqA", "TU0AK", "JVBERi0")
"""JPEG in both alphabets, PNG, GIF, WebP, TIFF in both byte orders, and PDF."""
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_STORED_AS = {"RGBa": "RGBA", "La": "LA", "PA": "RGBA", "RGBX": "RGB", "HSV": "RGB", "YCbCr": "RGB"}
"""Modes that no file keeps exactly, with what they would be converted to anyway."""


def place_of(key: bytes) -> Path:
    name = hashlib.sha256(key).hexdigest()[:32]
    return cache_folder(f"media/{name[:2]}") / name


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
    path = place_of(content)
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


def as_file(image: Image.Image) -> str:
    """Returns a file with the same pixels, upright by the EXIF tag. Of several frames, it has the current one."""
    try:
        upright = ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, AssertionError, AttributeError) as error:
        cause = str(error) or "its file is closed"
        raise ValueError(f"a PIL image cannot be read ({cause}); call its load() while its file is open") from None
    if upright.mode == "I;16N":  # Pillow neither saves nor converts it
        upright = Image.fromarray(np.asarray(upright))
    elif upright.mode in _STORED_AS:
        upright = upright.convert(_STORED_AS[upright.mode])
    upright.info = {name: upright.info[name] for name in ("transparency", "icc_profile") if name in upright.info}
    palette = upright.getpalette("RGBA")
    digest = xxhash.xxh3_128(repr((upright.mode, upright.size, palette, upright.info)).encode())
    digest.update(upright.tobytes())
    name, kind = digest.hexdigest(), "png" if upright.mode in _PNG_MODES else "tiff"
    path = cache_folder(f"rows/pictures/{name[:2]}") / f"{name}.{kind}"
    if not path.exists():
        upright.save(content := io.BytesIO(), kind, compress_level=1)
        store(path, content.getvalue())
    return str(path)
