"""Where a row's boxes fall on the images that the model sees. Boxes in plain text are read, never rewritten."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from seetune.core.conversation import Box, Conversation, Warn
from seetune.core.protocols import Family
from seetune.core.sample import Media

_NUMBER = r"\s*(\d{1,9}(?:\.\d+)?)\s*"
_WRITTEN = re.compile(
    rf"\({_NUMBER},{_NUMBER}\),\s*\({_NUMBER},{_NUMBER}\)|\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]"
)


class WrittenBox(NamedTuple):
    corners: list[float]
    start: int
    end: int
    """Its place in the text, with its brackets."""


def boxes_in(text: str) -> list[WrittenBox]:
    """Those with an area, in order, and each as often as it is written."""
    found = (WrittenBox([float(n) for n in match.groups() if n], *match.span()) for match in _WRITTEN.finditer(text))
    return [box for box in found if box.corners[0] < box.corners[2] and box.corners[1] < box.corners[3]]


def with_boxes(conversation: Conversation, media: list[Media], family: Family, warn: Warn) -> tuple[Media, ...]:
    images = [item for item in media if item.source.kind == "image"]
    if not images:
        return tuple(media)
    content = [item for turn in conversation.turns for item in turn.content]
    texts = [item for item in content if isinstance(item, str)]
    written = [(text[box.start : box.end], box.corners) for text in texts for box in boxes_in(text)]
    scales = list(dict.fromkeys(family.box_scale(image) for image in images))
    for text, (_, _, right, bottom) in written:
        if max(right, bottom) <= 1 < scales[0][0] or all(right > width or bottom > height for width, height in scales):
            warn(
                "doubtful_box",
                f"the box {text} cannot be right for {family.name}, whose coordinates on this image run from 0 to "
                f"{scales[0][0]} and {scales[0][1]}; it is left as written, so convert it or move it to objects",
            )
            break

    by_image = defaultdict(list)
    for box in content:
        if isinstance(box, Box):
            by_image[id(box.image)].append(box)

    def boxes_on(item: Media) -> tuple[tuple[float, ...], ...]:
        boxes = [item.place(box) for box in by_image[id(item.source)]]
        if len(images) == 1 and item is images[0]:  # with more, the text does not say which image is meant
            boxes += [tuple(v / scales[0][n % 2] for n, v in enumerate(corners)) for _, corners in written]
        return tuple(boxes)

    return tuple(replace(item, boxes=boxes) if (boxes := boxes_on(item)) else item for item in media)
