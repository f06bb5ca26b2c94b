"""Where a run goes on from, what it keeps when it ends badly, and what it measures again."""

import json
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import faults
import pytest
import torch
import toys
from factors import tiers
from harness import assert_identical, json_of, log_of
from ranks import start, train_on
from toys import chat

import seetune
from seetune.core.manifest import MANIFEST, seal

ROWS = [chat(f"Question {number}", "a" * number) for number in range(1, 9)]


@pytest.fixture
def settings(job):
    own = job(rows=ROWS, per_device_train_batch_size=1, num_train_epochs=1, learning_rate=1e-2, disable_shuffling=True)
    return own | {"save_strategy": "steps", "save_steps": 2}


def steps_in(output):
    return sorted(int(folder.name.split("-")[1]) for folder in Path(output).glob("checkpoint-?"))


def test_a_rollback_goes_on_along_its_own_line(settings, tmp_path):
    output = seetune.train(settings).output_dir
    lower = settings | {"learning_rate": 1e-3}
    back = {"resume_from_checkpoint": output / "checkpoint-2", "force_resume": True}
    wanted = seetune.train(lower | back, output_dir=tmp_path / "unbroken").output_dir
    with faults.in_step_of(4, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted):
        seetune.train(lower | back)
    assert "Not finished" in seetune.report(output).read_text()
    seetune.train(lower, force_resume=True)
    assert json_of(output, "run.json")["first_step"] == 4
    assert_identical(output, wanted)
    states = [json_of(output, f"checkpoint-{step}/seetune_state.json") for step in (2, 4, 6, 8)]
    assert [state["parent"] for state in states] == [None, *(state["id"] for state in states[:-1])]


def test_the_line_is_known_without_run_json(settings):
    output = seetune.train(settings).output_dir
    with faults.in_step_of(4, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted):
        seetune.train(settings, resume_from_checkpoint=output / "checkpoint-2")
    (output / "run.json").unlink()
    assert json_of(seetune.train(settings).output_dir, "run.json")["first_step"] == 4


@pytest.mark.parametrize(
    "name", tiers(quick=["state/0.safetensors"], full=["adapter_config.json", "seetune_state.json"])
)
def test_a_run_whose_only_checkpoint_has_changed_does_not_start_again(settings, name):
    with faults.in_step_of(1, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted):
        seetune.train(settings)
    file = Path(settings["output_dir"], "checkpoint-1", name)
    content, times = file.read_bytes(), file.stat()
    file.write_bytes(content[:-200] + bytes(100) + content[-100:])
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    for named in (None, file.parents[name.count("/")]):
        with pytest.raises(seetune.ConfigError, match=f"not .*whole.*{name}"):
            seetune.train(settings, resume_from_checkpoint=named)


def test_a_copy_of_a_run_does_not_reach_back_into_the_original(settings, tmp_path):
    for _ in range(2):
        output = seetune.train(settings).output_dir
    copy = shutil.copytree(output, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoint-*"))
    with pytest.raises(seetune.ConfigError, match="no checkpoint that seetune can resume"):
        seetune.train(settings, output_dir=copy)


def test_changed_rows_are_named(settings):
    seetune.train(settings)
    toys.write_rows(Path(settings["dataset"]), [*ROWS[:2], chat("Q", "A"), *ROWS[3:]])
    with pytest.raises(seetune.ConfigError, match="New or changed: 1 row, such as .*rows.jsonl row 3"):
        seetune.train(settings)


def test_a_checkpoint_holds_no_pickle(settings):
    checkpoint = seetune.train(settings).output_dir / "checkpoint-2"
    assert {path.suffix for path in checkpoint.rglob("*") if path.is_file()} == {
        ".json",
        ".safetensors",
        ".jinja",
        ".npz",
    }


def as_if_by_default(checkpoint, key):
    """As a release would have written it in which that key's value was the default."""
    record = json_of(checkpoint, "seetune_model.json")
    record["defaults"].append(key)
    (checkpoint / "seetune_model.json").write_text(json.dumps(record))
    (checkpoint / MANIFEST).unlink()
    seal(checkpoint, {})


def test_a_default_that_has_changed_does_not_change_a_run(settings, tmp_path):
    unbroken = seetune.train(settings, output_dir=tmp_path / "unbroken").output_dir
    with faults.in_step_of(3, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted):
        seetune.train(settings)
    as_if_by_default(Path(settings["output_dir"], "checkpoint-3"), "learning_rate")
    del settings["learning_rate"]
    with faults.in_step_of(5, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted):
        seetune.train(settings)
    with pytest.raises(seetune.ConfigError, match="learning_rate: 0.01 then, 5e-05 now"):
        seetune.train(settings, learning_rate=5e-5)
    assert_identical(seetune.train(settings).output_dir, unbroken)
    assert log_of(seetune.train(settings, output_dir=tmp_path / "new", max_steps=1).output_dir)[0]["lr"] == 5e-5


class TestAFinishedRun:
    @pytest.fixture
    def watched(self, settings, tmp_path):
        """Training on the a's makes the first file likelier and, after a while, the second less likely."""
        alike, unlike = (toys.write_rows(tmp_path / f"{text}.jsonl", [chat("Q", text)]) for text in ("aaaa", "zyxw"))
        watching = {"eval_dataset": unlike, "eval_strategy": "steps", "eval_steps": 2, "finetuning_type": "full"}
        return settings | watching, alike

    @pytest.mark.parametrize(
        "again", tiers(quick=[{"force_resume": True}], full=[{}, {"metric_for_best_model": "accuracy"}])
    )
    def test_that_stopped_early_trains_no_further(self, watched, tmp_path, again):
        settings = watched[0] | {
            "eval_steps": 1,
            "early_stopping_steps": 1,
            "greater_is_better": None,
            "save_steps": 100,
        }
        output = seetune.train(settings).output_dir
        first = shutil.copytree(output, tmp_path / "first")
        assert json_of(first, "trainer_state.json")["global_step"] < 8
        seetune.train(settings | again)
        assert_identical(output, first)

    def test_takes_no_new_settings_without_a_step_to_train_with_them(self, settings):
        seetune.train(settings)
        with pytest.raises(seetune.ConfigError, match="no step is left"):
            seetune.train(settings, default_system="Other.", force_resume=True)

    def test_is_measured_again_once_its_metric_is_edited(self, watched, tmp_path):
        for value in (1, 2):
            (tmp_path / "own.py").write_text(f"f = lambda answer, label: {value}")
            result = seetune.train(watched[0], custom_metric=f"{tmp_path}/own.py:f", max_new_tokens=1)
            assert result.metrics["eval_f"] == value

    def test_is_measured_again_once_the_module_of_its_metric_is_edited(self, watched, tmp_path, monkeypatch):
        monkeypatch.syspath_prepend(tmp_path)
        for value in (1, 22):
            (tmp_path / "edited_metric.py").write_text(f"f = lambda answer, label: {value}")
            result = seetune.train(watched[0], custom_metric="edited_metric:f", max_new_tokens=1)
            del sys.modules["edited_metric"]
            assert result.metrics["eval_f"] == value

    @pytest.mark.parametrize("lose", [shutil.rmtree, lambda folder: (folder / "state/0.safetensors").write_bytes(b"")])
    def test_stays_finished_without_its_last_checkpoint(self, settings, capsys, lose):
        first = seetune.train(settings)
        lose(first.output_dir / "checkpoint-8")
        assert seetune.train(settings) == first
        assert "has finished at step 8" in capsys.readouterr().err

    def test_is_not_trained_again_from_an_older_checkpoint(self, settings, capsys):
        settings |= {"save_strategy": "no"}
        with faults.in_step_of(3, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted):
            seetune.train(settings)
        first = seetune.train(settings)
        assert seetune.train(settings) == first
        assert "has finished at step 8" in capsys.readouterr().err

    @pytest.mark.parametrize("best", tiers(quick=[True], full=[False]))
    def test_is_measured_on_the_rows_that_are_named_now(self, watched, tmp_path, best):
        settings, alike = watched[0] | {"load_best_model_at_end": best}, watched[1]
        before = seetune.train(settings).metrics["eval_loss"]
        again = seetune.train(settings, eval_dataset=alike)
        fresh = seetune.train(settings, eval_dataset=alike, output_dir=tmp_path / "fresh")
        assert again.metrics["eval_loss"] == fresh.metrics["eval_loss"] != before
        assert_identical(again.output_dir, fresh.output_dir)

    @pytest.mark.full
    def test_chooses_its_best_by_the_metric_that_is_named_now(self, watched, tmp_path):
        settings = watched[0] | {"load_best_model_at_end": True, "eval_dataset": watched[1]}
        output = seetune.train(settings).output_dir
        other = settings | {"metric_for_best_model": "accuracy"}
        seetune.train(other, resume_from_checkpoint=output / "checkpoint-4")
        fresh = seetune.train(other, output_dir=tmp_path / "fresh").output_dir
        states = [json_of(folder, "trainer_state.json") for folder in (output, fresh)]
        assert len({(state["best_metric"], state["best_global_step"]) for state in states}) == 1
        assert_identical(output, fresh)


def a_bug(*_):
    raise ZeroDivisionError


class TestTheLastSoundStepIsSaved:
    @pytest.fixture
    def settings(self, settings):
        return settings | {"save_strategy": "no", "lora_dropout": 0.1}

    def assert_resumes_to_the_unbroken_run(self, settings, saved_step, tmp_path, train=seetune.train):
        assert steps_in(settings["output_dir"]) == [saved_step]
        train(settings)
        train(settings | {"output_dir": str(tmp_path / "unbroken")})
        assert_identical(settings["output_dir"], tmp_path / "unbroken")
        assert [line["loss"] for line in log_of(settings["output_dir"])] == [
            line["loss"] for line in log_of(tmp_path / "unbroken")
        ]

    @pytest.mark.parametrize(
        ("fault", "kind", "saved_step"),
        [
            (faults.out_of_memory, seetune.ResourceError, 3),
            (a_bug, ZeroDivisionError, 3),
            (faults.nan_loss(4), seetune.NonFiniteError, 3),
            (faults.send(signal.SIGHUP), seetune.Interrupted, 4),
            pytest.param(faults.send(signal.SIGUSR1), seetune.Interrupted, 4, marks=pytest.mark.full),
        ],
    )
    def test_whatever_ends_the_run(self, settings, tmp_path, fault, kind, saved_step, request):
        inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
        with faults.in_step_of(4, fault), pytest.raises(kind, match=f"checkpoint-{saved_step}"):
            seetune.train(settings, max_nonfinite_steps=1)
        self.assert_resumes_to_the_unbroken_run(settings, saved_step, tmp_path)

    @pytest.mark.parametrize(
        ("fault", "ranks", "code"),
        tiers(
            quick=[(faults.out_of_memory, (1,), 5)],
            full=[(faults.out_of_memory, (0, 1), 5), (a_bug, (1,), 4), (a_bug, (0, 1), 4)],
        ),
    )
    def test_when_replicas_fail(self, settings, tmp_path, fault, ranks, code):
        running = start(settings, 2, partial(faults.in_step, 3, fault, ranks))
        assert set(running.finish()) == {code}, running.output
        self.assert_resumes_to_the_unbroken_run(settings, 2, tmp_path, train_on(2))

    @pytest.mark.parametrize("count", tiers(quick=[0], full=[2]))
    def test_when_a_picture_is_cut_off(self, settings, tmp_path, count):
        pictures = [toys.noise(tmp_path / f"{n}.jpg", side, side) for n, side in enumerate([120] * 6 + [60] * 2)]
        toys.write_rows(Path(settings["dataset"]), [chat("<image>Q", "A", images=[str(path)]) for path in pictures])
        pictures[-1].write_bytes(pictures[-1].read_bytes()[:1000])
        settings |= {"per_device_train_batch_size": 1 if count else 2, "zero_stage": 3 if count else 0}
        running = start(settings, count)
        assert set(running.finish()) == {2}
        assert "The run up to step 3 is saved" in running.output
        train = train_on(count) if count else seetune.train
        train(settings | {"on_bad_row": "skip"})
        assert json_of(settings["output_dir"], "run.json")["first_step"] == 3

    @pytest.mark.full
    def test_when_a_single_process_stalls(self, settings):
        with (
            faults.before_saving_weights(lambda: time.sleep(4)),  # a large model takes a while
            faults.in_step_of(4, lambda *_: time.sleep(100)),
            pytest.raises(seetune.RankError, match="checkpoint-3"),
        ):
            seetune.train(settings, stall_timeout=3)

    def test_but_not_one_that_was_half_applied(self, settings, monkeypatch):
        breaks = faults.in_step_of(4, lambda *_: monkeypatch.setattr(torch.optim.AdamW, "step", a_bug))
        with breaks, pytest.raises(ZeroDivisionError):
            seetune.train(settings)
        assert steps_in(settings["output_dir"]) == []

    def test_an_evaluation_that_failed_is_made_up_for(self, settings, tmp_path):
        metric = tmp_path / "metric.py"
        metric.write_text("def f(answer, label):\n    return None\n")
        settings |= {"val_size": 2, "eval_strategy": "steps", "eval_steps": 3, "max_new_tokens": 1}
        with pytest.raises(seetune.ConfigError, match="checkpoint-3"):
            seetune.train(settings, custom_metric=f"{metric}:f")
        output = seetune.train(settings).output_dir
        assert [line["current_steps"] for line in log_of(output) if "eval_loss" in line] == [3, 6]

    def test_a_signal_while_the_result_is_written_waits_for_it(self, settings, tmp_path):
        unbroken, sent = seetune.train(settings, output_dir=tmp_path / "unbroken").output_dir, []
        with faults.before_saving_weights(lambda: sent.append(faults.send(signal.SIGTERM)())):
            assert_identical(seetune.train(settings).output_dir, unbroken)
        assert sent
        assert json_of(settings["output_dir"], "all_results.json")["epoch"] == 1
