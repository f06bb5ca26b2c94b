"""The training methods. `base.Stage` says how to add one."""

from seetune.config.schema import OptimizerSettings
from seetune.config.stages.base import StageSettings
from seetune.training.stages import distill, dpo, grpo, kto, pt, sft
from seetune.training.stages.base import Stage

REGISTRY: dict[str, type[Stage]] = {
    "sft": sft.Supervised,
    "dpo": dpo.Preference,
    "kto": kto.Kto,
    "grpo": grpo.Grpo,
    "distill": distill.Distill,
    "pt": pt.Pretraining,
}
"""Each stage by the `name` of its settings in `config/stages`."""


def make_stage(settings: StageSettings, optimizer: OptimizerSettings) -> Stage:
    return REGISTRY[settings.name](settings, optimizer.loss_average)
