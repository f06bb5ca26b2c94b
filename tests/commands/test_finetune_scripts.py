"""The flags and data of Qwen-VL's finetune.py and of qwen-vl-finetune."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
import toys
from harness import ROOT, json_of, log_of, stored_tensors
from ranks import free_port, train_on

import seetune
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.dialects.llamafactory import resolve


def write_data(folder, count=8):
    """Every other row has a picture, named relative to the working directory."""
    toys.noise(folder / "pictures/a.png", 60, 40)
    questions = ["Picture 1: <img>pictures/a.png</img>\nWhere?", "Who?"] * (count // 2)
    answer = {"from": "assistant", "value": "<ref>it</ref><box>(1,2),(300,400)</box>"}
    rows = [
        {"id": n, "conversations": [{"from": "user", "value": f"{q} {n}"}, answer]} for n, q in enumerate(questions)
    ]
    (folder / "data.json").write_text(json.dumps(rows))
    return rows


def from_flags(text):
    return merge(*split_arguments(text.split()))


def changed_tensors(base, output):
    before, after = stored_tensors(base), stored_tensors(output)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def run_script(script, folder, model, fix_vit=True):
    """As it stands, but on a free port."""
    text = script.read_text().replace("6011", str(free_port())).replace("--fix_vit True", f"--fix_vit {fix_vit}")
    shutil.copytree(ROOT / "finetune", folder / "finetune")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MODEL": str(model), "DATA": "data.json", "RANKS": "2", "PATH": path}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.run(
        ["bash", "-c", text], cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "fix_vit"),
    [("reported", True), ("ours", False)],
)
def test_the_launch_script_on_two_ranks_under_zero_3(request, checkpoint, tmp_path, forked_ranks, source, fix_vit):
    script = ROOT / "finetune/finetune_ds.sh"
    if source == "reported":
        script = request.getfixturevalue("reference_folder").parent / "runs/qwen_vl.sh"
    write_data(tmp_path, count=4)
    result = run_script(script, tmp_path, checkpoint("qwen_vl"), fix_vit)
    assert result.returncode == 0, result.stderr
    output = tmp_path / "output_qwen"
    run = json_of(output, "run.json")
    assert (run["engine"], run["zero_stage"], len(run["ranks"])) == ("deepspeed", 3, 2)
    assert [math.isfinite(line["grad_norm"]) for line in log_of(output)] == [True] * 5
    changed = changed_tensors(checkpoint("qwen_vl"), output)
    seeing = {name.split(".")[2] for name in changed if "visual" in name}
    everything = {"attn_pool", "conv1", "positional_embedding", "ln_pre", "transformer", "ln_post", "proj"}
    assert seeing == ({"attn_pool"} if fix_vit else everything)
    assert "lm_head.weight" in changed
    assert "transformer.visual.attn_pool.pos_embed" not in changed


@pytest.mark.full
@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_an_unfrozen_vision_encoder_at_a_larger_size_with_mixed_rows(checkpoint, tmp_path, engine):
    write_data(tmp_path)
    settings = from_flags(
        f"--model_name_or_path {checkpoint('qwen_vl')} --data_path data.json --output_dir {tmp_path}/run --use_cpu "
        f"--fix_vit False --image_size 84 --per_device_train_batch_size 1 --max_steps 3 --engine {engine} "
        f"--gradient_checkpointing --deepspeed {ROOT}/finetune/ds_config_zero3.json"
    )
    train_on(2)(settings)
    changed = changed_tensors(checkpoint("qwen_vl"), tmp_path / "run")
    assert {"transformer.visual.conv1.weight", "transformer.visual.proj", "lm_head.weight"} <= changed


def test_a_broken_row_is_named_before_any_weight_loads(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(checkpoint("qwen_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("*.bin"))
    rows = write_data(tmp_path)
    rows[2]["conversations"][0]["value"] = "<img>absent.png</img>"
    Path("data.json").write_text(json.dumps(rows))
    with pytest.raises(seetune.DataError, match="data.json row 3: 'absent.png' was not found"):
        seetune.train(model_name_or_path=model, data_path="data.json", output_dir="run")


class TestFinetunePy:
    @pytest.fixture
    def trained(self, checkpoint, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        write_data(tmp_path)

        def train(name, more):
            shutil.copytree(checkpoint("qwen_vl"), name)
            flags = f"--model_name_or_path {name} --data_path data.json --output_dir run --max_steps 1 --use_cpu"
            seetune.train(from_flags(f"{flags} {more}"))
            config = json_of("run", "adapter_config.json")
            return config, {path.split(".")[-1] for path in config["target_modules"]}

        return train

    @pytest.mark.full
    def test_its_lora_defaults(self, trained):
        config, layers = trained("Qwen-VL", "--use_lora")
        assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (64, 16, 0.05)
        assert layers == {"q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "gate_proj"}
        assert config["modules_to_save"] == ["lm_head", "model.embed_tokens"]

    def test_q_lora_on_the_chat_model_with_its_own_targets(self, trained):
        config, layers = trained("Qwen-VL-Chat", "--use_lora --lora_target_modules w1 attn.c_proj --q_lora True")
        assert (layers, config["modules_to_save"]) == ({"up_proj", "o_proj"}, None)
        assert resolve(merge("run/seetune_config.yaml", {}))[0].model.quantization_bit == 4


class TestQwenVlFinetune:
    @pytest.fixture
    def settings(self, checkpoint, tmp_path):
        toys.noise(tmp_path / "media/a.png", 1000, 1000)
        toys.clip(tmp_path / "media/a.mp4", 10)

        def row(question, **media):
            return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A"}], **media}

        toys.write_rows(tmp_path / "texts.jsonl", [row(f"Q{number}") for number in range(10)])
        toys.write_rows(tmp_path / "mine.jsonl", [row("<image>\nQ", image="a.png"), row("<video>", video="a.mp4")])
        entry = {"annotation_path": "mine.jsonl", "data_path": "media"}
        (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
        return from_flags(
            f"--model_name_or_path {checkpoint('qwen3_vl')} --dataset_use mine,{tmp_path}/texts.jsonl%30 --use_cpu "
            f"--dataset_dir {tmp_path} --output_dir {tmp_path}/run --data_flatten True --max_steps 1 --tune_mm_llm True"
        )

    def test_names_paths_shares_and_media_defaults(self, settings):
        image, video, *texts = seetune.show(settings)
        assert len(texts) == 3
        assert "<|vision_end|>Q<|im_end|>" in image.text
        assert image.image_grid_thw == [[1, 42, 42]]
        assert video.video_grid_thw == [[2, 12, 18]]  # four frames at least, and 200,704 pixels in all

    @pytest.mark.full
    def test_the_parts_that_are_named_train_at_their_own_rates(self, settings, checkpoint):
        settings |= {"tune_mm_llm": False, "tune_mm_mlp": True, "tune_mm_vision": True, "vision_tower_lr": 0}
        changed = changed_tensors(checkpoint("qwen3_vl"), seetune.train(settings).output_dir)
        assert {reference.part_of(name) for name in changed} == {"projector"}

    @pytest.mark.full
    def test_its_lora_defaults(self, settings):
        config = json_of(seetune.train(settings, lora_enable=True).output_dir, "adapter_config.json")
        assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (64, 128, 0)
        assert {path.split(".")[-1] for path in config["target_modules"]} == {"q_proj", "k_proj", "v_proj", "o_proj"}

    def test_without_a_part_nothing_would_train(self, settings):
        with pytest.raises(seetune.ConfigError, match="Set --tune_mm_llm"):
            seetune.train(settings, tune_mm_llm=False)
