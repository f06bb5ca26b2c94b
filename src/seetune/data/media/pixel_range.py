"""Which values of a picture of more than 8 bits become black and white."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from seetune.core.conversation import Levels, Warn
from seetune.core.errors import BadRow

USUAL_WHITES = (255, 1023, 4095, 16383, 65535)
"""Sensors give 8, 10, 12, 14 or 16 bits, and files seldom say which."""
FLAT = 0.1
"""A picture is nearly flat if its detail spans less than this share of the way from black to white."""


class Tones(NamedTuple):
    """The range of values in a picture of more than 8 bits."""

    low: float
    high: float
    detail: Levels
    """The range without hot pixels, burnt-in text and padding."""
    plain: Levels
    """The range that its kind of number implies."""


def _plain_range(values: np.ndarray) -> Levels:
    if values.dtype.kind != "f":
        return 0, 65535
    return (0, 1) if np.nan_to_num(values).max() <= 1 else (0, 255)


def tones_of(values: np.ndarray) -> Tones:
    known = values[np.isfinite(values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    between = known[(known > low) & (known < high)]
    start, end = np.percentile(between, (0.1, 99.9)).tolist() if between.size > known.size / 10 else (low, high)
    return Tones(low, high, (start, end) if start < end else (low, high), _plain_range(values))


def choose_levels(
    pictures: Sequence[Tones], setting: Levels | Literal["image"] | None, name: str, warn: Warn
) -> Levels | None:
    """One range for all of them, so that frames do not flicker. None if it is the plain one."""
    low, high = min(tones.low for tones in pictures), max(tones.high for tones in pictures)
    plain = {tones.plain for tones in pictures}
    levels: Levels
    if isinstance(setting, tuple):
        levels = setting
    elif low < high and (setting == "image" or low < 0 or high > USUAL_WHITES[-1]):
        levels = low, high
    elif plain == {(0, 1)}:
        levels = 0, 1
    else:
        levels = 0, next((white for white in USUAL_WHITES if high <= white), 2 * high)

    start, end = min(tones.detail[0] for tones in pictures), max(tones.detail[1] for tones in pictures)
    is_flat = low < high and min(end, levels[1]) - max(start, levels[0]) < FLAT * (levels[1] - levels[0])
    shown = f"{levels[0]:g} as black and {levels[1]:g} as white"
    if is_flat:
        fault = f"{name} has its detail from {start:g} to {end:g}, so it is nearly flat with {shown}"
        if setting is None:
            fix = f"set pixel_range to your data's range, to image, or to {levels[0]:g},{levels[1]:g} to keep it"
            raise BadRow("flat_picture", f"{fault}; {fix}")
        warn("flat_picture", f"{fault}; check pixel_range")
    if plain == {levels}:
        return None
    if setting is None:
        warn(
            "deep_picture",
            f"{name} has values from {low:g} to {high:g}, and is fed with {shown}; set pixel_range to give all "
            "pictures one scale",
        )
    return float(levels[0]), float(levels[1])


def as_bytes(values: np.ndarray, levels: Levels | None) -> np.ndarray:
    """What is not a number becomes black."""
    black, white = levels or _plain_range(values)
    scaled = (values.clip(black, white) if values.dtype.kind == "f" else values).astype(np.float64)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
