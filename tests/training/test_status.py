"""What a run records of itself in seetune_status.json, and `seetune stop`."""

import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import faults
import psutil
import pytest
import ranks
from harness import assert_identical, command, flags, json_of
from ranks import eventually
from toys import chat

import seetune
from seetune.core.process_id import ProcessId
from seetune.core.status import STOP_FILE, Status, ask_to_stop, read_status, write_status

STATUS = "seetune_status.json"
ENDLESS = {"max_steps": 100_000}


@pytest.fixture
def settings(job):
    return job(rows=[chat("Hi", "Yo"), chat("Q", "A")], max_steps=4, per_device_train_batch_size=1)


@pytest.fixture
def output(settings):
    return Path(settings["output_dir"])


def status_with(output, field):
    return eventually(lambda: (status := read_status(output)) and getattr(status, field) and status)


def hang(*_):
    while True:
        time.sleep(0.01)


def hang_in_loading(_rank):
    return faults.around_loading(hang)


def hang_in_step(rank):
    return faults.in_step(2, hang, [0], rank)


def test_a_run_records_its_phase_its_steps_its_warnings_and_its_end(settings, output):
    seen = []

    def loading(load):
        seen.append(eventually(lambda: (status := read_status(output)).phase == "loading the model" and status))
        return load()

    def in_step():
        seen.append(eventually(lambda: (status := read_status(output)).step == 2 and status))
        assert command("train", *flags(settings)).returncode == 2
        assert read_status(output).process.pid == os.getpid()

    with faults.around_loading(loading), faults.in_step(3, in_step, [0], 0):
        seetune.train(settings, eval_dataset=settings["dataset"])
    assert [(one.step, one.total_steps, one.is_live(output)) for one in seen] == [(None, None, True), (2, 4, True)]
    assert seen[1].seconds_left > 0
    status = read_status(output)
    assert (status.step, status.ending.exit_code, status.is_live(output)) == (4, 0, False)
    assert status.warning_count == len(status.warnings) > 0

    stored = (output / STATUS).read_bytes()
    with pytest.raises(seetune.ConfigError, match="no checkpoint that seetune can resume"):
        seetune.train(settings)
    with pytest.raises(seetune.ConfigError, match="Nothing is training"):
        seetune.stop(output)
    assert (output / STATUS).read_bytes() == stored


def test_an_unexpected_error_is_recorded_without_the_secrets_that_it_quotes(settings, output, monkeypatch):
    def fail():
        raise RuntimeError("caf\udce9 refuses hf_secret and 0123456789 at https://me:word@localhost/a?key=1")

    monkeypatch.setenv("WANDB_API_KEY", "0123456789")
    with faults.in_step(2, fail, [0], 0), pytest.raises(RuntimeError):
        seetune.train(settings, hf_hub_token="hf_secret")
    ending = read_status(output).ending
    assert ending.exit_code == 1
    assert ending.message == "RuntimeError: caf\udce9 refuses [secret] and [secret] at https://localhost/a"


def test_a_file_of_the_users_with_that_name_is_kept(settings, output):
    output.mkdir()
    (output / STATUS).write_text('{"mine": 1}')
    seetune.train(settings)
    assert json_of(output, STATUS) == {"mine": 1}


@pytest.mark.parametrize("count", [0, pytest.param(2, marks=pytest.mark.full)])
def test_stop_saves_the_step(settings, output, count):
    running = ranks.start(settings | ENDLESS, count)
    try:
        status_with(output, "step")
        said = command("stop", output)
    finally:
        codes = running.finish()
    assert (said.returncode, set(codes)) == (0, {143})
    assert said.stdout.startswith(f"Stopped by SIGTERM after step {read_status(output).step}.")
    assert [path.name for path in output.glob("checkpoint-*")] == [f"checkpoint-{read_status(output).step}"]
    assert not (output / STOP_FILE).exists()


def test_a_stop_before_the_first_step_ends_the_run_and_not_its_caller(settings, output, tmp_path):
    def loading(_load):
        seetune.stop(output, wait=False)
        hang()

    with faults.around_loading(loading), pytest.raises(seetune.Interrupted, match="before it began to train"):
        seetune.train(settings)
    assert read_status(output).ending.exit_code == 143
    assert_identical(seetune.train(settings).output_dir, seetune.train(settings, output_dir=tmp_path / "b").output_dir)


def stop_and_be_deaf(output, load):
    """As in a long call of a library, which takes no signal. It lasts longer than a stalled process is waited for."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    seetune.stop(output, wait=False)
    try:
        time.sleep(8)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    return load()


@pytest.mark.full
def test_a_stop_waits_for_a_caller_that_is_busy_in_a_library(settings, output):
    with faults.around_loading(partial(stop_and_be_deaf, output)), pytest.raises(seetune.Interrupted):
        seetune.train(settings | ENDLESS)


@pytest.mark.full
def test_a_run_in_a_thread_stops_after_its_first_step_and_its_caller_lives(settings, output):
    with faults.around_loading(partial(stop_and_be_deaf, output)), ThreadPoolExecutor(1) as thread:
        error = thread.submit(seetune.train, settings).exception()
    assert str(error).startswith("Stopped by SIGTERM after step 1.")


@pytest.mark.parametrize("library", ["swallows", pytest.param("wraps", marks=pytest.mark.full)])
def test_a_stop_holds_whatever_a_library_makes_of_the_interruption(settings, output, library):
    def loading(load):
        with suppress(seetune.Interrupted):
            seetune.stop(output, wait=False)
            hang()
        if library == "wraps":
            raise OSError("cannot load")
        return load()

    with faults.around_loading(loading), pytest.raises(seetune.Interrupted):
        seetune.train(settings)
    assert read_status(output).ending.exit_code == 143


def test_a_request_that_came_too_late_stops_no_later_run_of_the_same_process(settings, output):
    seetune.train(settings)
    ask_to_stop(output, read_status(output))
    with faults.in_step(3, partial(status_with, output, "seconds_left"), [0], 0):
        assert seetune.train(settings, overwrite_output_dir=True).output_dir == output


def test_a_run_that_cannot_write_its_ending_does_not_stay_live_with_its_caller(settings, output):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk():
        status_with(output, "step")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    try:
        with faults.in_step(2, fill_the_disk, [0], 0), pytest.raises(seetune.ResourceError):
            seetune.train(settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(seetune.ConfigError, match="Nothing is training"):
        seetune.stop(output, wait=False)


def test_stop_does_not_take_a_lost_status_for_a_clean_end(tmp_path):
    write_status(tmp_path, Status(process=ProcessId.of(), folder=str(tmp_path), started=0, updated=0, step=3))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: eventually((tmp_path / STOP_FILE).exists) and (tmp_path / STATUS).unlink())
        with pytest.raises(seetune.RankError, match="without saying that it has saved"):
            seetune.stop(tmp_path)


@pytest.mark.full
def test_a_stop_before_the_first_step_ends_all_ranks(settings, output):
    running = ranks.start(settings, 2, hang_in_loading)
    try:
        status_with(output, "process")
        assert seetune.stop(output) == "Stopped before it began to train."
    finally:
        assert running.finish() == [143, 143]


def test_a_killed_run_has_no_ending_and_its_request_stops_no_other(settings, output):
    running = ranks.start(settings, 0, hang_in_step)
    try:
        status = status_with(output, "step")
    finally:
        running.kill()
    assert (read_status(output).ending, status.is_live(output)) == (None, False)
    ask_to_stop(output, status)
    with faults.in_step(3, partial(status_with, output, "seconds_left"), [0], 0):
        seetune.train(settings)
    assert read_status(output).ending.exit_code == 0

    elsewhere = status.model_copy(update={"process": type(status.process)("other", 1, 0), "slow": False})
    for age, is_live in ((10, True), (600, False)):
        write_status(output, elsewhere.model_copy(update={"updated": time.time() - age}))
        assert read_status(output).is_live(output) == is_live


@pytest.mark.full
def test_a_stall_among_ranks_is_recorded(settings, output):
    assert ranks.start(settings | {"stall_timeout": 5}, 2, hang_in_step).finish() == [4, 4]
    ending = read_status(output).ending
    assert (ending.exit_code, "rank 0 on" in ending.message) == (4, True)


@pytest.mark.full
@pytest.mark.parametrize("how", ["stop", "kill"])
def test_our_launcher_records_how_its_ranks_have_ended(settings, output, how):
    line = [sys.executable, "-m", "seetune", "train", *flags(settings | ENDLESS)]
    with subprocess.Popen(line, env=os.environ | {"NPROC_PER_NODE": "2"}) as launcher:
        try:
            assert status_with(output, "step").process.pid == launcher.pid
            if how == "stop":
                seetune.stop(output)
            else:
                psutil.Process(json_of(output, "run.json")["ranks"][0]["pid"]).send_signal(signal.SIGKILL)
            code = launcher.wait(ranks.PATIENCE)
        finally:
            launcher.kill()
    wanted, text = (143, "Stopped by SIGTERM after step") if how == "stop" else (4, "was killed by SIGKILL")
    ending = read_status(output).ending
    assert (code, ending.exit_code, text in ending.message) == (wanted, wanted, True)
