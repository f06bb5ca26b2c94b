"""The copies of a row's pictures that an evaluation keeps for its report."""

import base64
import io
from contextlib import suppress
from dataclasses import replace

from PIL.Image import Image

from seetune.core.errors import BadRow
from seetune.core.example import Example, Media
from seetune.data.batching.collation import decode
from seetune.reporting.gallery import SMALL_SIDE

PICTURES_PER_ROW = 4
SIDE_ALONE, SIDE_IN_COMPANY = 800, 400


def thumbnails(example: Example, timeout: float) -> list[str]:
    """Returns JPEG files in base64. A video has its first, middle and last frame."""
    pictures: list[Image] = []
    for media in example.sequences[0].media[:PICTURES_PER_ROW]:
        with suppress(BadRow):
            frames = decode(_as_in_its_file(media), timeout)
            pictures += [frames[number] for number in sorted({0, len(frames) // 2, len(frames) - 1})]
    side = SIDE_ALONE if len(pictures) == 1 else SIDE_IN_COMPANY
    return [_encoded(picture, side) for picture in pictures[:PICTURES_PER_ROW]]


def _as_in_its_file(media: Media) -> Media:
    """Boxes are in the file's pixels, so an image is neither padded nor stretched."""
    if media.source.kind != "image":
        return media
    width, height = media.source.file_size
    source = replace(media.source, width=width, height=height, resized_from=None)
    return replace(media, source=source, canvas=(width, height))


def _encoded(picture: Image, side: int) -> str:
    picture.thumbnail((side, side))
    file = io.BytesIO()
    # The page enlarges a small picture, and JPEG's faults with it.
    picture.save(file, "JPEG", quality=98 if max(picture.size) < SMALL_SIDE else 80)
    return base64.b64encode(file.getvalue()).decode()
