"""The one way that an image file becomes pixels, in training and in inference."""

import math
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from seetune.core.conversation import Levels
from seetune.core.errors import BadRow
from seetune.data.media.pixel_range import Tones, as_bytes, tones_of

MAX_PIXELS = 178_956_970
"""Pillow's own limit, about 13,000 pixels square."""
MAX_PAGES = 2000
_QUARTER_TURNS = (5, 6, 7, 8)
_WHITE_IS_ZERO = 0
_LOW = {"LA;16B": "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
}
"""Pillow keeps the high bytes of 16-bit colour. Told the other byte order, it keeps the low ones."""
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
"""libtiff unpacks to this machine's byte order, and Pillow would swap these once more."""
_UNSUPPORTED_MARKS = {
    (4, b"ftyphei"): "HEIC",
    (4, b"ftyphev"): "HEIC",
    (4, b"JXL "): "JPEG XL",
    (128, b"DICM"): "DICOM",
}
_UNSUPPORTED_SUFFIXES = {".heic": "HEIC", ".heif": "HEIC", ".jxl": "JPEG XL", ".svg": "SVG", ".dcm": "DICOM"}

# Pillow warns from half its limit. Such images are scaled down like any other.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Printers' colour profiles and editors' notes are often above Pillow's limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 * 2**20)


class Page(NamedTuple):
    """One picture in an image file, or one page of a PDF."""

    number: int
    """Among all the images in its file, from 0."""
    width: int
    height: int
    """Upright."""
    deep: bool = False
    """Whether it has more than 8 bits."""
    rendered: bool = False
    """Whether it is a PDF's."""


class Header(NamedTuple):
    """What is known of an image file before its pixels are decoded."""

    pages: tuple[Page, ...]
    animated: bool = False


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except Image.DecompressionBombError:
        raise BadRow("limit", f"{path} is above the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, RuntimeError, struct.error) as error:
        if "out of memory" in str(error).partition("'")[0]:  # a decoder's words, not a quoted path's
            raise MemoryError from None
        if isinstance(error, UnidentifiedImageError) and (name := _unsupported_format(path)):
            message = f"{path} is {name}, which seetune cannot read; convert it to JPEG or PNG"
            tool = "" if name == "DICOM" else ", for example with ImageMagick's `magick mogrify -format jpg`"
            raise BadRow("unsupported_media", message + tool) from None
        raise BadRow("damaged_media", f"{path} is not a readable image ({error}); replace it or leave it out") from None


def _unsupported_format(path: str) -> str | None:
    """By its content too, since a download has no name, and phones give some HEIC files the suffix .jpg."""
    start = _first_bytes(path)
    by_mark = (name for (place, mark), name in _UNSUPPORTED_MARKS.items() if start.startswith(mark, place))
    return next(by_mark, _UNSUPPORTED_SUFFIXES.get(Path(path).suffix.lower()))


def _orientation(image: Image.Image) -> int:
    # PNG's own getexif decodes the whole picture to look for a tag behind it. Cameras write it in front.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def read_orientation(path: str) -> int:
    """Returns the EXIF tag by which the picture is turned or mirrored. It is 1 for an upright one."""
    with opened(path) as image:
        return _orientation(image)


def too_many_pages(path: str) -> BadRow:
    return BadRow("limit", f"{path} is above the limit of {MAX_PAGES:,} pages; split it")


def _first_bytes(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(1024)
    except OSError:  # decoding it will name the fault
        return b""


def is_pdf(path: str) -> bool:
    """By its content, since downloads and embedded bytes have no names. Readers allow some bytes before the mark."""
    return b"%PDF-" in _first_bytes(path)


def is_webp(path: str) -> bool:
    return _first_bytes(path)[8:12] == b"WEBP"


def has_pages(path: str) -> bool:
    return _first_bytes(path).startswith((b"%PDF-", *TiffImagePlugin.PREFIXES))


def read_header(path: str) -> Header:
    with opened(path) as image:
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            return Header(_tiff_pages(image, path))
        width, height = image.size[::-1] if _orientation(image) in _QUARTER_TURNS else image.size
        page = Page(0, width, height, _is_deep(image))
        # The further frames of other formats are previews, depth maps or layers, as in a phone's MPO.
        return Header((page,), image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False))


def _tiff_pages(image: TiffImagePlugin.TiffImageFile, path: str) -> tuple[Page, ...]:
    """Pillow reports their sizes as already rotated."""

    def is_page() -> bool:
        """Not a thumbnail, a level of a pyramid or a mask, by the tag for that or by its forerunner."""
        return not (int(image.tag_v2.get(254, 0)) & 0b101 or image.tag_v2.get(255) == 2)

    first, pages = Page(0, *image.size, _is_deep(image)), []
    for number in count():
        try:
            image.seek(number)
        except EOFError:
            break
        except SyntaxError:  # Pillow has no mode for masks
            if is_page():
                raise
        if number >= MAX_PAGES:
            raise too_many_pages(path)
        if is_page():
            if math.prod(image.size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            if _has_deep_colour_planes(image):
                raise _in_planes(path)
            pages.append(Page(number, *image.size, _is_deep(image)))
    return tuple(pages) or (first,)


def _in_planes(path: str) -> BadRow:
    return BadRow("unsupported_media", f"{path} has 16-bit colour in separate planes; save it interleaved")


def _has_deep_colour_planes(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Pillow reads those of an uncompressed file as if they had 8 bits, which gives noise."""
    bits = image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return bits[:2] == (16, 16) and image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and not _is_deep(image)


def _layout(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _is_deep(image: Any) -> bool:
    if image.format == "PPM" and image.mode == "RGB":
        return any(tile.codec_name == "ppm" and tile.args[1] > 255 for tile in image.tile)
    return image.mode[0] in "IF" or (
        image.format in ("PNG", "TIFF") and any(_layout(t) in _LOW for t in image.tile[:1])
    )


@contextmanager
def _upright(path: str, page: int, low_bytes: bool = False) -> Iterator[tuple[Image.Image, bool]]:
    """The decoded page, and whether it has more than 8 bits."""
    file: Any
    with opened(path) as file:
        if page:
            file.seek(page)
        upright, deep = _orientation(file) == 1, _is_deep(file)
        layout = _LOW[_layout(file.tile[0])] if low_bytes else None
        if deep and file.format == "TIFF" and file.use_load_libtiff:
            layout = layout or _NATIVE.get(_layout(file.tile[0]))
        if layout:
            file.tile = [t._replace(args=layout if file.format == "PNG" else (layout, *t.args[1:])) for t in file.tile]
        if not upright:
            file.filename = ""  # else Pillow maps an uncompressed TIFF at its turned size, which shears it
        file.load()
        if not upright:
            ImageOps.exif_transpose(file, in_place=True)
        yield file, deep


def _tag(image: Image.Image, number: int) -> Any:
    """None if the picture is no TIFF, or lacks that tag."""
    return getattr(image, "tag_v2", {}).get(number)


def _values(image: Image.Image, path: str, page: int) -> np.ndarray:
    """Of a deep picture, without its transparency."""
    values = np.asarray(image)
    if values.ndim == 2:
        # Pillow takes a TIFF's unsigned 32 bits for signed ones.
        unsigned = image.mode == "I" and _tag(image, TiffImagePlugin.SAMPLEFORMAT) in (None, (1,))
        return values.view(np.uint32) if unsigned and image.format == "TIFF" else values
    if image.format == "PPM":
        file: Any
        with opened(path) as file:
            _, _, offset, (_, white) = file.tile[0]
            stored = np.fromfile(path, ">u2", values.size, offset=offset).reshape(values.shape)
        return (stored * (65535 / white)).round().clip(0, 65535).astype(np.uint16)
    with _upright(path, page, low_bytes=True) as (low, _), opened(path) as file:
        # Read as RGBA, grey with alpha has its low byte in the place of green.
        is_grey = file.format == "PNG" and _layout(file.tile[0]) == "LA;16B"
        return values[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., [1] if is_grey else [0, 1, 2]]


def read_tones(path: str, page: int) -> Tones:
    with _upright(path, page) as (image, _):
        tones = tones_of(_values(image, path, page))
        # Of compressed planes Pillow gives only the high bytes, which is too few for a picture that must be brightened.
        planar = _tag(image, TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        if planar and image.mode.startswith("RGB") and tones.high < 2**14:
            raise _in_planes(path)
        return tones


def decode_image(path: str, page: int = 0, levels: Levels | None = None) -> Image.Image:
    """Upright 8-bit RGB, with transparency on white."""
    with _upright(path, page) as (image, deep):
        if deep and (levels or image.mode[0] in "IF"):
            scaled = Image.fromarray(as_bytes(_values(image, path, page), levels))
            if image.mode == "RGBA":
                scaled.putalpha(image.getchannel("A"))
            # Pillow follows this tag only up to 8 bits.
            if _tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
                scaled = ImageOps.invert(scaled)
            image = scaled
        return on_white(image)


def why_flat(path: str, page: int) -> str:
    """What the conversion may have taken from a picture that came out nearly flat, with the fix. Empty if nothing."""
    with _upright(path, page) as (image, _):
        if image.has_transparency_data and len(set(image.convert("RGBA").getchannel("A").getextrema())) > 1:
            return "it is light on a transparent ground, which becomes white; give it a dark ground"
        if image.format == "JPEG2000" and image.mode.startswith("RGB"):
            return "only the top 8 bits of a colour JPEG 2000 are read; save it as PNG or TIFF"
    return ""


def on_white(image: Image.Image) -> Image.Image:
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
