"""A row's pictures and videos as parts of a request: the files themselves, wherever an engine can take them."""

import io
import mimetypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from PIL.Image import Image

from seetune.commands.export.engines import LLAMA_CPP, OLLAMA, SEETUNE
from seetune.core.conversation import Visual
from seetune.core.errors import BadRow
from seetune.data.batching.collation import decode, decode_picture
from seetune.data.media.data_urls import data_url, png_url
from seetune.data.media.finder import named_by_url, require_unchanged
from seetune.data.media.images import opened, read_header
from seetune.families.vision import Vision

Part = dict[str, Any]
MOST_BYTES = 256 * 2**20
"""A request is in memory several times over, as bytes, as base64 and as JSON."""
WITHOUT_VIDEO = (LLAMA_CPP, OLLAMA)
_TYPES = {"JPEG": "image/jpeg", "MPO": "image/jpeg", "PNG": "image/png", "WEBP": "image/webp"}


@dataclass(frozen=True)
class MediaWriter:
    """`changed` is told of each file that is not sent as it is, in words that follow a number of rows."""

    vision: Vision
    engine: str | None
    timeout: float
    changed: Callable[[str], None]

    def parts(self, visual: Visual) -> list[Part]:
        """Raises `BadRow`."""
        with named_by_url(visual.files, visual.urls):
            parts = self._video(visual) if visual.kind == "video" else [self._picture(visual, 0)]
            require_unchanged(visual)
        return parts

    def _picture(self, visual: Visual, number: int) -> Part:
        file = visual.files[number]
        if visual.rendered and visual.rendered[number]:
            self.changed("pages of a PDF went as PNG")
        else:
            with opened(file) as image:
                kind = image.format or ""
            if visual.levels or read_header(file).pages[0].deep:
                self.changed("pictures of more than 8 bits went as PNG of 8 bits")
            elif kind not in _TYPES or (kind == "WEBP" and self.engine == LLAMA_CPP):
                self.changed(f"{kind} pictures went as PNG")
            else:
                return _part("image", data_url(_TYPES[kind], _content(file)))
        return _png(decode_picture(replace(visual, resized_from=None), number, self.timeout))

    def _video(self, visual: Visual) -> list[Part]:
        as_images = self.engine in WITHOUT_VIDEO or not (self.vision.takes_video or self.engine == SEETUNE)
        if as_images and not visual.times:
            self.changed("lists of frames went as one picture for each frame")
            return [self._picture(visual, number) for number in range(visual.frames)]
        if not as_images and visual.times and not (visual.clip or visual.levels):
            kind = mimetypes.guess_type(visual.files[0])[0] or ""
            kind = kind if kind.startswith("video/") else "video/mp4"
            return [_part("video", data_url(kind, _content(visual.files[0])))]
        frames = decode(self.vision.measure(visual, 1)[0], self.timeout)
        if as_images:
            self.changed("videos went as one picture for each of training's frames, at training's size")
            return list(map(_png, frames))
        self.changed("lists of frames, clips and videos of over 8 bits went as a lossless video, at training's size")
        return [_part("video", data_url("video/quicktime", _filmed(frames, visual.rate)))]


def _content(file: str) -> bytes:
    try:
        if Path(file).stat().st_size > MOST_BYTES:
            raise BadRow("limit", f"{file} is above the limit of {MOST_BYTES >> 20} MB for a request; shorten it")
        return Path(file).read_bytes()
    except OSError as error:
        raise BadRow("damaged_media", f"{file} cannot be read ({error.strerror}); put it back") from None


def _part(kind: str, url: str) -> Part:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _png(picture: Image) -> Part:
    return _part("image", png_url(picture))


def _filmed(frames: Sequence[Image], rate: float) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="mov") as container:
        stream: Any = container.add_stream("png", rate=Fraction(rate).limit_denominator(1001))
        stream.pix_fmt, (stream.width, stream.height) = "rgb24", frames[0].size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()
