"""The one way that an image file becomes pixels, in training and in inference."""

import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from seetune.core.errors import BadRow

MAX_PIXELS = 178_956_970
"""Pillow's own limit, about 13,000 pixels square."""
_QUARTER_TURNS = (5, 6, 7, 8)

# Pillow warns from half its limit. Such images are scaled down like any other.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except Image.DecompressionBombError:
        raise BadRow("limit", f"{path} is above the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        if "out of memory" in str(error).partition("'")[0]:  # a decoder's words, not a quoted path's
            raise MemoryError from None
        raise BadRow(
            "damaged_media", f"{path} is not a readable image ({error}); replace it or remove the row"
        ) from None


def _orientation(image: Image.Image) -> int:
    # PNG's own getexif decodes the whole picture to look for a tag behind it. Cameras write it in front.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def image_size(path: str) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _opened(path) as image:
        # Pillow reports a TIFF's size as already rotated.
        turned = image.format != "TIFF" and _orientation(image) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def decode_image(path: str) -> Image.Image:
    """Upright 8-bit RGB, with transparency on white."""
    with _opened(path) as file:
        upright = _orientation(file) == 1
        file.load()
        image: Image.Image = file if upright else ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
        elif image.mode == "F":
            values = np.nan_to_num(np.asarray(image))
            image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def on_canvas(image: Image.Image, canvas: tuple[int, int], size: tuple[int, int]) -> Image.Image:
    """Pads with white on the right or below, which leaves coordinates as they are.

    A canvas may have thousands of times the picture's pixels. One that is larger than `size` is drawn at that size.
    """
    if image.size == canvas:
        return image
    if math.prod(canvas) > math.prod(size):
        width, height = (max(round(own * new / old), 1) for own, new, old in zip(image.size, size, canvas, strict=True))
        image, canvas = image.resize((width, height), Image.Resampling.BICUBIC), size
    padded = Image.new("RGB", canvas, "white")
    padded.paste(image)
    return padded


def fitted(frame: Image.Image, canvas: tuple[int, int], size: tuple[int, int]) -> Image.Image:
    """One frame of a video. A frame of another size than the first is scaled, not cut."""
    thin = frame.width <= canvas[0] and frame.height <= canvas[1] and max(frame.size) == max(canvas)
    return (on_canvas(frame, canvas, size) if thin else frame).resize(size, Image.Resampling.BICUBIC)
