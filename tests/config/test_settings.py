"""Each key is honoured, noted or refused. None of this needs torch."""

import re
import subprocess
import sys

import pytest

from seetune import ConfigError
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.dialects.keys import NOTED, REFUSED, RENAMED, TRANSLATED
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import SECTION_OF

CLEAN = "model_name_or_path: model\ndataset: rows.jsonl\noutput_dir: 输出\nlearning_rate: 1e-4\nsave_strategy: no\n"


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").touch()
    (tmp_path / "clean.yaml").write_text(CLEAN, encoding="utf-8")


def resolved(*arguments, **settings):
    file, overrides = split_arguments(arguments)
    config, notes = resolve(merge(file or "clean.yaml", overrides | settings))
    return config, " ".join(note.text for note in notes)


def test_no_key_has_two_meanings():
    keys = [*SECTION_OF, *RENAMED, *TRANSLATED, *NOTED, *REFUSED]
    assert len(keys) == len(set(keys))


def test_the_defaults_are_llamafactorys():
    config, notes = resolve({"model_name_or_path": "model", "dataset": "rows.jsonl"})
    wanted = {
        "finetuning_type": "lora",
        "train_vision": "frozen",
        "train_projector": "frozen",
        "train_language": "lora",
        "lora_rank": 8,
        "lora_target": ["all"],
        "cutoff_len": None,
        "learning_rate": 5e-5,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 8,
        "lr_scheduler_type": "linear",
        "max_grad_norm": 1,
        "seed": 42,
    }
    assert {key: config.flat()[key] for key in wanted} == wanted
    assert notes == []


def test_keys_of_published_configs_that_cannot_change_the_weights_are_noted():
    settings = {
        "trust_remote_code": True,
        "ddp_timeout": 180000000,
        "gradient_checkpointing": True,
        "use_unsloth": True,
    }
    settings |= {"enable_liger_kernel": True, "streaming": True, "upcast_layernorm": True, "infer_backend": "vllm"}
    settings |= {"remove_unused_columns": False, "log_level": "info", "galore_rank": 128, "max_length": 512}
    config, notes = resolved(**settings)
    assert set(re.findall(r"\w+", notes)) >= settings.keys()
    assert "no effect" in notes
    assert config == resolved()[0]


def test_every_noted_key_is_named_and_none_is_read():
    config, notes = resolved(**dict.fromkeys(NOTED, "1"))
    assert set(re.findall(r"\w+", notes)) >= NOTED.keys()
    assert config == resolved()[0]


SWITCHES = """
    export_legacy_format use_galore use_apollo use_badam use_adam_mini use_muon adafactor use_dft_loss use_asft_loss
    use_eaft_loss use_llama_pro shift_attn train_from_scratch pissa_init fp8 split_special_tokens
    group_by_length sortish_sampler auto_find_batch_size full_determinism save_on_each_node use_mca use_kt
    use_megatron_bridge use_hyper_parallel
    dynamic_sample normalize_advantages seq_kd sync_ref_model use_adaptive_entropy"""
ON_AND_OFF = dict.fromkeys(SWITCHES.split(), (True, False)) | {
    "entropy_coef": (0.01, 0.0),
    "generation_kwargs": ({"num_beams": 2}, {}),
    "max_tool_calling_iterations": (3, None),
    "min_p": (0.1, 0.0),
    "model_init_kwargs": ({"dtype": "float16"}, {}),
    "off_policy_mask_threshold": (0, None),
    "reward_clip_range": ([0, 1], None),
    "reward_model_name_or_path": ("org/judge", None),
    "teacher_model_init_kwargs": ({"dtype": "float16"}, None),
    "teacher_model_revision": ("v2", "main"),
    "top_entropy_quantile": (0.2, 1.0),
    "pref_bco_weight": (0.5, 0.0),
    "ld_alpha": (0.5, 1.0),
    "export_quantization_bit": (4, None),
    "optim_args": ("rank=64", ""),
    "label_smoothing_factor": (0.1, 0.0),
    "neftune_noise_alpha": (5, 0),
    "mixture_of_depths": ("convert", None),
    "rope_scaling": ("yarn", None),
    "new_special_tokens_config": ("tokens.yaml", None),
    "init_special_tokens": ("desc_init", "noise_init"),
    "tool_format": ("glm4", "qwen"),
    "fsdp": ("full_shard", ""),
    "fsdp_config": ("fsdp.json", None),
    "parallelism_config": ("parallel.json", None),
}
"""What the other trainers offer and seetune does not. It is kept apart from the table that the code reads."""


@pytest.mark.parametrize("key", sorted({*ON_AND_OFF, *REFUSED}))
def test_a_refused_key_passes_only_switched_off(key):
    on, off = ON_AND_OFF[key]
    with pytest.raises(ConfigError, match=f"^{key}: .* is refused"):
        resolved(**{key: on})
    assert resolved(**{key: off}) == resolved()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"evaluation_strategy": "epoch", "val_size": 1}, {"eval_strategy": "epoch"}),
        ({"image_dir": "pictures"}, {"media_dir": "pictures"}),
        ({"no_cuda": True}, {"use_cpu": True}),
        ({"image_resolution": 512}, {"image_max_pixels": 262144}),
        ({"image_resolution": 262144}, {"image_max_pixels": 262144}),
        ({"neat_packing": True}, {"packing": True}),
        ({"train_sampling_strategy": "sequential"}, {"disable_shuffling": True}),
        (
            {"train_mm_proj_only": True},
            {"train_vision": "frozen", "train_projector": "full", "train_language": "frozen"},
        ),
        ({"train_mm_proj_only": False}, {"train_projector": "frozen", "train_language": "lora"}),
        ({"finetuning_type": "FULL"}, {"train_vision": "frozen", "train_language": "full"}),
        ({"freeze_vision_tower": "False"}, {"train_vision": "lora", "train_projector": "frozen"}),
        ({"freeze_language_model": True, "train_projector": "full"}, {"train_language": "frozen"}),
        ({"lora_target": "q_proj, v_proj"}, {"lora_target": ["q_proj", "v_proj"]}),
        ({"lora_target": "[q_proj,v_proj]"}, {"lora_target": ["q_proj", "v_proj"]}),
        ({"lr_scheduler_kwargs.min_lr": "1e-6"}, {"lr_scheduler_kwargs": {"min_lr": 1e-6}}),
        ({"output_dir": "saves/${dataset}"}, {"output_dir": "saves/rows.jsonl"}),
        ({"default_system": "Answer: [yes] or no"}, {"default_system": "Answer: [yes] or no"}),
    ],
)
def test_other_spellings(written, meant):
    flat = resolved(**written)[0].flat()
    assert {key: flat[key] for key in meant} == meant


def test_flags_and_overrides_mix():
    config, _ = resolved(
        "--bf16", "seed=7", "--use-dora", "False", "--max_steps", "-1", "--lora_rank=4", "cache_dir=null"
    )
    assert (config.hardware.bf16, config.tuning.use_dora, config.schedule.seed) == (True, False, 7)
    assert (config.schedule.max_steps, config.tuning.lora_rank, config.model.cache_dir) == (-1, 4, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lerning_rate": 1}, "Unknown key 'lerning_rate'. Did you mean 'learning_rate'?"),
        ({"learning_rate": "fast"}, "learning_rate: 'fast' is not allowed"),
        ({"learning_rate": "nan"}, "learning_rate: 'nan' is not allowed"),
        ({"evaluation_strategy": "often"}, "evaluation_strategy: 'often' is not allowed"),
        ({"model_name_or_path": None}, "model_name_or_path is missing"),
        ({"freeze_language_model": True}, "Everything is frozen"),
        ({"freeze_vision_tower": True, "train_vision": "lora"}, "contradicts freeze_vision_tower: true"),
        ({"freeze_language_model": False, "train_mm_proj_only": True}, "train_mm_proj_only makes the language part"),
        ({"no_cuda": True, "use_cpu": False}, "no_cuda means use_cpu: True"),
        ({"mask_history": True, "train_on_prompt": True}, "exclude each other"),
        ({"eval_strategy": "steps"}, "eval_strategy needs rows to evaluate on"),
        ({"do_train": False}, "nothing to evaluate"),
        ({"optim": "lion_8bit"}, "optim: 'lion_8bit' is not allowed"),
        ({"stage": "ppo"}, "stage: ppo is refused"),
        ({"dataset": "absent"}, "dataset: 'absent' is neither a file"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        resolved(**settings)


def test_a_setting_without_use_is_noted():
    notes = resolved(finetuning_type="full", lora_rank=16, max_steps=5, num_train_epochs=9)[1]
    assert "lora_rank: no effect" in notes
    assert "num_train_epochs: no effect" in notes


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        "# My run\n---\n" + CLEAN,
        CLEAN.replace("learning_rate", "Learning-Rate"),
        '{"model_name_or_path": "model", "dataset": "rows.jsonl", "output_dir": "输出", '
        '"learning_rate": 1e-4, "save_strategy": "no"}',
    ],
)
def test_a_config_as_people_save_it(tmp_path, saved):
    (tmp_path / "saved.yaml").write_bytes(saved.encode())
    assert resolved("saved.yaml") == resolved()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"My run\n" + CLEAN.encode(), "start a title with '#'"),
        (CLEAN.encode() + b"learning_rate: 1\n", "duplicate key learning_rate"),
        ("# 训练\n".encode("gbk") + CLEAN.encode(), "Save it as UTF-8"),
        (b"- a\n- b\n", "not a list"),
        (b"dataset:rows.jsonl\n", "with a plain colon and a space"),
        (b"a: " + b"[" * 5000, "not valid YAML"),
        (b"#" * 2_000_000, "limit of 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_config_is_explained(tmp_path, saved, message):
    (tmp_path / "saved.yaml").write_bytes(saved)
    with pytest.raises(ConfigError, match=re.escape(message)):
        resolved("saved.yaml")


def test_the_command_exits_2_with_the_fix():
    arguments = [sys.executable, "-m", "seetune", "train", "clean.yaml", "--lora_rnak", "4"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "error: Unknown key 'lora_rnak'. Did you mean 'lora_rank'?\n"


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "clean.yaml", "lora_rnak=4"]])
def test_help_and_mistakes_need_no_heavy_import(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "seetune", *arguments], capture_output=True, text=True
    )
    imported = set(re.findall(r"\| +([\w.]+)$", result.stderr, re.MULTILINE))
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "transformers", "pyarrow", "matplotlib"})
