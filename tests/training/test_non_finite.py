"""Nothing that is not finite is applied, saved or hidden."""

import math
from pathlib import Path

import faults
import pytest
from factors import in_turn, pairwise, tiers
from harness import ALL_FULL, PLAIN_SGD, assert_identical, assert_matches_reference, command, flags, log_of
from safetensors.torch import load_file
from toys import FIRST

import seetune


def assert_only_finite_weights(folder):
    files = list(Path(folder).rglob("*.safetensors"))
    assert all(tensor.isfinite().all() for file in files for tensor in load_file(file).values())
    return files


def test_a_huge_learning_rate_exits_3(job):
    # The warm-up's first step has a rate of zero, so its checkpoint is sound, and must stay.
    settings = job(learning_rate=1e30, warmup_steps=1, save_strategy="steps", save_steps=1, save_total_limit=1)
    result = command("train", *flags(settings))
    assert result.returncode == 3
    assert "Traceback" not in result.stderr
    assert "Lower learning_rate" in result.stderr.splitlines()[-1]
    assert [file.parent.name for file in assert_only_finite_weights(settings["output_dir"])] == [
        "checkpoint-1",
        "state",
    ]
    assert not list(Path(settings["output_dir"]).glob("*.safetensors"))


@pytest.mark.parametrize(
    ("family", "kind", "steps"),
    tiers(quick=in_turn(FIRST, ["lora", "full"], [1, 2, 10]), full=pairwise(FIRST, ["lora", "full"], [1, 2, 10])),
)
def test_a_wrecked_model_is_never_the_result(job, family, kind, steps):
    settings = job(family, finetuning_type=kind, learning_rate=1e30, max_steps=steps)
    with pytest.raises(seetune.NonFiniteError):
        seetune.train(settings)
    assert assert_only_finite_weights(settings["output_dir"]) == []


def test_a_nan_gradient_is_skipped_and_logged_with_its_rows(job, mixed_rows, capsys):
    settings = job(**ALL_FULL)
    with faults.on_row(6, faults.nan_gradient):
        assert_matches_reference(settings, mixed_rows, leave_out=[2])
    line = log_of(settings["output_dir"])[1]
    assert math.isnan(line["grad_norm"])
    assert math.isfinite(line["loss"])
    assert (line["current_steps"], line["skipped"]) == (2, True)
    assert sorted(row["row"] for row in line["rows"]) == [5, 6, 7, 8]
    assert "rows.jsonl rows 5, 6, 7, 8" in capsys.readouterr().err


def test_a_nan_loss_names_the_very_row_between_log_lines_and_advances_the_schedule(job):
    settings = job(disable_shuffling=True, per_device_train_batch_size=4, max_steps=3, logging_steps=500)
    with faults.on_row(6, faults.nan_loss(6)):
        assert seetune.train(settings).metrics["skipped_steps"] == 1
    skipped, last = log_of(settings["output_dir"])
    assert math.isnan(skipped["loss"])
    assert skipped["rows"] == [{"rank": 0, "file": settings["dataset"], "row": 6}]
    assert last["lr"] == pytest.approx(5e-5 / 3)
    assert math.isfinite(last["loss"])


def test_a_run_without_an_applied_step_exits_3(job):
    with faults.on_row(1, faults.nan_gradient), pytest.raises(seetune.NonFiniteError, match="No step was finite"):
        seetune.train(job(disable_shuffling=True, max_steps=1))


def test_a_fast_kernel_that_fails_gives_way_with_the_same_dropout(job, tmp_path, capsys):
    settings = job(**PLAIN_SGD, lora_dropout=0.5, max_steps=3)
    with faults.on_row(1, faults.nan_gradient_on_fast_kernel):
        assert seetune.train(settings).metrics["skipped_steps"] == 0
    assert capsys.readouterr().err.count("warning: Step 1 was not finite on the sdpa attention kernel") == 1
    seetune.train(settings, flash_attn="eager", output_dir=tmp_path / "safe")
    assert_identical(settings["output_dir"], tmp_path / "safe")


def test_a_loss_far_above_guessing_gets_a_warning(job, capsys):
    with faults.on_row(1, lambda model, batch, log_probs: log_probs - 2000):
        seetune.train(job(disable_shuffling=True, per_device_train_batch_size=1, max_steps=1))
    assert "far worse than guessing" in (error := capsys.readouterr().err)
    assert "rows.jsonl row 1" in error
