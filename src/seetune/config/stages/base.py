"""What the settings of all stages have in common, and the keys that several of them share."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from seetune.config.section import Section
from seetune.config.values import Bits, Names, Text

RowKind = Literal["answer", "pair", "tagged", "prompt", "text", "question"]
"""What a row holds: one answer to learn, a chosen and a rejected answer, one answer that is marked as good or bad, a
prompt that may have a solution, a text without turns, or only what is asked."""
STAGE_COLUMNS = ("chosen", "rejected", "rejected_images", "rejected_videos", "kto_tag")
"""The columns that say how good an answer is."""
ALWAYS_MEASURED = ("pref_loss", "pref_beta")
"""The stored digest of a run's evaluations holds these keys, whatever its stage."""

ALWAYS_COMPARED = "dpo"
"""The stored digest of a run's settings holds this stage's keys, whatever its own stage is."""

ROLLOUT_LABELS = {
    "completions/mean_length": "Tokens in a completion: mean",
    "completions/max_length": "Tokens in a completion: most",
    "completions/clipped_ratio": "Share of completions cut off",
    "entropy": "Entropy",
    "sampling/sampling_logp_difference/mean": "Sampler's gap to the trainer: mean",
    "sampling/sampling_logp_difference/max": "Sampler's gap to the trainer: largest",
    "seconds/*": "Seconds in a step: *",
}
"""The `measure_labels` of every stage that samples."""


class ReferenceSettings(Section):
    """Reference model. These keys are for a stage that compares the trained model with another one."""

    ref_model: Text | None = None
    """The folder or hub name of the reference model. If it is unset, the reference is `model_name_or_path` without
    the adapter that is trained. With `stage: grpo`, it is the model as it starts to train, with all its adapters."""
    ref_model_adapters: Names = ()
    """The LoRA adapters to apply to the reference model."""
    ref_model_quantization_bit: Bits = None
    """Loads the reference model in 4 or 8 bits."""


class ReferenceRole(NamedTuple):
    """What messages call the model that a stage compares the trained one with, and the keys that choose it."""

    name: str
    model: str
    adapters: str
    bits: str
    stands_alone: bool = False
    """Whether it is no version of the trained model. It must then be named, and may be of another family."""


REFERENCE = ReferenceRole("the reference model", "ref_model", "ref_model_adapters", "ref_model_quantization_bit")
TEACHER = ReferenceRole(
    "the teacher", "teacher_model", "teacher_adapters", "teacher_quantization_bit", stands_alone=True
)


class StageSettings(Section):
    """The settings of a stage. This base class is supervised fine-tuning, which has no keys of its own."""

    name: ClassVar[str] = "sft"
    """The value of the key `stage`."""
    row_kind: ClassVar[RowKind] = "answer"
    """A stage whose rows depend on a key makes this a property."""
    measure_labels: ClassVar[dict[str, str]] = {}
    """The titles of its measures in the report. A measure without one is shown by its name.

    Measures share a chart if their titles are equal up to a colon. A `*` stands for a part that varies among runs.
    """
    main_measure: ClassVar[str] = "loss"
    """The measure that shows its progress. Any other than the loss is better if it is larger.

    For a `reward`, each evaluation generates answers, and measures no loss.
    """
    brief_labels: ClassVar[dict[str, str]] = {}
    """The few measures that log lines and plots show beside it, with short names. Without any, they show all."""
    free_keys: ClassVar[tuple[str, ...]] = ()
    """Its keys that change no update, and so may differ on a resume."""
    reference_role: ClassVar[ReferenceRole] = REFERENCE
    """If it `needs_reference`, that model is pinned, recorded and compared on a resume, whatever its role is."""
    reference_keeps_adapter: ClassVar[bool] = False
    """Whether an adapter that is trained further is part of the reference model, as it was at the start."""
    packs_by_default: ClassVar[bool] = False
    """Whether `packing` is on unless it is set."""
    compares_logits: ClassVar[bool] = False
    """Whether its loss takes all logits of the reference model, which then runs just before each pass."""
    learning_rates: ClassVar[dict[str, float]] = {}
    """Its own defaults of `learning_rate`, for `lora` and for `full` tuning."""

    @property
    def method(self) -> str:
        """What follows "It was trained by" on the model card. It names no folder."""
        return "supervised fine-tuning" if self.name == "sft" else f"the stage {self.name}"

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.row_kind == "pair" else 1

    @property
    def has_answers(self) -> bool:
        """Whether its rows ask something, so that a model can be scored on generated answers."""
        return self.row_kind != "text"

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def completion_tokens(self) -> int:
        """The most tokens of a completion that it samples in place of a row's answer, or 0 if it samples none."""
        return 0

    @property
    def reserved_tokens(self) -> int:
        """The room that each row leaves for a completion, in place of its last answer."""
        return self.completion_tokens if self.row_kind == "prompt" else 0

    @property
    def question_format(self) -> str | None:
        """The template that each prompt's last question goes through."""
        return None

    @property
    def completions_per_row(self) -> int:
        """How many it samples for each row, if it samples."""
        return 1

    @property
    def logs_completions(self) -> bool:
        """Whether the run keeps its rewarded completions in the output folder."""
        return False

    @property
    def reads_columns(self) -> bool:
        """Whether the user's own functions get each row's columns, so that none of them is known to be unused."""
        return False

    @classmethod
    def evaluation_keys(cls) -> tuple[str, ...]:
        """Returns its keys that `seetune eval` reads. If one changes on a resume, earlier evaluations are outdated."""
        return tuple(cls.model_fields)

    def faults_in_training(self) -> Iterator[str]:
        """Yields an error message for each of its rules that only a run which trains must keep."""
        yield from ()

    def compared_as(self) -> dict[str, Any]:
        """Returns what a resume compares in the place of some keys' values, such as the content of a file."""
        return {}

    def imbalance(self, good: int, bad: int) -> str:
        """Returns a warning if so many good and bad answers do not suit its settings, and else nothing."""
        return ""

    def refused_keys(self) -> dict[str, str]:
        """Returns the keys, of any section, that must stay at their default, each with its error message."""
        return {}

    def idle_keys(self) -> dict[str, str]:
        """Returns the keys, of any section, that have no effect, each with the reason that follows "because"."""
        return {}


class PreferenceKeys(Section):
    """The keys of the stages that compare a row's likelihood with that under a reference model."""

    pref_beta: PositiveFloat = 0.1
    """The scale of the rewards. For `orpo`, it is the weight of the odds ratio."""
    pref_ftx: NonNegativeFloat = 0
    """The weight of an added supervised loss on the chosen, or good, answers."""


class RolloutKeys(Section):
    """The keys of the stages that train on the model's own samples."""

    max_completion_length: PositiveInt = 512
    """The largest number of tokens in a completion that is sampled for training."""
    rollout_temperature: PositiveFloat = 1
    """The temperature at which those completions are sampled and learned. In training, `temperature` sets it. With
    `stage: distill`, it divides the logits of both models, also on the rows' own answers."""
