"""What may be a box or a point in plain text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NUMBER = r"-?(?:\d{1,9}(?:\.\d+)?|\.\d+)(?:[eE]-\d{1,3})?"
_COMMA = r"\s*[,\uff0c]\s*"
_POINT = rf"{_NUMBER}{_COMMA}{_NUMBER}"
_CORNER_NAMES = ("x1 y1 x2 y2", "x0 y0 x1 y1", "x_?min y_?min x_?max y_?max", "left top right bottom")
_NAMED = "|".join(
    rf"""{_COMMA}\\?["']?""".join(rf"""{name}\\?["']?\s*[:=]\s*{_NUMBER}""" for name in names.split())
    for names in _CORNER_NAMES
)
_FOUND = re.compile(
    rf"\(\s*{_POINT}\s*\)(?:{_COMMA}\(\s*{_POINT}\s*\))*"
    rf"|\(\s*{_POINT}{_COMMA}{_POINT}\s*\)"
    rf"|\[\s*{_NUMBER}(?:{_COMMA}{_NUMBER})+\s*\]"
    rf"|<(?:b?box|point)>\s*{_NUMBER}(?:(?:{_COMMA}|\s+){_NUMBER}){{1,3}}\s*</"
    rf"|<loc\d{{4}}>(?:<loc\d{{4}}>)*|{_NAMED}"
)
_NUMBERS = re.compile(f"(?<![xy])({_NUMBER})")
_MARK = re.compile(
    r"""(?:(?<![a-z])(?:b?box(?:es)?|point|coordinate)(?:_2d)?\\?["']\s*:|_2d\s*[:=]|<(?:b?box|quad|point)>"""
    r"|<\|(?:box|quad)_start\|>)[\s\[]*$",
    re.IGNORECASE,
)
_NEXT_IN_LIST = re.compile(r"\s*,\s*|\s*\]\s*,\s*\[\s*")
_MARK_LENGTH = 60


class Coordinates(NamedTuple):
    """Numbers in a text that may be a box or a point."""

    values: list[float]
    start: int
    end: int
    around: tuple[str, ...]
    """Its text, cut at the numbers. It is empty for PaliGemma's `<loc0123>`, which has y first, of 1024."""
    marked: bool
    """Whether a key such as `bbox_2d`, or a tag, says what the numbers are. Else they may be any list."""

    @property
    def has_other_numbers(self) -> bool:
        """Whether it is a list that is no point, box or four corners, such as a box with an angle or a score."""
        return self.around[0].startswith("[") and len(self.values) not in (2, 4, 8)


def coordinates_in(text: str) -> Iterator[Coordinates]:
    marked, end = False, 0
    for match in _FOUND.finditer(text):
        start, written = match.start(), match[0]
        follows = marked and _NEXT_IN_LIST.fullmatch(text, end, start)
        marked = bool(written[0] not in "[(" or follows or _MARK.search(text, max(start - _MARK_LENGTH, 0), start))
        end, pieces = match.end(), _NUMBERS.split(written)
        values = list(map(float, pieces[1::2]))
        if marked or written[0] != "[" or len(values) in (2, 4):
            yield Coordinates(values, start, end, () if written.startswith("<loc") else tuple(pieces[::2]), marked)
