"""Which frames of a video are taken. They are chosen by their true times, never by a header's frame count."""

import math
from typing import NamedTuple

import numpy as np

from seetune.core.errors import BadRow
from seetune.data.media.pixel_range import Tones

SAME_TIME = 2e-3
"""Containers round times to milliseconds."""


class Sampling(NamedTuple):
    """The settings that choose a video's frames: their rate, their number and the clip."""

    fps: float
    fewest: int
    most: int
    start: float = 0
    end: float = math.inf
    """Seconds from the first frame. A frame at either time is in the clip."""


class Choice(NamedTuple):
    """The frames that were chosen from a video."""

    numbers: list[int]
    seconds: tuple[float, ...]
    """From the first frame of the whole video."""
    rate: float
    """The frames per second that they achieve."""


class Probe(NamedTuple):
    """What is known of a video file before its frames are decoded."""

    width: int
    height: int
    """Upright."""
    times: tuple[float, ...]
    """Of the frames to take, by the file's own clock."""
    seconds: tuple[float, ...]
    rate: float
    tones: tuple[Tones, ...] = ()
    """Of those frames, if they are 16-bit grey."""


def choose_frames(shown: np.ndarray, last_frame: float, sampling: Sampling, name: str) -> Choice:
    """`shown` has every frame's time, in order, and `last_frame` is how long the last one stays."""
    elapsed = shown - shown[0]
    length, start, end = elapsed[-1] + last_frame, sampling.start, sampling.end
    first, beyond = np.searchsorted(elapsed, (start - SAME_TIME / 2, end + SAME_TIME / 2))
    # Annotations often run a little past the end.
    if first >= beyond or 1.1 * length + 1 < end < math.inf:
        clip = f"from {start:g} s to {f'{end:g} s' if end < math.inf else 'the end'}"
        fault = "has no frame of" if first >= beyond else "runs far beyond"
        raise BadRow(
            "invalid_clip",
            f"the clip {clip} {fault} {name}, which lasts {length:.1f} s; give video_start and video_end in seconds",
        )
    clip_times = shown[first:beyond]
    duration = max(clip_times[-1] - clip_times[0] + last_frame, SAME_TIME)
    count = min(max(math.floor((duration + SAME_TIME) * sampling.fps), sampling.fewest), len(clip_times), sampling.most)
    wanted = np.linspace(clip_times[0], clip_times[-1], count) + SAME_TIME / 2
    chosen = first + np.searchsorted(clip_times, wanted, side="right") - 1
    return Choice(chosen.tolist(), tuple(elapsed[chosen].tolist()), count / round(float(duration), 3))
