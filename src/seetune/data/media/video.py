"""The frames of a video file or an animation. This runs in the decoder's process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
from PIL import Image, ImageSequence

from seetune.core.conversation import Levels
from seetune.core.errors import BadRow
from seetune.data.media.frame_sampling import SAME_TIME, Probe, Sampling, choose_frames
from seetune.data.media.images import MAX_PIXELS, fitted, is_webp, on_white, opened
from seetune.data.media.pixel_range import as_bytes, tones_of

T = TypeVar("T")

SEEK_AHEAD = 5.0
"""A frame further ahead than this many seconds is reached by seeking, not by decoding up to it."""


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any]]:
    try:
        # FFmpeg may open nothing itself, so a playlist that poses as a video reaches no other file and no network.
        with (
            Path(path).open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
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
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadRow(
            "damaged_media", f"{path} is not a readable video ({cause}); re-encode it or leave it out"
        ) from None


def _is_deep(frame: Any) -> bool:
    """Thermal and industrial cameras put fewer bits into these 16. Other formats say how many they use."""
    return frame.format.name.startswith("gray16")


def _upright(frame: Any, levels: Levels | None = None) -> Image.Image:
    if levels and _is_deep(frame):
        image = Image.fromarray(as_bytes(frame.to_ndarray(), levels)).convert("RGB")
    elif frame.format.name in ("bgra", "rgba"):  # as GIF and APNG come
        image = on_white(Image.fromarray(frame.to_ndarray(format="rgba")))
    else:
        image = frame.to_image()
    return image.rotate(frame.rotation, expand=True)


def probe(path: str, sampling: Sampling) -> Probe:
    if is_webp(path):
        return _probe_webp(path, sampling)
    with _opened(path) as (container, stream):
        packets = [(p.pts, p.duration) for p in container.demux(stream) if p.size and not p.is_discard]
        if not packets or any(pts is None for pts, _ in packets):
            raise ValueError("it has no frames with times")
        shown = np.sort([float(pts * stream.time_base) for pts, _ in packets])
        last_frame = np.median(np.diff(shown)) if len(shown) > 1 else float((packets[0][1] or 0) * stream.time_base)
        duration = max(shown[-1] - shown[0] + last_frame, SAME_TIME)
        declared = float(stream.duration * stream.time_base) if stream.duration else 0.0
        # Sound may run on after the pictures, so the container's length counts only without it.
        if not declared and len(container.streams) == 1:
            declared = (container.duration or 0) / av.time_base
        # An animation often rests on its last frame.
        rest = float((packets[-1][1] or 0) * stream.time_base)
        if declared > 1.1 * (duration + max(shown[0], 0)) + 0.5 + rest:
            raise ValueError(f"it ends after {duration:.1f} of its {declared:.1f} seconds")
    with _opened(path) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None:
            raise ValueError("none of its frames decodes")
        width, height = _upright(first).size
    numbers, seconds, rate = choose_frames(shown, float(last_frame), sampling, path)
    times = tuple(shown[numbers].tolist())
    tones = _frames(path, times, lambda frame: tones_of(frame.to_ndarray())) if _is_deep(first) else ()
    return Probe(width, height, times, seconds, rate, tuple(tones))


def decode(
    path: str, times: Sequence[float], canvas: tuple[int, int], size: tuple[int, int], levels: Levels | None
) -> list[Image.Image]:
    if is_webp(path):
        frames = {time: fitted(on_white(frame), canvas, size) for time, frame in _webp_frames(path) if time in times}
        if frames.keys() != set(times):
            raise BadRow("damaged_media", f"{path} has changed since it was first read; put it back or start again")
        return [frames[time] for time in times]
    return _frames(path, times, lambda frame: fitted(_upright(frame, levels), canvas, size))


def _frames(path: str, times: Sequence[float], convert: Callable[[Any], T]) -> list[T]:
    # Some containers seek inexactly. Reading from the start always works, only slower.
    with suppress(BadRow):
        return _frames_at(path, times, convert, may_seek=True)
    return _frames_at(path, times, convert, may_seek=False)


def _frames_at(path: str, times: Sequence[float], convert: Callable[[Any], T], may_seek: bool) -> list[T]:
    converted = []
    with _opened(path) as (container, stream):
        frames, frame = container.decode(stream), None
        start = float((stream.start_time or 0) * stream.time_base)
        for time in times:
            if may_seek and time - (start if frame is None else frame.time) > SEEK_AHEAD:
                container.seek(round(time / stream.time_base), stream=stream)
                frames = container.decode(stream)
            while frame is None or frame.time < time - SAME_TIME:
                frame = next(frames, None)
                if frame is None or frame.time is None or frame.is_corrupt:
                    raise ValueError(f"it breaks off before {time:.1f} s")
            if may_seek and frame.time > time + SAME_TIME:
                raise ValueError("a seek went too far")
            converted.append(convert(frame))
    return converted


def _webp_frames(path: str) -> Iterator[tuple[float, Image.Image]]:
    """FFmpeg reads no animated WebP."""
    milliseconds = 0
    with opened(path) as image:
        for frame in ImageSequence.Iterator(image):
            frame.load()
            yield milliseconds / 1000, frame
            milliseconds += frame.info.get("duration") or 100  # as browsers show a frame without a time


def _probe_webp(path: str, sampling: Sampling) -> Probe:
    times, sizes = zip(*((time, frame.size) for time, frame in _webp_frames(path)), strict=True)
    last_frame = float(np.median(np.diff(times))) if len(times) > 1 else 0.1
    _, seconds, rate = choose_frames(np.array(times), last_frame, sampling, path)
    return Probe(sizes[0][0], sizes[0][1], seconds, seconds, rate)
