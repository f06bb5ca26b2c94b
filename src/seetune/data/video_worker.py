"""The helper process behind `video.py`. Frames are chosen by their true times, never by a header's frame count."""

import math
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import av
import numpy as np
from PIL.Image import Image

from seetune.core.errors import BadRow
from seetune.core.processes import die_with_parent
from seetune.data.images import MAX_PIXELS, fitted

SAME_TIME = 2e-3
"""Containers round times to milliseconds."""
SEEK_AHEAD = 5.0
"""A frame further ahead than this many seconds is reached by seeking, not by decoding up to it."""


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    try:
        # The list keeps a playlist that poses as a video from reaching the network.
        with av.open(f"file:{path}", options={"protocol_whitelist": "file"}, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise ValueError("its codec is not known")
            if stream.width * stream.height > MAX_PIXELS:
                raise BadRow("limit", f"{path} has frames above the limit of {MAX_PIXELS:,} pixels; scale it down")
            yield container, stream
    except MemoryError:  # FFmpeg's is an FFmpegError too, and says nothing about the file
        raise
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadRow(
            "damaged_media", f"{path} is not a readable video ({cause}); re-encode it or remove the row"
        ) from None


def _upright(frame: Any) -> Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


def probe(path: str, fps: float, fewest_frames: int, most_frames: int) -> tuple[int, int, tuple[float, ...], float]:
    with _opened(path) as (container, stream):
        packets = [(p.pts, p.duration) for p in container.demux(stream) if p.size and not p.is_discard]
        if not packets or any(pts is None for pts, _ in packets):
            raise ValueError("it has no frames with times")
        shown = np.sort([float(pts * stream.time_base) for pts, _ in packets])
        last_frame = np.median(np.diff(shown)) if len(shown) > 1 else float((packets[0][1] or 0) * stream.time_base)
        duration = max(shown[-1] - shown[0] + last_frame, SAME_TIME)
        # Sound may run on after the pictures, so the container's length counts only without it.
        declared = float(stream.duration * stream.time_base) if stream.duration else 0.0
        declared = declared or (container.duration or 0) / av.time_base * (len(container.streams) == 1)
        if declared > 1.1 * (duration + max(shown[0], 0)) + 0.5:
            raise ValueError(f"it ends after {duration:.1f} of its {declared:.1f} seconds")
    with _opened(path) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None:
            raise ValueError("none of its frames decodes")
        width, height = _upright(first).size
    count = min(max(math.floor((duration + SAME_TIME) * fps), fewest_frames), len(shown), most_frames)
    chosen = np.searchsorted(shown, np.linspace(shown[0], shown[-1], count) + SAME_TIME / 2, side="right") - 1
    return width, height, tuple(shown[chosen].tolist()), count / round(float(duration), 3)


def decode(path: str, times: Sequence[float], canvas: tuple[int, int], size: tuple[int, int]) -> list[Image]:
    # Some containers seek inexactly. Reading from the start always works, only slower.
    with suppress(BadRow):
        return _frames_at(path, times, canvas, size, may_seek=True)
    return _frames_at(path, times, canvas, size, may_seek=False)


def _frames_at(
    path: str, times: Sequence[float], canvas: tuple[int, int], size: tuple[int, int], may_seek: bool
) -> list[Image]:
    images = []
    with _opened(path) as (container, stream):
        frames, frame = container.decode(stream), None
        for time in times:
            if may_seek and frame is not None and time - frame.time > SEEK_AHEAD:
                container.seek(round(time / stream.time_base), stream=stream)
                frames = container.decode(stream)
            while frame is None or frame.time < time - SAME_TIME:
                frame = next(frames, None)
                if frame is None or frame.time is None or frame.is_corrupt:
                    raise ValueError(f"it breaks off before {time:.1f} s")
            if may_seek and frame.time > time + SAME_TIME:
                raise ValueError("a seek went too far")
            images.append(fitted(_upright(frame), canvas, size))
    return images


def serve() -> None:
    """Answers the requests on standard input, until that is closed."""
    tasks: dict[str, Any] = {"greet": lambda: None, "probe": probe, "decode": decode}
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a decoder prints must not get between the answers
    with suppress(EOFError, ConnectionError), answers:
        while True:
            task, *arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = tasks[task](*arguments)
            except BadRow as bad:
                answer = bad
            except MemoryError:
                answer = MemoryError()
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    die_with_parent()
    serve()
