"""The settings and the rules of each stage, which is a training method.

To add a stage, add a subclass of `StageSettings` to this file, with its `name` and its keys. That is all that config
needs: `stage: NAME` is then allowed, and the keys are checked, stored, documented and compared on a resume.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from seetune.config.section import Section
from seetune.config.values import Bits, Names, Text, Word

RowKind = Literal["answer", "pair", "question"]
"""What a row holds: one answer to learn, a chosen and a rejected answer, or only what is asked."""
STAGE_COLUMNS = ("chosen", "rejected", "rejected_images", "rejected_videos", "kto_tag")
"""The columns that say how good an answer is."""
ALWAYS_MEASURED = ("pref_loss", "pref_beta")
"""The stored digest of a run's evaluations holds these keys, whatever its stage."""


class ReferenceSettings(Section):
    """Reference model. These keys are for a stage that compares the trained model with another one."""

    ref_model: Text | None = None
    """The folder or hub name of the reference model. If it is unset, the reference is `model_name_or_path` without
    the adapter that is trained."""
    ref_model_adapters: Names = ()
    """The LoRA adapters to apply to the reference model."""
    ref_model_quantization_bit: Bits = None
    """Loads the reference model in 4 or 8 bits."""


class StageSettings(Section):
    """The settings of a stage. This base class is supervised fine-tuning, which has no keys of its own."""

    name: ClassVar[str] = "sft"
    """The value of the key `stage`."""
    row_kind: ClassVar[RowKind] = "answer"
    measure_labels: ClassVar[dict[str, str]] = {}
    """The titles of its measures in the report. A measure without one is shown by its name."""

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.row_kind == "pair" else 1

    @property
    def needs_reference(self) -> bool:
        return False

    @classmethod
    def evaluation_keys(cls) -> tuple[str, ...]:
        """Returns its keys that `seetune eval` reads. If one changes on a resume, earlier evaluations are outdated."""
        return tuple(cls.model_fields)

    def refused_keys(self) -> dict[str, str]:
        """Returns the keys, of any section, that must stay at their default, each with its error message."""
        return {}

    def idle_keys(self) -> dict[str, str]:
        """Returns the keys, of any section, that have no effect, each with the reason that follows "because"."""
        return {}


class PreferenceSettings(StageSettings):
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
    pref_beta: PositiveFloat = 0.1
    """The scale of the rewards. For `orpo`, it is the weight of the odds ratio."""
    pref_ftx: NonNegativeFloat = 0
    """The weight of an added supervised loss on the chosen answer."""
    simpo_gamma: float = 0.5
    """The target margin of `simpo`."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The share of pairs whose labels are assumed to be swapped. It needs `pref_loss: sigmoid`."""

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


def stage_classes() -> dict[str, type[StageSettings]]:
    classes = {StageSettings.name: StageSettings}
    for stage in StageSettings.__subclasses__():
        if stage.name in classes:
            raise TypeError(f'{stage.__name__} needs a name of its own, such as name = "my_stage".')
        classes[stage.name] = stage
    return classes
