"""DeepSpeed's own config files, read as settings."""

import json
import re
import sys
from pathlib import Path

import pytest

import seetune
from seetune.config.dialects.llamafactory import resolve

ROOT = Path(__file__).parents[2]
PLAIN = {"model_name_or_path": "model"}
AUTO = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")


@pytest.fixture
def resolved(tmp_path):
    def with_file(content, **settings):
        (tmp_path / "ds.json").write_text("\ufeff" + json.dumps(AUTO | content), encoding="utf-8")
        config, notes = resolve(PLAIN | settings | {"deepspeed": str(tmp_path / "ds.json")}, needs_data=False)
        return config, " ".join(note.text for note in notes)

    return with_file


@pytest.mark.parametrize("file", sorted((ROOT / "examples/deepspeed").iterdir()), ids=lambda file: file.stem)
def test_the_examples_are_what_their_names_say(file):
    hardware = resolve(PLAIN | {"deepspeed": str(file)}, needs_data=False)[0].hardware
    assert (hardware.engine, f"z{hardware.zero_stage}") == ("deepspeed", file.stem.split("_")[1])
    assert (hardware.offload == "cpu") == ("offload" in file.stem)


def test_a_file_with_its_own_optimizer_and_schedule(resolved):
    config, notes = resolved(
        {
            "fp16": {"enabled": "Auto", "initial_scale_power": 16},
            "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.95], "eps": "auto"}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
            "zero_optimization": {"stage": 3, "offload_param": {"device": "none"}, "sub_group_size": 1e9},
            "gradient_clipping": 0.5,
        }
    )
    assert (config.optimizer.adam_beta1, config.optimizer.max_grad_norm, config.hardware.offload) == (
        0.8,
        0.5,
        "none",
    )
    assert "its scheduler is not used" in notes
    assert "sub_group_size" in notes


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, {}, "offload_param.device: nvme"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, {}, "zero_quantized_weights: True"),
        ({"optimizer": {"type": "OneBitLamb"}}, {}, "optimizer.type: OneBitLamb"),
        ({"zero_optimization": {"stage": 2}}, {"zero_stage": 3}, "means zero_stage: 2, but zero_stage is 3"),
        ({"bf16": {"enabled": False}}, {"bf16": True}, "means bf16: False, but bf16 is True"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(resolved, content, settings, message):
    with pytest.raises(seetune.ConfigError, match=re.escape(message)):
        resolved(content, **settings)


def test_without_deepspeed_pytorch_shards_alike(resolved, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    config, notes = resolved({"zero_optimization": {"stage": 3}})
    assert (config.hardware.engine, config.hardware.zero_stage) == ("torch", 3)
    assert "DeepSpeed is not installed" in notes
