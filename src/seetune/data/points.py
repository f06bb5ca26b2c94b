"""The points in a model's text, as boxes that are read like any other."""

import re

_NUMBER = r"\s*+(\d{1,9}(?:\.\d{1,20})?)\s*+"
_POINT = re.compile(
    rf"""
    \([\d\s.,]++\),\s*+\([\d\s.,]++\)                            # Qwen's box, which stays
    | [(\[] {_NUMBER} , {_NUMBER} [)\]]
    | \bx\d*+["']?\s*+[=:]\s*+["']? {_NUMBER} ["']?,?\s*+["']?y\d*+["']?\s*+[=:]\s*+["']? {_NUMBER} ["']?
    """,
    re.VERBOSE,
)
_TAGGED = re.compile(r"<points? ([^<>]*+)>([^<>]*+)</points?>")
_SIDE = 1e-3
"""As a share of the picture. A box without area would count as malformed."""


def points_as_boxes(text: str, largest: float) -> str:
    """Replaces each point by a tiny box around it. `largest` is the largest coordinate on the picture."""
    half = largest * _SIDE / 2

    def as_box(point: re.Match[str]) -> str:
        centre = [float(number) for number in point.groups() if number]
        corners = [max(value + side * half, 0) for side in (-1, 1) for value in centre]
        return f"[{', '.join(f'{value:.5f}' for value in corners)}]" if centre else point[0]

    def with_class(tag: re.Match[str]) -> str:
        return f"<ref>{tag[2]}</ref>{' '.join(point[0] for point in _POINT.finditer(tag[1]))}"

    return _POINT.sub(as_box, _TAGGED.sub(with_class, text))
