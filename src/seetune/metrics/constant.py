"""The best answer that a model can give without looking: one label of the training rows, for every row."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from seetune.core.results import Detection
from seetune.core.task import ConstantAnswer, Task
from seetune.metrics.classes import class_key
from seetune.metrics.detection import corners_of, overlaps
from seetune.metrics.fields import fields_of
from seetune.metrics.short_answers import normalized
from seetune.metrics.text import words

BOXES_COMPARED = 1000


def best_constant(task: Task, labels: Sequence[str], boxes: Sequence[Sequence[Detection]]) -> ConstantAnswer:
    """Returns the label that is nearest to all the others. `boxes` are each label's, in fractions of its picture."""
    if task.kind == "boxes":
        best = _nearest_by_boxes(boxes)
        return ConstantAnswer(text=labels[best], boxes=[dict(box) for box in boxes[best] if "ignored" not in box])
    return ConstantAnswer(text=labels[_nearest_by_parts([_parts(label, task) for label in labels])])


def _parts(label: str, task: Task) -> set[Hashable]:
    """Returns what the task's main metric counts in a label."""
    if task.kind == "json":
        return set(fields_of(label))
    if task.kind == "classes":
        return {class_key(label)}
    return {normalized(label)} if task.short_answers else set(words(label))


def _nearest_by_parts(labels: list[set[Hashable]]) -> int:
    """Returns the number of the label whose parts have the best F1 over all rows."""
    rows_with = Counter(part for parts in labels for part in parts)
    total = rows_with.total()
    scores = [sum(rows_with[part] for part in parts) / max(len(parts) * len(labels) + total, 1) for parts in labels]
    return int(np.argmax(scores))


def _nearest_by_boxes(labels: Sequence[Sequence[Detection]]) -> int:
    """Returns the number of the label whose boxes have the best F1 over the first rows."""
    sizes = np.array([len(boxes) for boxes in labels])
    sizes = sizes[: int(np.searchsorted(sizes.cumsum(), BOXES_COMPARED)) + 1]
    boxes = [box for own in labels[: len(sizes)] for box in own[:BOXES_COMPARED]]
    sizes = sizes.clip(max=BOXES_COMPARED)
    names = np.array([class_key(box["label"]) for box in boxes])
    hits = (overlaps(corners_of(boxes), corners_of(boxes)) >= 0.5) & (names[:, None] == names)
    found = np.array([own.any(axis=0).sum() for own in np.split(hits, sizes.cumsum()[:-1])])
    return int(np.argmax(found / np.maximum(sizes * len(sizes) + len(boxes), 1)))
