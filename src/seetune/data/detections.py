"""Boxes in the pixels of their file: those of a row's object list, and those that a model's text gives."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import exp
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from seetune.core.conversation import ObjectList, Turn
from seetune.core.example import Media, TokenSpan
from seetune.core.results import Detection
from seetune.core.written_objects import objects_in
from seetune.families.box_formats import PALIGEMMA

if TYPE_CHECKING:
    from seetune.families.vision import Vision


class BoxReading(NamedTuple):
    """What a text says about a picture's objects."""

    detections: list[Detection]
    malformed: int
    """The boxes that lack a number, have no area or lie outside the picture. Each counts as a false positive."""


def read_boxes(text: str, media: Media, vision: "Vision", token_spans: Sequence[TokenSpan] = ()) -> BoxReading:
    """Reads a text in the model's coordinates, without its thought. With `token_spans`, boxes get a confidence."""
    written, detections = objects_in(text), []
    for found in written:
        if found.corners is None:
            continue
        if text.startswith("<loc", found.start):  # these tokens mean the same, whatever `box_format` says
            corners, scale = PALIGEMMA.ordered(found.corners), (float(PALIGEMMA.scale), float(PALIGEMMA.scale))
        else:
            corners, scale = vision.boxes.ordered(found.corners), vision.box_scale(media)
        on_canvas = [value / scale[number % 2] for number, value in enumerate(corners)]
        bbox = media.source.in_pixels([min(value, 1) for value in media.on_source(on_canvas)])
        if bbox[0] < bbox[2] and bbox[1] < bbox[3]:
            detections.append(Detection(label=found.label, bbox=bbox))
            first = bisect_right(token_spans, found.start, key=lambda span: span[1])
            last = bisect_left(token_spans, found.end, key=lambda span: span[0])
            if first < last:
                detections[-1]["confidence"] = exp(fmean(span[2] for span in token_spans[first:last]))
    return BoxReading(detections, len(written) - len(detections))


def detections_in(text: str, media: Media, vision: "Vision", token_spans: Sequence[TokenSpan] = ()) -> list[Detection]:
    """Returns the sound boxes of `read_boxes`."""
    return read_boxes(text, media, vision, token_spans).detections


def true_objects(answer: Turn) -> tuple[Detection, ...] | None:
    """Returns the exact boxes of an answer that has an object list, crowds included."""
    listed = next((item for item in answer.content if isinstance(item, ObjectList)), None)
    if listed is None:
        return None
    detections = []
    for one in listed.in_reading_order():
        detections.append(Detection(label=one.label, bbox=listed.image.in_pixels(one.corners)))
        if one.ignored:
            detections[-1]["ignored"] = one.ignored
    return tuple(detections)
