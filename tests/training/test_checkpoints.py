"""A run is never lost, and a resumed run is the same run."""

import errno
import json
import os
import shutil
import signal
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import faults
import numpy as np
import pytest
import reference
import toys
from factors import tiers
from harness import ALL_FULL, assert_identical, assert_same_update, json_of, log_of, modes, saved
from ranks import ENGINES, eventually, start, train_on
from transformers import AutoProcessor, PreTrainedTokenizerBase
from watching import loop_runs

import seetune


@pytest.fixture
def resumable(job):
    return partial(
        job,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=8,
        learning_rate=1e-2,
        weight_decay=0.1,
        warmup_steps=2,
        save_strategy="steps",
        save_steps=3,
    )


def steps_in(output):
    return sorted(int(folder.name.split("-")[1]) for folder in Path(output).glob("checkpoint-*"))


def curve(output):
    return [(line["current_steps"], line.get("loss"), line.get("grad_norm"), line.get("lr")) for line in log_of(output)]


@pytest.mark.parametrize(("engine", "seed"), tiers(quick=[("ddp", 1)], full=[("fsdp3", 0), ("deepspeed2", 0)]))
def test_kill_9_at_random_moments(resumable, tmp_path, engine, seed):
    """test_engines.py has a resume for every engine."""
    choice = modes("lora", "full", "lora") | {"lora_dropout": 0.2} if seed else ALL_FULL
    settings = resumable(**ENGINES[engine], **choice, max_steps=10, save_steps=1, save_total_limit=2, logging_steps=3)
    output, unbroken = Path(settings["output_dir"]), tmp_path / "unbroken"
    train_on(2)(settings | {"output_dir": str(unbroken)})

    random = np.random.default_rng(seed)
    for during_saving in (True, False):
        reached = max(steps_in(output), default=0)
        running = start(settings, 2)
        eventually(lambda reached=reached: max(steps_in(output), default=0) > reached)
        if during_saving:
            eventually(lambda: any((output / ".seetune-partial/state").glob("*")))
        time.sleep(random.uniform(0, 0.01 if during_saving else 0.5))
        running.kill()
    train_on(2)(settings)

    assert json_of(output, "run.json")["first_step"] >= 2
    assert_identical(output, unbroken)
    assert curve(output) == curve(unbroken)


@pytest.mark.parametrize(
    ("before", "after", "count"),
    tiers(
        quick=[("deepspeed2", "ddp", 0)],
        full=[
            ("fsdp3-offload", "deepspeed3", 3),
            *(("ddp", "deepspeed1", 3), ("zero1", "deepspeed2-offload", 3), ("fsdp2", "deepspeed0", 3)),
            *(("deepspeed3-offload", "fsdp3", 3), ("deepspeed1", "zero1", 3), ("fsdp3", "ddp", 0)),
        ],
    ),
)
def test_resume_on_other_ranks_and_another_engine(resumable, tmp_path, before, after, count):
    # A larger epsilon keeps Adam from magnifying rounding noise where the true gradient is zero.
    settings = resumable(**ALL_FULL, max_steps=5, adam_epsilon=1e-4)
    train_on(2)(settings | ENGINES[before] | {"gradient_accumulation_steps": 3})
    checkpoint = Path(settings["output_dir"], "checkpoint-3")
    elsewhere = {"resume_from_checkpoint": str(checkpoint), "output_dir": str(tmp_path / "resumed")}
    resume = train_on(count) if count else seetune.train
    resume(settings | ENGINES[after] | elsewhere | {"gradient_accumulation_steps": 6 // max(count, 1)})
    assert json_of(tmp_path / "resumed", "run.json")["first_step"] == 3
    assert_same_update(saved(checkpoint), saved(tmp_path / "resumed"), saved(settings["output_dir"]))


def signal_on_row_4(number, rank):
    before_the_loop = signal.getsignal(number)
    faults.on_row(4, lambda *_: None if signal.getsignal(number) is before_the_loop else os.kill(os.getpid(), number))


@pytest.mark.parametrize(("number", "count"), tiers(quick=[(signal.SIGTERM, 2)], full=[(signal.SIGINT, 0)]))
def test_a_signal_saves_at_the_next_step_boundary(resumable, tmp_path, number, count):
    settings = resumable(disable_shuffling=True, save_strategy="no", gradient_accumulation_steps=2 // max(count, 1))
    running = start(settings, count, partial(signal_on_row_4, number))
    assert set(running.finish()) == {128 + number}
    assert running.output.splitlines()[-1].startswith(f"Stopped by {number.name} after step 2.")
    assert steps_in(settings["output_dir"]) == [2]
    train = train_on(count) if count else seetune.train
    train(settings)
    train(settings | {"output_dir": str(tmp_path / "unbroken")})
    assert_identical(settings["output_dir"], tmp_path / "unbroken")


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_stock_libraries_load_a_checkpoint(resumable, mixed_rows, kind):
    settings = resumable(finetuning_type=kind, disable_shuffling=True)
    checkpoint = seetune.train(settings).output_dir / "checkpoint-3"
    model = reference.load(settings["model_name_or_path"], checkpoint) if kind == "lora" else reference.load(checkpoint)
    loss = reference.step_loss(model, AutoProcessor.from_pretrained(checkpoint), mixed_rows[6:8])
    assert log_of(settings["output_dir"])[3]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_resume_decodes_no_skipped_row(resumable, tmp_path):
    settings = resumable(rows=toys.drawn_rows(tmp_path, [1] * 16), disable_shuffling=True)
    output, decoded = seetune.train(settings).output_dir, set()
    # The rehearsal takes rows from anywhere.
    with faults.before_decoding(lambda name: decoded.add(name) if loop_runs() else None):
        seetune.train(settings, resume_from_checkpoint=output / "checkpoint-6")
    assert decoded == {f"{number}-0.png" for number in range(12, 16)}


def test_a_half_written_checkpoint_is_passed_over(resumable, tmp_path, capsys):
    settings = resumable()
    output = seetune.train(settings).output_dir
    shutil.copytree(output, tmp_path / "unbroken")
    os.truncate(output / "checkpoint-8/state/0.safetensors", 100)
    (output / "adapter_model.safetensors").unlink()  # a run with its result would stay finished
    (output / "checkpoint-6/seetune_files.json").unlink()
    seetune.train(settings)
    assert json_of(output, "run.json")["first_step"] == 3
    assert "checkpoint-8 is not whole" in capsys.readouterr().err
    assert_identical(output, tmp_path / "unbroken")


def test_changed_settings_or_data_need_force_resume(resumable, mixed_rows):
    settings = resumable()
    output = seetune.train(settings).output_dir
    resume = settings | {"resume_from_checkpoint": output / "checkpoint-6"}
    with pytest.raises(seetune.ConfigError, match="learning_rate: 0.01 then, 0.5 now"):
        seetune.train(resume, learning_rate=0.5)
    seetune.train(resume, learning_rate=0.5, force_resume=True)
    assert log_of(output)[-1]["lr"] == pytest.approx(0.5 / 6)
    seetune.train(resume, per_device_train_batch_size=2, gradient_accumulation_steps=1, logging_steps=2, pack_tokens=9)
    with pytest.raises(seetune.ConfigError, match="the data: "):
        seetune.train(resumable(rows=mixed_rows[::-1]))


def test_a_result_is_overwritten_only_when_asked_and_foreign_files_stay(resumable):
    settings = resumable(save_strategy="no")
    output = seetune.train(settings).output_dir
    with pytest.raises(seetune.ConfigError, match="overwrite_output_dir: true"):
        seetune.train(settings)
    notes = [output / "notes.txt", output / "checkpoint-3/notes.txt"]
    (output / "checkpoint-3").mkdir()
    for path in notes:
        path.write_text("mine")
    seetune.train(
        settings, overwrite_output_dir=True, finetuning_type="full", save_strategy="steps", save_total_limit=1
    )
    assert sorted(path.parent.name for path in output.rglob("notes.txt")) == ["checkpoint-3.old-1", "run"]
    assert not list(output.glob("adapter*"))
    assert [path.name for path in output.glob("checkpoint-?")] == ["checkpoint-8"]


def test_checkpoints_of_an_overwritten_run_are_not_resumed(resumable):
    settings = resumable()
    output = seetune.train(settings).output_dir
    seetune.train(settings, overwrite_output_dir=True, max_steps=3)
    seetune.train(settings, max_steps=3)
    assert (json_of(output, "run.json")["first_step"], steps_in(output)) == (3, [3, 6, 8])


def test_save_only_model(resumable):
    settings = resumable(save_only_model=True)
    assert not list(seetune.train(settings).output_dir.glob("checkpoint-*/state"))
    with pytest.raises(seetune.ConfigError, match="save_only_model"):
        seetune.train(settings)


def test_the_best_checkpoint_is_kept_chosen_and_stops_the_run_early(resumable, tmp_path):
    # Training on one answer soon makes another less and less likely.
    other = toys.write_rows(tmp_path / "other.jsonl", [toys.chat("Q", "zyxw")])
    settings = resumable(rows=[toys.chat("Q", "a" * 30)] * 2, eval_dataset=other, finetuning_type="full", max_steps=40)
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 1, "early_stopping_steps": 4}
    result = seetune.train(settings, load_best_model_at_end=True)
    losses = [line["eval_loss"] for line in log_of(result.output_dir) if "eval_loss" in line]
    best = int(np.argmin(losses)) + 1
    assert (len(losses), result.metrics["eval_loss"]) == (best + 4, min(losses))
    assert_identical(result.output_dir, result.output_dir / f"checkpoint-{best}")
    assert json_of(result.output_dir, "trainer_state.json")["best_model_checkpoint"].endswith(f"checkpoint-{best}")


def test_a_lost_best_checkpoint_is_not_replaced_by_nothing(resumable, tmp_path):
    settings = resumable(val_size=2, eval_strategy="steps", eval_steps=3, greater_is_better=True)
    output = seetune.train(settings, load_best_model_at_end=True).output_dir
    branch = settings | {"load_best_model_at_end": True, "resume_from_checkpoint": output / "checkpoint-6"}
    assert_identical(seetune.train(branch, output_dir=tmp_path / "branch").output_dir, output / "checkpoint-3")
    shutil.rmtree(output / "checkpoint-3")
    with pytest.raises(seetune.ConfigError, match="checkpoint-3, is missing"):
        seetune.train(branch, output_dir=tmp_path / "new")


@pytest.mark.parametrize("writer", ["safetensors.torch.serialize_file", "os.fsync"])
def test_a_full_disk_leaves_the_last_checkpoint_intact(resumable, tmp_path, monkeypatch, writer):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    settings = resumable(disable_shuffling=True, save_total_limit=1)
    output = Path(settings["output_dir"])
    fills_up = faults.on_row(8, lambda *_: monkeypatch.setattr(writer, full) if steps_in(output) else None)
    with fills_up, pytest.raises(seetune.ResourceError, match="No space left on device"):
        seetune.train(settings)
    monkeypatch.undo()
    assert (steps_in(output), (output / ".seetune-partial").exists()) == ([3], False)
    seetune.train(settings)
    assert_identical(output, seetune.train(settings, output_dir=tmp_path / "unbroken").output_dir)


def fill_disk_at_the_tokenizer(rank):
    def save(tokenizer, *_, **__):
        tokenizer.backend_tokenizer.save("/dev/full")

    return patch.object(PreTrainedTokenizerBase, "save_pretrained", save)


def test_a_full_disk_ends_every_rank_with_its_exit_code(resumable):
    running = start(resumable(), 2, fill_disk_at_the_tokenizer)
    assert running.finish() == [5, 5], running.output
    assert "No space left" in running.output


def test_a_later_format_is_refused(resumable):
    settings = resumable(max_steps=3)
    state = seetune.train(settings).output_dir / "checkpoint-3/seetune_state.json"
    assert json.loads(state.read_text())["format_version"] == 2
    state.write_text(state.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(seetune.ConfigError, match="later release"):
        seetune.train(settings)
