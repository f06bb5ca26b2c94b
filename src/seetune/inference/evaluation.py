"""The metrics of held-out rows, for `eval` and for a run. Each row counts once, however many ranks there are."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch, Prediction
from seetune.core.results import Answer
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes, spread
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.inference.answering import answer_rows
from seetune.inference.runner import Runner
from seetune.metrics.table import Metric, summary

ROWS_PER_RANK = 32
"""How many rows a rank decodes at a time."""
TEACHER_FORCED = "teacher_forced_accuracy"
Totals = dict[str, tuple[float, int]]
"""For each measure, the sum of its values and their number."""
BatchLoss = Callable[[Prediction, Batch], tuple[Tensor, dict[str, Tensor]]]
"""A stage's `batch_loss`."""


def metric_name(group: str, metric: str) -> str:
    return "_".join(filter(None, ("eval", group, metric)))


def totals_of(measures: list[dict[str, Tensor]]) -> Totals:
    """Adds up the measures of several batches."""
    joined = {name: torch.cat([one[name] for one in measures]) for name in measures[0]}
    return {name: (float(values.sum()), len(values)) for name, values in joined.items()}


def means(totals: Iterable[Totals]) -> dict[str, float]:
    """Returns each measure's mean over all the totals."""
    parts: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for one in totals:
        for name, part in one.items():
            parts[name].append(part)
    sums = {name: (sum(total for total, _ in own), sum(count for _, count in own)) for name, own in parts.items()}
    return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


def measure(
    runner: Runner, batch_loss: BatchLoss, batches: Sequence[Batch], phase: str, step: int | None
) -> tuple[float, list[Totals]]:
    """Returns the loss, summed over the batches of all ranks, and each rank's measures."""
    loss, measures = 0.0, []
    for prediction, batch in runner.score(batches, phase, step):
        assert prediction.hits is not None
        own_loss, own_measures = batch_loss(prediction, batch)
        loss += float(own_loss)
        hits = prediction.hits[batch.in_first_sequence]
        measures.append(own_measures | {TEACHER_FORCED: hits})
    by_rank = runner.ranks.gather((loss, totals_of(measures)))
    return sum(loss for loss, _ in by_rank), [totals for _, totals in by_rank]


def in_rounds(
    feed: StepLoader, ids: np.ndarray, sizes: Sizes, pack_tokens: int, use: CachePolicy | None
) -> Iterator[StepBatches]:
    """Yields this rank's batches of the rows, a few rows at a time."""
    at_once = ROWS_PER_RANK * feed.ranks.count
    rounds = (ids[start : start + at_once] for start in range(0, len(ids), at_once))
    return feed.load_steps((spread(some, sizes, feed.ranks.count, pack_tokens), use) for some in rounds)


def evaluation_pack_tokens(config: RunConfig, lengths: np.ndarray, limit: int | None) -> int:
    """Returns the size of a pack that holds a batch of the longest of these rows, and at most `limit`."""
    tokens = config.hardware.per_device_eval_batch_size * int(lengths.max(initial=1))
    return min(tokens, config.evaluation_tokens, limit or tokens)


@dataclass(frozen=True)
class Evaluator:
    """A model with the rows and the settings that it is evaluated on."""

    runner: Runner
    feed: StepLoader
    batch_loss: BatchLoss
    config: RunConfig
    metrics: tuple[Metric, ...]
    sizes: Sizes
    pack_tokens: int

    def evaluate(
        self, ids: np.ndarray, step: int = 0, *, with_loss: bool, with_answers: bool
    ) -> tuple[dict[str, float], dict[int, Answer]]:
        """Returns the rows' metrics, and their generated answers by example id."""
        metrics = self._loss_metrics(ids, step) if with_loss else {}
        if not with_answers:
            return metrics, {}
        answers = answer_rows(self.runner, self.feed, ids, self.config, self.metrics)
        return metrics | summary(list(answers.values()), self.metrics), answers

    def _loss_metrics(self, ids: np.ndarray, step: int) -> dict[str, float]:
        loss = divisor = 0.0
        totals: list[Totals] = []
        policy = CachePolicy(step, "evaluation", lambda _: self.config.output.evaluates_again)
        for share in in_rounds(self.feed, ids, self.sizes, self.pack_tokens, policy):
            own_loss, own_totals = measure(self.runner, self.batch_loss, share.batches, "evaluating", step)
            loss += own_loss
            divisor += share.divisor
            totals += own_totals
        return {"loss": loss / divisor if divisor else math.nan} | means(totals)
