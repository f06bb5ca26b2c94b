"""How far a score could differ on other rows of the same kind: 95% intervals by the percentile bootstrap."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from seetune.metrics.attempts import Measured

RESAMPLES = 1000
WEIGHTS_AT_ONCE = 500_000
FEWEST_GROUPS = 6
"""With fewer, even winning on all of them happens by chance more than once in 40 times."""
Interval = tuple[float, float]
Key = TypeVar("Key")


def resampled(measures: Mapping[Key, Measured], groups: Sequence[Hashable]) -> dict[Key, np.ndarray]:
    """Returns each measure's score on the same draws of the rows, so that their differences are paired.

    Rows of one group are drawn together, since questions about one picture are not independent. The draws depend on
    the names of the groups and not on the order of the rows, so the same rows always get the same intervals.
    """
    numbers = {group: number for number, group in enumerate(sorted(set(groups), key=str))}
    group_of_row = [numbers[group] for group in groups]
    random, at_once = np.random.default_rng(0), max(WEIGHTS_AT_ONCE // len(groups), 1)
    scores: dict[Key, list[np.ndarray]] = {key: [] for key in measures}
    for done in range(0, RESAMPLES, at_once):
        draws = random.integers(len(numbers), size=(min(at_once, RESAMPLES - done), len(numbers)))
        weights = np.array([np.bincount(draw, minlength=len(numbers)) for draw in draws], dtype=float)[:, group_of_row]
        for key, one in measures.items():
            scores[key].append(one.total(weights))
    return {key: np.concatenate(parts) for key, parts in scores.items()}


def interval_of(scores: np.ndarray) -> Interval | None:
    """Takes a measure's resampled scores, or the difference of two. Draws without a score are left out."""
    known = scores[np.isfinite(scores)]
    if not len(known):
        return None
    low, high = np.percentile(known, [2.5, 97.5]).tolist()
    return low, high
