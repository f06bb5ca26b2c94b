"""What a metric reads, and what it makes of a set of rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seetune.core.results import Answer, Detection


class Attempt(NamedTuple):
    """A generated answer, with the answers that are right. None of them has its thoughts."""

    text: str
    right: Sequence[str]
    """The row's label, and then its further accepted answers."""
    stopped: bool = True
    boxes: Sequence[Detection] | None = None
    """Those in `text`, if boxes are scored."""
    true_boxes: Sequence[Detection] = ()
    malformed_boxes: int = 0
    has_label: bool = True
    """False for a prompt without a solution."""
    rewards: Mapping[str, float] = {}
    """The weighted `reward`, and each function's under the name that its mean is logged by."""


def rewards_among(scores: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if name == "reward" or name.startswith("rewards/")}


def attempt_of(answer: Answer) -> Attempt:
    text, *right = answer.without_thoughts or (answer.predict, answer.label, *answer.accepted)
    stopped = bool(answer.scores.get("stop_rate", 1))
    boxes = answer.boxes, answer.label_boxes or (), answer.malformed_boxes
    return Attempt(text, right, stopped, *boxes, bool(answer.label), rewards_among(answer.scores))


Total = Callable[[np.ndarray], np.ndarray]
"""Gives a set's score for each line of weights, which say how often each row counts. NaN stands for no score.

The bootstrap draws rows in this way, so that no answer is parsed or matched twice.
"""


class Measured(NamedTuple):
    """One metric on one set of rows."""

    rows: Sequence[float | None]
    """Each row's own score, or None where it has none."""
    total: Total

    @property
    def value(self) -> float:
        return float(self.total(np.ones((1, len(self.rows))))[0])


def among(part: Measured, places: Sequence[int], count: int) -> Measured:
    """Returns what was measured on the rows at those places as a measure of all `count` rows."""
    own = dict(zip(places, part.rows, strict=True))
    return Measured([own.get(place) for place in range(count)], lambda weights: part.total(weights[:, places]))


def divided(above: np.ndarray, below: np.ndarray, otherwise: float = np.nan) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), otherwise, dtype=float), where=below != 0)


def mean_of(scores: Sequence[float | None], sizes: Sequence[float] | None = None) -> Measured:
    """Averages the rows that have a score, each with the weight of its size."""
    counts = np.array([score is not None for score in scores], dtype=float) * (1 if sizes is None else sizes)
    values = np.array([score or 0.0 for score in scores]) * counts
    return Measured(scores, lambda weights: divided(weights @ values, weights @ counts))


def ratio_of(above: np.ndarray, below: np.ndarray, if_nothing: float) -> Measured:
    """Divides two counts, each summed over the rows. `if_nothing` is the score where the second is 0."""
    rows = [top / bottom if bottom else None for top, bottom in zip(above.tolist(), below.tolist(), strict=True)]
    return Measured(rows, lambda weights: divided(weights @ above, weights @ below, if_nothing))
