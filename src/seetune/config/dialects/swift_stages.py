"""The flags and defaults of ms-swift's `swift rlhf` and `swift pt`, beyond those of `swift sft` and of TRL."""

import math
from typing import Any

from pydantic import PositiveInt

from seetune.config.dialects import stage_names
from seetune.config.dialects.reading import Reading, Refusal, comparable, lowered
from seetune.config.dialects.trl import UNSET, with_completion
from seetune.config.stages.grpo import GrpoSettings
from seetune.config.values import as_type
from seetune.core.events import Note

RENAMED = {
    "rpo_alpha": "pref_ftx",
    "label_smoothing": "dpo_label_smoothing",
    "overlong_filter": "mask_truncated_completions",
    "rollout_importance_sampling_mode": "sampler_correction",
    "rollout_importance_sampling_threshold": "sampler_correction_cap",
}
TRANSLATED = ("advantage_estimator", "kl_in_reward", "response_length", "cpo_alpha")
LISTS = """
    loss_type loss_weights reward_funcs reward_weights teacher_adapters chord_sft_dataset
    reward_model reward_adapters reward_model_type reward_model_revision reward_template reward_model_plugin
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_group_port"""
NOTED = {
    "the cosine reward is not built in, and a reward of your own gets its options from reward_function_kwargs": """
        cosine_min_len_value_wrong cosine_max_len_value_wrong cosine_min_len_value_correct
        cosine_max_len_value_correct cosine_max_len""",
    "seetune samples with its own engine, on the weights that it trains": """
        async_generate sleep_level move_model_batches offload_optimizer offload_model enable_flattened_weight_sync""",
    "the teacher is read from its own config, and the planner counts it": """
        teacher_model_type teacher_deepspeed offload_teacher_model""",
    "the entropy and the sampler's gap are always logged": "log_entropy log_rollout_offpolicy_metrics",
    "completions go to completions.jsonl and into the report, and nowhere else": "wandb_log_unique_prompts",
}
OF_MISSING_FEATURES = """
    discopop_tau center_rewards_coefficient reward_adapters reward_model_revision reward_template reward_model_plugin
    num_ppo_epochs whiten_rewards kl_coef cliprange vf_coef cliprange_value gamma lam num_mini_batches
    local_rollout_forward_batch_size num_sample_generations missing_eos_penalty
    chord_sft_per_device_train_batch_size chord_enable_phi_function chord_mu_warmup_steps
    chord_mu_decay_steps chord_mu_peak chord_mu_valley max_turns completion_length_limit_scope tau_pos tau_neg
    teacher_kl_coef teacher_tag_key rlsd_lambda rlsd_reweight_clip_range rlsd_lambda_warmup_steps
    rlsd_lambda_decay_steps rlsd_negative_only sdar_gate_beta real_tau
    fipo_decay_rate fipo_clip_range fipo_clip_high_only fipo_safety_threshold"""
REFUSED = {
    Refusal("download that revision, and name its folder as --teacher_model"): "teacher_model_revision",
    Refusal("the teacher runs here, over its whole vocabulary; remove the flag, and name a --teacher_model"): """
        teacher_model_server gkd_logits_topk""",
    Refusal("a completion is one turn, without an environment; remove the flag"): """
        multi_turn_scheduler use_gym_env gym_env""",
    Refusal("only the rewards are learned from; remove the flag, or train in two runs"): """
        chord_sft_dataset advantage_reweight sdar_loss_coef""",
    Refusal("no completion is left out for its drift; remove the flag", UNSET): "off_policy_sequence_mask_delta",
}
_STEERS_SAMPLING = ("stop_words", "response_prefix", "structured_outputs_regex")
_IN_UPDATES = ("max_steps", "warmup_steps", "logging_steps", "save_steps", "eval_steps")


def take_swift_stage(reading: Reading) -> set[str]:
    """Sets the stage with ms-swift's defaults for it. Returns the flags that keep their name and meaning under it."""
    settings = reading.settings
    is_rlhf = "rlhf_type" in settings  # beside `swift sft`'s flags, `--stage dpo` keeps our own defaults
    if lowered(settings.get("rlhf_type", "dpo")) != "dpo":
        reading.note_idle({"rpo_alpha": "--rlhf_type is not dpo"})
    stage = stage_names.take_stage(reading)
    if stage == "dpo" and is_rlhf:
        _take_pairs(reading)
    elif stage == "grpo":
        _take_grpo(reading)
    elif stage == "distill":
        _take_gkd(reading)
    elif stage == "pt":
        _take_pretraining(reading)
    if stage != "grpo":
        reading.note_idle(
            dict.fromkeys(("num_generations", "advantage_estimator", "kl_in_reward"), "--rlhf_type is not grpo")
        )
    reading.note_idle({"cpo_alpha": "--rlhf_type is not simpo", "response_length": "nothing is sampled"})
    if not stage_names.sampled_share(reading):
        return set()
    for flag in _STEERS_SAMPLING:
        if value := settings.pop(flag, None):
            reading.refuse(flag, value, "a completion is sampled freely, up to its end token; remove the flag")
    return {"enable_thinking"}


def _default(reading: Reading, flag: str, key: str, value: Any) -> None:
    """Gives our key ms-swift's default, unless the flag that will set it is given."""
    if flag not in reading.settings:
        reading.default(**{key: value})


def _take_pairs(reading: Reading) -> None:
    reading.default(loss_scale="last_round")
    if reading.settings.get("pref_loss") == "simpo" and "pref_loss" in reading.written_as:
        _default(reading, "beta", "pref_beta", 2)
        reading.rename("cpo_alpha", "pref_ftx")
        reading.default(simpo_gamma=1, pref_ftx=1)


def _take_sampling(reading: Reading) -> None:
    _default(reading, "temperature", "rollout_temperature", 0.9)
    for flag in ("max_new_tokens", "response_length"):  # the later one wins, as in ms-swift
        if flag in reading.settings:
            reading.settings["max_completion_length"] = reading.settings.pop(flag)
            reading.written_as["max_completion_length"] = f"--{flag}"
    reading.default(loss_scale="last_round")
    if "max_length" in reading.settings and stage_names.sampled_share(reading) == 1:  # it limits the prompt alone
        prompt = as_type("--max_length", PositiveInt, reading.settings["max_length"])
        reading.settings["max_length"] = with_completion(reading, prompt)


def _take_gkd(reading: Reading) -> None:
    reading.rename("lmbda", "distill_on_policy")
    reading.default(distill_on_policy=0.5)
    _default(reading, "beta", "distill_beta", 0.5)
    _take_sampling(reading)


def _take_grpo(reading: Reading) -> None:
    settings = reading.settings
    _take_sampling(reading)
    if "max_length" in settings and lowered(settings["loss_scale"]) == "last_round":
        reading.default(truncation_strategy="left")
    if teacher := settings.pop("teacher_model", None):
        reading.refuse("teacher_model", teacher, "a run learns from rewards or from a teacher; use --rlhf_type gkd")
    if lowered(settings.get("scale_rewards")) == "gdpo":
        del settings["scale_rewards"]
        reading.put("scale_rewards", "multi_objective_aggregation", "normalize_then_sum")
    if lowered(settings.get("importance_sampling_level")) == "sequence_token":
        settings["importance_sampling_level"] = "sequence"  # with one advantage for all tokens, the gradient is equal
    reading.default(beta=0.04, gradient_accumulation_steps=1, dataloader_drop_last=True)
    _take_estimator(reading, with_kl=comparable(settings["beta"]) != 0)


def _take_estimator(reading: Reading, with_kl: bool) -> None:
    settings = reading.settings
    estimator = reading.word("advantage_estimator", "grpo")
    if estimator == "rloo":
        if lowered(settings.get("loss_type", "grpo")) == "grpo":
            settings["loss_type"] = "rloo"
        reading.imply("--advantage_estimator rloo", "loss_type", "rloo")
        if lowered(settings.get("scale_rewards", "")) == "none":
            del settings["scale_rewards"]
        text = "as in TRL, the loss adds up a completion's tokens, where ms-swift averages them."
        reading.notes.append(Note(f"--advantage_estimator rloo: {text}"))
    elif estimator != "grpo":
        reading.refuse("advantage_estimator", estimator, "use rloo, or grpo with --scale_rewards batch")
    reading.default(loss_type="grpo")
    is_rloo = lowered(settings["loss_type"]) == "rloo"
    if reading.switch("kl_in_reward", is_rloo) != is_rloo and with_kl:
        reason = "the KL term is in the reward with rloo, and otherwise in the loss; remove the flag"
        reading.refuse("kl_in_reward", lowered(not is_rloo), reason)
    if with_kl and not is_rloo:
        reading.default(use_bias_correction_kl=False)


def _take_pretraining(reading: Reading) -> None:
    if reading.switch("use_chat_template", False):
        reading.refuse("use_chat_template", "true", "texts have no template; use `seetune sft --loss_scale all`")
    if (scale := reading.word("loss_scale", "all")) != "all":
        reading.refuse("loss_scale", scale, "every token of a text is learned; remove the flag")
    if reading.word("truncation_strategy", "split") != "split":
        reading.notes.append(Note("--truncation_strategy: no effect, because a long text is split."))
    reading.default(packing=False)


def uses_dropout(reading: Reading) -> bool:
    return reading.settings.get("stage") not in ("dpo", "kto", "distill")


def has_rollout_keys(reading: Reading) -> bool:
    return reading.settings.get("stage") in ("grpo", "distill")


def drops_long_rows(reading: Reading) -> bool:
    return reading.settings.get("stage") != "pt"


def batch_items_per_row(reading: Reading) -> int:
    """Returns how much of ms-swift's batch size one row takes, since that counts completions."""
    if reading.settings.get("stage") != "grpo":
        return 1
    group = reading.settings.get("num_generations", GrpoSettings().num_generations)
    return as_type("--num_generations", PositiveInt, group)


def take_step_counts(reading: Reading) -> None:
    """Turns ms-swift's numbers of updates into numbers of steps, each of which makes `num_iterations` updates."""
    settings = reading.settings
    updates = as_type("--num_iterations", PositiveInt, settings.get("num_iterations", 1))
    if settings.get("stage") != "grpo" or updates == 1:
        return
    if lowered(settings.get("save_strategy", "steps")) == "steps":
        reading.default(save_steps=500)
    numbers = {key: comparable(settings.get(key)) for key in _IN_UPDATES}
    steps = {key: math.ceil(n / updates) for key, n in numbers.items() if isinstance(n, float) and 1 <= n < math.inf}
    settings |= steps
    meant = ", ".join(f"{key} is {count}" for key, count in steps.items())
    reading.notes.append(Note(f"ms-swift counts updates. A step here makes {updates} of them, so {meant}."))
