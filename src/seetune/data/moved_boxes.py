"""How the boxes and points of a row follow a change of its pictures, and which rows have some that cannot."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from seetune.core.change import Change
from seetune.core.conversation import Box, Content, Conversation, ObjectList, Visual
from seetune.data.coordinates import coordinates_in
from seetune.data.formats.fields import Ledger, plain_path
from seetune.data.formats.media_names import Files, medium_of

Point = tuple[float, float]
LEAST_VISIBLE = 0.3
"""A box is lost if less than this share of it is left in the picture."""
_OTHER_NOTATIONS = re.compile(
    r"""(?<![a-z])[xy]_?(?:\d|min|max|center)?\\?["']?\s*[:=]\s*\\?["']?[-.\d]"""  # x="12", or "y": 0.4
    r"|<(?:loc|[xy])?_?\d+>"  # <loc_12>, or <12>
    r"|(?<![\d.])(?:[\d.]+(?:,\s*|\s+)){3}[\d.]",  # four bare numbers
    re.IGNORECASE,
)
_TWO_NUMBERS = re.compile(r"(?<!\d)\d++\D++\d")


class LostBox(Exception):
    """The change takes a box out of the picture, and the row's text cannot do without it."""


def _content(versions: Sequence[Conversation]) -> Iterator[Content]:
    return (item for version in versions for turn in version.turns for item in turn.content)


def has_boxes(versions: Sequence[Conversation]) -> bool:
    return any(isinstance(item, Box | ObjectList) for item in _content(versions))


def why_fixed(arranged: Sequence[Conversation], versions: Sequence[Conversation], box_frame: str | None) -> str:
    """Returns why the row's pictures must not move, if so. `versions` are `arranged` with their plain boxes read."""
    visuals = [item for item in _content(versions) if isinstance(item, Visual)]
    if not visuals:
        return ""
    turns = (turn for version in versions for turn in version.turns if turn.role != "system")
    for text in (item for turn in turns for item in turn.content if isinstance(item, str)):
        found = next((text[one.start : one.end] for one in coordinates_in(text)), None)
        if box_frame == "model" and not found:  # it says that the rows have coordinates, in whatever notation
            found = next((text[one.start() :] for one in _TWO_NUMBERS.finditer(text)), None)
        if found and box_frame in (None, "model"):
            return f"{found!r:.60} may be a box or a point, and only a box_frame that names its unit lets it follow"
        if found := found or next((text[one.start() :] for one in _OTHER_NOTATIONS.finditer(text)), None):
            return f"{found!r:.60} may be a place in the picture, and it is not read as one; put it into objects"
    # All pictures of a row get the same change, so only their proportions can make it matter which one is meant.
    has_plain_boxes = any(one.turns != other.turns for one, other in zip(arranged, versions, strict=True))
    if has_plain_boxes and len({visual.width / visual.height for visual in visuals}) > 1:
        return "nothing says which of its pictures a box is on; put the box into objects, with an image_id"
    return ""


def without_stale_fields(conversation: Conversation, ledger: Ledger) -> Conversation:
    """Takes the fields that its boxes were read from out of a prompt's row, since only the solution follows."""
    if conversation.written is None:
        return conversation
    sources = {plain_path(path) for column in ("objects", "messages", "exchanges") for path in ledger.read_as(column)}
    fields = {name: value for name, value in conversation.written.fields.items() if plain_path(name) not in sources}
    return replace(conversation, written=replace(conversation.written, fields=fields))


def why_fields_fix(conversation: Conversation, ledger: Ledger) -> str:
    """Returns why a prompt's pictures must not move, if a reward could read of places in them that would not follow."""
    written = without_stale_fields(conversation, ledger).written
    shown = {file for item in _content([conversation]) if isinstance(item, Visual) for file in item.files}
    if not (written and shown):
        return ""
    files = Files([*shown, *ledger.media])
    for name, value in {"prompt": written.prompt, **written.fields}.items():
        text = value if isinstance(value, str) else json.dumps({name: value}, default=len, skipkeys=True)
        has_places = any(coordinates_in(text)) or _OTHER_NOTATIONS.search(text)
        if has_places or (medium_of(value) and value not in files):
            return (
                f"a reward may read places in its field '{name:.100}', which would not follow; put them into objects, "
                "or list that field in ignore_columns"
            )
    return ""


def followed(conversation: Conversation, change: Change) -> Conversation:
    """Returns the row with its boxes where the change takes them. A list goes without a lost box; others raise."""
    return _with_corners(conversation, lambda box: _moved(box, change))


def at_widest(conversation: Conversation, version: int) -> Conversation:
    """Returns the row with the longest numbers that its boxes can get. Each `version` gets others."""
    near = 0.987 - 0.011 * version
    return _with_corners(
        conversation, lambda box: (near, near, 1, 1) if len(box.corners) == 4 else (1,) * len(box.corners)
    )


def _with_corners(conversation: Conversation, corners_of: Callable[[Box], tuple[float, ...] | None]) -> Conversation:
    def placed(item: Content) -> Content:
        if isinstance(item, ObjectList):
            moved = ((one, corners_of(Box(item.image, one.corners))) for one in item.objects)
            return replace(item, objects=tuple(replace(one, corners=corners) for one, corners in moved if corners))
        if not isinstance(item, Box):
            return item
        if corners := corners_of(item):
            return replace(item, corners=corners)
        raise LostBox

    turns = (replace(turn, content=tuple(map(placed, turn.content))) for turn in conversation.turns)
    return replace(conversation, turns=tuple(turns))


def _moved(box: Box, change: Change) -> tuple[float, ...] | None:
    """Returns None for a box that is lost. Points and polygons are not clipped, so they must stay inside."""
    aspect, corners = box.image.width / box.image.height, box.corners
    if len(corners) != 4:
        points = zip(corners[::2], corners[1::2], strict=True)
        moved = tuple(value for x, y in points for value in change.moved(x, y, aspect))
        return moved if all(0 <= value <= 1 for value in moved) else None
    left, top, right, bottom = corners
    whole = [change.moved(x, y, aspect) for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))]
    visible = _clipped(whole)
    if _area(visible) <= LEAST_VISIBLE * _area(whole):
        return None
    xs, ys = zip(*visible, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _edges(polygon: list[Point]) -> Iterator[tuple[Point, Point]]:
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _clipped(polygon: list[Point]) -> list[Point]:
    """Returns the part within the picture. Clipping the upright box around a turned one would keep empty space."""
    for axis, border in product((0, 1), (0.0, 1.0)):
        kept = []
        for start, end in _edges(polygon):
            start_inside, end_inside = (point[axis] <= 1 if border else point[axis] >= 0 for point in (start, end))
            if start_inside:
                kept.append(start)
            if start_inside != end_inside:
                share = (border - start[axis]) / (end[axis] - start[axis])
                other = start[1 - axis] + share * (end[1 - axis] - start[1 - axis])
                kept.append((other, border) if axis else (border, other))
        polygon = kept
    return polygon


def _area(polygon: list[Point]) -> float:
    return abs(sum(x1 * y2 - x2 * y1 for (x1, y1), (x2, y2) in _edges(polygon))) / 2
