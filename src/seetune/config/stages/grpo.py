"""The settings of `stage: grpo`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonPositiveFloat, PositiveFloat, PositiveInt

from seetune.config.question_format import QuestionFormat
from seetune.config.reward_names import Entries, faults_of, faults_of_options, name_of
from seetune.config.stages.base import ROLLOUT_LABELS, ReferenceSettings, RolloutKeys, StageSettings
from seetune.config.values import Numbers, Options, Word
from seetune.metrics.functions import REWARDS, function_digest, place_and_name

LossType = Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo", "rloo"]
SamplerCorrection = Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
EPSILON, GSPO_EPSILONS, CISPO_CAP = 0.2, (3e-4, 4e-4), 5.0
MOST_GENERATIONS, MOST_ITERATIONS = 1024, 100


class GrpoSettings(StageSettings, RolloutKeys):
    """Learning from rewards. With `stage: grpo`, the model samples answers, and learns from those that score higher."""

    name = "grpo"
    row_kind = "prompt"
    free_keys = ("reward_timeout", "max_steps_without_signal", "log_completions")
    reference_keeps_adapter = True
    learning_rates: ClassVar[dict[str, float]] = {"lora": 1e-5, "full": 1e-6}
    main_measure = "reward"
    measure_labels: ClassVar[dict[str, str]] = {
        "reward": "Reward",
        "rewards/*/mean": "Reward from *",
        "reward_std": "Spread of the rewards: total",
        "rewards/*/std": "Spread of the rewards: *",
        "frac_reward_zero_std": "Share without signal: of all groups",
        "frac_reward_all_lowest": "Share without signal: all lowest",
        "frac_reward_all_highest": "Share without signal: all highest",
        "kl": "KL from the reference model",
        "clip_ratio/region_mean": "Share of tokens clipped",
        **ROLLOUT_LABELS,
    }
    brief_labels: ClassVar[dict[str, str]] = {
        "rewards/*/mean": "*",
        "completions/mean_length": "length",
        "frac_reward_zero_std": "no_signal",
        "kl": "kl",
    }

    reward_funcs: Entries = ()
    """The rewards: built-in names, or your own functions as `file.py:name`."""
    reward_weights: Numbers = ()
    """The weight of each reward. If it is unset, all weigh 1."""
    reward_style: Annotated[Literal["auto", "trl", "swift", "easyr1", "verl", "plain"], Word] = "auto"
    """The tool whose way of calling your functions expect. `auto` tells it from each function's signature."""
    reward_timeout: Annotated[float, Field(gt=0, le=86_400)] = 60
    """The number of seconds that one call of a reward may take before the run ends."""
    reward_function_kwargs: Options = {}
    """Further named arguments. Each of your functions gets those that it takes."""
    external_plugins: Entries = ()
    """Python files that register rewards in ms-swift's `orms`. `reward_funcs` can then use their names."""
    soft_max_length: PositiveInt | None = None
    """The number of tokens at which `soft_overlong` reaches -1. If it is unset, it is `max_completion_length`."""
    soft_cache_length: PositiveInt | None = None
    """`soft_overlong` starts to fall so many tokens earlier. If it is unset, that is a fifth of `soft_max_length`."""
    repetition_n_grams: Annotated[int, Field(ge=1, le=100)] = 3
    """The number of words in the runs that `repetition` counts."""
    repetition_max_penalty: NonPositiveFloat = -1
    """The value of `repetition` for a completion in which every run is a repeat."""
    format_prompt: QuestionFormat | None = None
    """A Jinja file or template that each row's last question goes through, as `content`. A run stores its text."""
    num_generations: Annotated[int, Field(ge=2, le=MOST_GENERATIONS)] = 8
    """The number of completions for each prompt. The batch size counts prompts, not completions."""
    loss_type: Annotated[LossType, Word] = "dapo"
    """The loss: `dapo`, `grpo`, `dr_grpo`, `gspo`, `cispo` or `rloo`."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], Word] = "group"
    """Divides each advantage by the standard deviation of the rewards in its `group`, or in the whole `batch` of the
    step, or by `none`."""
    multi_objective_aggregation: Annotated[Literal["sum_then_normalize", "normalize_then_sum"], Word] = (
        "sum_then_normalize"
    )
    """With `normalize_then_sum`, each reward is standardized in its group before they are added, as in GDPO."""
    beta: NonNegativeFloat = 0
    """The weight of the KL divergence from the reference model. With 0, there is no reference model."""
    use_bias_correction_kl: bool = True
    """Multiplies the KL term by the probability ratio, so that its gradient is that of KL(policy, reference)."""
    num_iterations: Annotated[int, Field(ge=1, le=MOST_ITERATIONS)] = 1
    """The number of updates that a step makes from its completions."""
    importance_sampling_level: Annotated[Literal["token", "sequence"], Word] = "token"
    """With `sequence`, all tokens of a completion have the geometric mean of their probability ratios, as in `gspo`."""
    epsilon: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The probability ratio is clipped this far below 1. If it is unset, it is 0.2, or 0.0003 for `gspo`."""
    epsilon_high: PositiveFloat | None = None
    """The ratio is clipped this far above 1. If it is unset, it is `epsilon`, or 0.0004 for `gspo`. For `cispo`, it is
    the largest ratio itself, and 5 if it is unset."""
    delta: Annotated[float, Field(gt=1)] | None = None
    """The largest ratio for a completion with a negative advantage. If it is unset, there is none."""
    mask_truncated_completions: bool = False
    """Leaves the completions that reach `max_completion_length` out of the loss. Their rewards still count."""
    sampler_correction: Annotated[SamplerCorrection, Word] = "none"
    """Weighs each `token` or `sequence` by the trainer's probability over the sampler's, which differ by rounding. A
    weight above `sampler_correction_cap` is lowered to it with `truncate`, and becomes 0 with `mask`."""
    sampler_correction_cap: Annotated[float, Field(gt=1)] = 2
    """The largest weight of `sampler_correction`."""
    max_steps_without_signal: PositiveInt = 50
    """The run stops after this many steps in a row in which the completions of each prompt had equal rewards."""
    log_completions: bool = True
    """Writes every completion with its rewards to `completions.jsonl`, and keeps a few groups for the report."""

    @property
    def method(self) -> str:
        names = ", ".join(map(name_of, self.reward_funcs))
        rewards = "rewards" if len(self.reward_funcs) > 1 else "reward"
        return f"reinforcement learning (GRPO with the {self.loss_type} loss) from the {rewards} {names}"

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    @property
    def completion_tokens(self) -> int:
        return self.max_completion_length

    @property
    def logs_completions(self) -> bool:
        return self.log_completions

    @property
    def reads_columns(self) -> bool:
        return self.runs_own_code

    @property
    def runs_own_code(self) -> bool:
        return bool(self.external_plugins) or any(":" in name for name in self.reward_funcs)

    @property
    def weights(self) -> tuple[float, ...]:
        return self.reward_weights or (1.0,) * len(self.reward_funcs)

    @property
    def overlong_range(self) -> tuple[int, int]:
        """The length at which `soft_overlong` is lowest, and the number of tokens over which it falls."""
        longest = self.soft_max_length or self.max_completion_length
        return longest, self.soft_cache_length or max(longest // 5, 1)

    @property
    def question_format(self) -> str | None:
        return self.format_prompt

    @property
    def completions_per_row(self) -> int:
        return self.num_generations

    @property
    def clip_range(self) -> tuple[float, float]:
        """The smallest and the largest probability ratio that still has a gradient in the advantage's direction."""
        if self.loss_type == "cispo":
            return 0, self.epsilon_high or CISPO_CAP
        is_preset = self.loss_type == "gspo" and self.epsilon is None
        below, above = GSPO_EPSILONS if is_preset else (self.epsilon or EPSILON,) * 2
        return 1 - below, 1 + (self.epsilon_high or above)

    @classmethod
    def evaluation_keys(cls) -> tuple[str, ...]:
        of_rewards = (key for key in cls.model_fields if key.startswith(("reward_", "soft_", "repetition_")))
        return "max_completion_length", "format_prompt", "external_plugins", *of_rewards

    def faults_in_training(self) -> Iterator[str]:
        yield from faults_of(self.reward_funcs, self.reward_weights, self.external_plugins)
        yield from faults_of_options(self.reward_function_kwargs)
        longest, margin = self.overlong_range
        if "soft_overlong" in self.reward_funcs and self.soft_cache_length and margin >= longest:
            yield f"soft_cache_length: {margin} must be below {longest}, or giving up early would pay. Lower it."

    def compared_as(self) -> dict[str, Any]:
        def with_code(name: str, place: str, function: str = "") -> str:
            code = place and function_digest(REWARDS, place, function)
            return f"{name} (code {code[:12]})" if code else name

        return {
            "reward_funcs": [with_code(name_of(entry), *place_and_name(entry)) for entry in self.reward_funcs],
            "reward_weights": list(self.weights),
            "external_plugins": [with_code("plug-in", place) for place in self.external_plugins],
        }

    def refused_keys(self) -> dict[str, str]:
        return {
            key: f"{key} does not go with stage: grpo, which learns only the completions that it samples. Remove it."
            for key in ("packing", "train_on_prompt")
        }

    def idle_keys(self) -> dict[str, str]:
        idle = {"loss_average": "loss_type decides what weighs the same", "compute_accuracy": "no solution is learned"}
        if not self.beta:
            idle |= dict.fromkeys((*ReferenceSettings.model_fields, "use_bias_correction_kl"), "beta is 0")
        if not self.runs_own_code:
            idle |= dict.fromkeys(
                ("reward_style", "reward_timeout", "reward_function_kwargs"), "all rewards are built in"
            )
        if not self.external_plugins:  # their classes get all settings
            of_rewards = {"soft_overlong": ("soft_max_length", "soft_cache_length")}
            of_rewards["repetition"] = ("repetition_n_grams", "repetition_max_penalty")
            for name in sorted(of_rewards.keys() - set(self.reward_funcs)):
                idle |= dict.fromkeys(of_rewards[name], f"reward_funcs lacks {name}")
        if self.sampler_correction == "none":
            idle["sampler_correction_cap"] = "sampler_correction is none"
        if self.loss_type == "cispo":
            idle |= dict.fromkeys(("epsilon", "delta"), "cispo only caps the ratio, at epsilon_high")
        if self.loss_type == "rloo":
            keys = "scale_rewards", "multi_objective_aggregation", "importance_sampling_level", "use_bias_correction_kl"
            idle |= dict.fromkeys(keys, "loss_type is rloo")
        elif self.multi_objective_aggregation == "normalize_then_sum":
            idle["scale_rewards"] = "normalize_then_sum scales the rewards itself"
        if self.num_iterations == 1:
            keys = "epsilon", "epsilon_high", "delta", "importance_sampling_level"
            idle |= dict.fromkeys(keys, "with num_iterations: 1 the probability ratio is always 1")
        return idle
