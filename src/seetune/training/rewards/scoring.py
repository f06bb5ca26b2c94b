"""The rewards of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from seetune.config.stages.grpo import GrpoSettings
from seetune.core.example import Example
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.inference.generation import Completion
from seetune.metrics.functions import loaded


@dataclass(frozen=True)
class Scores:
    """What the rewards make of some completions."""

    values: np.ndarray
    """As [completions, rewards], in float64. NaN stands for a reward that does not apply."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    """Further values that the functions have reported. Their means are logged under these names."""


class Rewards:
    """The functions of `reward_funcs`."""

    def __init__(self, settings: GrpoSettings, corpus: Corpus, family: Family) -> None:
        named = [entry.rpartition(":") for entry in settings.reward_funcs]
        self.names = tuple(name for _, _, name in named)
        self.weights = settings.reward_weights or (1.0,) * len(named)
        self._functions = [loaded(place)[name] for place, _, name in named]

    def score(self, examples: Sequence[Example], completions: Sequence[Completion], step: int) -> Scores:
        """Takes each completion's row beside it. It calls no other rank, and raises only a `SeetuneError`."""
        given = {"completions": [one.text for one in completions]}
        ids = [one.token_ids for one in completions]
        values = [function(**given, completion_ids=ids) for function in self._functions]
        return Scores(np.array(values, dtype=np.float64).T)

    def close(self) -> None:
        pass
