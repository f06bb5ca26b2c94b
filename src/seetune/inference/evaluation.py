"""The metrics of held-out rows. Each row counts once, however many ranks there are."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes, spread
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.inference.passes import TEACHER_FORCED, ForwardPasses, Totals, means

ROWS_PER_RANK = 32
"""Decoded at a time."""


def metric_name(group: str, metric: str) -> str:
    return "_".join(filter(None, ("eval", group, metric)))


def in_rounds(
    feed: StepLoader, ids: np.ndarray, sizes: Sizes, pack_tokens: int, use: CachePolicy | None
) -> Iterator[StepBatches]:
    at_once = ROWS_PER_RANK * feed.ranks.count
    rounds = (ids[start : start + at_once] for start in range(0, len(ids), at_once))
    return feed.shares((spread(some, sizes, feed.ranks.count, pack_tokens), use) for some in rounds)


@dataclass(frozen=True)
class Evaluation:
    passes: ForwardPasses
    feed: StepLoader
    sizes: Sizes
    pack_tokens: int
    recurs: bool = False
    teacher_forced: bool = True
    score_answers: Callable[[np.ndarray], dict[str, float]] | None = None

    def run(self, step: int) -> dict[str, float]:
        groups = self.feed.corpus.evaluation.items()
        return {metric_name(group, name): value for group, ids in groups for name, value in self.of(ids, step).items()}

    def of(self, ids: np.ndarray, step: int) -> dict[str, float]:
        loss, divisor, totals = 0.0, 0.0, list[Totals]()
        use = CachePolicy(step, "evaluation", lambda _: self.recurs)
        for share in in_rounds(self.feed, ids, self.sizes, self.pack_tokens, use):
            own_loss, own_totals = self.passes.measure("evaluating", step, share.batches)
            loss, divisor, totals = loss + own_loss, divisor + share.divisor, totals + own_totals
        metrics = {"loss": loss / divisor if divisor else math.nan} | means(totals)
        if not self.teacher_forced:
            del metrics[TEACHER_FORCED]
        return metrics | (self.score_answers(ids) if self.score_answers else {})
