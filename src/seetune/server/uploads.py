"""The media of one request. They are read by training's decoders, but come only from the request and stay in memory."""

import base64
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from seetune.config.schema import MediaSettings
from seetune.core.conversation import Visual, Warn
from seetune.core.errors import BadRow
from seetune.core.example import Media
from seetune.data.batching.collation import decode
from seetune.data.formats.media_names import is_url
from seetune.data.formats.message import Slot
from seetune.data.media.fetching import fetch
from seetune.data.media.finder import File
from seetune.data.media.frame_sampling import Probe
from seetune.data.media.images import Header
from seetune.data.media.visuals import Measurer
from seetune.families.vision import Vision
from seetune.inference.generation import ignore_warning
from seetune.server import limits
from seetune.server.errors import ApiError, refusal
from seetune.server.picture_types import FORMATS, picture_type

_DATA_URL = re.compile(r"\s*data:[^,]{0,200}; ?base64,", re.IGNORECASE)
_NOT_BASE64 = re.compile(r"[^\w+/=\s-]", re.ASCII)
"""Python's decoder skips such signs, as in `b'iVBOR..'` or `%2B`, and the file would then seem to be at fault."""


class Uploads:
    """The content of each medium, by its place in the request.

    `claim` takes the number of further bytes that are held. It raises if there is no room, or if the request has ended.
    """

    def __init__(self, settings: MediaSettings, claim: Callable[[int], None]) -> None:
        self._settings, self._claim = settings, claim
        self._contents: dict[str, bytes] = {}
        self._finder = _OpenFile(settings)
        self._frames = self._downloaded = 0

    def measure(self, slot: Slot, url: str) -> list[Visual]:
        """Returns the video, or a picture for each page. The slot's source is the medium's place in the request."""
        place = slot.source
        try:
            content = self._contents[place] = self._content(url)
        except BadRow as bad:
            raise refusal(bad, place) from None
        if slot.kind == "image" and not picture_type(content):
            raise ApiError(f"the file is not a picture in {FORMATS}.", place, "unsupported_media")
        with self._opened(place) as path:
            # The digest lets requests share the work for a picture, so it must withstand forgery.
            file = File(path, hashlib.sha256(content).hexdigest(), "")
            visuals = Measurer(self._finder).measure(replace(slot, source=file))
        self._frames += sum(visual.frames for visual in visuals)
        if self._frames > (most := max(limits.FRAMES, self._settings.video_maxlen)):
            raise ApiError(f"the request is above the limit of {most:,} pictures, pages and frames.", place, "limit")
        return [replace(visual, files=(place,) * len(visual.files)) for visual in visuals]

    def pixels(self, media: Media, vision: Vision) -> Tensor:
        with self.readable(media) as opened:
            return vision.pixels(media, decode(opened, self._settings.media_timeout))

    @contextmanager
    def readable(self, media: Media) -> Iterator[Media]:
        """Yields it with a file that the decoders can open."""
        files = media.source.files
        with self._opened(files[0]) as path:
            # Without digests, the file is not looked up in the cache.
            yield replace(media, source=replace(media.source, files=(path,) * len(files), digests=()))

    def _content(self, url: str) -> bytes:
        if start := _DATA_URL.match(url):
            if stray := _NOT_BASE64.search(url, start.end()):
                raise BadRow("damaged_media", f"the data: URL holds {stray[0]!a}, which is not base64; encode it again")
            try:
                return base64.urlsafe_b64decode(f"{url[start.end() :]}==")
            except ValueError:
                raise BadRow("damaged_media", "the data: URL is not whole base64; encode the file again") from None
        hosts = self._settings.allow_media_hosts
        if not (hosts and is_url(url)):
            why = "the server fetches only from allow_media_hosts" if is_url(url) else "the server opens no files"
            raise BadRow("unsupported_url", f"{why}; send the content, as in data:image/png;base64,iVBOR..")
        room = limits.BODY_BYTES - self._downloaded
        content = fetch(url.strip(), self._settings.media_timeout, hosts, room, only_listed=True)
        self._downloaded += len(content)
        self._claim(len(content))
        return content

    @contextmanager
    def _opened(self, place: str) -> Iterator[str]:
        """Yields a path to the content, and turns a decoder's refusal into the request's."""
        self._claim(0)  # nothing more is decoded for a client that has left
        with _as_file(self._contents[place]) as path:
            try:
                yield path
            except BadRow as bad:
                text = bad.message.replace(f" '{path}'", "").replace(path, "the file")
                raise refusal(BadRow(bad.kind, text), place) from None


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """Yields a path that the decoder's process can open too. Where the system can, the file is only in memory."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("upload"), "wb") as held:
            held.write(content)
            held.flush()
            yield f"/proc/{os.getpid()}/fd/{held.fileno()}"
        return
    with tempfile.TemporaryDirectory(prefix="seetune-") as folder:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(content)
        yield file.name


class _OpenFile:
    """A finder that is handed each file. It applies the limits on pixels to a header, before anything is decoded."""

    warn: Warn = staticmethod(ignore_warning)

    def __init__(self, settings: MediaSettings) -> None:
        self.settings = settings
        self._pixels = 0

    def find(self, source: Any, check: Callable[[str], object]) -> File:
        return source

    def frames_in_folder(self, source: Any) -> list[str]:
        return []

    def read(self, measure: Callable[..., Any], file: File, *options: Any) -> Any:
        found = measure(file.path, *options)
        pictures = found.pages if isinstance(found, Header) else [found] if isinstance(found, Probe) else []
        areas = [picture.width * picture.height for picture in pictures]
        self._pixels += sum(areas)
        if max(areas, default=0) > limits.PICTURE_PIXELS:
            raise BadRow("limit", f"the file is above the limit of {limits.PICTURE_PIXELS:,} pixels; scale it down")
        if self._pixels > limits.REQUEST_PIXELS:
            raise BadRow("limit", f"the request is above the limit of {limits.REQUEST_PIXELS:,} pixels in all")
        return found
