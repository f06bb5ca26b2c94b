"""Media that are not files yet: URLs, data URIs and embedded bytes. They become files in the cache."""

import base64
import hashlib
import http.client
import os
import time
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from seetune.core.cache import cache_folder, cache_writing
from seetune.core.errors import BadRow

MAX_DOWNLOAD_BYTES = 512 * 2**20
_PIECE = 2**20


def _place(key: bytes) -> Path:
    name = hashlib.sha256(key).hexdigest()[:32]
    return cache_folder(f"media/{name[:2]}") / name


def _store(path: Path, content: bytes | bytearray) -> str:
    partial = path.with_suffix(f".{os.getpid()}")
    with cache_writing(partial):
        partial.write_bytes(content)
        # If another rank was faster, its file stays: a new stamp would make that rank's index stale.
        if path.exists():
            partial.unlink()
        else:
            partial.replace(path)
    return str(path)


def store_bytes(content: bytes) -> str:
    path = _place(content)
    return str(path) if path.exists() else _store(path, content)


def store_data_uri(uri: str) -> str:
    try:
        return store_bytes(base64.b64decode(uri.partition(";base64,")[2] or "="))
    except ValueError:
        raise BadRow("damaged_media", f"'{uri:.40}...' is not a whole base64 data URI; encode the file again") from None


class _WebRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        return super().redirect_request(*arguments) if urlsplit(arguments[-1]).scheme in ("http", "https") else None


def download(url: str, timeout: float) -> str:
    """A URL is fetched once. Later runs use the copy."""
    path = _place(url.encode())
    if path.exists():
        return str(path)
    deadline, content = time.monotonic() + timeout, bytearray()
    too_large = BadRow("limit", f"{url:.200} is above the limit of {MAX_DOWNLOAD_BYTES >> 20} MB; download it yourself")
    try:
        request = urllib.request.Request(quote(url, safe="%/:?#[]@!$&'()*+,;=~"), headers={"User-Agent": "seetune"})
        with urllib.request.build_opener(_WebRedirects).open(request, timeout=timeout) as response:
            if (response.length or 0) > MAX_DOWNLOAD_BYTES:
                raise too_large
            while piece := response.read1(_PIECE):
                content += piece
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise too_large
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes longer than media_timeout, {timeout:g} s")
            if response.length:
                raise ConnectionError("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadRow("download_failed", f"{url:.200} cannot be fetched ({error}); fix the URL or use a file") from None
    return _store(path, content)
