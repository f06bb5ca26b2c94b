"""From the way a row names its media to a file on this machine, which is then known by its content."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from seetune.config.schema import MediaSettings
from seetune.core.conversation import Visual
from seetune.core.digests import SMALL_BYTES, file_digest, file_stamp, is_settled, remembered_digest
from seetune.core.errors import BadRow
from seetune.data.downloads import download, store_bytes, store_data_uri
from seetune.data.formats.message import Slot
from seetune.data.images import image_size
from seetune.data.video import probe_video


class Sighting(NamedTuple):
    """What was at a path. The stamp is empty if no file was, and the digest also if it could not be read."""

    stamp: str
    settled: bool
    digest: str


NEVER_CURRENT = {"": Sighting("retry", True, "retry")}
"""No file is like this. A time-out or a failed download may pass, so it must not stay in the index."""


def look_at(path: str) -> Sighting:
    stamp = file_stamp(path)
    if not stamp:
        return Sighting("", True, "")
    settled = is_settled(stamp)
    try:
        return Sighting(stamp, settled, _digest_once(path, stamp) if settled else _digest(path, stamp))
    except OSError:  # decoding it will name the fault
        return Sighting(stamp, False, "")


def _digest(path: str, stamp: str) -> str:
    size = int(stamp.partition(":")[0])
    return file_digest(path) if size <= SMALL_BYTES else remembered_digest(path)


_digest_once = lru_cache(maxsize=2**17)(_digest)


def is_as_seen(path: str, seen: Sighting, read_touched: bool) -> bool:
    """A file with another stamp counts as changed, unless `read_touched` lets its content decide."""
    same_stamp = file_stamp(path) == seen.stamp
    if same_stamp and seen.settled:
        return True
    return (same_stamp or read_touched) and look_at(path).digest == seen.digest


def require_unchanged(source: Visual) -> None:
    """Call it after reading the files, so that a change during the reading is seen too."""
    for file, digest in zip(source.files, source.digests, strict=False):
        if look_at(file).digest != digest:
            raise BadRow("damaged_media", f"{file} has changed since it was first read; put it back or start again")


class MediaFinder:
    """For one row."""

    def __init__(self, roots: Sequence[str], settings: MediaSettings) -> None:
        self._roots, self._settings = roots, settings
        self.looked_at: dict[str, Sighting] = {}
        """Every path tried. The index is stale once one of them differs."""

    def measure(self, slot: Slot) -> Visual:
        try:
            visual = self._measure(slot)
        except BadRow as bad:
            if bad.kind in ("download_failed", "timeout"):
                self.looked_at |= NEVER_CURRENT
            raise
        return replace(visual, digests=tuple(self.looked_at[file].digest for file in visual.files))

    def _measure(self, slot: Slot) -> Visual:
        settings, options = self._settings, slot.options
        limits: dict[str, Any] = {name: int(options[name]) for name in ("max_pixels", "min_pixels") if name in options}
        rate = options.get("fps", settings.video_fps)
        if slot.kind == "image":
            file = self._locate(slot.source)
            return Visual("image", (file,), *image_size(file), captioned=slot.captioned, **limits)
        if isinstance(slot.source, list) and slot.source:
            files = tuple(map(self._locate, slot.source))
            sizes = [image_size(file) for file in files]
            return Visual("video", files, *sizes[0], rate=rate, **limits)
        file = self._locate(slot.source)
        counts = settings.video_minlen, settings.video_maxlen
        width, height, times, rate = probe_video(file, rate, counts, settings.media_timeout)
        return Visual("video", (file,), width, height, times, rate, **limits)

    def _locate(self, source: Any) -> str:
        if isinstance(source, dict):  # as `datasets` stores media, or as OpenAI names them
            source = source.get("bytes") or source.get("path") or source.get("url")
        if isinstance(source, bytes):
            return self._first_found([store_bytes(source)], "its bytes")
        if not isinstance(source, str) or not source.strip():
            raise BadRow("invalid_media", f"media must be a path, a URL or bytes, not {source!r:.60}")
        text = source.strip()
        scheme = text[:6].partition(":")[0].lower() if ":" in text[:6] else ""
        if scheme in ("http", "https"):
            return self._first_found([download(text, self._settings.media_timeout)], text)
        if scheme == "data":
            return self._first_found([store_data_uri(text)], text)
        # Lists made on Windows have backslashes.
        names = [text[7:], unquote(text[7:])] if scheme == "file" else [source, text.replace("\\", "/")]
        return self._first_found([os.path.join(root, name) for name in names for root in self._roots], text)  # noqa: PTH118

    def _first_found(self, candidates: list[str], written: str) -> str:
        for path in candidates:
            if path not in self.looked_at:
                self.looked_at[path] = look_at(path)
            if self.looked_at[path].stamp:
                return path
        tried = ", ".join(dict.fromkeys(map(os.path.normpath, candidates)))
        raise BadRow(
            "missing_media", f"{written!r:.200} was not found (tried {tried!r:.600}); fix the path or set media_dir"
        )
