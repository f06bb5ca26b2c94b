"""The ways to store an answer whose boxes are in the model's coordinates.

Those coordinates hold only for one family at one size of the picture, so the ways that hold for any come first.
"""

from collections.abc import Iterator

from seetune.core.conversation import BoxFrame, Content, Object, ObjectList
from seetune.core.example import Media
from seetune.data.coordinates import Coordinates, coordinates_in
from seetune.data.detections import detections_in
from seetune.families.vision import Vision

_DECIMALS = {"pixels": 2, "fractions": 5, "thousandths": 2}


def ways_to_store(
    answer: str, seen: Media | None, vision: Vision, frame: BoxFrame | None, lists_objects: bool
) -> Iterator[tuple[Content, BoxFrame | None]]:
    """Yields the answer's content, with the row's own frame. `frame` is that of the boxes in the earlier turns."""
    if seen and lists_objects:
        size = seen.source.file_size
        objects = (
            Object(box["label"], tuple(round(value / size[n % 2], 6) for n, value in enumerate(box["bbox"])))
            for box in detections_in(answer, seen, vision)
        )
        yield ObjectList(seen.source, tuple(objects)), None
    if seen and any(map(_is_box, coordinates_in(answer))):
        for own in dict.fromkeys((frame, "pixels", "fractions")):
            if own in _DECIMALS:
                yield _converted(answer, seen, vision, own), own
    if seen and any(coordinates_in(answer)):
        yield answer, "model"
    yield answer, None


def _is_box(found: Coordinates) -> bool:
    if not found.around or found.has_other_numbers:
        return False
    values = found.values
    return found.marked or (len(values) == 4 and values[0] < values[2] and values[1] < values[3])


def _converted(text: str, seen: Media, vision: Vision, frame: str) -> str:
    """Undoes what `box_frame` does."""
    scale = vision.box_scale(seen)
    size = {"pixels": seen.source.file_size, "fractions": (1, 1), "thousandths": (1000, 1000)}[frame]
    pieces, start = [], 0
    for found in filter(_is_box, coordinates_in(text)):
        are_named = not found.around[0].startswith(("[", "(", "<"))
        values = found.values if are_named or len(found.values) % 2 else vision.boxes.ordered(found.values)
        shares = seen.on_source([value / scale[n % 2] for n, value in enumerate(values)])
        numbers = [f"{round(share * size[n % 2], _DECIMALS[frame]):.10g}" for n, share in enumerate(shares)]
        pieces += [text[start : found.start], *map("".join, zip(found.around, [*numbers, ""], strict=True))]
        start = found.end
    return "".join([*pieces, text[start:]])
