"""One rank's forward and backward passes over its batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seetune.core.batch import Batch, Prediction
from seetune.core.conversation import Origin
from seetune.inference.evaluation import Totals, totals_of
from seetune.inference.runner import Runner
from seetune.training.engines.base import Engine
from seetune.training.stages.base import Stage


@dataclass(frozen=True)
class Passes:
    """The forward and backward passes of an engine. `runner` runs the same weights without gradients."""

    engine: Engine
    stage: Stage
    runner: Runner

    def accumulate(
        self, phase: str, step: int | None, batches: Sequence[Batch], divisor: float, loss_scale: float
    ) -> tuple[float, list[Origin], Totals]:
        """This rank's part of the step's loss, its rows whose own loss is not finite, and its measures."""
        losses = []
        seen: list[tuple[tuple[Origin, ...], Tensor, Tensor]] = []
        measures: list[dict[str, Tensor]] = []
        for number, host_batch in enumerate(batches, start=1):
            with self.runner.on_device(host_batch, phase, step) as batch:

                def loss(prediction: Prediction, batch: Batch = batch, host_batch: Batch = host_batch) -> Tensor:
                    seen.append((host_batch.rows, host_batch.target_rows, prediction.log_probs.detach()))
                    summed, own_measures = self.stage.batch_loss(prediction, batch)
                    measures.append(own_measures)
                    return (summed + prediction.penalty * self.stage.weight(host_batch)) / divisor

                losses.append(self.engine.accumulate(batch, loss, loss_scale, last=number == len(batches)))
        total = float(torch.stack(losses).sum())
        if math.isfinite(total):
            return total, [], totals_of(measures)
        culprits = [(rows, owners[~log_probs.isfinite().cpu()].unique()) for rows, owners, log_probs in seen]
        return total, [rows[row] for rows, own in culprits for row in own], {}
