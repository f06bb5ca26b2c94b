"""The training methods. `base.Stage` says how to add one."""

from seetune.config.schema import OptimizerSettings
from seetune.config.stages import StageSettings
from seetune.training.stages import dpo, sft
from seetune.training.stages.base import Stage

REGISTRY: dict[str, type[Stage]] = {
    "sft": sft.Supervised,
    "dpo": dpo.Preference,
}
"""Each stage by the `name` of its settings in `config/stages.py`."""


def make_stage(settings: StageSettings, optimizer: OptimizerSettings) -> Stage:
    return REGISTRY[settings.name](settings, optimizer.loss_average)
