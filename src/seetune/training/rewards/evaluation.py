"""A run's rewards as scores of the answers that an evaluation has generated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.inference.generation import Completion
from seetune.metrics.table import REWARD
from seetune.training.rewards.advantages import weighted_sum
from seetune.training.rewards.scoring import Rewards


@dataclass(frozen=True)
class AnswerRewards:
    """The `Rewarder` of a stage with `Rewards`."""

    rewards: Rewards
    corpus: Corpus
    family: Family
    at_once: int
    """The answers in one call. It is as many as in a step, for which `reward_timeout` is meant."""

    @property
    def names(self) -> tuple[str, ...]:
        return REWARD.name, *(f"rewards/{name}/mean" for name in self.rewards.names)

    def __call__(self, completions: Mapping[int, Completion], step: int) -> dict[int, dict[str, float]]:
        found, rows = {}, list(completions)
        for ids in (rows[start : start + self.at_once] for start in range(0, len(rows), self.at_once)):
            answers = [self._with_tokens(completions[one]) for one in ids]
            values = torch.as_tensor(self.rewards.score(list(map(self.corpus.example, ids)), answers, step).values)
            totals = weighted_sum(values, self.rewards.weights).tolist()
            for example_id, total, each in zip(ids, totals, values.tolist(), strict=True):
                named = zip(self.names, (total, *each), strict=True)
                found[example_id] = {name: value for name, value in named if not math.isnan(value)}
        return found

    def _with_tokens(self, answer: Completion) -> Completion:
        """A server's answer and a constant one are only text."""
        if answer.token_ids:
            return answer
        ids = self.family.tokenizer.encode(answer.text, add_special_tokens=False)
        return replace(answer, token_ids=ids + [self.family.stop_id] * (answer.finish_reason == "stop"))
