"""The formats of the pictures that a request may bring.

Pillow knows more, and hands some of them to other programs, such as Ghostscript.
"""

import re

FORMATS = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, PPM, JPEG 2000 or PDF"
_STARTS = {
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM",
    "image/tiff": rb"II[*+]\0|MM\0[*+]",
    "image/avif": rb"....ftypavi",
    "image/heif": rb"....ftyp",  # it may hold AVIF too, and the reader names what else it is
    "application/pdf": rb"%PDF-",
    "image/x-portable-anymap": rb"P[1-6]\s",
    "image/jp2": rb"....jP  ",
}


def picture_type(content: bytes) -> str | None:
    """Returns the media type by how the file begins, or None for any other file."""
    return next((name for name, start in _STARTS.items() if re.match(start, content, re.DOTALL)), None)
