"""Settings that other tools accept: some are accepted here too, and the rest are named as that tool's."""

import pytest

from seetune import ConfigError
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.dialects.llamafactory import resolve


def resolved(flags="", **settings):
    given = merge({"model_name_or_path": "m", "dataset": "d"} | settings, split_arguments(flags.split())[1])
    return resolve(given, needs_data=False, find_data=False)[0].flat()


@pytest.mark.parametrize(
    ("tool", "keys", "hint"),
    [
        ("LLaMA-Factory's v1", "model model_class train_dataset dist_config output_dir", "train_dataset is dataset"),
        ("LLaMA-Factory's v1", "model peft_config", "model is model_name_or_path"),
        ("Qwen-VL-Series-Finetune", "model_id data_path image_folder freeze_merger", "image_folder is media_dir"),
        ("Axolotl", "base_model datasets sequence_len micro_batch_size lora_r", "sequence_len is cutoff_len"),
        ("TRL's scripts", "model_name_or_path dataset_name use_peft lora_r dtype", "lora_r is lora_rank"),
        ("TRL's scripts", "model_name_or_path dataset_name", "dataset_name is dataset"),
        ("a Megatron trainer", "model dataset micro_batch_size global_batch_size", "swift sft"),
        ("ms-swift 2", "model_type model_id_or_path sft_type dataset", "sft_type is tuner_type"),
    ],
)
def test_the_tool_is_named_in_place_of_hints(tool, keys, hint):
    with pytest.raises(ConfigError, match=f"^These are settings for {tool}") as raised:
        resolve(dict.fromkeys(keys.split(), "x"))
    assert hint in str(raised.value)
    assert "Did you mean" not in str(raised.value)


@pytest.mark.parametrize(
    ("tool", "arguments", "hint"),
    [
        ("verl", "algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=5", "rollout.n is num_generations"),
        ("EasyR1", "data.max_response_length=9 worker.rollout.n=5", "max_response_length is max_completion_length"),
    ],
)
def test_nested_settings_for_rewards_are_named_with_their_keys(tool, arguments, hint):
    with pytest.raises(ConfigError, match=f"^These are settings for {tool}.*stage: grpo") as raised:
        resolve(merge(*split_arguments(arguments.split())))
    assert hint in str(raised.value)
    assert "learning_rate" not in str(raised.value)


def test_one_stray_key_is_a_slip():
    with pytest.raises(ConfigError, match=r"^Unknown key 'num_epochs'\. Did you mean 'num_train_epochs'"):
        resolved(num_epochs=2)


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--no_freeze_vision_tower", {"train_vision": "lora"}),
        ("--no-plot-loss --no_remove_unused_columns", {"plot_loss": False}),
        ("--no_cuda", {"use_cpu": True}),
        ("--num_train_epochs 0.0 --do_train false", {"do_train": False}),
        ("--num_train_epochs -1 --max_steps 5", {"max_steps": 5}),
        ("--save_total_limit -1", {"save_total_limit": None}),
        ("--save_total_limit 0", {"save_total_limit": None}),
        ("--save_steps 0", {"save_strategy": "no"}),
        ("--save_steps -1 --save_strategy epoch", {"save_strategy": "epoch"}),
        ("--logging_steps 0 --logging_strategy epoch", {"logging_strategy": "epoch"}),
        ("--eval_steps 0", {"eval_steps": None}),
        ("--max_grad_norm -1", {"max_grad_norm": 0}),
        ("--export_device cuda", {"export_device": "auto"}),
        ("--export_device cuda:0", {"export_device": "auto"}),
        ("--flash_attn True", {"flash_attn": "auto"}),
        ("--infer_dtype bf16", {"infer_dtype": "bfloat16"}),
    ],
)
def test_what_transformers_accepts_is_accepted(flags, meant):
    assert resolved(flags).items() >= meant.items()


def test_a_negated_switch_beats_the_file_and_takes_no_value():
    assert resolved("--no_freeze_vision_tower", freeze_vision_tower=True)["train_vision"] == "lora"
    assert split_arguments(["--no_plot_loss", "run.yaml"]) == ("run.yaml", {"plot_loss": "false"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--num_train_epochs 0", "num_train_epochs: '0' is not allowed"), ("--no_output_dir", "Unknown key 'no_output")],
)
def test_what_makes_no_sense_is_still_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        resolved(flags)


def test_deepspeeds_older_offload_switches_and_comments():
    file = {"_comment": "ours", "zero_optimization": {"stage": 3, "cpu_offload_params": True}}
    assert resolved(deepspeed=file)["offload"] == "cpu"


def test_adam_with_coupled_weight_decay_is_refused():
    def optimizer(kind, decoupled):
        return {"optimizer": {"type": kind, "params": {"adam_w_mode": decoupled}}}

    assert resolved(deepspeed=optimizer("Adam", True)) == resolved(deepspeed=optimizer("AdamW", False))
    with pytest.raises(ConfigError, match="cannot honour: optimizer.params.adam_w_mode: False"):
        resolved(deepspeed=optimizer("Adam", False))
