"""ms-swift's command line, with the meanings and defaults of its own source."""

import json
import os
import shlex
from pathlib import Path

import pytest
import yaml

from seetune import ConfigError
from seetune.config.dialects import keys, swift_flags
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.dialects.llamafactory import resolve
from seetune.config.dialects.swift import start_swift
from seetune.config.dialects.swift_variables import READ
from seetune.config.schema import SECTION_OF
from seetune.core.processes import FAILURE_FOLDER

GRPO = "--rlhf_type grpo --reward_funcs accuracy format"
GKD = "--rlhf_type gkd --teacher_model qwen3_vl"


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = {name: value for name, value in os.environ.items() if name not in {*READ, "NPROC_PER_NODE", "NNODES"}}
    monkeypatch.setattr(os, "environ", kept)
    Path("a.jsonl").touch()
    Path("b.json").touch()
    for kind in ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm"):
        Path(kind).mkdir()
        Path(kind, "config.json").write_text(json.dumps({"model_type": kind}))


def settings_of(flags, model="qwen2_5_vl"):
    return merge(*split_arguments(["--model", str(model), "--dataset", "a.jsonl", *shlex.split(flags)]))


def read(flags="", model="qwen2_5_vl", **options):
    config, notes = resolve(settings_of(flags, model), **options)
    return config.flat() | config.model.secrets, "\n".join(note.text for note in notes)


def assert_has(flat, **wanted):
    assert {key: flat[key] for key in wanted} == wanted


def test_the_defaults_are_ms_swifts():
    flat, notes = read()
    assert_has(flat, learning_rate=1e-4, lr_scheduler_type="cosine", weight_decay=0.1, adam_beta2=0.95)
    assert_has(flat, lora_rank=8, lora_alpha=32, lora_dropout=0.05, lora_target=["all"], num_train_epochs=3)
    assert_has(flat, train_vision="frozen", train_projector="frozen", train_language="lora", on_bad_row="skip")
    assert_has(flat, per_device_train_batch_size=1, gradient_accumulation_steps=16, logging_steps=5, val_size=0)
    assert_has(flat, image_max_pixels=16384 * 28**2, video_max_pixels=768 * 28**2, video_maxlen=768, video_minlen=4)
    assert_has(flat, output_dir="output/qwen2_5_vl", eval_strategy="no", box_tokens=True, cutoff_len=None)
    assert "ms-swift" in notes
    assert "no effect" not in notes + read("--tuner_type full")[1]


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--train_type full", {"train_language": "full", "train_vision": "frozen", "learning_rate": 1e-5}),
        ("--tuner_type full --freeze_aligner false", {"train_projector": "full", "train_vision": "frozen"}),
        ("--freeze_vit false --freeze_llm true", {"train_vision": "lora", "train_language": "frozen"}),
        (
            "--tuner_type lora_llm --freeze_vit true",
            {"train_vision": "full", "train_projector": "full", "train_language": "lora", "lora_dropout": 0},
        ),
        ("--target_modules q_proj v_proj", {"lora_target": ["q_proj", "v_proj"]}),
        ("--target_modules all-linear", {"lora_target": ["all"]}),
        ("--modules_to_save all-embedding lm_head", {"additional_target": ["embed_tokens", "lm_head"]}),
        ("--torch_dtype bfloat16", {"bf16": True, "fp16": None}),
        ("--torch_dtype float16", {"bf16": None, "fp16": True}),
        ("--torch_dtype float32", {"bf16": False, "fp16": None}),
        ("--max_length 99", {"cutoff_len": 99, "on_overlong": "skip"}),
        ("--max_model_len 99", {"cutoff_len": 99, "on_overlong": "skip"}),
        ("--max_length 99 --truncation_strategy right", {"on_overlong": "trim"}),
        ("--max_length 99 --truncation_strategy left --loss_scale last_round", {"on_overlong": "trim"}),
        ("--max_length 99 --on_overlong shrink", {"on_overlong": "shrink"}),
        ("--loss_scale last_round+ignore_empty_think", {"mask_history": True, "train_on_prompt": False}),
        ("--loss_scale all", {"mask_history": False, "train_on_prompt": True}),
        ("--deepspeed zero2", {"zero_stage": 2, "offload": "none"}),
        ("--deepspeed zero3_offload", {"zero_stage": 3, "offload": "cpu"}),
        ("""--deepspeed '{"zero_optimization": {"stage": 1}}'""", {"zero_stage": 1}),
        ("--fsdp fsdp2", {"zero_stage": 3, "engine": "torch"}),
        (r"--system 'Be brief.\nBe kind.'", {"default_system": "Be brief.\nBe kind."}),
        ("--system ''", {"default_system": ""}),
        ("--system 'x=1 holds.' --output_dir lr=1e-4", {"default_system": "x=1 holds.", "output_dir": "lr=1e-4"}),
        (
            "--system '--- Be brief.' --use_dora seed=7",
            {"default_system": "--- Be brief.", "use_dora": True, "seed": 7},
        ),
        ("--split_dataset_ratio 0.25 --save_steps 7", {"val_size": 0.25, "eval_strategy": "steps", "eval_steps": 7}),
        ("--split_dataset_ratio 0.25 --val_dataset b.json", {"val_size": 0, "eval_dataset": ["b.json"]}),
        ("--val_dataset a.jsonl b.json --save_strategy epoch", {"eval_strategy": "epoch"}),
        ("--eval_strategy steps --eval_steps 5", {"eval_strategy": "no"}),
        ("--val_dataset b.json --predict_with_generate true", {"metric_for_best_model": "rouge-l"}),
        ("--per_device_train_batch_size 3", {"gradient_accumulation_steps": 6}),
        ("--per_device_train_batch_size 32", {"gradient_accumulation_steps": 1}),
        ("--vit_lr 1e-6 --aligner_lr 2e-6", {"vision_learning_rate": 1e-6, "projector_learning_rate": 2e-6}),
        ("--quant_method bnb --quant_bits 4 --bnb_4bit_quant_type fp4", {"quantization_type": "fp4"}),
        ("--adapters qwen3_vl", {"adapter_name_or_path": ["qwen3_vl"], "model_hub": None}),
        ("--adapters org/adapter --hub_token secret", {"model_hub": "modelscope", "ms_hub_token": "secret"}),
        ("--adapters org/adapter --hub_token x --use_hf true", {"model_hub": "huggingface", "hf_hub_token": "x"}),
        ("--rlhf_type dpo", {"lora_dropout": 0}),
        ("--val_size 0 --eval_steps 5", {"eval_strategy": "no"}),
        ("""--lr_scheduler_kwargs '{"min_lr": 1e-6}'""", {"lr_scheduler_kwargs": {"min_lr": 1e-6}}),
        ("--strict true", {"on_bad_row": "stop"}),
        ("--dataset_shuffle false --train_dataloader_shuffle false", {"disable_shuffling": True}),
        ("--dataset a.jsonl b.json --interleave_prob 0.2 0.8", {"mix_strategy": "interleave_under"}),
        ("--new_special_tokens '<a,b>' '<c>'", {"add_special_tokens": ["<a,b>", "<c>"]}),
        ("--attn_impl eager", {"flash_attn": "eager"}),
        ("--template qwen3_vl --enable_thinking false", {"template": None, "enable_thinking": None}),
        ("--max_pixels 50176", {"image_max_pixels": 50176}),
        ("""--model_kwargs '{"fps_max_frames": 2}'""", {"video_maxlen": 2, "video_minlen": 2}),
        (
            "--rlhf_type dpo --beta 0.3 --loss_type ipo --rpo_alpha 0.5",
            {"stage": "dpo", "pref_beta": 0.3, "pref_loss": "ipo", "pref_ftx": 0.5, "mask_history": True},
        ),
        ("--stage dpo --beta 0.3", {"pref_beta": 0.3, "mask_history": False}),
        ("--rlhf_type orpo", {"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.1, "lora_dropout": 0}),
        ("--rlhf_type simpo", {"pref_loss": "simpo", "pref_beta": 2, "simpo_gamma": 1, "pref_ftx": 1}),
        ("--rlhf_type simpo --cpo_alpha 0 --beta 3", {"pref_beta": 3, "pref_ftx": 0}),
        ("--rlhf_type dpo --pref_loss simpo", {"pref_beta": 0.1, "simpo_gamma": 0.5, "pref_ftx": 0}),
        (
            "--rlhf_type kto --loss_type kto --beta 0.2 --desirable_weight 2 --undesirable_weight 3",
            {"stage": "kto", "pref_beta": 0.2, "kto_chosen_weight": 2, "kto_rejected_weight": 3, "lora_dropout": 0},
        ),
        (GKD, {"stage": "distill", "distill_beta": 0.5, "distill_on_policy": 0.5, "rollout_temperature": 0.9}),
        (f"{GKD} --beta 0 --lmbda 0 --max_length 99", {"distill_beta": 0, "distill_on_policy": 0, "cutoff_len": 99}),
        (f"{GKD} --lmbda 1 --max_length 99 --num_generations 1", {"cutoff_len": 611, "lora_dropout": 0}),
        ("--rlhf_type gkd --teacher_model org/teacher", {"model_hub": "modelscope"}),
        (f"{GRPO} --reward_weights 1 0.5", {"reward_funcs": ["accuracy", "format"], "reward_weights": [1, 0.5]}),
        (f"{GRPO} --top_p 1.0 --top_k -1", {"rollout_temperature": 0.9, "temperature": None, "top_k": None}),
        (f"{GRPO} --temperature 1.0 --beta 0", {"rollout_temperature": 1, "temperature": None, "beta": 0}),
        (f"{GRPO} --max_length 99 --max_completion_length 20", {"cutoff_len": 119, "on_overlong": "trim"}),
        (f"{GRPO} --max_length 99 --truncation_strategy delete", {"cutoff_len": 611, "on_overlong": "skip"}),
        (f"{GRPO} --max_completion_length 20 --max_new_tokens 30", {"max_completion_length": 30}),
        (f"{GRPO} --overlong_filter true --loss_type dapo", {"mask_truncated_completions": True, "loss_type": "dapo"}),
        (f"{GRPO} --scale_rewards gdpo", {"multi_objective_aggregation": "normalize_then_sum"}),
        (f"{GRPO} --scale_rewards false", {"scale_rewards": "none"}),
        (f"{GRPO} --importance_sampling_level sequence_token", {"importance_sampling_level": "sequence"}),
        (f"{GRPO} --advantage_estimator rloo --kl_in_reward true", {"loss_type": "rloo", "beta": 0.04}),
        (f"{GRPO} --rollout_importance_sampling_mode token_mask", {"sampler_correction": "token_mask"}),
        (f"{GRPO} --enable_thinking false --vllm_server_port 1 2", {"enable_thinking": False}),
        (
            f"{GRPO} --num_iterations 4 --max_steps 10 --warmup_steps 0.5 --val_dataset b.json",
            {"max_steps": 3, "warmup_steps": 0.5, "save_steps": 125, "eval_steps": 125, "logging_steps": 2},
        ),
        (
            "--stage pt --use_chat_template false --loss_scale all --max_length 99 --truncation_strategy split",
            {"stage": "pt", "cutoff_len": 99, "on_overlong": None, "packing": False, "train_on_prompt": False},
        ),
    ],
)
def test_what_a_flag_means(flags, meant):
    assert_has(read(flags)[0], **meant)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train_type vera", "--train_type vera is refused: use lora"),
        ("--max_length 99 --truncation_strategy left", "--truncation_strategy left is refused"),
        ("--max_length x", "--max_length: 'x' is not allowed"),
        ("--max_length 99 --cutoff_len 98", "--max_length and cutoff_len mean the same"),
        ("--max_length 99 --packing true --packing_length 200", "--packing_length 200 is refused"),
        ("--loss_scale hermes", "--loss_scale hermes is refused"),
        ("--loss_type infonce", "--loss_type infonce is refused"),
        ("--rlhf_type ppo --kl_coef 0.1", "^--rlhf_type ppo is refused: to learn from rewards, use grpo"),
        ("--rlhf_type cpo", "--rlhf_type cpo is refused: simpo and orpo"),
        ("--rlhf_type kto --stage dpo", "--rlhf_type means stage: kto, but stage is dpo"),
        ("--rlhf_type kto --loss_type apo_zero_unpaired", "--loss_type apo_zero_unpaired is refused"),
        ("--rlhf_type gkd --beta 2", "--beta: '2' is not allowed"),
        ("--rlhf_type gkd --lmbda 2", "--lmbda: '2' is not allowed"),
        (f"{GRPO} --top_k 50 --top_p 0.9", "top_p: 0.9 is refused.*\ntop_k: 50 is refused"),
        (f"{GRPO} --stop_words Observation:", "--stop_words Observation: is refused"),
        (f"{GRPO} --reward_model a b", "--reward_model a b is refused: rewards come from functions"),
        (f"{GRPO} --teacher_model qwen3_vl", "--teacher_model qwen3_vl is refused.*--rlhf_type gkd"),
        (f"{GRPO} --advantage_estimator reinforce_plus_plus", "reinforce_plus_plus is refused"),
        (f"{GRPO} --advantage_estimator rloo --loss_type dapo", "means loss_type: rloo, but loss_type is dapo"),
        (f"{GRPO} --advantage_estimator rloo --kl_in_reward false", "--kl_in_reward false is refused"),
        (f"{GRPO} --kl_in_reward true", "--kl_in_reward true is refused"),
        (f"{GRPO} --num_generations many", "--num_generations: 'many' is not allowed"),
        ("--stage pt --use_chat_template true", "--use_chat_template true is refused"),
        ("--stage pt --loss_scale last_round", "--loss_scale last_round is refused"),
        ("--torch_dtype int8", "--torch_dtype int8 is refused"),
        ("--split_dataset_ratio 1", "--split_dataset_ratio: '1' is not allowed"),
        ("--system missing.txt", "--system: cannot read missing.txt"),
        ("--freeze_vit maybe", "--freeze_vit: 'maybe' is not allowed"),
        ("--freez_vit false", "Did you mean 'freeze_vit'"),
        ("--norm_bbox norm1000", "--norm_bbox norm1000 is refused"),
        ("--dataset swift/self-cognition#500", "only ms-swift fills in its names"),
        ("--dataset a.jsonl#0", "asks for no rows"),
        ("--dataset a.jsonl#2 --dataset_shuffle false", "--max_samples takes the first"),
        ("--dataset data/missing.jsonl", "'data/missing.jsonl' is neither a file"),
        ("""--columns '{"response": "caption"}'""", "caption is no column"),
        ("""--columns '{"a": "query", "b": "query"}'""", "a is that column already"),
        ("""--model_kwargs '{"max_pixel": 5}'""", "--model_kwargs max_pixel is refused"),
        ("""--model_kwargs '{"max_pixels": "many"}'""", "MAX_PIXELS: 'many' is not allowed"),
        ("""--model_kwargs '{"qwenvl_bbox_format": "json"}'""", "Write legacy or new"),
        ("--model ./missing", "--model: there is no folder ./missing"),
    ],
)
def test_a_mistake_is_named_by_the_users_own_flag(flags, message):
    with pytest.raises(ConfigError, match=message):
        read(flags)


def test_the_defaults_of_grpo_are_ms_swifts():
    flat, _ = read(GRPO)
    assert_has(flat, loss_type="grpo", beta=0.04, use_bias_correction_kl=False, rollout_temperature=0.9)
    assert_has(flat, learning_rate=1e-4, lora_dropout=0.05, dataloader_drop_last=True, mask_history=True)


@pytest.mark.parametrize("flags", [GRPO, f"{GRPO} --beta 0", GKD, "--rlhf_type kto", "--rlhf_type simpo", "--stage pt"])
def test_no_default_of_a_stage_is_noted_as_idle_and_the_stored_run_reads_the_same(flags):
    config, notes = resolve(settings_of(flags))
    assert [note.text for note in notes if "no effect" in note.text] == []
    assert resolve(config.flat())[0].flat() == config.flat()


@pytest.mark.parametrize(
    ("flags", "ranks", "prompts", "is_exact"),
    [
        ("--per_device_train_batch_size 16", 1, 2, True),
        ("--per_device_train_batch_size 2 --gradient_accumulation_steps 6 --num_generations 4", 4, 3, True),
        ("--per_device_train_batch_size 2", 4, 1, False),
        ("--per_device_train_batch_size 12", 2, 2, False),
    ],
)
def test_a_batch_of_completions_becomes_one_of_prompts(flags, ranks, prompts, is_exact):
    config, notes = resolve(settings_of(f"{GRPO} {flags}"), ranks=ranks)
    assert_has(config.flat(), per_device_train_batch_size=prompts, gradient_accumulation_steps=1)
    (note,) = [note for note in notes if note.text.startswith("In ms-swift, an update has")]
    assert note.warning != is_exact


def test_no_flag_has_two_meanings():
    flags = [*swift_flags.RENAMED, *swift_flags.TRANSLATED, *swift_flags.NOTED, *swift_flags.REFUSED]
    assert len(flags) == len(set(flags))
    assert set(swift_flags.RENAMED.values()) <= {*SECTION_OF, *keys.TRANSLATED, *swift_flags.TRANSLATED}


@pytest.mark.parametrize("kind", ["orpo", "simpo", "kto"])
def test_rpo_alpha_adds_a_supervised_loss_only_to_dpo(kind):
    flat, notes = read(f"--rlhf_type {kind} --rpo_alpha 0.5")
    assert flat == read(f"--rlhf_type {kind}")[0]
    assert "--rpo_alpha: no effect" in notes


def test_a_noted_flag_is_named_and_changes_nothing():
    flat, notes = read(" ".join(f"--{flag} 1" for flag in swift_flags.NOTED))
    assert flat == read()[0]
    assert {word.strip("-,:") for word in notes.split()} >= swift_flags.NOTED.keys()


ON_AND_OFF = {
    **dict.fromkeys(("load_args", "load_data_args", "enable_dft_loss", "resume_only_model"), ("true", "false")),
    **dict.fromkeys(("eval_use_evalscope", "use_ray"), ("true", "false")),
    **dict.fromkeys(("use_chat_template", "add_non_thinking_prefix"), ("false", "true")),
    **dict.fromkeys(("external_plugins", "custom_register_path", "callbacks"), ("own.py", "[]")),
    **dict.fromkeys(("cached_dataset", "cached_val_dataset", "custom_dataset_info"), ("saved", "[]")),
    **dict.fromkeys(("target_parameters", "freeze_parameters", "trainable_parameters"), ("visual", "[]")),
    **dict.fromkeys(("target_regex", "freeze_parameters_regex", "trainable_parameters_regex"), ("q.proj", "None")),
    "task_type": ("seq_cls", "causal_lm"),
    "agent_template": ("react_en", "hermes"),
    "freeze_parameters_ratio": ("0.5", "0"),
    "lisa_activated_layers": ("2", "0"),
    "lora_bias": ("all", "none"),
    "init_weights": ("pissa", "true"),
    "init_strategy": ("zero", "None"),
    "optimizer": ("muon", "default"),
    "loss_weights": ("0.5", "None"),
    "max_epochs": ("2", "None"),
    **dict.fromkeys(("ref_model_revision", "teacher_model_revision"), ("v2", "None")),
    **dict.fromkeys(("multi_turn_scheduler", "gym_env", "teacher_model_server"), ("own", "None")),
    "use_gym_env": ("true", "false"),
    "gkd_logits_topk": ("64", "None"),
    "chord_sft_dataset": ("b.json", "[]"),
    "advantage_reweight": ("rlsd", "None"),
    "sdar_loss_coef": ("0.1", "0.0"),
    "off_policy_sequence_mask_delta": ("0", "None"),
}
"""What ms-swift offers and seetune does not. It is kept apart from the table that the code reads."""


@pytest.mark.parametrize("flag", sorted({*ON_AND_OFF, *swift_flags.REFUSED}))
def test_a_refused_flag_passes_only_switched_off(flag):
    on, off = ON_AND_OFF[flag]
    assert read(f"--{flag} {off}") == read()
    with pytest.raises(ConfigError, match=f"--{flag} {on} is refused"):
        read(f"--{flag} {on}")


def test_a_flag_without_the_sign_is_named_as_ms_swifts():
    with pytest.raises(ConfigError, match=r"'torch_dtype'\. It is a flag of ms-swift, and is read only beside --model"):
        resolve({"model_name_or_path": "m", "dataset": "a.jsonl", "torch_dtype": "bfloat16"})


def test_the_system_prompt_and_new_tokens_may_be_files():
    Path("system.txt").write_text("A path has a \\n in it.\n")
    Path("tokens.txt").write_text("<a>\n<b> <c>")
    flat, _ = read("--system system.txt --new_special_tokens tokens.txt '<d>'")
    assert_has(flat, default_system="A path has a \\n in it.\n", add_special_tokens=["<a>", "<b>", "<c>", "<d>"])


class TestVariables:
    def test_tokens_are_as_wide_as_the_models_and_win_over_pixels(self):
        os.environ |= {"MAX_PIXELS": "9", "IMAGE_MAX_TOKEN_NUM": "10", "VIDEO_MAX_PIXELS": "50176", "FPS": "0.5"}
        assert_has(read()[0], image_max_pixels=10 * 28**2, video_max_pixels=50176, video_fps=0.5)
        assert_has(read(model="qwen3_vl")[0], image_max_pixels=10 * 32**2, video_min_pixels=128 * 32**2)
        flat, notes = read(model="smolvlm")
        assert_has(flat, image_max_pixels=9, video_maxlen=128, box_tokens=None)
        assert "IMAGE_MAX_TOKEN_NUM: no effect" in notes

    def test_the_smaller_of_the_flag_and_the_variable_holds_and_our_key_wins(self):
        os.environ["MAX_PIXELS"] = "5000"
        assert [read(f"--max_pixels {n}")[0]["image_max_pixels"] for n in (4000, 6000)] == [4000, 5000]
        flat, notes = read("--image_max_pixels 7000")
        assert flat["image_max_pixels"] == 7000
        assert "MAX_PIXELS: no effect, because image_max_pixels wins" in notes

    def test_another_dialect_names_the_key(self):
        os.environ["MAX_PIXELS"] = "5000"
        config, (note,) = resolve({"model_name_or_path": "m", "dataset": "a.jsonl"})
        assert config.media.image_max_pixels is None
        assert note.text.startswith("MAX_PIXELS: no effect")
        assert "image_max_pixels" in note.text

    def test_a_config_file_has_its_own_which_the_environment_beats(self):
        os.environ["FPS"] = "3"
        variables = {"MAX_PIXELS": "5000", "FPS": 1, "NPROC_PER_NODE": 4}
        Path("sft.yaml").write_text(yaml.safe_dump({"model": "qwen3_vl", "dataset": ["b.json"], "ENV": variables}))
        settings = merge(*split_arguments(["sft.yaml", "--dataset", "a.jsonl", "b.json"]))
        flat = resolve(settings)[0].flat()
        assert_has(flat, image_max_pixels=5000, video_fps=3, gradient_accumulation_steps=4)
        assert flat["dataset"] == ["a.jsonl", "b.json"]
        start_swift(settings)
        assert (os.environ["NPROC_PER_NODE"], os.environ.get("MAX_PIXELS")) == ("4", None)

    def test_a_step_has_16_rows_on_any_number_of_ranks(self):
        assert read(ranks=8)[0]["gradient_accumulation_steps"] == 2
        os.environ |= {"NPROC_PER_NODE": "2", "NNODES": "2"}
        assert read()[0]["gradient_accumulation_steps"] == 4

    def test_gpus_widen_a_step_only_if_the_ranks_are_asked_for(self):
        os.environ |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", FAILURE_FOLDER: "."}
        flags = "--per_device_train_batch_size 2 --gradient_accumulation_steps 3"
        assert_has(read(flags)[0], per_device_train_batch_size=1, gradient_accumulation_steps=3)
        assert_has(read("--per_device_train_batch_size 16")[0], gradient_accumulation_steps=8)
        assert_has(read(f"{GRPO} --per_device_train_batch_size 32")[0], per_device_train_batch_size=2)
        os.environ["NPROC_PER_NODE"] = "2"
        assert_has(read(flags)[0], per_device_train_batch_size=2, gradient_accumulation_steps=3)


def test_a_run_gets_the_next_version_where_there_are_versions_unless_its_ranks_start_apart():
    assert start_swift(settings_of("--output_dir out"))[0]["output_dir"] == "out"
    assert start_swift(settings_of("--output_dir out --add_version true"))[0]["output_dir"].startswith("out/v0-2")
    Path("out/v9-20250101-000000").mkdir(parents=True)
    assert start_swift(settings_of("--output_dir out"))[0]["output_dir"].startswith("out/v10-2")
    assert start_swift(settings_of("--output_dir out --add_version false"))[0]["output_dir"] == "out"
    os.environ["NNODES"] = "2"
    settings, (note,) = start_swift(settings_of("--output_dir out"))
    assert settings["output_dir"] == "out"
    assert note.text.startswith("--add_version: no effect")


def test_hub_sets_keep_their_hub_in_their_names():
    config, _ = resolve(settings_of("--dataset org/one:en/zh HF::org/two#5 --val_dataset org/three:x#7"))
    assert config.data.dataset == ("ms::org/one:en", "ms::org/one:zh", "hf::org/two#5")
    again, _ = resolve(config.flat())
    for specs in ((*config.train_sets, *config.eval_sets), (*again.train_sets, *again.eval_sets)):
        assert [(s.hub.repository, s.hub.on_modelscope, s.hub.subset, s.num_samples) for s in specs] == [
            ("org/one", True, "en", None),
            ("org/one", True, "zh", None),
            ("org/two", False, None, 5),
            ("org/three", True, "x", 7),
        ]
    os.environ["USE_HF"] = "1"
    assert read("--dataset org/one")[0]["dataset"] == ["hf::org/one"]
