"""From the way a row names its media to a file on this machine, which is then known by its content."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple
from urllib.parse import unquote

from seetune.config.schema import MediaSettings
from seetune.core.cache import written_since
from seetune.core.conversation import Visual, Warn
from seetune.core.digests import SMALL_BYTES, digest_of, file_digest, file_stamp, is_settled, remembered_digest
from seetune.core.errors import BadRow
from seetune.core.findings import counted
from seetune.core.folders import may_read, readable_folders
from seetune.core.urls import without_secrets
from seetune.data.formats.media_names import unwrapped
from seetune.data.formats.message import as_text
from seetune.data.media.addresses import ANY_HOST
from seetune.data.media.downloads import is_bare_base64, place_of, store, store_base64, store_bytes
from seetune.data.media.fetching import fetch

MAX_FRAMES = 10_000
_FRAME_TYPES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm")


class File(NamedTuple):
    """A media file on this machine."""

    path: str
    digest: str
    url: str
    """Without its secrets, or empty."""

    @property
    def name(self) -> str:
        return self.url or self.path


class Sighting(NamedTuple):
    """What was found at a path. The stamp is empty if no file was there, and the digest if it could not be read."""

    stamp: str
    settled: bool
    digest: str


NEVER_CURRENT = {"": Sighting("retry", True, "retry")}
"""No file is like this. A time-out or a failed download may pass, so it must not stay in the index."""
OUTSIDE = "outside_media"
"""The kind of problem of a row whose media lie outside the local page's folders."""
_NOT_LOOKED_AT = Sighting("outside", True, "outside")
"""No file is like this either, so a command that may look there builds the index anew."""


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


def frame_names(folder: str) -> list[str] | None:
    """In natural order, with frame2 before frame10. None if there is no such folder."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (OSError, ValueError):
        return None
    # macOS leaves hidden twins such as ._1.jpg on other file systems.
    return sorted((name for name in names if name.lower().endswith(_FRAME_TYPES) and name[0] != "."), key=_natural)


def _natural(name: str) -> tuple[list[str | int], str]:
    pieces = re.split("([0-9]+)", name.rpartition(".")[0].casefold())
    return [int(piece) if number % 2 else piece for number, piece in enumerate(pieces)], name


def _folder_stamp(names: list[str] | None) -> str:
    return "" if names is None else digest_of(names)


def is_as_seen(path: str, seen: Sighting, read_touched: bool) -> bool:
    """A file with another stamp counts as changed, unless `read_touched` lets its content decide."""
    if path.endswith("/"):
        return _folder_stamp(frame_names(path)) == seen.stamp
    same_stamp = file_stamp(path) == seen.stamp
    if same_stamp and seen.settled:
        return True
    return (same_stamp or read_touched) and look_at(path).digest == seen.digest


def is_as_seen_inside(path: str, seen: Sighting, read_touched: bool) -> bool:
    """For a process of the local page, which takes no other's word for a file outside."""
    return is_as_seen(path, seen, read_touched) if may_read(path) else seen == _NOT_LOOKED_AT


def require_unchanged(source: Visual) -> None:
    """Call it after reading the files, so that a change during the reading is seen too."""
    for file, digest in dict(zip(source.files, source.digests, strict=False)).items():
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


def _scheme(text: str) -> str:
    return text[:6].partition(":")[0].lower() if ":" in text[:6] else ""


def _is_path(source: Any) -> bool:
    text = source.strip() if isinstance(source, str) else ""
    return bool(text) and _scheme(text) not in ("http", "https", "data") and not is_bare_base64(text)


def _may_hold_secrets(written: str) -> bool:
    """A URL of another scheme, or of none."""
    return "?" in written or ("://" in written and without_secrets(written) != written)


class MediaFinder:
    """The finder of one row's media. It fetches a URL again if the copy is older than the time `not_before`."""

    _fix_for_missing = "fix the path or set media_dir"

    def __init__(self, roots: Sequence[str], settings: MediaSettings, warn: Warn, not_before: float = 0) -> None:
        self._roots, self.settings, self.warn, self._not_before = roots, settings, warn, not_before
        self._urls: dict[str, str] = {}
        self.looked_at: dict[str, Sighting] = {}
        """Every path tried, a folder's with a slash at its end. The index is stale once one of them differs."""

    def find(self, source: Any, check: Callable[[str], object]) -> File:
        """Returns the file of a path, a URL or bytes. A download is kept only if `check` accepts it."""
        path = self._locate(source, check)
        return File(path, self.looked_at[path].digest, self._urls.get(path, ""))

    def read(self, measure: Callable[..., Any], file: File, *options: Any) -> Any:
        """Returns what `measure` says of the file, and remembers it."""
        try:
            with named_by_url([file.path], [file.url]):
                return _measure_once(measure, file.path, file.digest, *options)
        except BadRow as bad:
            if bad.kind == "timeout":
                self.looked_at |= NEVER_CURRENT
            raise

    def frames_in_folder(self, source: Any) -> list[str]:
        """Returns the pictures in the source, or nothing if it is no folder."""
        source = unwrapped(source)
        if not _is_path(source) or _may_hold_secrets(source):
            return []
        for path in self._candidates(source):
            if self._is_outside(path):
                continue
            if file_stamp(path):
                break
            folder = f"{path.rstrip('/')}/"
            names = frame_names(folder)
            self.looked_at[folder] = Sighting(_folder_stamp(names), True, "")
            if names is not None:
                if not 0 < len(names) <= MAX_FRAMES:
                    found = counted(len(names), "picture")
                    raise BadRow("invalid_media", f"{path} holds {found}; a folder of frames needs 1 to {MAX_FRAMES:,}")
                return [os.path.abspath(folder + name) for name in names]  # noqa: PTH100
        return []

    def _locate(self, source: Any, check: Callable[[str], object]) -> str:
        source = unwrapped(source)
        if isinstance(source, bytes):
            return self._in_cache(store_bytes(source))
        if not isinstance(source, str) or not source.strip():
            raise BadRow("invalid_media", f"media must be a path, a URL or bytes, not {source!r:.60}")
        text = source.strip()
        if _is_path(text):
            return self._first_found(self._candidates(source), text)
        if _scheme(text) in ("http", "https"):
            file = self._in_cache(self._download(as_text(text), check))
            self._urls[file] = without_secrets(text)[:200]
            return file
        return self._in_cache(store_base64(text))

    def _candidates(self, source: str) -> list[str]:
        text = source.strip()
        # Lists made on Windows have backslashes.
        names = [text[7:], unquote(text[7:])] if _scheme(text) == "file" else [source, text.replace("\\", "/")]
        return [os.path.join(root, name) for name in dict.fromkeys(names) for root in self._roots]  # noqa: PTH118

    def _download(self, url: str, check: Callable[[str], object]) -> str:
        """A URL is fetched once, and later runs use the copy. An error page that comes as a success is not kept."""
        path, settings = place_of(url.encode()), self.settings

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
            self.warn("old_copy", f"an earlier download is used, since {bad}")
        return str(path)

    def _in_cache(self, path: str) -> str:
        """Nobody edits our own files, so their stamps hold at once. Else every later start would read them."""
        self.looked_at[path] = look_at(path)._replace(settled=True)
        return path

    def _is_outside(self, path: str) -> bool:
        if not may_read(path):
            self.looked_at[path] = _NOT_LOOKED_AT
        return self.looked_at.get(path) is _NOT_LOOKED_AT

    def _first_found(self, candidates: list[str], written: str) -> str:
        for path in filterfalse(self._is_outside, candidates):
            if path not in self.looked_at:
                self.looked_at[path] = look_at(path)
            if self.looked_at[path].stamp:
                return path
        if _may_hold_secrets(written):
            self.looked_at = dict(NEVER_CURRENT)  # the paths would put its secrets in the index
            raise BadRow("missing_media", f"{without_secrets(written)!r:.200}... is neither a file nor an http(s) URL")
        further_fix = self._about_outside(candidates)
        if any(map(os.path.isdir, filter(may_read, candidates))):
            raise BadRow("invalid_media", f"{written!r:.200} is a folder; name its files, or list it under videos")
        tried = ", ".join(dict.fromkeys(map(os.path.normpath, candidates)))
        fix = self._fix_for_missing + further_fix
        raise BadRow("missing_media", f"{written!r:.200} was not found (tried {tried!r:.600}); {fix}")

    def _about_outside(self, candidates: list[str]) -> str:
        """Refuses a file that is likely outside. If it is more likely missing, it returns a hint to add."""
        folders = readable_folders()
        outside = [path for path, seen in self.looked_at.items() if seen is _NOT_LOOKED_AT] if folders else []
        if not (folders and outside):
            return ""
        link = next(filter(folders.link_out, outside), None)
        refusal = folders.refusal(link or outside[0]).removesuffix(".")
        searched = [os.path.dirname(path) for path in candidates if may_read(path)]  # noqa: PTH120
        if link or not any(map(os.path.isdir, searched)):
            raise BadRow(OUTSIDE, refusal)
        return f". Another place was not tried: {refusal}"


class PromptFinder(MediaFinder):
    """The finder of media that a user types. They may be on any host, and a URL is fetched each time."""

    _fix_for_missing = "fix the path"

    def _download(self, url: str, check: Callable[[str], object]) -> str:
        return store_bytes(fetch(url, self.settings.media_timeout, [ANY_HOST]))
