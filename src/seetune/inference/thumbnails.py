"""The copies of a row's pictures that an evaluation keeps for its report, and that the local page makes."""

import base64
import io
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from PIL.Image import Image

from seetune.config.schema import MediaSettings
from seetune.core.conversation import Levels
from seetune.core.errors import BadRow
from seetune.core.example import Example, Media
from seetune.data.media.decoder import decode_video, probe_video, render_pdf_page
from seetune.data.media.frame_sampling import Sampling
from seetune.data.media.images import Page, decode_image, read_tones
from seetune.data.media.pixel_range import Tones, choose_levels
from seetune.data.media.visuals import pages_in
from seetune.reporting.gallery import SMALL_SIDE

T = TypeVar("T")
PICTURES_PER_ROW = 4
SIDE_ALONE, SIDE_IN_COMPANY = 800, 400


def thumbnails(example: Example, timeout: float) -> list[str]:
    """Returns JPEG files in base64. A video has its first, middle and last frame."""
    from seetune.data.batching.collation import decode  # it imports torch, which the page does without

    pictures: list[Image] = []
    for media in example.sequences[0].media[:PICTURES_PER_ROW]:
        with suppress(BadRow):
            pictures += ends_and_middle(decode(_as_in_its_file(media), timeout))
    return _all_encoded(pictures)


def thumbnails_of_files(
    files: Sequence[str], settings: MediaSettings, clips: Sequence[Sequence[float]] = ()
) -> list[str]:
    """As `thumbnails`, for an answer's `media`, which name a file once for each of its pages. Raises `BadRow`."""
    pictures: list[Image] = []
    for place, file in enumerate(files[:PICTURES_PER_ROW]):
        try:
            pages: Sequence[Page] = pages_in(file, settings.media_timeout).pages
        except BadRow:
            pictures += _video_frames(file, clips[place] if clips else (0, 0), settings)
            continue
        is_video = files.count(file) < len(pages)
        own = ends_and_middle(pages) if is_video else [pages[files[:place].count(file) % len(pages)]]
        pictures += [_page(file, page, settings) for page in own]
    return _all_encoded(pictures)


def _page(file: str, page: Page, settings: MediaSettings) -> Image:
    if page.rendered:
        return render_pdf_page(file, page.number, settings.media_timeout)
    return decode_image(file, page.number, _levels([read_tones(file, page.number)] if page.deep else [], settings))


def _video_frames(file: str, clip: Sequence[float], settings: MediaSettings) -> list[Image]:
    sampling = Sampling(settings.video_fps, fewest=3, most=3, start=clip[0], end=clip[1] or math.inf)
    video = probe_video(file, sampling, settings.media_timeout)
    size = video.width, video.height
    return decode_video(file, video.times, size, size, settings.media_timeout, _levels(video.tones, settings))


def _levels(tones: Sequence[Tones], settings: MediaSettings) -> Levels | None:
    return choose_levels(tones, settings.pixel_range, "", warn=lambda *_: None) if tones else None


def ends_and_middle(frames: Sequence[T]) -> list[T]:
    return [frames[number] for number in sorted({0, len(frames) // 2, len(frames) - 1})]


def _all_encoded(pictures: list[Image]) -> list[str]:
    side = SIDE_ALONE if len(pictures) == 1 else SIDE_IN_COMPANY
    return [as_jpeg(picture, side) for picture in pictures[:PICTURES_PER_ROW]]


def _as_in_its_file(media: Media) -> Media:
    """Boxes are in the file's pixels, so an image is neither padded nor stretched."""
    if media.source.kind != "image":
        return media
    width, height = media.source.file_size
    source = replace(media.source, width=width, height=height, resized_from=None)
    return replace(media, source=source, canvas=(width, height))


def as_jpeg(picture: Image, side: int) -> str:
    """Returns a JPEG file in base64. It shrinks the picture to at most that side."""
    picture.thumbnail((side, side))
    file = io.BytesIO()
    # The page enlarges a small picture, and JPEG's faults with it.
    picture.save(file, "JPEG", quality=98 if max(picture.size) < SMALL_SIDE else 80)
    return base64.b64encode(file.getvalue()).decode()
