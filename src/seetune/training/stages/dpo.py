"""Preference tuning: the losses of a pair of answers, as LLaMA-Factory defines them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from seetune.config.stages import PreferenceSettings
from seetune.core.batch import Batch
from seetune.training.stages.sft import Supervised

PER_TOKEN = ("ipo", "orpo", "simpo")
"""These score an answer by its mean log-probability, and the others by the sum."""
CERTAIN = -1e-7
"""The largest mean log-probability that has finite odds in float32."""


def _by_pair(values: Tensor, batch: Batch) -> Tensor:
    """Sums one value per target to [pairs, 2]: the chosen answer, and the rejected one."""
    return batch.per_sequence(values).view(-1, 2)


@dataclass
class Likelihood(Supervised):
    """Pairs without a reference model: the supervised loss of the chosen answers, and how often they are likelier."""

    measure_names: tuple[str, ...] = ("preference_accuracy",)

    def loss(self, log_probs: Tensor, batch: Batch) -> Tensor:
        return -(_by_pair(log_probs, batch)[:, 0] / _by_pair(torch.ones_like(log_probs), batch)[:, 0]).sum()

    def measures(self, log_probs: Tensor, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = _by_pair(log_probs, batch).T
        return {"preference_accuracy": (chosen > rejected).float()}


@dataclass
class Preference:
    settings: PreferenceSettings
    measure_names: tuple[str, ...] = (
        *("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"),
        *Likelihood.measure_names,
    )

    def weight(self, batch: Batch) -> float:
        return len(batch.rows)

    def _scores(self, log_probs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each as [pairs, 2]: the answers' scores against the reference model, and their mean log-probabilities."""
        sums, counts = _by_pair(log_probs, batch), _by_pair(torch.ones_like(log_probs), batch)
        scores = sums - batch.extras["reference"].view(-1, 2) if batch.extras else sums
        return scores / counts if self.settings.pref_loss in PER_TOKEN else scores, sums / counts

    def loss(self, log_probs: Tensor, batch: Batch) -> Tensor:
        settings, (scores, means) = self.settings, self._scores(log_probs, batch)
        beta, smoothing, lead = settings.pref_beta, settings.dpo_label_smoothing, scores[:, 0] - scores[:, 1]
        match settings.pref_loss:
            case "sigmoid":
                losses = -(1 - smoothing) * logsigmoid(beta * lead) - smoothing * logsigmoid(-beta * lead)
            case "hinge":
                losses = (1 - beta * lead).relu()
            case "ipo":
                losses = (lead - 0.5 / beta).square()
            case "simpo":
                losses = -logsigmoid(beta * lead - settings.simpo_gamma)
            case "orpo":
                log_odds = means - (-means.clamp(max=CERTAIN).expm1()).log()
                losses = -means[:, 0] - beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return (losses - settings.pref_ftx * means[:, 0]).sum()

    def measures(self, log_probs: Tensor, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = self.settings.pref_beta * self._scores(log_probs, batch)[0].T
        rewards = chosen, rejected, chosen - rejected, (chosen > rejected).float()
        return dict(zip(self.measure_names, rewards, strict=False)) | Likelihood("sample").measures(log_probs, batch)

    def alarming_loss(self, vocabulary: int) -> float:
        """These losses have no scale of guessing: IPO's starts at 25."""
        return math.inf
