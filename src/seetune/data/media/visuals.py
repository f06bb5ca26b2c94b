"""From a row's reference to media, with its options, to the pictures or the video that it stands for."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from seetune.config.schema import MediaSettings
from seetune.core.conversation import Levels, MediaKind, Visual, Warn
from seetune.core.errors import BadRow
from seetune.data.formats.media_options import SIDES, in_effect
from seetune.data.formats.message import Slot
from seetune.data.media.decoder import pdf_page_sizes, probe_video
from seetune.data.media.finder import File
from seetune.data.media.frame_sampling import Sampling, choose_frames
from seetune.data.media.images import MAX_PIXELS, Header, Page, has_pages, is_pdf, read_header, read_tones
from seetune.data.media.pixel_range import choose_levels

ROUNDING_ROOM = 64
"""A family may round a side up by less than this many pixels."""


Picture = tuple[File, Page]


class Finder(Protocol):
    """Where the files of media come from. `MediaFinder` explains the methods."""

    settings: MediaSettings
    warn: Warn

    def find(self, source: Any, check: Callable[[str], object]) -> File: ...

    def read(self, measure: Callable[..., Any], file: File, *options: Any) -> Any: ...

    def frames_in_folder(self, source: Any) -> list[str]: ...


def pages_in(path: str, timeout: float) -> Header:
    try:
        return read_header(path)
    except BadRow:
        if not is_pdf(path):
            raise
    sizes = pdf_page_sizes(path, timeout)
    return Header(tuple(Page(number, *size, rendered=True) for number, size in enumerate(sizes)))


class Measurer:
    """The reader of the sizes, pages and frames of one row's media."""

    def __init__(self, finder: Finder) -> None:
        self._finder, self._settings, self._warn = finder, finder.settings, finder.warn

    def measure(self, slot: Slot) -> list[Visual]:
        """Returns the video, or a picture for each page of the image's file."""
        if slot.kind == "video":
            return [self._video(self._finder.frames_in_folder(slot.source) or slot.source, slot.options)]
        options = slot.options and in_effect(slot.options, False, self._warn)
        file, header = self._header(slot.source)
        if header.animated:
            self._warn("first_frame", f"{file.name} is animated, and only its first frame is fed; list it under videos")
        pictures = [(file, page) for page in header.pages]
        wanted = pictures if slot.page is None else [pictures[slot.page]]
        if self._settings.pixel_range == "image":
            levels = [self._levels([picture]) for picture in wanted]
        else:
            levels = [self._levels(pictures)] * len(wanted)
        visuals = [
            _visual("image", [picture], levels=own, captioned=slot.captioned)
            for picture, own in zip(wanted, levels, strict=True)
        ]
        return [self._sized(visual, options) for visual in visuals] if options else visuals

    def count_pages(self, source: Any) -> int:
        """A file that cannot be read counts as one, and is named when it is measured."""
        try:
            return len(self._header(source)[1].pages)
        except BadRow:
            return 1

    def _video(self, source: Any, options: dict[str, float]) -> Visual:
        """`source` is one file, or a list of frames."""
        if isinstance(source, list) and source:
            found = [self._header(frame) for frame in source]
            if len(found) > 1 or not found[0][1].animated:
                if name := next((file.name for file, header in found if header.animated), None):
                    self._warn("first_frame", f"{name} is animated, and only its first frame is fed; list it alone")
                return self._from_frames([(file, page) for file, header in found for page in header.pages], options)
            source = source[0]
        timeout = self._settings.media_timeout
        file = self._finder.find(source, lambda path: has_pages(path) or probe_video(path, Sampling(1, 1, 1), timeout))
        if self._finder.read(has_pages, file):
            pages = self._finder.read(pages_in, file, timeout).pages
            return self._from_frames([(file, page) for page in pages], options)
        return self._from_file(file, options)

    def _header(self, source: Any) -> tuple[File, Header]:
        timeout = self._settings.media_timeout
        file = self._finder.find(source, lambda path: pages_in(path, timeout))
        return file, self._finder.read(pages_in, file, timeout)

    def _from_file(self, file: File, options: dict[str, float]) -> Visual:
        settings, options = self._settings, in_effect(options, False, self._warn)
        # The row's own count overrules the run's limit on the other side too.
        fewest = options.get("min_frames", settings.video_minlen)
        most = options.get("max_frames", max(settings.video_maxlen, options.get("min_frames", 0)))
        sampling = self._sampling(options, fewest, most)
        found = self._finder.read(probe_video, file, sampling, settings.media_timeout)
        visual = _visual("video", [(file, Page(0, found.width, found.height))], times=found.times, rate=found.rate)
        if found.tones:
            visual = replace(visual, levels=choose_levels(found.tones, settings.pixel_range, file.name, self._warn))
        if sampling.start or sampling.end < math.inf:
            visual = replace(visual, stamps=found.seconds, clip=(sampling.start, options.get("video_end", 0)))
        return self._sized(visual, options)

    def _from_frames(self, frames: list[Picture], options: dict[str, float]) -> Visual:
        options = in_effect(options, True, self._warn)
        sampling = self._sampling(options, sys.maxsize, options.get("max_frames", sys.maxsize))
        rate, stamps = sampling.fps, tuple[float, ...]()
        if sampling.most < len(frames) or sampling.start or sampling.end < math.inf:
            name = f"the list of {len(frames):,} frames at fps {rate:g}"
            numbers, stamps, rate = choose_frames(np.arange(len(frames)) / rate, 1 / rate, sampling, name)
            frames = [frames[number] for number in numbers]
        return self._sized(_visual("video", frames, rate=rate, stamps=stamps, levels=self._levels(frames)), options)

    def _sampling(self, options: dict[str, float], fewest: float, most: float) -> Sampling:
        counts = int(options.get("nframes", fewest)), int(options.get("nframes", most))
        clip = options.get("video_start", 0), options.get("video_end", math.inf)
        return Sampling(options.get("fps", self._settings.video_fps), *counts, *clip)

    def _levels(self, pictures: Sequence[Picture]) -> Levels | None:
        deep = [(file, page) for file, page in pictures if page.deep]
        if not deep:
            return None
        tones = [self._finder.read(read_tones, file, page.number) for file, page in deep]
        return choose_levels(tones, self._settings.pixel_range, deep[0][0].name, self._warn)

    def _sized(self, visual: Visual, options: dict[str, float]) -> Visual:
        for name in ("nframes", "min_frames"):
            if visual.frames < int(options.get(name, 0)):
                self._warn("unused_setting", f"{name} is {options[name]:g}, but the clip has only {visual.frames}")
        if SIDES[0] in options:
            width, height = (int(options[side]) for side in SIDES)
            if width * height * visual.frames > MAX_PIXELS * (1 if visual.kind == "image" else 10):
                raise BadRow("limit", f"{width:,} x {height:,} is too large; lower resized_width and resized_height")
            # The family gets a picture of that size, under limits that leave it so.
            limits: dict[str, Any] = {"min_pixels": 1, "max_pixels": (max(width, height) + ROUNDING_ROOM) ** 2}
            return replace(visual, width=width, height=height, resized_from=(visual.width, visual.height), **limits)
        limits = {name: int(options[name]) for name in ("max_pixels", "min_pixels") if name in options}
        # Qwen's vision encoder takes two frames at a time, so qwen_vl_utils counts their pixels once.
        share = 2 * options.get("total_pixels", math.inf) / visual.frames
        if share < limits.get("max_pixels", self._settings.video_max_pixels):
            limits["max_pixels"] = max(int(share), 1)
        return replace(visual, **limits)


def _visual(kind: MediaKind, pictures: Sequence[Picture], **fields: Any) -> Visual:
    files, pages = zip(*pictures, strict=True)
    paths, digests, urls = zip(*files, strict=True)
    numbers = tuple(page.number for page in pages)
    rendered = tuple(page.rendered for page in pages)
    return Visual(
        kind,
        paths,
        pages[0].width,
        pages[0].height,
        digests=digests,
        urls=urls if any(urls) else (),
        pages=numbers if any(numbers) else (),
        rendered=rendered if any(rendered) else (),
        **fields,
    )
