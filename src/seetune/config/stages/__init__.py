"""The settings and the rules of each stage, which is a training method.

To add a stage, write a subclass of `StageSettings` with its `name` and its keys in a new file of this folder, and
import that file here. `stage: NAME` is then allowed, and the keys are checked, stored, documented and compared on a
resume.
"""

from seetune.config.stages import distill, dpo, grpo, kto, pt  # noqa: F401
from seetune.config.stages.base import StageSettings

ORDER = ("sft", "dpo", "kto", "grpo", "distill", "pt")
"""That of messages and of docs/keys.md. Any other stage follows these."""


def stage_classes() -> dict[str, type[StageSettings]]:
    classes = {StageSettings.name: StageSettings}
    for stage in StageSettings.__subclasses__():
        if stage.name in classes:
            raise TypeError(f'{stage.__name__} needs a name of its own, such as name = "my_stage".')
        classes[stage.name] = stage
    return {name: classes[name] for name in (*ORDER, *classes) if name in classes}
