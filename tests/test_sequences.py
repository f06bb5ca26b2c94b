"""Any sequence of commands and mishaps on one folder: each result is that of a fresh computation, or was refused."""

import json
import os
import shutil
import signal
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import faults
import pytest
import reference
import torch
import toys
from harness import assert_identical, saved
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from safetensors.torch import save_file
from toys import chat

import seetune

STEPS = 4
SETTINGS = {"per_device_train_batch_size": 1, "max_steps": STEPS, "disable_shuffling": True, "save_steps": 1}
SETTINGS |= {"use_cpu": True, "plot_loss": False, "lora_rank": 2, "max_new_tokens": 1, "train_projector": "full"}
ROWS = [chat(f"<image>Question {step}", f"Answer {step}", images=["picture.bmp"]) for step in range(1, STEPS + 1)]
NEW_ROWS = [chat("Another question", "Another answer")]
rates = st.sampled_from([1e-2, 1e-3])
endings = st.none() | st.tuples(st.sampled_from(["signal", "error"]), st.integers(2, STEPS))


class Step(NamedTuple):
    """What one step was trained with. A tuple of them stands for the weights after the last."""

    base: int
    data: int
    rate: float


def write_in_place(path, content):
    """With the size and the time that it had, as an archive would."""
    path.write_bytes(content)
    os.utime(path, ns=(10**18, 10**18))


def write_inputs(folder, toy, base, data):
    """The versions of the data differ in the picture's pixels, or in one letter."""
    if not (folder / "base").exists():
        shutil.copytree(toy, folder / "base")
    with tempfile.TemporaryDirectory() as scratch:
        weights = {name: tensor * (1 + base / 8) for name, tensor in saved(toy).items()}
        save_file(weights, Path(scratch, "weights"), metadata={"format": "pt"})
        write_in_place(folder / "base/model.safetensors", Path(scratch, "weights").read_bytes())
        toys.Image.new("RGB", (56, 56), "red" if data == 1 else "blue").save(Path(scratch, "a.bmp"))
        write_in_place(folder / "picture.bmp", Path(scratch, "a.bmp").read_bytes())
        text = toys.write_rows(Path(scratch, "rows"), ROWS).read_bytes()
        write_in_place(folder / "rows.jsonl", text.replace(b"Answer", b"Anzwer") if data == 2 else text)
    toys.write_rows(folder / "new.jsonl", NEW_ROWS)
    return SETTINGS | {"model_name_or_path": folder / "base", "dataset": folder / "rows.jsonl"}


def fresh_computations(toy, home):
    """Each in new folders with a cache of their own, so that nothing in them can be stale."""

    @cache
    def branch(before, step):
        folder = Path(tempfile.mkdtemp(dir=home))
        given = write_inputs(folder, toy, step.base, step.data) | {"learning_rate": step.rate}
        if before:
            given |= {"resume_from_checkpoint": weights_after(before), "force_resume": True}
        with patch.dict(os.environ, SEETUNE_CACHE=str(folder / "cache")):
            return seetune.train(given, output_dir=folder / "run").output_dir

    def weights_after(steps):
        before = steps
        while before and before[-1] == steps[-1]:
            before = before[:-1]
        return branch(before, steps[-1]) / f"checkpoint-{len(steps)}"

    return weights_after


def loss_of(rows, base, adapter=None):
    return reference.step_loss(reference.load(base, adapter), reference.processor_of(base), rows).item()


def machine_for(toy, home, seen):
    weights_after = fresh_computations(toy, home)

    class Folder(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.home = Path(tempfile.mkdtemp(dir=home))
            self.run, self.base, self.data, self.rate = self.home / "run", 0, 0, 1e-2
            self.line, self.checkpoints, self.result = (), {}, None
            self.run.mkdir()
            (self.run / "notes.txt").write_text("mine")
            (self.run / "config.json").write_text("{}")
            self.write_inputs()

        def write_inputs(self):
            self.settings = write_inputs(self.home, toy, self.base, self.data) | {"output_dir": self.run}
            self.users_files = self.read_users_files()

        def read_users_files(self):
            paths = *self.home.glob("*.*"), *self.home.glob("base/*"), self.run / "notes.txt", self.run / "config.json"
            return {path: path.read_bytes() for path in paths}

        def start(self, kind, before, ending, force=False, **given):
            now = Step(self.base, self.data, self.rate)
            given = self.settings | given | {"learning_rate": self.rate, "force_resume": force}
            if before and before[-1] != now and (not force or len(before) == STEPS):
                with pytest.raises(seetune.ConfigError, match="other settings|no step is left"):
                    seetune.train(given)
                seen[f"{kind} refused"] += 1
                return
            how, row = ending if ending and ending[1] > len(before) + 1 else (None, STEPS)
            fault = {"signal": faults.send(signal.SIGTERM), "error": faults.out_of_memory}.get(how)
            if how:
                with faults.in_step_of(row, fault), pytest.raises((seetune.Interrupted, seetune.ResourceError)):
                    seetune.train(given)
            else:
                seetune.train(given)
            last = row - 1 if how == "error" else row
            self.line = before + (now,) * (last - len(before))
            self.checkpoints |= {step: self.line[:step] for step in range(len(before) + 1, last + 1)}
            self.result = self.result if how else self.line
            seen[kind] += 1
            seen[how] += 1

        @initialize(ending=endings)
        def train(self, ending):
            self.start("train", (), ending)

        @rule(ending=endings, force=st.booleans())
        def resume(self, ending, force):
            self.start("resume", self.line, ending, force)

        @rule(step=st.integers(1, STEPS - 1), rate=rates, ending=endings, force=st.booleans())
        def roll_back(self, step, rate, ending, force):
            step, self.rate = min(step, len(self.line)), rate
            self.start(
                "roll back", self.line[:step], ending, force, resume_from_checkpoint=self.run / f"checkpoint-{step}"
            )

        @rule(rate=rates, ending=endings)
        def overwrite(self, rate, ending):
            self.rate = rate
            self.start("overwrite", (), ending, overwrite_output_dir=True)

        @rule()
        def change_the_base(self):
            self.base = 1 - self.base
            self.write_inputs()

        @rule(step=st.integers(1, 2))
        def change_the_data(self, step):
            self.data = (self.data + step) % 3
            self.write_inputs()

        def is_refused(self, kind, steps, command):
            if steps[-1].base == self.base:
                seen[kind] += 1
                return False
            with pytest.raises(seetune.ConfigError, match="trained on another model"):
                command()
            seen[f"{kind} refused"] += 1
            return True

        @rule(step=st.none() | st.integers(1, STEPS), on_training_rows=st.booleans())
        def evaluate(self, step, on_training_rows):
            if step not in self.checkpoints and not self.result:
                step = 1
            folder = self.run / f"checkpoint-{step}" if step in self.checkpoints else self.run
            steps = self.checkpoints.get(step, self.result)
            file = self.home / ("rows.jsonl" if on_training_rows else "new.jsonl")

            def command():
                return seetune.eval(folder, eval_dataset=file, base=False)

            if self.is_refused("evaluate", steps, command):
                return
            result = command()
            rows = [
                json.loads(line.replace("picture.bmp", str(self.home / "picture.bmp")))
                for line in file.read_text().splitlines()
            ]
            assert result.tuned["loss"] == pytest.approx(
                loss_of(rows, self.home / "base", weights_after(steps)), rel=1e-4
            )
            was_trained_on = on_training_rows and self.data in {step.data for step in steps}
            same_text = on_training_rows and (self.data == 2) in {step.data == 2 for step in steps}
            assert result.trained_on == (len(rows) if was_trained_on else None if same_text else 0)

        @precondition(lambda self: self.result)
        @rule()
        def export(self):
            def command():
                return seetune.export(self.run, self.home / "export").folder

            if not self.is_refused("export", self.result, command):
                wanted = loss_of(NEW_ROWS, self.home / "base", weights_after(self.result))
                assert loss_of(NEW_ROWS, command()) == pytest.approx(wanted, rel=1e-5)

        @invariant()
        def every_model_is_that_of_a_fresh_computation(self):
            for step, steps in self.checkpoints.items():
                assert_identical(self.run / f"checkpoint-{step}", weights_after(steps))
            if self.result:
                assert_identical(self.run, weights_after(self.result))
            else:
                assert not list(self.run.glob("*.safetensors"))

        @invariant()
        def no_file_of_the_users_has_changed(self):
            assert self.read_users_files() == self.users_files

    return Folder


SCRIPT = [
    ("train", ("signal", 2)),
    ("evaluate", None, False),
    ("change_the_data", 1),
    ("resume", None, False),
    ("resume", ("error", 4), True),
    ("resume", None, False),
    ("evaluate", None, True),
    ("export",),
    ("roll_back", 1, 1e-3, None, False),
    ("roll_back", 2, 1e-3, None, True),
    ("change_the_base",),
    ("evaluate", 1, True),
    ("export",),
    ("overwrite", 1e-2, ("signal", 2)),
]


@pytest.mark.full
def test_a_sequence_with_every_kind_of_step(checkpoint, tmp_path):
    seen = Counter()
    folder = machine_for(checkpoint("qwen2_5_vl", torch.bfloat16), tmp_path, seen)()
    for name, *arguments in SCRIPT:
        getattr(folder, name)(*arguments)
        folder.every_model_is_that_of_a_fresh_computation()
        folder.no_file_of_the_users_has_changed()
    may_be_refused = ("resume", "roll back", "evaluate", "export")
    assert seen.keys() >= {"overwrite", "signal", "error", *may_be_refused, *(f"{k} refused" for k in may_be_refused)}


@pytest.mark.full
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_drawn_sequences(checkpoint, tmp_path):
    seen = Counter()
    limits = {"max_examples": 15, "stateful_step_count": 14, "suppress_health_check": list(HealthCheck)}
    machine = machine_for(checkpoint("qwen2_5_vl", torch.bfloat16), tmp_path, seen)
    run_state_machine_as_test(machine, settings=settings(phases=[Phase.generate], **limits))
    assert seen["train"] >= 15
