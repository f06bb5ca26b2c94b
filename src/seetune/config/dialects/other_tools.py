"""Tools whose settings are recognised, but not read. Naming the tool helps more than a hint for each key would."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seetune.core.errors import ConfigError

ENOUGH_ALONE = ("dataset_name", "peft_config")
"""One of these keys is enough to recognise a tool. Any other single key may be a mistake in a file of ours."""


@dataclass(frozen=True)
class Tool:
    """A tool whose settings are refused, with the keys by which it is recognised."""

    name: str
    signs: str
    """Keys that none of our dialects has."""
    ours: dict[str, str]
    """Our key for some of its keys. They count as signs too, except for the shared ones."""
    advice: str = "Write the settings in seetune's keys."


_SHARED = {"model", "data_path", "freeze_llm", "max_length", "lora_r", "lora_target_modules", "lora_enable"}
_AS_GRPO = "Write them in seetune's keys, with stage: grpo. Your reward function runs as it is."
_PROMPTS_OF_A_STEP = "per_device_train_batch_size times the number of ranks"
_VERL_DATA = {
    "data.train_files": "dataset",
    "data.val_files": "eval_dataset",
    "data.max_prompt_length": "max_prompt_length",
    "data.max_response_length": "max_completion_length",
    "trainer.total_epochs": "num_train_epochs",
    "trainer.save_freq": "save_steps",
}
TOOLS = (
    Tool(
        "Axolotl",
        "sample_packing saves_per_epoch evals_per_epoch dataset_prepared_path lora_target_linear load_in_4bit",
        {
            "base_model": "model_name_or_path",
            "datasets": "dataset",
            "sequence_len": "cutoff_len",
            "val_set_size": "val_size",
            "adapter": "finetuning_type",
            "lora_r": "lora_rank",
            "lora_target_modules": "lora_target",
            "micro_batch_size": "per_device_train_batch_size",
            "num_epochs": "num_train_epochs",
            "lr_scheduler": "lr_scheduler_type",
        },
    ),
    Tool(
        "LLaMA-Factory's v1 trainer",
        "model_class kernel_config init_config optim_config sample_backend batching_strategy",
        {
            "model": "model_name_or_path",
            "train_dataset": "dataset",
            "micro_batch_size": "per_device_train_batch_size",
            "peft_config": "finetuning_type and the lora_ keys",
            "dist_config": "zero_stage",
            "quant_config": "quantization_bit",
        },
        "Its other files, those with model_name_or_path, are read as they are.",
    ),
    Tool(
        "Qwen-VL-Series-Finetune",
        "disable_flash_attn2 use_liger lora_namespan_exclude num_lora_modules vision_lora eval_image_folder",
        {
            "model_id": "model_name_or_path",
            "data_path": "dataset",
            "eval_path": "eval_dataset",
            "image_folder": "media_dir",
            "lora_enable": "finetuning_type",
            "freeze_llm": "freeze_language_model",
            "freeze_merger": "freeze_multi_modal_projector",
            "vision_lr": "vision_learning_rate",
            "merger_lr": "projector_learning_rate",
        },
    ),
    Tool(
        "TRL's scripts",
        """dataset_config dataset_train_split dataset_test_split dataset_streaming datasets dtype attn_implementation
        eos_token assistant_only_loss completion_only_loss load_in_4bit""",
        {
            "dataset_name": "dataset, as hf::ORG/NAME for a hub set",
            "use_peft": "finetuning_type",
            "lora_r": "lora_rank",
            "lora_target_modules": "lora_target",
            "max_length": "cutoff_len",
            "dataset_config": "part of dataset, as in hf::ORG/NAME:CONFIG",
            "dtype": "bf16: true, fp16: true or, for float32, bf16: false",
            "load_in_4bit": "quantization_bit: 4",
            "lora_modules_to_save": "additional_target",
        },
        "Name the method as `stage`, and write the data and the model in seetune's keys. The fields of GRPOConfig, "
        "KTOConfig and DistillationConfig are read, but the batch size counts prompts.",
    ),
    Tool(
        "a Megatron trainer",
        """micro_batch_size global_batch_size tensor_model_parallel_size pipeline_model_parallel_size
        expert_model_parallel_size recompute_granularity lr_warmup_fraction no_save_optim mcore_model""",
        {},
        "It reads those of `swift sft`, and of `llamafactory-cli train` without Megatron.",
    ),
    Tool(
        "verl",
        "actor_rollout_ref data algorithm trainer critic custom_reward_function",
        {
            **_VERL_DATA,
            "data.train_batch_size": _PROMPTS_OF_A_STEP,
            "actor_rollout_ref.model.path": "model_name_or_path",
            "actor_rollout_ref.actor.optim.lr": "learning_rate",
            "actor_rollout_ref.actor.kl_loss_coef": "beta",
            "actor_rollout_ref.actor.clip_ratio_low": "epsilon",
            "actor_rollout_ref.actor.clip_ratio_high": "epsilon_high",
            "actor_rollout_ref.actor.ppo_epochs": "num_iterations",
            "actor_rollout_ref.rollout.n": "num_generations",
            "actor_rollout_ref.rollout.temperature": "temperature",
            "custom_reward_function.path": "reward_funcs, as FILE.py:compute_score",
        },
        _AS_GRPO,
    ),
    Tool(
        "EasyR1",
        "worker data algorithm trainer",
        {
            **_VERL_DATA,
            "data.rollout_batch_size": _PROMPTS_OF_A_STEP,
            "data.prompt_key": "columns.prompt",
            "data.answer_key": "columns.response",
            "data.max_pixels": "image_max_pixels",
            "data.min_pixels": "image_min_pixels",
            "algorithm.kl_coef": "beta",
            "worker.actor.model.model_path": "model_name_or_path",
            "worker.actor.optim.lr": "learning_rate",
            "worker.rollout.n": "num_generations",
            "worker.rollout.temperature": "temperature",
            "worker.reward.reward_function": "reward_funcs",
        },
        _AS_GRPO,
    ),
    Tool(
        "ms-swift 2",
        "dataset_test_ratio check_dataset_strategy use_flash_attn lora_dropout_p train_dataset_sample dtype",
        {"model_id_or_path": "model", "sft_type": "tuner_type", "batch_size": "per_device_train_batch_size"},
        "The flags of its releases 3 and 4 are read.",
    ),
)


def refuse_other_tools(settings: Mapping[str, Any]) -> None:
    """Raises a `ConfigError` that names the tool, if the settings are those of a tool that is not read."""

    def signs(tool: Tool) -> list[str]:
        own = {*tool.signs.split(), *tool.ours} - _SHARED
        return [key for key in settings if key in own]

    tool = max(TOOLS, key=lambda tool: len(signs(tool)))
    alone = "dataset" not in settings and any(key in ENOUGH_ALONE for key in signs(tool))
    if len(signs(tool)) < 2 and not alone:
        return
    renames = "".join(f"\n  {key} is {own}" for key, own in tool.ours.items() if _has(settings, key))
    raise ConfigError(
        f"These are settings for {tool.name} (they have {', '.join(signs(tool)[:3])}), which seetune does not read. "
        f"{tool.advice}{' Here,' if renames else ''}{renames}"
    )


def _has(settings: Any, dotted_key: str) -> bool:
    key, _, rest = dotted_key.partition(".")
    return isinstance(settings, Mapping) and key in settings and (not rest or _has(settings[key], rest))
