"""Preference tuning: the losses of a pair of answers, as LLaMA-Factory defines them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from seetune.config.schema import TuningSettings
from seetune.config.stages.dpo import PreferenceSettings
from seetune.core.batch import Batch, Prediction
from seetune.core.example import Example
from seetune.data.corpus import Corpus
from seetune.training.stages.base import Setup, Stage
from seetune.training.stages.reference import reference_scores

PER_TOKEN = ("ipo", "orpo", "simpo")
"""These score an answer by its mean log-probability, and the others by the sum."""
CERTAIN = -1e-7
"""The largest mean log-probability that has finite odds in float32."""


def _by_pair(values: Tensor, batch: Batch) -> Tensor:
    """Sums one value per target to [pairs, 2]: the chosen answer, and the rejected one."""
    return batch.per_sequence(values).view(-1, 2)


def _chosen_leads(scores: Tensor) -> Tensor:
    return (scores[:, 0] > scores[:, 1]).float()


class Preference(Stage):
    """The stage that makes the chosen answer of each pair likelier than the rejected one."""

    settings: PreferenceSettings
    measure_names: tuple[str, ...] = (
        "rewards/chosen",
        "rewards/rejected",
        "rewards/margins",
        "rewards/accuracies",
        "preference_accuracy",
    )
    row_name = "pair"
    _reference: np.ndarray | None = None
    """By example id, the reference model's log-probabilities of the two answers."""

    def setup(self, run: Setup) -> None:
        if self.settings.needs_reference:
            self._reference = reference_scores(run, self.row_name)

    def example(self, corpus: Corpus, example_id: int) -> Example:
        example = corpus.example(example_id)
        if self._reference is None:
            return example
        scored = zip(example.sequences, self._reference[example_id], strict=True)
        return replace(example, sequences=tuple(replace(one, extras={"reference": score}) for one, score in scored))

    def weight(self, batch: Batch) -> float:
        return len(batch.rows)

    def loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        sums = _by_pair(prediction.log_probs, batch)
        counts = _by_pair(torch.ones_like(prediction.log_probs), batch)
        scores = sums - batch.extras["reference"].view(-1, 2) if self.settings.needs_reference else sums
        if self.settings.pref_loss in PER_TOKEN:
            scores = scores / counts
        rewards = self.settings.pref_beta * scores.detach()
        return self._pair_losses(scores, sums / counts).sum(), {
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/margins": rewards[:, 0] - rewards[:, 1],
            "rewards/accuracies": _chosen_leads(rewards),
            "preference_accuracy": _chosen_leads(sums),
        }

    def _pair_losses(self, scores: Tensor, means: Tensor) -> Tensor:
        settings = self.settings
        beta = settings.pref_beta
        lead = scores[:, 0] - scores[:, 1]
        match settings.pref_loss:
            case "sigmoid":
                smoothing = settings.dpo_label_smoothing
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
        return losses - settings.pref_ftx * means[:, 0]

    def without_setup(self) -> Stage:
        return _Likelihood(self.settings, self.loss_average)

    def differences(self, tuning: TuningSettings) -> list[str]:
        return ["lora_dropout holds in preference tuning too"] if tuning.lora_dropout > 0 else []


class _Likelihood(Preference):
    """Pairs without a reference model: the supervised loss of the chosen answers, and how often they are likelier."""

    measure_names = ("preference_accuracy",)

    def loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        sums = _by_pair(prediction.log_probs, batch)
        counts = _by_pair(torch.ones_like(prediction.log_probs), batch)
        return -(sums[:, 0] / counts[:, 0]).sum(), {"preference_accuracy": _chosen_leads(sums)}
