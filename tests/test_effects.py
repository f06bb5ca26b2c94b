"""Every key of the schema changes something that can be seen from outside. A key without a case fails here."""

import ast
import re
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import effects as sees
import huggingface_hub
import pytest

from seetune.config.schema import SECTION_OF, SECTIONS


class Case:
    """`observer` sees something else once the key has `value`, beside the settings in `context`."""

    def __init__(self, observer, value, **context):
        self.observer, self.value, self.context = observer, value, context


@dataclass
class CoveredBy:
    """For a key that needs a GPU, a compiler, a hub or a process that hangs."""

    file: str
    test: str


HUB = {"model_name_or_path": "maker/model", "cache_dir": "hub"}
ADAPTER = {"adapter_name_or_path": "earlier"}
THINKS = {"model_name_or_path": "thinker", "dataset": "turns.jsonl"}
QLORA = {"quantization_bit": 4}
VIDEO = {"dataset": "video.jsonl"}
TWO_SETS = {"dataset": "rows.jsonl,few.jsonl"}
FREEZE = {"finetuning_type": "freeze"}
DPO = {"stage": "dpo", "dataset": "pairs.jsonl"}
DISTILL = {"stage": "distill", "teacher_model": "tuned", "distill_on_policy": False}
KTO = {"stage": "kto", "dataset": "marked.jsonl"}
ALL_PARTS = {"train_vision": "lora", "train_projector": "lora"}
ON_GPU = {"use_cpu": False}
FLOAT32 = ON_GPU | {"bf16": False}
EVAL = {"eval_dataset": "few.jsonl"}
EACH_STEP = EVAL | {"eval_strategy": "steps", "eval_steps": 1}
SAVES = {"save_strategy": "steps", "save_steps": 1}
CONTEST = EACH_STEP | SAVES | {"custom_metric": "metric.py:length"}
NO_PROGRESS = CONTEST | {"metric_for_best_model": "length"}
SWANLAB = {"use_swanlab": True}
TAUGHT = {"model_name_or_path": "tuned", "max_new_tokens": 16}
REWARDED = {"stage": "grpo", "reward_funcs": "reward.py:tokens", "max_completion_length": 6, "num_generations": 2}
REWARDED_FOR_FORM = REWARDED | {"reward_funcs": "reward.py:is_text"}
IN_FOURS = REWARDED | {"num_generations": 4}
TWO_UPDATES = IN_FOURS | {"num_iterations": 2}
SAMPLER_DIFFERS = IN_FOURS | {"lora_dropout": 0.5}
OVERLONG = REWARDED | {"reward_funcs": "soft_overlong", "max_completion_length": 16}
REPEATS = REWARDED | {"reward_funcs": "repetition", "dataset": "repeats.jsonl"}
SAMPLES = {"do_sample": True}

CASES = {
    "model_name_or_path": Case(sees.fed, "smol"),
    "model_revision": Case(sees.fed, "other", **HUB),
    "model_hub": Case(sees.sent_to_modelscope, "modelscope", **HUB),
    "cache_dir": Case(sees.fed, "other_hub", **HUB),
    "hf_hub_token": Case(sees.sent_to_the_hub, "hf_secret"),
    "ms_hub_token": Case(sees.sent_to_modelscope, "secret", **HUB, model_hub="modelscope"),
    "add_tokens": Case(sees.fed, "Answer"),
    "add_special_tokens": Case(sees.fed, "Answer"),
    "resize_vocab": Case(sees.weights, True, model_name_or_path="outgrown"),
    "adapter_name_or_path": Case(sees.weights, "earlier"),
    "adapter_folder": Case(sees.weights, "inside", **ADAPTER),
    "create_new_adapter": Case(sees.weights, True, **ADAPTER),
    "template": Case(sees.fed, "qwen3_vl", model_name_or_path="qwen3"),
    "default_system": Case(sees.fed, "Be brief."),
    "format_prompt": Case(sees.fed, "{{ content }} Think.", stage="grpo", reward_funcs="accuracy"),
    "strip_text": Case(sees.fed, True),
    "enable_thinking": Case(sees.fed, True, **THINKS),
    "preserve_thinking": Case(sees.fed, True, **THINKS),
    "quantization_bit": Case(sees.weights, 4),
    "quantization_method": Case(sees.is_refused, "hqq", **QLORA),
    "quantization_type": Case(sees.weights, "fp4", **QLORA),
    "double_quantization": Case(sees.weights, False, **QLORA),
    # Images and video
    "image_max_pixels": Case(sees.fed, 56 * 56),
    "image_min_pixels": Case(sees.fed, 224 * 224),
    "image_size": Case(sees.fed, 32, model_name_or_path="smol"),
    "pixel_range": Case(sees.pixels, "0,8191", dataset="deep.jsonl", pixel_range="0,4095"),
    "video_max_pixels": Case(sees.fed, 56 * 84, **VIDEO),
    "video_min_pixels": Case(sees.fed, 60_000, **VIDEO),
    "video_pixels_per": Case(sees.fed, "model", **VIDEO, model_name_or_path="qwen3"),
    "video_fps": Case(sees.fed, 4, **VIDEO),
    "video_minlen": Case(sees.fed, 12, **VIDEO),
    "video_maxlen": Case(sees.fed, 2, **VIDEO),
    "box_tokens": Case(sees.fed, True, dataset="boxed.jsonl"),
    "box_format": Case(sees.fed, "list", dataset="boxed.jsonl", model_name_or_path="internvl"),
    "media_timeout": Case(sees.is_refused_when_indexed_anew, 1e-6, **VIDEO),
    "allow_media_hosts": Case(sees.is_refused_with_a_local_url, "127.0.0.1"),
    # Data
    "dataset": Case(sees.fed, "few.jsonl"),
    "eval_dataset": Case(sees.accounts, "few.jsonl"),
    "folder_splits": Case(sees.accounts, False, dataset="split"),
    "dataset_dir": Case(sees.fed, "two", dataset="named", dataset_dir="one"),
    "media_dir": Case(sees.fed, "two", dataset="elsewhere.jsonl", media_dir="one"),
    "encoding": Case(sees.fed, "cp1251", dataset="legacy.csv", encoding="cp1252"),
    "columns": Case(sees.fed, {"response": "better"}, dataset="fields.jsonl"),
    "ignore_columns": Case(sees.is_refused, "mask", dataset="masked.jsonl"),
    "prompt": Case(sees.fed, "What is it?", dataset="captions.jsonl", prompt="Describe it."),
    "classes": Case(sees.fed, "cat", dataset="pets"),
    "box_frame": Case(sees.fed, "thousandths", dataset="written_box.jsonl", box_frame="pixels"),
    "cutoff_len": Case(sees.fed, 85),
    "on_overlong": Case(sees.fed, "shrink", cutoff_len=85),
    "on_bad_row": Case(sees.is_refused, "skip", dataset="one_bad.jsonl"),
    "max_bad_share": Case(sees.is_refused, 0.1, dataset="one_bad.jsonl", on_bad_row="skip"),
    "max_samples": Case(sees.fed, 2),
    "val_size": Case(sees.accounts, 2),
    "split_by": Case(sees.accounts, "row", val_size=1),
    "eval_on_each_dataset": Case(sees.log, True, **EACH_STEP),
    "train_on_prompt": Case(sees.fed, True),
    "mask_history": Case(sees.fed, True, dataset="turns.jsonl"),
    "mix_strategy": Case(sees.accounts, "interleave_over", **TWO_SETS),
    "interleave_probs": Case(sees.accounts, "0.1,0.9", **TWO_SETS, mix_strategy="interleave_over"),
    "packing": Case(sees.weights, True),
    "group_by_media": Case(sees.weights, True),
    "augment": Case(sees.weights, "hflip=1"),
    "disable_shuffling": Case(sees.weights, True),
    "data_seed": Case(sees.weights, 1),
    "dataloader_drop_last": Case(sees.weights, True, per_device_train_batch_size=4),
    "dataloader_num_workers": Case(sees.several_decoders, 4, dataloader_num_workers=1),
    "preprocessing_num_workers": Case(sees.forks, 1, dataset="many.jsonl"),
    "overwrite_cache": Case(sees.indexes_again, True),
    # What trains
    "finetuning_type": Case(sees.weights, "full"),
    "train_vision": Case(sees.weights, "lora"),
    "train_projector": Case(sees.weights, "full"),
    "train_language": Case(sees.weights, "frozen", **ALL_PARTS),
    "lora_target": Case(sees.weights, "q_proj"),
    "lora_rank": Case(sees.weights, 4),
    "lora_alpha": Case(sees.weights, 4),
    "lora_dropout": Case(sees.weights, 0.5),
    "use_rslora": Case(sees.weights, True),
    "use_dora": Case(sees.weights, True),
    "additional_target": Case(sees.weights, "norm"),
    "freeze_trainable_layers": Case(sees.weights, 1, **FREEZE),
    "freeze_trainable_modules": Case(sees.weights, "mlp", **FREEZE),
    "freeze_extra_modules": Case(sees.weights, "norm", **FREEZE),
    "print_param_status": Case(sees.lists_parameters, True),
    # Preference tuning
    "stage": Case(sees.is_refused, "sft", **DPO),
    "pref_loss": Case(sees.weights, "ipo", **DPO),
    "pref_beta": Case(sees.weights, 0.5, **DPO),
    "pref_ftx": Case(sees.weights, 1, **DPO),
    "simpo_gamma": Case(sees.weights, 3, **DPO, pref_loss="simpo"),
    "dpo_label_smoothing": Case(sees.weights, 0.3, **DPO),
    "kto_chosen_weight": Case(sees.weights, 3, **KTO),
    "kto_rejected_weight": Case(sees.weights, 3, **KTO),
    "ref_model": Case(sees.weights, "tuned", **DPO),
    "ref_model_adapters": Case(sees.weights, "earlier", **DPO),
    "ref_model_quantization_bit": Case(sees.weights, 4, **DPO),
    # Distillation
    "teacher_model": Case(sees.weights, "model", **DISTILL),
    "teacher_adapters": Case(sees.weights, "earlier", **DISTILL | {"teacher_model": "model"}),
    "teacher_quantization_bit": Case(sees.weights, 4, **DISTILL),
    "distill_beta": Case(sees.weights, 0, **DISTILL),
    "distill_on_policy": Case(sees.weights, 0.5, **DISTILL, max_completion_length=4),
    "sft_alpha": Case(sees.weights, 1, **DISTILL),
    # Optimizer
    "optim": Case(sees.weights, "sgd"),
    "learning_rate": Case(sees.weights, 0.01),
    "vision_learning_rate": Case(sees.weights, 0.01, **ALL_PARTS),
    "projector_learning_rate": Case(sees.weights, 0.01, **ALL_PARTS),
    "loraplus_lr_ratio": Case(sees.weights, 4),
    "adam_beta1": Case(sees.weights, 0.5),
    "adam_beta2": Case(sees.weights, 0.5),
    "adam_epsilon": Case(sees.weights, 0.1),
    "weight_decay": Case(sees.weights, 0.5),
    "max_grad_norm": Case(sees.weights, 0.001),
    "loss_average": Case(sees.weights, "sample"),
    "moe_aux_loss_coef": Case(sees.weights, 1, model_name_or_path="experts"),
    # Schedule
    "per_device_train_batch_size": Case(sees.weights, 3),
    "gradient_accumulation_steps": Case(sees.weights, 2),
    "num_train_epochs": Case(sees.weights, 0.5),
    "max_steps": Case(sees.weights, 1),
    "lr_scheduler_type": Case(sees.weights, "cosine"),
    "lr_scheduler_kwargs": Case(sees.weights, {"num_cycles": 2}, lr_scheduler_type="cosine"),
    "warmup_steps": Case(sees.weights, 2),
    "warmup_ratio": Case(sees.weights, 0.5),
    "seed": Case(sees.weights, 1),
    "max_nonfinite_steps": Case(sees.outcome_with_a_nan, 1),
    # Precision, memory and devices
    "bf16": Case(sees.memory, True, **FLOAT32),
    "fp16": Case(sees.memory, True, **FLOAT32),
    "pure_bf16": Case(sees.memory, True, **ON_GPU),
    "tf32": CoveredBy("test_gpu_faults.py", "test_tf32_reaches_torchs_matrix_products"),
    "use_cpu": Case(sees.memory_here, False),
    "flash_attn": Case(sees.attention_kernel, "eager"),
    "memory_budget": Case(sees.memory, 1, **ON_GPU),
    "pack_tokens": Case(sees.passes, 110),
    "recompute_layers": Case(sees.passes, 4),
    "feature_cache_size": Case(sees.passes, 0, num_train_epochs=2),
    "torch_compile": CoveredBy("test_reuse.py", "test_compiled_layers_give_the_same_update_and_compile_once"),
    "per_device_eval_batch_size": Case(sees.passes_to_answer, 1),
    "engine": Case(sees.memory, "deepspeed", **ON_GPU, zero_stage=2),
    "zero_stage": Case(sees.memory, 3, **ON_GPU),
    "offload": Case(sees.memory, "cpu", **ON_GPU, zero_stage=2),
    "stall_timeout": CoveredBy("test_resuming.py", "test_when_a_single_process_stalls"),
    # Logging, evaluation and saving
    "output_dir": Case(sees.files, "other"),
    "overwrite_output_dir": Case(sees.outcome_in_a_used_folder, True, seed=1),
    "resume_from_checkpoint": Case(sees.passes, "earlier/checkpoint-2"),
    "force_resume": Case(sees.outcome_in_a_used_folder, True, num_train_epochs=2),
    "do_train": Case(sees.weights, False, **EVAL),
    "do_eval": Case(sees.files, False, **EVAL),
    "do_predict": Case(sees.files, True, **EVAL),
    "predict_with_generate": Case(sees.log, True, **EACH_STEP),
    "compute_accuracy": Case(sees.log, True, **EACH_STEP),
    "task": Case(sees.log, "classes", predict_with_generate=True, **EACH_STEP),
    "custom_metric": Case(sees.log, "metric.py:length", **EACH_STEP),
    "logging_strategy": Case(sees.log, "no", logging_steps=1),
    "logging_steps": Case(sees.log, 2, logging_steps=1),
    "logging_first_step": Case(sees.log, True, logging_steps=2),
    "plot_loss": Case(sees.files, True),
    "eval_strategy": Case(sees.log, "no", **EACH_STEP),
    "eval_steps": Case(sees.log, 2, **EACH_STEP),
    "eval_delay": Case(sees.log, 2, **EACH_STEP),
    "eval_on_start": Case(sees.log, True, **EACH_STEP),
    "save_strategy": Case(sees.files, "epoch"),
    "save_steps": Case(sees.files, 2, **SAVES),
    "save_total_limit": Case(sees.files, 1, **SAVES),
    "save_only_model": Case(sees.files, True, **SAVES),
    "load_best_model_at_end": Case(sees.weights, True, **NO_PROGRESS),
    "metric_for_best_model": Case(sees.best_step, "length", **CONTEST),
    "greater_is_better": Case(sees.best_step, True, **CONTEST),
    "early_stopping_steps": Case(sees.weights, 1, **NO_PROGRESS),
    # Trackers
    "report_to": Case(sees.files, "tensorboard"),
    "run_name": Case(sees.sent_to_swanlab, "named", **SWANLAB),
    "project": Case(sees.sent_to_swanlab, "ours", **SWANLAB),
    "logging_dir": Case(sees.files, "boards", report_to="tensorboard"),
    "use_swanlab": Case(sees.sent_to_swanlab, False, **SWANLAB),
    "swanlab_workspace": Case(sees.sent_to_swanlab, "team", **SWANLAB),
    "swanlab_mode": Case(sees.sent_to_swanlab, "offline", **SWANLAB),
    "swanlab_api_key": Case(sees.sent_to_swanlab, "secret", **SWANLAB),
    # Generated answers
    "max_new_tokens": Case(sees.answers, 2),
    "json_schema": Case(sees.answers, '{"type": "boolean"}'),
    "do_sample": Case(sees.answers, True),
    "temperature": Case(sees.answers, 0.1, **SAMPLES),
    "top_p": Case(sees.answers, 0.05, **SAMPLES),
    "top_k": Case(sees.answers, 2, **SAMPLES),
    "num_beams": Case(sees.answers, 4, **TAUGHT),
    "repetition_penalty": Case(sees.answers, 5),
    "length_penalty": Case(sees.answers, -5, **TAUGHT, num_beams=4),
    "infer_dtype": Case(sees.exported, "bfloat16"),
    # Rewards
    "reward_funcs": Case(sees.tried_rewards, "accuracy", **OVERLONG),
    "num_generations": Case(sees.weights, 3, **REWARDED),
    "max_completion_length": Case(sees.weights, 3, **REWARDED),
    "rollout_temperature": Case(sees.weights, 0.5, **REWARDED),
    "loss_type": Case(sees.weights, "cispo", **TWO_UPDATES),
    "scale_rewards": Case(sees.weights, "none", **IN_FOURS),
    "multi_objective_aggregation": Case(sees.weights, "normalize_then_sum", **IN_FOURS, scale_rewards="none"),
    "beta": Case(sees.weights, 1, **IN_FOURS),
    "use_bias_correction_kl": Case(sees.weights, False, **IN_FOURS, beta=1),
    "num_iterations": Case(sees.weights, 2, **IN_FOURS),
    "importance_sampling_level": Case(sees.weights, "sequence", **TWO_UPDATES),
    "epsilon": Case(sees.weights, 0.9, **TWO_UPDATES),
    "epsilon_high": Case(sees.weights, 5, **TWO_UPDATES),
    "delta": Case(sees.weights, 1.01, **TWO_UPDATES),
    "sampler_correction": Case(sees.weights, "token_truncate", **SAMPLER_DIFFERS),
    "sampler_correction_cap": Case(sees.weights, 1.01, **SAMPLER_DIFFERS, sampler_correction="token_mask"),
    "mask_truncated_completions": CoveredBy(
        "test_grpo.py", "test_completions_that_are_all_cut_and_masked_are_explained"
    ),
    "max_steps_without_signal": CoveredBy("test_grpo.py", "test_a_run_whose_signal_has_ended_stops_and_is_saved"),
    "reward_weights": Case(sees.weights, -1, **REWARDED),
    "log_completions": Case(sees.files, False, **REWARDED),
    "reward_style": Case(sees.tried_rewards, "swift", **REWARDED_FOR_FORM),
    "reward_timeout": Case(sees.tried_rewards, 0.1, **REWARDED_FOR_FORM),
    "reward_function_kwargs": Case(sees.tried_rewards, {"modulus": 100}, **REWARDED),
    "external_plugins": Case(sees.tried_rewards, "plugin.py", **REWARDED | {"reward_funcs": "format"}),
    "soft_max_length": Case(sees.tried_rewards, 2, **OVERLONG),
    "soft_cache_length": Case(sees.tried_rewards, 15, **OVERLONG),
    "repetition_n_grams": Case(sees.tried_rewards, 2, **REPEATS),
    "repetition_max_penalty": Case(sees.tried_rewards, -2, **REPEATS),
    # Export
    "export_dir": Case(sees.exported, "other"),
    "export_size": Case(sees.exported, 5e-5),
    "gguf_type": Case(sees.exported_as_gguf, "f32"),
    "gguf_check_seconds": CoveredBy("test_gguf_pictures.py", "test_a_server_that_cannot_judge_leaves_the_first_level"),
    "export_device": CoveredBy("test_gpu.py", "test_an_export_merges_on_the_device"),
    # Publishing
    "push_to_hub": CoveredBy("test_publishing.py", "test_an_adapter_is_pushed_after_training_and_works_by_its_name"),
    "hub_model_id": CoveredBy("test_publishing.py", "test_only_the_models_own_files_are_sent"),
    "export_hub_model_id": CoveredBy(
        "test_publishing.py", "test_an_export_replaces_our_earlier_weights_and_nothing_else"
    ),
    "hub_private_repo": CoveredBy("test_publishing.py", "test_a_public_repository_needs_the_users_word"),
    "hub_revision": CoveredBy("test_publishing.py", "test_a_full_model_from_a_local_base_names_no_folder"),
    "hub_token": CoveredBy("test_publishing.py", "test_a_token_for_one_repository_is_enough"),
    "hub_overwrite": CoveredBy("test_publishing.py", "test_another_model_is_replaced_only_if_asked"),
    "hub_timeout": CoveredBy("test_publishing.py", "test_an_upload_that_hangs_is_given_up"),
    "commit_message": CoveredBy("test_publishing.py", "test_an_export_replaces_our_earlier_weights_and_nothing_else"),
}
QUICK = {sees.fed, sees.pixels, sees.accounts, sees.is_refused}
"""They load no weights."""


def test_every_key_has_a_case():
    assert CASES.keys() == SECTION_OF.keys()


@pytest.fixture(scope="module")
def world(checkpoint, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("effects")), pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        sees.furnish(checkpoint)
        yield {}


@pytest.mark.parametrize(
    "key",
    [
        pytest.param(key, marks=() if case.observer in QUICK else pytest.mark.full)
        for key, case in CASES.items()
        if isinstance(case, Case)
    ],
)
def test_another_value_changes_something(world, key):
    case = CASES[key]
    settings, baseline = sees.BASE | case.context, (case.observer, repr(case.context))
    if baseline not in world:
        first = case.observer(settings)
        assert case.observer(settings) == first, "it changes by itself, so a change would prove nothing"
        world[baseline] = first
    assert case.observer(settings | {key: case.value}) != world[baseline]


@pytest.mark.parametrize("key", [key for key, case in CASES.items() if isinstance(case, Case)])
def test_the_other_value_is_one_that_the_schema_allows(key):
    """Else its refusal would pass for its effect."""
    section = SECTIONS[SECTION_OF[key]]
    required = {"model_name_or_path": "model"} if "model_name_or_path" in section.model_fields else {}
    section.model_validate(required | {key: CASES[key].value})


@pytest.mark.parametrize("key", [key for key, case in CASES.items() if isinstance(case, CoveredBy)])
def test_the_test_that_covers_a_key_exists_and_sets_it(key):
    tree = ast.parse(next(Path(__file__).parent.rglob(CASES[key].file)).read_text())
    (test,) = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == CASES[key].test)
    assert re.search(rf"\b{key}(=|': )", ast.unparse(test))
