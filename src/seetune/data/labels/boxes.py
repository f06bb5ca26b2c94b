"""A label file's boxes in the pixels of the picture as it is now."""

from typing import Any

from seetune.core.conversation import Warn
from seetune.core.errors import BadRow
from seetune.data.boxes import OVERSHOOT
from seetune.data.labels.labelled import Shape
from seetune.data.media.images import Page

CLIPPED_SHARE, CLIPPED_PIXELS = 0.1, 5
"""A box may pass the edge by the larger of these. Beyond that, it is more likely in another unit or order."""
_QUARTER_TURNS = (5, 6, 7, 8)


def frame_of(
    stated: tuple[float, float] | None, page: Page, orientation: int, name: str, warn: Warn
) -> tuple[float, float]:
    """Returns the size of the picture on which the boxes were drawn, if that can be this picture when upright."""
    size = page.width, page.height
    width, height = stated or size
    told = f"the labels are for {width:g} x {height:g} pixels, and {name} has {size[0]} x {size[1]}"
    if not _same_shape((width, height), size):
        if orientation in _QUARTER_TURNS and _same_shape((height, width), size):
            raise BadRow(
                "picture_size",
                f"{told} once its EXIF tag has turned it; if the boxes were drawn on the unturned picture, remove "
                "that tag, and otherwise swap the width and height in the labels",
            )
        raise BadRow("picture_size", f"{told}; put back the picture that was labelled, or correct the labels' size")
    if (width, height) != size:
        warn("resized_picture", f"{told}, so the boxes are scaled")
    size_tells = stated and orientation in _QUARTER_TURNS and not _same_shape((height, width), size)
    if orientation in range(2, 9) and not size_tells:
        text = f"an EXIF tag turns {name}, and the boxes are taken as drawn on the turned picture"
        warn("turned_picture", f"{text}; check them with `seetune show --pictures FOLDER`")
    return width, height


def _same_shape(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """Resizing rounds each side of the smaller picture to a whole pixel."""
    small, large = sorted((one, other))
    return abs(small[0] * large[1] - small[1] * large[0]) <= max(large)


def as_objects(shapes: list[Shape], frame: tuple[float, float], page: Page, name: str, warn: Warn) -> dict[str, Any]:
    """Returns a row's field `objects`. The `frame` is the far corner of the picture in the shapes' unit."""
    sides = (page.width, page.height) * 2
    kept = []
    for shape in shapes:
        # Tools store fractions to six digits. Hundredths of a pixel make the same box equal in every format.
        box = [round(v * side / own, 2) for v, side, own in zip(shape.corners, sides, frame * 2, strict=True)]
        clipped = [min(max(0.0, value), side) for value, side in zip(box, sides, strict=True)]
        over = [abs(value - inside) for value, inside in zip(box, clipped, strict=True)]
        shown = f"the {shape.name:.100} box [{', '.join(f'{value:g}' for value in box)}] of {name}"
        if any(by > max(side * CLIPPED_SHARE, CLIPPED_PIXELS) for by, side in zip(over, sides, strict=True)):
            fault = f"lies far outside its {page.width} x {page.height} pixels"
            raise BadRow("invalid_box", f"{shown} {fault}; check the unit and the order of its numbers")
        if box[0] > box[2] or box[1] > box[3]:
            raise BadRow("invalid_box", f"{shown} ends before it starts; check the order of its numbers")
        if clipped[0] == clipped[2] or clipped[1] == clipped[3]:
            warn("empty_box", f"{shown} has no area on the picture, and is dropped")
            continue
        if max(clipped) <= OVERSHOOT:
            raise BadRow("invalid_box", f"{shown} is within one pixel; write it in the unit of its format")
        if max(over) > 0.5:
            warn("clipped_box", f"{shown} passes the edge, and is clipped")
        kept.append((shape, clipped))
    objects = {"ref": [shape.name for shape, _ in kept], "bbox": [box for _, box in kept], "bbox_type": "real"}
    ignored = [shape.ignored for shape, _ in kept]
    return objects | {"ignored": ignored} if any(ignored) else objects
