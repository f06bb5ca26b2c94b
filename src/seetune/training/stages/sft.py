"""Supervised fine-tuning: the negative log-likelihood of the learned tokens."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from seetune.core.batch import Batch


@dataclass
class Supervised:
    average: Literal["token", "sample"]
    measure_names: tuple[str, ...] = ()

    def weight(self, batch: Batch) -> float:
        return len(batch.targets if self.average == "token" else batch.rows)

    def loss(self, log_probs: Tensor, batch: Batch) -> Tensor:
        if self.average == "token":
            return -log_probs.sum()
        return -(batch.per_sequence(log_probs) / batch.per_sequence(torch.ones_like(log_probs))).sum()

    def measures(self, log_probs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {}

    def alarming_loss(self, vocabulary: int) -> float:
        return 2 * math.log(vocabulary)
