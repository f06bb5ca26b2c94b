"""A PDF's pages as pictures. This runs in the decoder's process, since PDFium cannot be shared by threads."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pypdfium2
from PIL.Image import Image

from seetune.core.errors import BadRow
from seetune.data.media.images import MAX_PAGES, too_many_pages

DOTS_PER_INCH = 200
LONGEST_SIDE = 5000
"""In pixels. Scanners often make one point of each pixel, which gives pages that are a metre long."""


@contextmanager
def _opened(path: str) -> Iterator[pypdfium2.PdfDocument]:
    try:
        # Given a path, it would follow its links, and an upload in memory has no file at their end.
        with Path(path).open("rb") as file, closing(pypdfium2.PdfDocument(file)) as document:
            document.init_forms()  # else what was typed into a form is not drawn
            yield document
    except (pypdfium2.PdfiumError, OSError) as error:
        if getattr(error, "err_code", None) == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise BadRow("unsupported_media", f"{path} needs a password; save a copy without one") from None
        raise BadRow("damaged_media", f"{path} is not a readable PDF ({error}); replace it or leave it out") from None


def _scale(points: tuple[float, float]) -> float:
    return min(DOTS_PER_INCH / 72, LONGEST_SIDE / max(points))


def page_sizes(path: str) -> list[tuple[int, int]]:
    """In pixels, and turned as each page asks."""
    with _opened(path) as document:
        if len(document) > MAX_PAGES:
            raise too_many_pages(path)
        sizes = [document.get_page_size(number) for number in range(len(document))]
    return [(math.ceil(size[0] * _scale(size)), math.ceil(size[1] * _scale(size))) for size in sizes]


def render(path: str, number: int) -> Image:
    with _opened(path) as document:
        page = document[number]
        return page.render(scale=_scale(page.get_size())).to_pil().convert("RGB")
