"""One rank's forward and backward passes over its batches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seetune.core.batch import Batch, Prediction
from seetune.core.conversation import Origin
from seetune.core.device import synchronize
from seetune.core.events import Reporter, Working, name_rows
from seetune.core.memory import out_of_memory_explained
from seetune.core.protocols import Engine, Objective, Runner
from seetune.data.batching.feature_cache import FeatureCache
from seetune.distributed.ranks import Ranks

Totals = dict[str, tuple[float, int]]
"""Sums, each with the number of its values."""
TEACHER_FORCED = "teacher_forced_accuracy"


def means(totals: Iterable[Totals]) -> dict[str, float]:
    parts: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for one in totals:
        for name, part in one.items():
            parts[name].append(part)
    sums = {name: (sum(total for total, _ in own), sum(count for _, count in own)) for name, own in parts.items()}
    return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


def _totals(measures: list[dict[str, Tensor]]) -> Totals:
    joined = {name: torch.cat([one[name] for one in measures]) for name in measures[0]}
    return {name: (float(values.sum()), len(values)) for name, values in joined.items()}


@dataclass(frozen=True)
class ForwardPasses:
    engine: Runner
    objective: Objective
    ranks: Ranks
    report: Reporter
    cache: FeatureCache | None = None

    def predictions(self, phase: str, step: int | None, batches: Sequence[Batch]) -> list[tuple[Prediction, Batch]]:
        """Without gradients. The batches that come back are on the device, and have lost their pixels."""
        found = []
        for host_batch in batches:
            with self._running(phase, step, host_batch) as batch:
                found.append((self.engine.forward(batch), replace(batch, encoder_inputs={}, cached=None)))
        synchronize(self.ranks.device)  # the features must have reached the host
        if self.ranks.count > 1:
            self.report(Working("waiting for the other ranks' loss", step))
        self.store_features(step)
        return found

    def measure(self, phase: str, step: int | None, batches: Sequence[Batch]) -> tuple[float, list[Totals]]:
        """Over all ranks: the summed loss, and the measures."""
        loss, measures = 0.0, []
        for prediction, batch in self.predictions(phase, step, batches):
            assert prediction.hits is not None
            loss += float(self.objective.loss(prediction.log_probs, batch))
            hits = prediction.hits[batch.in_first_sequence]
            measures.append(self.objective.measures(prediction.log_probs, batch) | {TEACHER_FORCED: hits})
        everyone = self.ranks.gather((loss, _totals(measures)))
        return sum(loss for loss, _ in everyone), [totals for _, totals in everyone]

    def store_features(self, step: int | None) -> None:
        if self.cache and step is not None:
            self.cache.flush(step)

    @contextmanager
    def _running(self, phase: str, step: int | None, batch: Batch) -> Iterator[Batch]:
        self.report(Working(phase, step, batch.rows))
        fix = "Lower memory_budget or image_max_pixels, set a lower cutoff_len, or raise zero_stage."
        with out_of_memory_explained(
            f"{phase} on {batch.tokens:,} tokens ({name_rows(batch.rows)})", self.ranks.rank, fix
        ):
            yield batch.to(self.ranks.device)
        if self.cache and step is not None:
            self.cache.set_aside(step)


@dataclass(frozen=True)
class Passes(ForwardPasses):
    engine: Engine

    def accumulate(
        self, phase: str, step: int | None, batches: Sequence[Batch], divisor: float, loss_scale: float
    ) -> tuple[float, list[Origin], Totals]:
        """This rank's part of the step's loss, its rows whose own loss is not finite, and its measures."""
        losses = []
        seen: list[tuple[tuple[Origin, ...], Tensor, Tensor]] = []
        measures: list[dict[str, Tensor]] = []
        for number, host_batch in enumerate(batches, start=1):
            with self._running(phase, step, host_batch) as batch:

                def loss(prediction: Prediction, batch: Batch = batch, host_batch: Batch = host_batch) -> Tensor:
                    seen.append((host_batch.rows, host_batch.target_rows, prediction.log_probs.detach()))
                    measures.append(self.objective.measures(prediction.log_probs.detach(), batch))
                    penalty = prediction.penalty * self.objective.weight(batch)
                    return (self.objective.loss(prediction.log_probs, batch) + penalty) / divisor

                losses.append(self.engine.accumulate(batch, loss, loss_scale, last=number == len(batches)))
        total = float(torch.stack(losses).sum())
        if math.isfinite(total):
            return total, [], _totals(measures)
        culprits = [(rows, owners[~log_probs.isfinite().cpu()].unique()) for rows, owners, log_probs in seen]
        return total, [rows[row] for rows, own in culprits for row in own], {}
