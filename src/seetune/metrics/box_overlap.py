"""How well the boxes of an answer cover those of its label, class by class."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from seetune.core.written_objects import class_words, objects_in


class _Found(NamedTuple):
    corners: list[float] | None
    """None if it is malformed."""
    written: str
    kind: tuple[str, ...]
    """The words of its class. It is empty if the text names none."""


def best_box_iou(answer: str, labels: Sequence[str]) -> float | None:
    """Returns the best overlap with any label, or None if it is right to give no box and the answer gives none."""
    overlaps = [box_iou(answer, label) for label in labels]
    if None in overlaps and not any(overlaps):
        return None
    return max(overlap or 0.0 for overlap in overlaps)


def box_iou(answer: str, label: str) -> float | None:
    """Returns the mean IoU of the best matching. A box that is missing, extra, malformed or of another class is 0.

    None if neither text has a box, since a right answer to a question of another kind says nothing about boxes.
    """
    from scipy.optimize import linear_sum_assignment  # only here, since its import takes a while

    in_label = _boxes(label)
    wanted = [box for box in in_label if box.corners]
    excused = {box.written for box in in_label if not box.corners}
    found = [box for box in _boxes(answer) if box.written not in excused]
    if not wanted:  # a list of numbers is then a box only if it has four
        return 0.0 if any(box.written.count(",") == 3 for box in found) else None
    if not found:
        return 0.0
    overlaps = [[_overlap(one, other) for other in wanted] for one in found]
    matches = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return sum(overlaps[row][column] for row, column in matches) / max(len(found), len(wanted))


def _overlap(found: _Found, wanted: _Found) -> float:
    # torchvision has this too, but scoring must not need torch.
    def area(box: Sequence[float]) -> float:
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    one, other = found.corners, wanted.corners
    if not (one and other) or (wanted.kind and wanted.kind != found.kind):
        return 0.0
    common = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    return common / (area(one) + area(other) - common)


def _boxes(text: str) -> list[_Found]:
    return [
        _Found(corners, "".join(text[start:end].split()), class_words(unicodedata.normalize("NFC", label)))
        for corners, start, end, label in objects_in(text)
    ]
