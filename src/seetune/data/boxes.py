"""Where a row's boxes fall on the images that the model sees."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from seetune.core.conversation import Box, Content, Conversation, Label, ObjectList, Visual, Warn
from seetune.core.errors import BadRow
from seetune.core.example import Media
from seetune.core.written_boxes import boxes_in

if TYPE_CHECKING:  # readers and metrics use this file without torch
    from seetune.families.vision import Vision

OVERSHOOT = 1.01
"""Labelling tools often end a box a pixel or two past the edge. That much is clipped."""


def as_fractions(values: list[float], size: tuple[float, float], to_check: str) -> tuple[float, ...]:
    """A box, a point or a polygon's points, as x and y in turn, on a picture whose far corner is `size`."""
    sides = [size[number % 2] for number in range(len(values))]
    pixel = 0 if size == (1, 1) else 1  # fractions have none
    slacks = [max(side * (OVERSHOOT - 1), pixel) for side in sides]
    corners = [min(max(0.0, value / side), 1.0) for value, side in zip(values, sides, strict=True)]
    inside = all(-slack <= value <= side + slack for value, side, slack in zip(values, sides, slacks, strict=True))
    shown = f"the box [{', '.join(f'{value:g}' for value in values[:8])}]"
    if not inside or len(values) % 2 or (len(values) == 4 and (values[0] > values[2] or values[1] > values[3])):
        raise BadRow(
            "invalid_box",
            f"{shown} is not x1, y1, x2, y2 within its upright picture of {size[0]} x {size[1]}; check its order and "
            f"{to_check}",
        )
    if len(values) == 4 and (corners[0] == corners[2] or corners[1] == corners[3]):
        raise BadRow("invalid_box", f"{shown} has no area; remove it, or give two numbers for a point")
    return tuple(corners)


def refuse_pixels_of_pdf(visual: Visual, fix: str) -> None:
    if any(visual.rendered):
        raise BadRow("invalid_box", f"a box is in pixels, which a page of a PDF does not have; {fix}")


def _named_boxes(content: list[Content]) -> Iterator[tuple[str, Box]]:
    """A box has the name before it. In a row that starts with a box, the names may follow instead, so none is used."""
    pieces = [item for item in content if isinstance(item, Label | Box)]
    name = ""
    for piece in pieces:
        if isinstance(piece, Box):
            yield "" if piece.around else name, piece
        elif isinstance(pieces[0], Label):
            name = piece.text


def with_boxes(conversation: Conversation, media: list[Media], vision: "Vision", warn: Warn) -> tuple[Media, ...]:
    images = [item for item in media if item.source.kind == "image"]
    if not images:
        return tuple(media)
    content = [item for turn in conversation.turns for item in turn.content]
    listed = [pair for item in content if isinstance(item, ObjectList) for pair in item.learned()]
    named = [*_named_boxes(content), *listed]
    texts = [item for item in content if isinstance(item, str)]
    written = [(text[box.start : box.end], box.corners) for text in texts for box in boxes_in(text)]
    if not written and not named:
        return tuple(media)
    scales = list(dict.fromkeys(vision.box_scale(image) for image in images))
    for text, (_, _, right, bottom) in written:
        if max(right, bottom) <= 1 < scales[0][0] or all(right > width or bottom > height for width, height in scales):
            warn(
                "doubtful_box",
                f"the box {text} cannot be right for {vision.name}, whose coordinates on this image run from 0 to "
                f"{scales[0][0]} and {scales[0][1]}; it is left as written, so name its frame with box_frame",
            )
            break

    by_image = defaultdict(list)
    for name, box in named:
        by_image[id(box.image)].append((name, box))

    def with_own(item: Media) -> Media:
        placed = [(name, item.place(box)) for name, box in by_image[id(item.source)]]
        boxes = [(name, box) for name, box in placed if len(box) <= 4]
        polygons = [(name, points) for name, points in placed if len(points) > 4]
        boxes += [("" if n else name, points[n : n + 2]) for name, points in polygons for n in range(0, len(points), 2)]
        if len(images) == 1 and item is images[0]:  # with more, the text does not say which image is meant
            boxes += [("", tuple(v / scales[0][n % 2] for n, v in enumerate(corners))) for _, corners in written]
        return replace(item, boxes=tuple(box for _, box in boxes), box_names=tuple(name for name, _ in boxes))

    return tuple(map(with_own, media))
