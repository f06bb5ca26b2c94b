"""The runs that people reported as hanging or failing elsewhere, on two ranks."""

import math

import pytest
import reference
import torch
import toys
from factors import in_turn, pairwise
from harness import ROOT, assert_matches_reference, json_of, log_of, modes, saved
from ranks import train_on

from seetune.config.dialects.arguments import merge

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


@pytest.mark.full
@pytest.mark.parametrize(("name", "engine"), in_turn(RUNS, ["deepspeed", "torch"]))
def test_the_example(checkpoint, tmp_path, name, engine):
    run_file(ROOT / f"examples/{name}.yaml", checkpoint, tmp_path, engine)


@pytest.mark.full
@pytest.mark.parametrize(("name", "engine"), pairwise(list(RUNS)[:3], ["torch", "deepspeed"]))
def test_the_file_as_it_was_reported(reference_folder, checkpoint, tmp_path, name, engine):
    run_file(reference_folder.parent / f"runs/{name}.yaml", checkpoint, tmp_path, engine)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_one_text_row_late_among_image_rows(job, tmp_path, engine):
    rows = toys.drawn_rows(tmp_path, [1] * 21 + [0] + [1] * 2)
    settings = job("qwen2_vl", rows, engine=engine, per_device_train_batch_size=1, **modes("lora", "frozen", "lora"))
    assert_matches_reference(settings, rows, train_on(2), step_rows=2)
