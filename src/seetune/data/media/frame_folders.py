"""A folder of pictures as the frames of a video."""

import os
import re

MAX_FRAMES = 10_000
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm")


def frame_names(folder: str) -> list[str] | None:
    """In natural order, with frame2 before frame10. None if there is no such folder."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (OSError, ValueError):
        return None
    # macOS leaves hidden twins such as ._1.jpg on other file systems.
    return sorted((name for name in names if name.lower().endswith(_SUFFIXES) and name[0] != "."), key=_natural)


def _natural(name: str) -> tuple[list[str | int], str]:
    pieces = re.split("([0-9]+)", name.rpartition(".")[0].casefold())
    return [int(piece) if number % 2 else piece for number, piece in enumerate(pieces)], name
