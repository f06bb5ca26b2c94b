"""Where a row's boxes fall on the images that the model sees. Boxes in plain text are read, never rewritten."""

import re
from collections import defaultdict
from dataclasses import replace

from seetune.core.conversation import Box, Conversation, Warn
from seetune.core.protocols import Family
from seetune.core.sample import Media

_NUMBER = r"\s*(\d{1,9}(?:\.\d+)?)\s*"
_WRITTEN = re.compile(
    rf"\({_NUMBER},{_NUMBER}\),\s*\({_NUMBER},{_NUMBER}\)|\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]"
)


def boxes_in(text: str) -> dict[str, list[float]]:
    """Their corners, by how they are written."""
    found = {match[0]: [float(number) for number in match.groups() if number] for match in _WRITTEN.finditer(text)}
    return {written: box for written, box in found.items() if box[0] < box[2] and box[1] < box[3]}


def with_boxes(conversation: Conversation, media: list[Media], family: Family, warn: Warn) -> tuple[Media, ...]:
    images = [item for item in media if item.source.kind == "image"]
    if not images:
        return tuple(media)
    content = [item for turn in conversation.turns for item in turn.content]
    written = [box for text in content if isinstance(text, str) for box in boxes_in(text).items()]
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
