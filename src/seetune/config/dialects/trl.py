"""The fields of TRL's configs for GRPO, RLOO, KTO and distillation, as of its release 1.20.

ms-swift has most of them too. Those that are our own keys need no entry, and `stage_names` has the ones whose meaning
depends on the stage.
"""

from pydantic import PositiveInt

from seetune.config.dialects.reading import Reading, Refusal, comparable
from seetune.config.dialects.sampling import WHY_UNCUT
from seetune.config.rules import no_effect
from seetune.config.stages.base import RolloutKeys
from seetune.config.values import Options, as_switch, as_type
from seetune.core.events import Note

RENAMED = {
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
    "teacher_model_name_or_path": "teacher_model",
    "lmbda": "distill_on_policy",
    "router_aux_loss_coef": "moe_aux_loss_coef",
    "dataset_num_proc": "preprocessing_num_workers",
}
TRANSLATED = {
    "max_prompt_length": "If all answers are sampled, it sets `cutoff_len` to itself plus `max_completion_length`.",
    "shuffle_dataset": "With false, it sets `disable_shuffling`.",
    "disable_dropout": "With true, it sets `lora_dropout` to 0.",
    "chat_template_kwargs": "Its entry `enable_thinking` sets that key. Any other entry is refused.",
}
NOTED = {
    "seetune samples with its own engine, on the weights that it trains": """
        use_vllm use_transformers_paged use_transformers_continuous_batching transformers_continuous_batching_config
        cache_implementation ds3_gather_for_generation""",
    "sampler and trainer are one model; sampler_correction weighs what rounding leaves between them": """
        vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_cap
        vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max""",
    "training samples without a pattern; reward the format instead": "vllm_structured_outputs_regex",
    "each step samples just the completions of its own batch; num_iterations makes several updates from them": """
        generation_batch_size steps_per_generation""",
    "an evaluation gives one answer to each row": "num_generations_eval",
    "completions go to completions.jsonl and into the report, and nowhere else": """
        log_multimodal num_completions_to_print log_unique_prompts log_completions_hub_repo""",
    "sampler and trainer share the output layer, in the run's precision": "cast_lm_head_to_fp32",
    "the reference always scores the rows before the first step": "precompute_ref_log_probs precompute_ref_batch_size",
    "there is no padding, and the planner fits the activations to the memory": """
        pad_to_multiple_of activation_offloading""",
}
OF_MISSING_FEATURES = """
    sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
    ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
    max_resample_times"""
"""They only tune what another key switches on, and that one is refused."""
NO_REWARD_MODEL = "rewards come from functions; call the model in one of your own, and name that in reward_funcs"
UNSET = ("none",)
REFUSED = {
    Refusal("remove the key; model_revision, bf16 and quantization_bit say how models are loaded"): """
        model_init_kwargs teacher_model_init_kwargs""",
    Refusal("download that revision, and name its folder as teacher_model", ("main",)): "teacher_model_revision",
    Refusal(f"{WHY_UNCUT}; remove the key"): "min_p generation_kwargs",
    Refusal("the reference model stays as it is at the start; remove the key"): "sync_ref_model",
    Refusal("tokens are learned whatever their entropy is; remove the key", ("1", "1.0")): "top_entropy_quantile",
    Refusal("there is no entropy bonus; remove the key, or raise temperature"): "entropy_coef use_adaptive_entropy",
    Refusal("no completion is left out for its drift; remove the key", UNSET): "off_policy_mask_threshold",
    Refusal("a completion is one turn, and its tool calls are not run; remove the key"): "max_tool_calling_iterations",
    Refusal("remove the key; loss_type: dapo with scale_rewards: batch is the nearest"): "normalize_advantages",
    Refusal("rewards count as they are; remove the key, and clip them in your function"): "reward_clip_range",
    Refusal(NO_REWARD_MODEL): "reward_model_name_or_path",
    Refusal("write the teacher's answers with `seetune predict`, and train on those rows"): "seq_kd",
    Refusal(
        "no further prompts are drawn for groups with equal rewards. Such groups are skipped, so remove the key and "
        "raise the batch size"
    ): "dynamic_sample",
}


def take_trl_keys(reading: Reading, of_prompts: bool) -> None:
    """Translates the keys of `TRANSLATED`. `of_prompts` says whether all answers of the stage are sampled."""
    settings = reading.settings
    if not as_switch("shuffle_dataset", settings.get("shuffle_dataset", True)):
        reading.imply("shuffle_dataset", "disable_shuffling", True)
    without_dropout = as_switch("disable_dropout", settings.get("disable_dropout", False))
    if without_dropout and comparable(settings.pop("lora_dropout", 0)) != 0:
        reading.notes.append(Note("disable_dropout: lora_dropout is 0."))
    for name, value in as_type("chat_template_kwargs", Options, settings.get("chat_template_kwargs", {})).items():
        if name == "enable_thinking":
            reading.imply("chat_template_kwargs", name, value)
        else:
            reading.refuse("chat_template_kwargs", name, "only enable_thinking reaches the template; remove it")
    if "max_prompt_length" in settings and of_prompts:
        prompt = as_type("max_prompt_length", PositiveInt, settings["max_prompt_length"])
        reading.imply("max_prompt_length", "cutoff_len", with_completion(reading, prompt))
    elif "max_prompt_length" in settings:
        reading.notes += no_effect({"max_prompt_length": "a prompt is never cut, and cutoff_len limits the whole row"})


def with_completion(reading: Reading, prompt_tokens: int) -> int:
    """Returns the `cutoff_len` that leaves this many tokens to a prompt."""
    length = reading.settings.get("max_completion_length", RolloutKeys().max_completion_length)
    return prompt_tokens + as_type("max_completion_length", PositiveInt, length)
