"""The settings of `stage: pt`."""

from typing import ClassVar

from seetune.config.stages.base import StageSettings

OF_ANSWERS = ("predict_with_generate", "do_predict", "custom_metric")
OF_CONVERSATIONS = ("default_system", "prompt", "train_on_prompt", "mask_history", "strip_text")


class PretrainingSettings(StageSettings):
    """Pre-training. With `stage: pt`, the model learns every token of plain texts, without a chat template."""

    name = "pt"
    row_kind = "text"
    packs_by_default = True
    measure_labels: ClassVar[dict[str, str]] = {"perplexity": "Perplexity"}

    @property
    def method(self) -> str:
        return "continued pre-training on plain texts"

    def refused_keys(self) -> dict[str, str]:
        refused = {
            key: f"{key} does not go with stage: pt, whose texts have no question to answer. Remove it."
            for key in OF_ANSWERS
        }
        return refused | {"augment": "augment does not go with stage: pt. Remove it."}

    def idle_keys(self) -> dict[str, str]:
        idle = dict.fromkeys(OF_CONVERSATIONS, "a text has no turns, and all its tokens are learned")
        return idle | {"loss_average": "every token weighs the same", "on_overlong": "a long text is split"}
