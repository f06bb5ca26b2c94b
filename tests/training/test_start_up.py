"""What a run spares itself before step 1, and that it trains the same for it."""

import gc
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import faults
import pytest
import toys
import transformers
from harness import assert_identical, json_of, modes
from torch._subclasses.fake_tensor import is_fake
from torch.nn.modules.module import register_module_forward_pre_hook
from toys import chat
from watching import after_pass, before_pass, loop_runs

import seetune

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's sendfile and limits")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small(job, mixed_rows):
    """A budget makes the planner trace."""
    return lambda family="qwen2_5_vl", **changes: job(family, mixed_rows[:2], max_steps=1, memory_budget=1) | changes


@contextmanager
def calls():
    """Counts the calls of modules: on tensors without data, as in a trace, and on real ones, as in a proof."""
    found = {"traced": 0, "real": 0}

    def count(module, _):
        for weight in module.parameters(recurse=False):
            found["traced" if is_fake(weight) else "real"] += 1

    with register_module_forward_pre_hook(count):
        yield found


def estimated(settings, **changes):
    """Returns the estimate, and whether it took a trace."""
    with calls() as found:
        return seetune.estimate(settings | changes), found["traced"] > 0


def proves(settings, **changes):
    with calls() as found:
        list(seetune.show(settings | changes))
    return found["real"] > 0


def with_config(folder, copy, **text_config):
    config = transformers.AutoConfig.from_pretrained(shutil.copytree(folder, copy))
    config.text_config.update(text_config)
    config.save_pretrained(copy)
    return str(copy)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_a_second_run_traces_nothing_and_trains_the_same(small, tmp_path, family):
    runs, counts = [tmp_path / "first", tmp_path / "second"], []
    for run in runs:
        with calls() as found:
            seetune.train(small(family, output_dir=run, lora_dropout=0.3))
        counts.append(found)
    assert counts[0]["traced"] > counts[1]["traced"] == 0
    assert (counts[0]["real"] > counts[1]["real"]) == (family == "llava")
    assert_identical(*runs)
    plans = [[json_of(run, "run.json")[key] for key in ("pack_tokens", "recomputed_layers")] for run in runs]
    assert plans[0] == plans[1]


@pytest.mark.long
def test_a_trace_serves_any_budget_and_nothing_that_needs_other_memory(small, job, mixed_rows, tmp_path):
    settings = small()
    first, _ = estimated(settings)
    assert estimated(settings) == (first, False)
    assert not estimated(settings, memory_budget=2, learning_rate=0.1)[1]
    other_rows = toys.write_rows(tmp_path / "other.jsonl", [mixed_rows[0], chat("Q" * 300, "A")])
    for changes in (
        {"lora_rank": 64},
        {"lora_dropout": 0.5},
        {"fp16": True},
        {"flash_attn": "eager"},
        {"train_on_prompt": True},
        {"dataset": str(other_rows)},
        modes("full", "frozen", "lora"),
        {"model_name_or_path": with_config(settings["model_name_or_path"], tmp_path / "wide", intermediate_size=512)},
    ):
        assert estimated(settings, **changes)[1], changes


@pytest.mark.parametrize("damage", ["cut off", "another number", "a folder", "a file for the folder"])
def test_a_damaged_trace_changes_nothing(small, cache, damage):
    wanted, _ = estimated(small())
    for file in list(cache.glob("traces/*.json")):
        whole = file.read_text()
        file.unlink()
        if damage == "a folder":
            file.mkdir()
        elif damage == "a file for the folder":
            shutil.rmtree(file.parent)
            file.parent.touch()
            break
        else:
            file.write_text(whole[:-9] if damage == "cut off" else whole.replace('"peak": ', '"peak": 9'))
    assert estimated(small()) == (wanted, True)
    assert estimated(small()) == (wanted, "folder" in damage)


def test_another_package_makes_a_new_trace(small, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    estimated(small())
    (tmp_path / "new-1.0.dist-info").mkdir()
    assert estimated(small())[1]


def test_a_proof_holds_only_for_its_config_and_code(small, tmp_path, monkeypatch):
    settings = small("llava")
    assert [proves(settings), proves(settings)] == [True, False]
    other = with_config(settings["model_name_or_path"], tmp_path / "other", hidden_act="gelu")
    assert proves(settings, model_name_or_path=other)
    faults.wrap_forward(monkeypatch, lambda stock, *arguments, **options: stock(*arguments, **options))
    assert [proves(settings), proves(settings)] == [True, True]


def test_a_proof_that_ran_out_of_memory_is_not_kept(small, capsys):
    with register_module_forward_pre_hook(faults.out_of_memory):
        list(seetune.show(small("llava")))
    seetune.train(small("llava"))
    assert "so rows are packed" in " ".join(capsys.readouterr().err.split())


@contextmanager
def rehearsed():
    """The number of rows in each pass before step 1."""
    rows = []
    with before_pass(lambda _, batch: None if loop_runs() else rows.append(len(batch.rows))):
        yield rows


class TestTheRehearsal:
    def test_with_ample_memory_takes_single_rows(self, small):
        with rehearsed() as rows:
            seetune.train(small(memory_budget=None))
        assert rows == [1, 1]

    def test_with_a_budget_takes_the_pack(self, small):
        with rehearsed() as rows:
            seetune.train(small())
        assert rows == [1, 2]

    @on_linux
    def test_under_ulimit_takes_the_pack(self, small):
        import resource

        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (2**46, before[1]))
        try:
            with rehearsed() as rows:
                seetune.train(small(memory_budget=None))
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
        assert rows == [1, 2]

    def test_tries_the_pack_before_it_refuses(self, small):
        def no_gradient_alone(_, batch, prediction):
            if len(batch.rows) == 1:
                prediction.log_probs.register_hook(lambda gradient: 0 * gradient)

        with rehearsed() as rows, after_pass(no_gradient_alone):
            seetune.train(small(memory_budget=None))
        assert rows == [1, 1, 1, 2]


@on_linux
class TestReadingAhead:
    def test_reads_the_weights_while_bad_data_still_keeps_them_from_loading(self, job, monkeypatch):
        settings, plain, sent, ended = job(rows=[{"text": 1}]), os.sendfile, [], threading.Event()

        def sendfile(*arguments):
            sent.append(plain(*arguments))
            if not sent[-1]:
                ended.set()
            return sent[-1]

        monkeypatch.setattr(os, "sendfile", sendfile)
        with faults.no_loading(), pytest.raises(seetune.DataError):
            seetune.train(settings)
        assert ended.wait(60)
        assert sum(sent) == Path(settings["model_name_or_path"], "model.safetensors").stat().st_size

    @pytest.mark.parametrize("fault", ["hangs", "fails"])
    def test_a_run_does_not_depend_on_it(self, job, monkeypatch, fault):
        settings, plain, asked, released = job(max_steps=1), os.sendfile, threading.Event(), threading.Event()

        def sendfile(*arguments):
            if threading.current_thread() is threading.main_thread():  # shutil copies with it
                return plain(*arguments)
            asked.set()
            if fault == "hangs":
                released.wait()
            raise OSError

        monkeypatch.setattr(os, "sendfile", sendfile)
        try:
            assert seetune.train(settings).metrics["train_loss"] > 0
        finally:
            released.set()
        assert asked.is_set()


NOTING_IMPORTS = """
import builtins, json, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

plain, ours, by_step_1 = builtins.__import__, set(), set()
register_optimizer_step_post_hook(lambda *_: by_step_1.update(sys.modules))

def noted(name, scope=None, *arguments, **options):
    if (scope or {}).get("__name__", "").startswith("seetune"):
        ours.add(name.partition(".")[0])
    return plain(name, scope, *arguments, **options)

builtins.__import__ = noted
import seetune
seetune.train(json.loads(sys.argv[1]))
loaded = list(sys.modules)

from transformers.loss.loss_for_object_detection import linear_sum_assignment
assert linear_sum_assignment([[2, 1], [1, 2]])[1].tolist() == [1, 0]
print(json.dumps([loaded, list(by_step_1), list(ours)]))
"""


@pytest.mark.long
def test_a_plain_lora_run_imports_only_what_it_needs(job):
    command = [sys.executable, "-c", NOTING_IMPORTS, json.dumps(job(max_steps=1, memory_budget=1))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded, by_step_1, ours = map(set, json.loads(done.stdout.splitlines()[-1]))
    slow = {"bitsandbytes", "datasets", "deepspeed", "fla", "liger_kernel", "scipy", "sklearn"}
    assert loaded & slow == set()
    assert by_step_1 & {"peft", "matplotlib"} == {"peft"}
    assert ours & {"peft", "triton"} == {"peft"}  # torch imports Triton by itself


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_collection_is_left_as_it_was(job, enabled):
    gc.unfreeze()  # as in a program of the user's
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(seetune.DataError):
            seetune.train(job(rows=[{"text": 1}]))
        assert (gc.isenabled(), gc.get_freeze_count()) == (enabled, 0)
    finally:
        gc.freeze()
        gc.enable()
