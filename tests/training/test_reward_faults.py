"""A reward that fails ends the run with its name and row, and leaves a checkpoint and no process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import json_of
from reward_bench import bench, source_file

import seetune
from seetune.core.errors import ConfigError

ROWS = [{"prompt": f"Row {number}.", "number": number} for number in range(1, 7)]
RUN = {"stage": "grpo", "num_generations": 2, "max_completion_length": 4, "disable_shuffling": True}
FAULTY = """
    import asyncio, ctypes, os, re, subprocess, sys

    def value(number, fault):
        if number != 2:
            return 1
        if fault == "raises":
            return {}["missing"]
        if fault == "exits":
            sys.exit(0)
        if fault == "hangs":
            ctypes.PyDLL(None).sleep(600)  # it holds the interpreter's lock
        if fault == "backtracks":
            re.match("(a+)+$", "a" * 60 + "b")
        if fault == "crashes":
            ctypes.string_at(0)
        if fault == "quits":
            os._exit(7)
        return {"nan": float("nan"), "inf": float("inf"), "text": "1.0", "list": [1, 2], "dict": {"reward": 1}}[fault]

    def together(completion_ids, number, trainer_state, **columns):
        fault = FAULTS[trainer_state.global_step]
        if fault in ("fewer", "single"):
            return [1 for one in number if one != 2] if fault == "fewer" else 1
        return [value(one, fault) for one in number]

    def alone(answer, label, number):
        return value(number, answer)

    async def waiting(answer, label, number):
        await asyncio.sleep(600 if (number, answer) == (2, "sleeps") else 0)
        return value(number, answer)
"""
MESSAGES = {
    "raises": r"raised KeyError: 'missing', on ROW.*own.py:\d+ in value: return \{\}\[",
    "exits": r"called sys.exit\(0\), on ROW.*in value: sys.exit",
    "nan": "returned nan, on ROW",
    "inf": "returned inf, on ROW",
    "text": "returned '1.0', on ROW",
    "list": r"returned \[1, 2\], on ROW",
    "dict": "on ROW.*needs overall or score",
    "fewer": "returned the wrong number of rewards, on ROW.*It returned 2 for 4 completions",
    "single": "returned no list.*It returned 1",
    "hangs": "took over reward_timeout, 1 s, on ROW.*in value: ctypes.PyDLL",
    "backtracks": "took over reward_timeout, 1 s, on ROW.*in value: re.match",
    "crashes": r"ended its process with the signal 11 \(Segmentation fault.*on ROW.*in value: ctypes.string_at",
    "quits": "ended its process with the exit code 7, on ROW",
    "sleeps": "took over reward_timeout, 1 s, on ROW",
}


def pattern(name, fault):
    return f"(?s)reward_funcs: {name} .*{MESSAGES[fault].replace('ROW', 'ROWS.jsonl row 2[.,]')}".replace("ROWS", ".*")


def has_ended(pid):
    try:
        psutil.Process(pid).wait(30)
    except psutil.NoSuchProcess:
        return True
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("together", "raises exits nan inf text list dict fewer single backtracks"),
        ("alone", "raises exits nan crashes"),
        pytest.param("together", "hangs crashes quits", marks=pytest.mark.full),
        pytest.param("alone", "hangs quits", marks=pytest.mark.full),
        pytest.param("waiting", "raises exits nan sleeps", marks=pytest.mark.full),
    ],
)
def test_a_fault_names_the_function_the_row_and_the_line(job, tmp_path, name, faults):
    file = source_file(tmp_path / "own.py", f"{FAULTY}\n    FAULTS = {faults.split()}")
    with bench(job(rows=ROWS, reward_funcs=f"{file}:{name}", reward_timeout=1)) as rewards:
        for step, fault in enumerate(faults.split(), 1):
            with pytest.raises(ConfigError, match=pattern(name, fault)):
                rewards(*((row, fault) for row in (0, 1, 1, 2)), step=step)


LATE = """
    import os, pathlib, re, subprocess, sys, time

    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path(__file__).with_name(f"{os.getpid()}-{child.pid}.pids").touch()

    def late(completion_ids, number, trainer_state, **columns):
        if 4 in number and "MENDED" not in os.environ:
            FAULT
        return [sum(ids) % 7 for ids in completion_ids]
"""


def started_processes(folder):
    return [int(pid) for file in folder.glob("*.pids") for pid in file.stem.split("-")]


@pytest.mark.parametrize(
    ("ranks", "fault", "message"),
    [
        (1, "1 / 0", "raised ZeroDivisionError"),
        pytest.param(2, "1 / 0", "raised ZeroDivisionError", marks=pytest.mark.full),
        pytest.param(2, "re.match('(a+)+$', 'a' * 60 + 'b')", "took over reward_timeout", marks=pytest.mark.full),
    ],
)
def test_the_run_saves_its_last_step_and_goes_on_from_it(
    job, tmp_path, monkeypatch, forked_ranks, ranks, fault, message
):
    monkeypatch.setenv("NPROC_PER_NODE", str(ranks))
    file = source_file(tmp_path / "own.py", LATE.replace("FAULT", fault))
    settings = job(rows=ROWS, **RUN, reward_funcs=f"{file}:late", per_device_train_batch_size=2 // ranks)
    settings |= {"reward_timeout": 2, "num_train_epochs": 1, "save_strategy": "epoch"}
    with pytest.raises(ConfigError, match=rf"late {message}.*, on .*rows.jsonl row 4"):
        seetune.train(settings)
    assert [folder.name for folder in Path(settings["output_dir"]).glob("checkpoint-*")] == ["checkpoint-1"]
    assert len(started_processes(tmp_path)) == 2 * ranks
    assert all(map(has_ended, started_processes(tmp_path)))
    if ranks == 1:
        monkeypatch.setenv("MENDED", "1")
        seetune.train(settings)
        assert json_of(settings["output_dir"], "run.json")["finished"]["step"] == 3


@pytest.mark.full
def test_the_watchdog_waits_for_a_slow_reward_on_another_rank(job, monkeypatch, forked_ranks):
    monkeypatch.setenv("NPROC_PER_NODE", "2")

    def slow(completion_ids, number, trainer_state, **columns):
        __import__("time").sleep(20 * (4 in number))
        return [sum(ids) % 7 for ids in completion_ids]

    settings = job(rows=ROWS, **RUN, per_device_train_batch_size=1, max_steps=2, stall_timeout=12)
    seetune.train(settings, reward_funcs=slow)
    assert json_of(settings["output_dir"], "run.json")["finished"]["step"] == 2


def test_the_process_outlasts_a_stop_signal_so_that_the_step_can_be_saved(job, tmp_path):
    file = source_file(tmp_path / "own.py", "import os\ndef pid(answer, label): return os.getpid()")
    with bench(job(rows=ROWS, reward_funcs=f"{file}:pid")) as rewards:
        before = rewards("")
        os.kill(int(before["pid"][0]), signal.SIGTERM)
        assert rewards("") == before


def test_nothing_is_left_of_a_rank_that_is_killed(tmp_path):
    file = source_file(tmp_path / "own.py", LATE)
    program = f"""
import os
from seetune.training.rewards.calls import Loading
from seetune.training.rewards.process import RewardProcess
process = RewardProcess(Loading(({file + ":late"!r},), {{}}, (), "auto", {{}}, {{}}, []), 60, lambda _: None)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == -9
    assert len(started_processes(tmp_path)) == 2
    assert not list(tmp_path.glob("seetune-rewards-*"))
    assert all(map(has_ended, started_processes(tmp_path)))
