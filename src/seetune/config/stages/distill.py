"""The settings of `stage: distill`."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, NonNegativeFloat, TypeAdapter, ValidationError, WithJsonSchema

from seetune.config.paths import model_name_only
from seetune.config.stages.base import (
    ROLLOUT_LABELS,
    TEACHER,
    ReferenceSettings,
    RolloutKeys,
    RowKind,
    StageSettings,
)
from seetune.config.values import Bits, Names, Text

Share = Annotated[float, Field(ge=0, le=1)]


def _switch_as_share(value: Any) -> Any:
    with suppress(ValidationError):
        return float(TypeAdapter(bool).validate_python(value))
    return value


SwitchOrShare = Annotated[Share, BeforeValidator(_switch_as_share), WithJsonSchema({"type": ["boolean", "number"]})]


class DistillSettings(StageSettings, RolloutKeys):
    """Distillation. With `stage: distill`, the model learns a teacher's probabilities for every token."""

    name = "distill"
    reference_role = TEACHER
    measure_labels: ClassVar[dict[str, str]] = ROLLOUT_LABELS
    brief_labels: ClassVar[dict[str, str]] = {"completions/mean_length": "length", "entropy": "entropy"}
    compares_logits = True

    teacher_model: Text | None = None
    """The folder or hub name of the teacher. It must give the rows the same tokens and media sizes as the model."""
    teacher_adapters: Names = ()
    """The LoRA adapters to apply to the teacher."""
    teacher_quantization_bit: Bits = None
    """Loads the teacher in 4 or 8 bits."""
    distill_beta: Share = 1
    """The divergence. 0 is the forward KL(teacher, student), 1 is the reverse KL(student, teacher), and a value between
    them is the generalized Jensen-Shannon divergence."""
    distill_on_policy: SwitchOrShare = True
    """With `true`, the model learns on the answers that it samples, and with `false` on the rows' own answers. A number
    between 0 and 1 is the share of the steps that sample."""
    sft_alpha: NonNegativeFloat = 0
    """The weight of an added supervised loss, in the steps that learn on the rows' own answers."""

    @property
    def method(self) -> str:
        whose = {0.0: "the rows'", 1.0: "its own"}.get(self.distill_on_policy, "its own and the rows'")
        teacher = model_name_only(self.teacher_model) if self.teacher_model else "a teacher"
        return f"distillation from {teacher}, on {whose} answers"

    @property
    def row_kind(self) -> RowKind:  # type: ignore[override]
        return "prompt" if self.distill_on_policy == 1 else "answer"

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def completion_tokens(self) -> int:
        return self.max_completion_length if self.distill_on_policy else 0

    @classmethod
    def evaluation_keys(cls) -> tuple[str, ...]:
        return "distill_on_policy", "max_completion_length"  # they decide how rows are read; `eval` runs no teacher

    def refused_keys(self) -> dict[str, str]:
        if not self.distill_on_policy:
            return {}
        return {
            key: f"{key} does not go with sampled answers. Remove it, or set distill_on_policy: false."
            for key in ("packing", "train_on_prompt", *["compute_accuracy"] * (self.row_kind == "prompt"))
        }

    def idle_keys(self) -> dict[str, str]:
        idle = dict.fromkeys(ReferenceSettings.model_fields, "stage: distill has a teacher_model instead")
        if not self.distill_on_policy:
            idle["max_completion_length"] = "distill_on_policy is false"
        if self.distill_on_policy == 1:
            idle["sft_alpha"] = "with distill_on_policy: true no step learns on the rows' own answers"
        return idle
