"""The settings of `stage: dpo`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from seetune.config.stages.base import PreferenceKeys, ReferenceSettings, StageSettings
from seetune.config.values import Word


class PreferenceSettings(StageSettings, PreferenceKeys):
    """Preference tuning. With `stage: dpo`, the model learns from pairs of a chosen and a rejected answer."""

    name = "dpo"
    row_kind = "pair"
    measure_labels: ClassVar[dict[str, str]] = {
        "rewards/chosen": "Reward of the chosen answer",
        "rewards/rejected": "Reward of the rejected answer",
        "rewards/margins": "Reward margin",
        "rewards/accuracies": "Reward accuracy",
        "preference_accuracy": "Chosen answer is the likelier",
    }

    pref_loss: Annotated[Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"], Word] = "sigmoid"
    """The loss of a pair. `sigmoid` is the loss of DPO. `orpo` and `simpo` need no reference model."""
    simpo_gamma: float = 0.5
    """The target margin of `simpo`."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The share of pairs whose labels are assumed to be swapped. It needs `pref_loss: sigmoid`."""

    @property
    def method(self) -> str:
        return f"preference tuning with the {'DPO' if self.pref_loss == 'sigmoid' else self.pref_loss} loss"

    @property
    def needs_reference(self) -> bool:
        return self.pref_loss not in ("orpo", "simpo")

    @classmethod
    def evaluation_keys(cls) -> tuple[str, ...]:
        return ()  # `seetune eval` reports the plain likelihood, and a resume compares `ALWAYS_MEASURED`

    def refused_keys(self) -> dict[str, str]:
        refused = {
            key: f"{key} does not go with stage: dpo, in which a step is a number of pairs of answers. Remove it."
            for key in ("packing", "train_on_prompt")
        }
        if self.pref_loss != "sigmoid":
            refused["dpo_label_smoothing"] = (
                f"dpo_label_smoothing is for pref_loss: sigmoid, not {self.pref_loss}. Remove one of them."
            )
        if self.needs_reference:
            refused["augment"] = (
                f"augment does not go with pref_loss: {self.pref_loss}, whose reference model scores each pair once, "
                "on its unchanged pictures. Remove augment, or set pref_loss to orpo or simpo, which need no reference."
            )
        return refused

    def idle_keys(self) -> dict[str, str]:
        idle = {"loss_average": "every pair weighs the same"}
        if self.pref_loss != "simpo":
            idle["simpo_gamma"] = "pref_loss is not simpo"
        if not self.needs_reference:
            idle |= dict.fromkeys(ReferenceSettings.model_fields, "this pref_loss has no reference model")
        return idle
