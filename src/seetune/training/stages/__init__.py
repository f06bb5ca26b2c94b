"""From log-probabilities to a summed loss."""

from seetune.config.schema import RunConfig
from seetune.config.stages import PreferenceSettings
from seetune.core.protocols import Objective
from seetune.training.stages.dpo import Preference
from seetune.training.stages.sft import Supervised


def choose_objective(config: RunConfig) -> Objective:
    if isinstance(config.stage, PreferenceSettings):
        return Preference(config.stage)
    return Supervised(config.optimizer.loss_average)
