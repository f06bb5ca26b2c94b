"""Precision, recall and average precision of boxes, with COCO's rules for matching them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from seetune.core.results import Detection
from seetune.metrics.attempts import Attempt, Measured, divided, ratio_of
from seetune.metrics.classes import class_key

AT_50 = np.array([0.5])
FROM_50_TO_95 = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
MOST_FOR_AP = 100
"""COCO ranks this many boxes of one class on one picture."""


class _Matched(NamedTuple):
    """The boxes of one class on one picture. The found ones are in the order of falling confidence."""

    row: int
    true: int
    confidences: np.ndarray
    right: np.ndarray
    wrong: np.ndarray
    """For each threshold and found box. One that lies on an ignored box is neither."""


def overlaps(found: np.ndarray, true: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Returns the IoU of each pair. With a crowd, it is the share of the found box that lies inside."""
    # torchvision has this too, but scoring must not need torch.
    sides = np.minimum(found[:, None, 2:], true[:, 2:]) - np.maximum(found[:, None, :2], true[:, :2])
    common = sides.clip(min=0).prod(axis=2)
    own, theirs = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (found, true))
    return divided(common, np.where(is_crowd, own[:, None], own[:, None] + theirs - common), 0)


def corners_of(boxes: Sequence[Detection]) -> np.ndarray:
    return np.array([box["bbox"] for box in boxes], dtype=float).reshape(-1, 4)


def _match(row: int, found: list[Detection], true: list[Detection], thresholds: np.ndarray) -> _Matched:
    """Each found box in turn takes the free true box that it covers best. It takes an ignored one only if it must."""
    found = sorted(found, key=lambda box: -box.get("confidence", 1))
    ignored = np.array(["ignored" in box for box in true], dtype=bool)
    is_crowd = np.array([box.get("ignored") == "crowd" for box in true], dtype=bool)
    right, wrong = np.zeros((len(thresholds), len(found)), dtype=bool), np.ones((len(thresholds), len(found)), bool)
    taken = np.zeros((len(thresholds), len(true)), dtype=bool)
    for number, overlap in enumerate(overlaps(corners_of(found), corners_of(true), is_crowd) if true else ()):
        is_open = (overlap >= thresholds[:, None]) & (~taken | is_crowd)
        best = np.where(is_open, overlap + 2 * ~ignored, -1).argmax(axis=1)
        has_one = is_open.any(axis=1)
        taken[has_one, best[has_one]] = True
        right[:, number], wrong[:, number] = has_one & ~ignored[best], ~has_one
    confidences = np.array([box.get("confidence", 1) for box in found], dtype=float)
    return _Matched(row, int((~ignored).sum()), confidences, right, wrong)


def _by_class(attempts: Sequence[Attempt], thresholds: np.ndarray) -> dict[str, list[_Matched]]:
    """Matches all boxes. Where a row's label names no class, any class is right."""
    spellings = {class_key(box["label"]): box["label"] for attempt in attempts for box in attempt.true_boxes}
    matched = defaultdict(list)
    for row, attempt in enumerate(attempts):
        has_classes = all(box["label"] for box in attempt.true_boxes) and spellings.keys() != {""}
        sides: dict[str, tuple[list[Detection], list[Detection]]] = defaultdict(lambda: ([], []))
        for side, boxes in enumerate((attempt.boxes or (), attempt.true_boxes)):
            for box in boxes:
                name = spellings.setdefault(class_key(box["label"]), box["label"]) if has_classes else ""
                sides[name][side].append(box)
        for name, (found, true) in sides.items():
            matched[name].append(_match(row, found, true, thresholds))
    return matched


def _counts(attempts: Sequence[Attempt]) -> np.ndarray:
    """Returns each row's number of right, of found and of true boxes, at IoU 0.5. A malformed box is a wrong one."""
    counts = np.zeros((3, len(attempts)), dtype=np.int64)
    counts[1] = [attempt.malformed_boxes for attempt in attempts]
    for matches in _by_class(attempts, AT_50).values():
        for one in matches:
            counts[:, one.row] += one.right.sum(), one.right.sum() + one.wrong.sum(), one.true
    return counts


def precision(attempts: Sequence[Attempt]) -> Measured:
    right, found, _ = _counts(attempts)
    return ratio_of(right, found, if_nothing=0)


def recall(attempts: Sequence[Attempt]) -> Measured:
    right, _, true = _counts(attempts)
    return ratio_of(right, true, if_nothing=np.nan)


def f1(attempts: Sequence[Attempt]) -> Measured:
    """A row that rightly has no box scores 1 by itself, and adds nothing to the set's score."""
    right, found, true = _counts(attempts)
    rows, total = ratio_of(2 * right, found + true, if_nothing=1)
    return Measured([1.0 if score is None else score for score in rows], total)


class _Ranking:
    """All found boxes of one class, in the order of falling confidence."""

    def __init__(self, matches: list[_Matched]) -> None:
        self._true_rows = np.array([one.row for one in matches])
        self._true = np.array([one.true for one in matches])
        confidences = np.concatenate([one.confidences[:MOST_FOR_AP] for one in matches])
        order = np.argsort(-confidences, kind="stable")
        self._rows = np.repeat(self._true_rows, [len(one.confidences[:MOST_FOR_AP]) for one in matches])[order]
        self._right = np.hstack([one.right[:, :MOST_FOR_AP] for one in matches])[:, order]
        self._wrong = np.hstack([one.wrong[:, :MOST_FOR_AP] for one in matches])[:, order]
        # Boxes of equal confidence count together, or the score would depend on the order of the rows.
        self._ends = np.flatnonzero(np.diff(confidences[order], append=-1))

    def average_precision(self, weights: np.ndarray) -> np.ndarray:
        true = weights[:, self._true_rows] @ self._true
        scores = []
        for is_right, is_wrong in zip(self._right, self._wrong, strict=True):
            right, wrong = ((weights[:, self._rows] * is_so).cumsum(1)[:, self._ends] for is_so in (is_right, is_wrong))
            best_later = np.maximum.accumulate(divided(right, right + wrong, 0)[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(RECALLS, right / true.clip(min=1)[:, None], side="right")
            scores.append((best_later * np.diff(reached, prepend=0)).sum(axis=1) / len(RECALLS))
        return np.where(true > 0, np.mean(scores, axis=0), np.nan)


def mean_average_precision(attempts: Sequence[Attempt], thresholds: np.ndarray) -> Measured:
    """Averages over the thresholds, and over the classes that have a true box."""
    rankings = [_Ranking(own) for own in _by_class(attempts, thresholds).values() if any(one.true for one in own)]

    def total(weights: np.ndarray) -> np.ndarray:
        scores = np.array([ranking.average_precision(weights) for ranking in rankings]).reshape(-1, len(weights))
        return divided(np.nansum(scores, axis=0), np.isfinite(scores).sum(axis=0))

    return Measured([None] * len(attempts), total)


def _best_matching(attempt: Attempt, fit: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float | None:
    """`fit` takes the corners of the found and the true boxes, and scores each pair. None if neither has any."""
    from scipy.optimize import linear_sum_assignment  # only here, since its import takes a while

    found, true = attempt.boxes or (), [box for box in attempt.true_boxes if box.get("ignored") != "crowd"]
    if not (boxes := max(len(found) + attempt.malformed_boxes, len(true))):
        return None
    alike = [[class_key(other["label"]) in ("", class_key(one["label"])) for other in true] for one in found]
    scores = fit(corners_of(found), corners_of(true)) * np.reshape(alike, (len(found), len(true)))
    return float(scores[linear_sum_assignment(scores, maximize=True)].sum() / boxes)


def mean_iou(attempt: Attempt) -> float | None:
    """Returns the mean IoU of the best matching. A box that is missing, extra, malformed or of another class is 0."""
    return _best_matching(attempt, overlaps)


def share_of_hits(attempt: Attempt) -> float | None:
    """The same, with 1 for a centre that lies in a true box. If those have one class, a found box need not name it."""

    def inside(found: np.ndarray, true: np.ndarray) -> np.ndarray:
        centres = (found[:, None, :2] + found[:, None, 2:]) / 2
        return ((true[:, :2] <= centres) & (centres <= true[:, 2:])).all(axis=2).astype(float)

    classes = {class_key(box["label"]) for box in attempt.true_boxes}
    implied = classes.pop() if len(classes) == 1 else ""
    named = [box | {"label": box["label"] or implied} for box in attempt.boxes or ()]
    return _best_matching(attempt._replace(boxes=named), inside)


def details(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Returns the scores of each class at IoU 0.5, the most frequent first."""
    classes = []
    for name, matches in _by_class(attempts, AT_50).items():
        right, wrong, true = np.sum([(one.right.sum(), one.wrong.sum(), one.true) for one in matches], axis=0).tolist()
        scores = {"precision": right / max(right + wrong, 1), "recall": right / max(true, 1)}
        scores["f1"] = 2 * right / max(right + wrong + true, 1)
        scores["ap50"] = float(_Ranking(matches).average_precision(np.ones((1, len(attempts))))[0]) if true else 0.0
        classes.append({"name": name, "count": true} | scores)
    return {"classes": sorted(classes, key=lambda one: -one["count"])}
