"""From log-probabilities to a summed loss."""

from seetune.config.schema import RunConfig
from seetune.core.protocols import Objective
from seetune.training.stages.dpo import Preference
from seetune.training.stages.sft import Supervised


def choose_objective(config: RunConfig) -> Objective:
    return Preference(config.preference) if config.preference.pairs else Supervised(config.optimizer.loss_average)
