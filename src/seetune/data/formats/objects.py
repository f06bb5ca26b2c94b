"""ms-swift's structured boxes: `objects` fills `<ref-object>` and `<bbox>` in the text, each in order.

`<object-list>` stands for all of the objects at once.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from seetune.core.conversation import Box, Content, Label, Object, ObjectList, Thought, Turn, Visual
from seetune.core.errors import BadRow
from seetune.core.findings import counted
from seetune.data.boxes import OVERSHOOT, as_fractions, refuse_pixels_of_pdf
from seetune.data.formats.columns import Row
from seetune.data.formats.fields import Fields
from seetune.data.formats.message import LARGEST_NUMBER, as_list, as_number, as_text

LIST_TAG = "<object-list>"
TAGS = ("<ref-object>", "<bbox>", LIST_TAG)
_PLACEHOLDER = re.compile(rf"(?<!\\)(?:{'|'.join(f'{tag}(?![^<]*</{tag[1:]})' for tag in TAGS)})")
_ESCAPE = re.compile(rf"\\(?={'|'.join(TAGS)})")
_JSON_STRING = re.compile(r'(?<=[{\[,:])\s*"(?:[^"\\]|\\.)*"')
_UNITS = {"real": None, "norm1": (1, 1), "norm1000": (1000, 1000)}


def place_objects(turns: list[Turn], row: Row) -> list[Turn]:
    """A tag after a backslash is text, and so is one that the row closes, as in `<bbox>1,2,3,4</bbox>`."""
    content = [item for turn in turns for item in turn.content]
    whole = "\0".join(map(_text_of, content))
    if not any(tag in whole for tag in TAGS):  # detection sets have `objects` to which no text refers
        return turns
    fillings: dict[str, list[Any]] = {}
    tags = [tag for item in content if isinstance(item, str) for tag in _PLACEHOLDER.findall(item)]
    if row.has("objects") and _PLACEHOLDER.search(whole):
        fields = Fields(row["objects"], "objects", row.place("objects"), strict=True)
        images = [item for item in content if isinstance(item, Visual) and item.kind == "image"]
        if LIST_TAG in _PLACEHOLDER.findall(whole):
            if set(tags) - {LIST_TAG}:
                raise BadRow("placeholder_count", f"{LIST_TAG} takes all objects; remove <ref-object> and <bbox>")
            fillings[LIST_TAG] = [_object_list(fields, images)] * tags.count(LIST_TAG)
        else:
            fillings["<ref-object>"] = [as_text(name) for name in as_list(fields.take("ref"), "objects.ref")]
            fillings["<bbox>"] = list(_boxes(fields.take, images))
    for tag in TAGS:
        if not fillings and tag in _PLACEHOLDER.findall(whole) and f"</{tag[1:]}" not in whole:
            fix = f"add that field, or write \\{tag} for the text itself"
            raise BadRow("placeholder_count", f"has {tag} but no objects to fill it; {fix}", of_row=True)
        if tag in fillings and tags.count(tag) != len(fillings[tag]):
            found = f"{counted(tags.count(tag), f'{tag} tag')} but objects has {len(fillings[tag])}"
            raise BadRow("placeholder_count", f"the row has {found}; give one for each")
    if fillings and len(_PLACEHOLDER.findall(whole)) > len(tags):
        raise BadRow("placeholder_count", "objects fills no tag in a separate thought or call; move it into the text")

    remaining = {tag: iter(items) for tag, items in fillings.items()}

    def filled(item: Content) -> list[Content]:
        return list(_filled(item, remaining)) if isinstance(item, str) else [item]

    return [replace(turn, content=tuple(piece for item in turn.content for piece in filled(item))) for turn in turns]


def _text_of(item: Content) -> str:
    return item if isinstance(item, str) else item.text if isinstance(item, Thought) else getattr(item, "arguments", "")


def _filled(text: str, remaining: dict[str, Iterator[Any]]) -> Iterator[Content]:
    opening = re.search(r'[{\[]|":', text)  # where JSON may begin
    strings = [found.span() for found in _JSON_STRING.finditer(text, opening.start())][::-1] if opening else []
    start = 0
    for tag in _PLACEHOLDER.finditer(text) if remaining else ():
        yield _ESCAPE.sub("", text[start : tag.start()])
        filling, start = next(remaining[tag[0]]), tag.end()
        while strings and strings[-1][1] < start:
            strings.pop()
        if isinstance(filling, Box | ObjectList):
            yield filling
        elif strings and strings[-1][0] < start:
            yield Label(json.dumps(filling, ensure_ascii=False)[1:-1])
        else:
            yield Label(filling)
    yield _ESCAPE.sub("", text[start:])


def _object_list(fields: Fields, images: list[Visual]) -> ObjectList:
    if len(images) != 1:
        found = f"{LIST_TAG} needs one image, and the row has {len(images)}"
        raise BadRow("invalid_box", f"{found}; give each image a row, or use <ref-object> and <bbox>")
    if not fields.declares("bbox"):
        raise BadRow("invalid_box", 'objects has no bbox; for a picture without objects, write "bbox": []')
    # A line break would end the object's line.
    labels = [" ".join(as_text(name).split()) for name in as_list(fields.take("ref"), "objects.ref")]
    boxes = list(_boxes(fields.take, images))
    if len(labels) != len(boxes) or not all(labels):
        found = f"the lengths of objects.bbox and objects.ref are {len(boxes)} and {sum(map(bool, labels))}"
        raise BadRow("invalid_box", f"{found}; give each box a class")
    if any(len(box.corners) != 4 for box in boxes):
        raise BadRow("invalid_box", f"{LIST_TAG} takes no points; give four numbers, or use <bbox>")
    reasons: list[Any] = as_list(fields.take("ignored"), "objects.ignored") or [None] * len(boxes)
    if len(reasons) != len(boxes) or any(reason not in (None, "", "difficult", "crowd") for reason in reasons):
        raise BadRow("invalid_box", f"objects.ignored is {reasons!r:.60}; give each box null, difficult or crowd")
    (image,) = images

    def snapped(box: Box) -> tuple[float, ...]:
        """Fractions in label files are rounded, which must change neither the written numbers nor their order."""
        return tuple(value / image.file_size[number % 2] for number, value in enumerate(image.in_pixels(box.corners)))

    return ObjectList(image, tuple(map(Object, labels, map(snapped, boxes), (reason or None for reason in reasons))))


def _boxes(take: Callable[..., Any], images: list[Visual]) -> Iterator[Box]:
    named = take("bbox_type")
    unit = str(named or "real").lower()
    if unit not in _UNITS:
        known = "real for pixels, norm1 for fractions or norm1000 for thousandths"
        raise BadRow("invalid_box", f"objects.bbox_type is {unit!r:.40}; use {known}")
    boxes = as_list(take("bbox"), "objects.bbox")
    owners = as_list(take("image_id"), "objects.image_id") or [0] * len(boxes)
    if len(owners) != len(boxes):
        raise BadRow("invalid_box", f"objects has {len(boxes)} boxes but {len(owners)} image_id; give one for each")
    for box, owner in zip(boxes, owners, strict=True):
        if not isinstance(box, list) or len(box) not in (2, 4) or owner not in range(len(images)):
            raise BadRow(
                "invalid_box",
                f"the box {box!r:.60} on image {owner!r:.20} needs 2 or 4 numbers, and one of the row's images, from 0",
            )
        image = images[int(owner)]
        values = [as_number(value, "a coordinate", -LARGEST_NUMBER) for value in box]
        if unit != "norm1" and 0 < max(values) <= OVERSHOOT and (not named or any(value % 1 for value in values)):
            raise BadRow(
                "invalid_box", f'the box {values} is within one pixel; for fractions, add "bbox_type": "norm1"'
            )
        if unit == "real":
            refuse_pixels_of_pdf(image, "give it in fractions, with the bbox_type norm1")
        yield Box(image, as_fractions(values, _UNITS[unit] or image.file_size, "bbox_type"))
