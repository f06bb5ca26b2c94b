"""Supervised fine-tuning: the negative log-likelihood of the learned tokens."""

import math

import torch
from torch import Tensor

from seetune.config.schema import TuningSettings
from seetune.core.batch import Batch, Prediction
from seetune.training.stages.base import Stage


class Supervised(Stage):
    """The stage with one loss per target, averaged as `loss_average` says."""

    def target_losses(self, prediction: Prediction, batch: Batch) -> Tensor:
        """Returns one loss for each of `batch.targets`."""
        return -prediction.log_probs

    def loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.target_losses(prediction, batch)
        if self.loss_average == "sample":
            losses = batch.per_sequence(losses) / batch.per_sequence(torch.ones_like(losses))
        return losses.sum(), {}

    def weight(self, batch: Batch) -> float:
        return len(batch.targets if self.loss_average == "token" else batch.rows)

    def alarming_loss(self, vocabulary: int) -> float:
        """Returns twice the loss of guessing."""
        return 2 * math.log(vocabulary)

    def differences(self, tuning: TuningSettings) -> list[str]:
        return ["every learned token of a step weighs the same"] if self.loss_average == "token" else []
