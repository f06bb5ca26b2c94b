"""The settings that a row, or a part of a message, may give its own media. They have qwen_vl_utils' names."""

import math
from collections.abc import Callable
from typing import Any

from seetune.core.conversation import MediaKind, Warn
from seetune.core.errors import BadRow
from seetune.data.formats.message import as_number

SIDES = ("resized_width", "resized_height")
_SIZES = ("max_pixels", "min_pixels", *SIDES)
_FRAMES = ("fps", "nframes", "min_frames", "max_frames", "video_start", "video_end")
OPTIONS: dict[MediaKind, tuple[str, ...]] = {"image": _SIZES, "video": (*_SIZES, "total_pixels", *_FRAMES)}
_SPELLINGS = {"fps": ("fps", "sample_fps", "video_fps")}
_LOWEST = {"fps": 1e-6, "video_start": 0, "video_end": 0}


def media_options(take: Callable[..., Any], kind: MediaKind) -> dict[str, float]:
    """`take` returns the first filled field of the names that it is given."""
    given = {name: take(*_SPELLINGS.get(name, (name,))) for name in OPTIONS[kind]}
    return {name: as_number(value, name, _LOWEST.get(name, 1)) for name, value in given.items() if value is not None}


def in_effect(options: dict[str, float], are_frames: bool, warn: Warn) -> dict[str, float]:
    """Without those that another option overrules, or that mean nothing for a list of frames."""
    kept = dict(options)

    def drop(names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if kept.pop(name, None) is not None:
                warn("unused_setting", f"{name} has no effect {reason}; remove it")

    if all(side in kept for side in SIDES):
        drop(("max_pixels", "min_pixels", "total_pixels"), "beside resized_width and resized_height")
    else:
        drop(SIDES, "without the other of resized_width and resized_height")
    if "nframes" in kept:  # a list's fps says when its frames were taken
        drop(("min_frames", "max_frames", *(() if are_frames else ("fps",))), "beside nframes")
    if are_frames:
        drop(("min_frames",), "on a list of frames, which is used whole")
    for low, high in (("min_frames", "max_frames"), ("min_pixels", "max_pixels")):
        if kept.get(low, 0) > kept.get(high, math.inf):
            raise BadRow("invalid_row", f"{low} is {kept[low]:,.0f} and {high} only {kept[high]:,.0f}; swap them")
    if kept.get("video_start", 0) >= kept.get("video_end", math.inf):
        start, end = kept.get("video_start", 0), kept["video_end"]
        raise BadRow(
            "invalid_clip", f"the clip from {start:g} s to {end:g} s is empty; put video_end after video_start"
        )
    return kept
