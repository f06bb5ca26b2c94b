"""From the way a row names its media to a file on this machine, which is then known by its content."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from seetune.config.schema import MediaSettings
from seetune.core.cache import written_since
from seetune.core.conversation import Visual, Warn
from seetune.core.digests import SMALL_BYTES, file_digest, file_stamp, is_settled, remembered_digest
from seetune.core.errors import BadRow
from seetune.data.addresses import ANY_HOST, without_secrets
from seetune.data.downloads import place_of, store, store_bytes, store_data_uri
from seetune.data.fetching import fetch
from seetune.data.formats.message import Slot, as_text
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


@lru_cache(maxsize=2**13)
def _measure_once(measure: Callable[..., Any], file: str, digest: str, *options: Any) -> Any:
    """Many rows may ask about one video, and finding its frames' times reads all of it."""
    return measure(file, *options)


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


@contextmanager
def named_by_url(files: Sequence[str], urls: Sequence[str]) -> Iterator[None]:
    """A copy's name in the cache tells the user nothing."""
    try:
        yield
    except BadRow as bad:
        for file, url in zip(files, urls, strict=False):
            if url and file in bad.message:
                raise BadRow(bad.kind, bad.message.replace(file, url)) from None
        raise


class MediaFinder:
    """For one row. It fetches a URL again if the copy is older than the time `not_before`."""

    def __init__(self, roots: Sequence[str], settings: MediaSettings, warn: Warn, not_before: float = 0) -> None:
        self._roots, self._settings, self._warn, self._not_before = roots, settings, warn, not_before
        self._urls: dict[str, str] = {}
        self.looked_at: dict[str, Sighting] = {}
        """Every path tried. The index is stale once one of them differs."""

    def measure(self, slot: Slot) -> list[Visual]:
        settings, options = self._settings, slot.options
        limits: dict[str, Any] = {name: int(options[name]) for name in ("max_pixels", "min_pixels") if name in options}
        rate = options.get("fps", settings.video_fps)
        if slot.kind == "image":
            file, (width, height) = self._measured(slot.source, image_size)
            visual = Visual("image", (file,), width, height, captioned=slot.captioned, **limits)
        elif isinstance(slot.source, list) and slot.source:
            files, sizes = zip(*(self._measured(frame, image_size) for frame in slot.source), strict=True)
            visual = Visual("video", files, sizes[0][0], sizes[0][1], rate=rate, **limits)
        else:
            counts = settings.video_minlen, settings.video_maxlen
            file, measures = self._measured(slot.source, probe_video, rate, counts, settings.media_timeout)
            visual = Visual("video", (file,), *measures, **limits)
        urls = tuple(self._urls.get(file, "") for file in visual.files) if self._urls else ()
        return [replace(visual, digests=tuple(self.looked_at[file].digest for file in visual.files), urls=urls)]

    def _measured(self, source: Any, measure: Callable[..., Any], *options: Any) -> tuple[str, Any]:
        file = self._locate(source, lambda download: measure(download, *options))
        try:
            with named_by_url([file], [self._urls.get(file, "")]):
                return file, _measure_once(measure, file, self.looked_at[file].digest, *options)
        except BadRow as bad:
            if bad.kind == "timeout":
                self.looked_at |= NEVER_CURRENT
            raise

    def _locate(self, source: Any, check: Callable[[str], object]) -> str:
        if isinstance(source, dict):  # as `datasets` stores media, or as OpenAI names them
            source = source.get("bytes") or source.get("path") or source.get("url")
        if isinstance(source, bytes):
            return self._in_cache(store_bytes(source))
        if not isinstance(source, str) or not source.strip():
            raise BadRow("invalid_media", f"media must be a path, a URL or bytes, not {source!r:.60}")
        text = source.strip()
        scheme = text[:6].partition(":")[0].lower() if ":" in text[:6] else ""
        if scheme in ("http", "https"):
            file = self._in_cache(self._download(as_text(text), check))
            self._urls[file] = without_secrets(text)[:200]
            return file
        if scheme == "data":
            return self._in_cache(store_data_uri(text))
        # Lists made on Windows have backslashes.
        names = [text[7:], unquote(text[7:])] if scheme == "file" else [source, text.replace("\\", "/")]
        return self._first_found([os.path.join(root, name) for name in names for root in self._roots], text)  # noqa: PTH118

    def _download(self, url: str, check: Callable[[str], object]) -> str:
        """A URL is fetched once, and later runs use the copy. An error page that comes as a success is not kept."""
        path, settings = place_of(url), self._settings

        def checked(file: str) -> None:
            with named_by_url([file], [without_secrets(url)[:200]]):
                check(file)

        try:
            if not written_since(path, self._not_before):
                store(path, fetch(url, settings.media_timeout, settings.allow_media_hosts), self._not_before, checked)
        except BadRow as bad:
            if not path.exists():
                self.looked_at |= NEVER_CURRENT
                raise
            self._warn("old_copy", f"an earlier download is used, since {bad}")
        return str(path)

    def _in_cache(self, path: str) -> str:
        """Nobody edits our own files, so their stamps hold at once. Else every later start would read them."""
        self.looked_at[path] = look_at(path)._replace(settled=True)
        return path

    def _first_found(self, candidates: list[str], written: str) -> str:
        for path in candidates:
            if path not in self.looked_at:
                self.looked_at[path] = look_at(path)
            if self.looked_at[path].stamp:
                return path
        if "?" in written or ("://" in written and without_secrets(written) != written):  # of another scheme, or none
            self.looked_at = dict(NEVER_CURRENT)  # the paths would put its secrets in the index
            raise BadRow("missing_media", f"{without_secrets(written)!r:.200}... is neither a file nor an http(s) URL")
        tried = ", ".join(dict.fromkeys(map(os.path.normpath, candidates)))
        raise BadRow(
            "missing_media", f"{written!r:.200} was not found (tried {tried!r:.600}); fix the path or set media_dir"
        )


class PromptFinder(MediaFinder):
    """What the user types is no row. It may name any host, and a URL means what is there now."""

    def _download(self, url: str, check: Callable[[str], object]) -> str:
        return store_bytes(fetch(url, self._settings.media_timeout, [ANY_HOST]))
