"""Boxes as a text writes them."""

import re
from typing import NamedTuple

_NUMBER = r"\s*(\d{1,9}(?:\.\d+)?)\s*"
_WRITTEN = re.compile(
    rf"\({_NUMBER},{_NUMBER}\),\s*\({_NUMBER},{_NUMBER}\)|\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]"
)


class WrittenBox(NamedTuple):
    """A box that was found in a text."""

    corners: list[float]
    start: int
    end: int
    """Its place in the text, with its brackets."""


def boxes_in(text: str) -> list[WrittenBox]:
    """Returns the boxes that have an area, in order, and each as often as it is written."""
    if "[" not in text and "(" not in text:  # far quicker than the search
        return []
    found = (WrittenBox([float(n) for n in match.groups() if n], *match.span()) for match in _WRITTEN.finditer(text))
    return [box for box in found if box.corners[0] < box.corners[2] and box.corners[1] < box.corners[3]]
