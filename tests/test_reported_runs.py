"""The runs that people reported as hanging or failing elsewhere, on two ranks."""

import json
import math
import re

import pytest
import reference
import torch
import toys
from harness import ROOT, assert_matches_reference, json_of, log_of, modes, saved
from ranks import train_on

import seetune
from seetune.config.dialects.arguments import merge
from seetune.config.dialects.llamafactory import resolve

RUNS = {
    "projector_only": ("qwen2_vl", {"projector"}),
    "lora_with_vision": ("qwen2_vl", {"vision", "language"}),
    "full_qwen2_5": ("qwen2_5_vl", {"language"}),
    "lora_with_projector": ("qwen2_5_vl", {"projector", "language"}),
}


def run_file(file, checkpoint, tmp_path, engine):
    family, parts = RUNS[file.stem]
    settings = merge(file, {"model_name_or_path": checkpoint(family), "output_dir": tmp_path / "run", "engine": engine})
    settings |= {"dataset_dir": str(ROOT / "data"), "use_cpu": True}
    if "deepspeed" in settings:
        settings["deepspeed"] = str(ROOT / settings["deepspeed"])

    train_on(2)(settings)

    output = settings["output_dir"]
    assert json_of(output, "run.json")["engine"] == engine
    assert json_of(output, "train_results.json")["skipped_steps"] == 0
    assert all(math.isfinite(line["grad_norm"]) for line in log_of(output) if "loss" in line)
    base = saved(checkpoint(family))
    changed = {
        name
        for name, tensor in saved(output).items()
        if "lora_A" not in name and (not torch.equal(tensor, base[name]) if name in base else tensor.any())
    }
    assert {reference.part_of(name) for name in changed} == parts


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.full
def test_the_example(checkpoint, tmp_path, name, engine):
    run_file(ROOT / f"examples/{name}.yaml", checkpoint, tmp_path, engine)


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
@pytest.mark.parametrize("name", list(RUNS)[:3])
def test_the_file_as_it_was_reported(reference_folder, checkpoint, tmp_path, name, engine):
    run_file(reference_folder.parent / f"runs/{name}.yaml", checkpoint, tmp_path, engine)


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_one_text_row_late_among_image_rows(job, tmp_path, engine):
    rows = toys.drawn_rows(tmp_path, [1] * 21 + [0] + [1] * 2)
    settings = job("qwen2_vl", rows, engine=engine, per_device_train_batch_size=1, **modes("lora", "frozen", "lora"))
    assert_matches_reference(settings, rows, train_on(2), step_rows=2)


class TestDeepSpeedFiles:
    AUTO = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")

    @pytest.fixture
    def resolved(self, job, tmp_path):
        def with_file(content, **settings):
            (tmp_path / "ds.json").write_text("\ufeff" + json.dumps(self.AUTO | content), encoding="utf-8")
            config, notes = resolve(job(deepspeed=str(tmp_path / "ds.json"), **settings))
            return config, " ".join(note.text for note in notes)

        return with_file

    @pytest.mark.parametrize("file", sorted((ROOT / "examples/deepspeed").iterdir()), ids=lambda file: file.stem)
    def test_the_examples_are_what_their_names_say(self, job, file):
        hardware = resolve(job(deepspeed=str(file)))[0].hardware
        assert (hardware.engine, f"z{hardware.zero_stage}") == ("deepspeed", file.stem.split("_")[1])
        assert (hardware.offload == "cpu") == ("offload" in file.stem)

    def test_a_file_with_its_own_optimizer_and_schedule(self, resolved):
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
    def test_what_cannot_be_honoured_is_refused_by_name(self, resolved, content, settings, message):
        with pytest.raises(seetune.ConfigError, match=re.escape(message)):
            resolved(content, **settings)

    def test_without_deepspeed_pytorch_shards_alike(self, resolved, monkeypatch):
        monkeypatch.setattr("seetune.config.dialects.llamafactory.find_spec", lambda _: None)
        config, notes = resolved({"zero_optimization": {"stage": 3}})
        assert (config.hardware.engine, config.hardware.zero_stage) == ("torch", 3)
        assert "DeepSpeed is not installed" in notes
