"""ms-swift's structured boxes: `objects` fills `<ref-object>` and `<bbox>` in the text, each in order."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from seetune.core.conversation import Box, Content, Label, Turn, Visual
from seetune.core.errors import BadRow
from seetune.core.findings import counted
from seetune.data.formats.message import as_list, as_number, as_text, folded

_TAGS = re.compile("(<ref-object>|<bbox>)")
OVERSHOOT = 1.01
"""Labelling tools often end a box a pixel or two past the edge. That much is clipped."""


def place_objects(turns: list[Turn], objects: Any) -> list[Turn]:
    texts = [item for turn in turns for item in turn.content if isinstance(item, str)]
    tags = [tag for text in texts for tag in _TAGS.findall(text)]
    if objects is None or not tags:  # detection sets use the field name for columns that no text refers to
        return turns
    fields = folded(objects, "objects")
    images = [item for turn in turns for item in turn.content if isinstance(item, Visual) and item.kind == "image"]
    fillings: dict[str, list[Any]] = {
        "<ref-object>": [Label(as_text(name)) for name in as_list(fields.get("ref"), "objects.ref")],
        "<bbox>": list(_boxes(fields, images)),
    }
    for tag, items in fillings.items():
        if tags.count(tag) != len(items):
            found = counted(tags.count(tag), f"{tag} tag")
            raise BadRow("placeholder_count", f"the row has {found} but objects has {len(items)}; give one for each")

    remaining = {tag: iter(items) for tag, items in fillings.items()}

    def filled(item: Content) -> list[Content]:
        pieces = _TAGS.split(item) if isinstance(item, str) else [item]
        return [next(remaining[str(piece)]) if number % 2 else piece for number, piece in enumerate(pieces)]

    return [replace(turn, content=tuple(piece for item in turn.content for piece in filled(item))) for turn in turns]


def _boxes(fields: dict[str, Any], images: list[Visual]) -> Iterator[Box]:
    unit = str(fields.get("bbox_type", "real")).lower()
    if unit not in ("real", "norm1"):
        raise BadRow("invalid_box", f"objects.bbox_type is {unit!r:.40}; use real for pixels or norm1 for fractions")
    boxes = as_list(fields.get("bbox"), "objects.bbox")
    owners = as_list(fields.get("image_id"), "objects.image_id") or [0] * len(boxes)
    if len(owners) != len(boxes):
        raise BadRow("invalid_box", f"objects has {len(boxes)} boxes but {len(owners)} image_id; give one for each")
    for box, owner in zip(boxes, owners, strict=True):
        if not isinstance(box, list) or len(box) not in (2, 4) or owner not in range(len(images)):
            raise BadRow(
                "invalid_box",
                f"the box {box!r:.60} on image {owner!r:.20} needs 2 or 4 numbers, and one of the row's images, from 0",
            )
        image = images[int(owner)]
        scale = (image.width, image.height) if unit == "real" else (1, 1)
        values = [as_number(value, "a coordinate") for value in box]
        corners = [value / scale[number % 2] for number, value in enumerate(values)]
        if max(corners) > OVERSHOOT or corners[0] > corners[-2] or corners[1] > corners[-1]:
            raise BadRow(
                "invalid_box",
                f"the box {values} is not x1, y1, x2, y2 within its upright {image.width} x {image.height} image; "
                "check its order and bbox_type",
            )
        yield Box(image, tuple(min(corner, 1.0) for corner in corners))
