"""Each way that a run can hang ends it on every rank, soon, and with the culprit named last."""

import linecache
import os
import re
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import faults
import pytest
from factors import in_turn, tiers
from harness import modes
from ranks import ENGINES, start, train_on
from torch.nn.modules.module import register_module_forward_hook
from watching import before_pass

import seetune

STALL = 5
GRACE = 12
"""The "plus seconds", generous because tests share the cores."""


@pytest.fixture
def watched(job):
    """One row per rank and step, so that row 4 is in step 2. It is the cheaper one there, so it goes to rank 1."""
    return partial(
        job,
        stall_timeout=STALL,
        disable_shuffling=True,
        per_device_train_batch_size=1,
        **modes("lora", "full", "lora"),
    )


def take_a_nap():
    time.sleep(600)


def fail():
    raise ValueError("a bug")


FAULTS = {
    "sleeps": (take_a_nap, "has made no progress"),
    "is stopped": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "has been silent"),
    "is killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "has been silent"),
    "raises": (fail, "raised ValueError: a bug"),
}


def strike(fault):
    Path("struck").touch()
    time.sleep(1)  # long enough for a beat to say where this rank is
    FAULTS[fault][0]()


def on_row_4(fault, rank):
    faults.on_row(4, lambda *_: strike(fault))


def ended(running, ranks=None):
    """The last line, once those ranks have exited with 4 in good time."""
    struck = running.log.with_name("struck")
    assert set(running.finish(ranks)) == {4}, running.output
    assert time.time() - struck.stat().st_mtime < STALL + GRACE
    return running.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "engine"),
    tiers(
        quick=[("sleeps", "deepspeed3"), ("raises", "ddp")],
        full=[("is killed", "fsdp3"), *in_turn(FAULTS, ("ddp", "fsdp3", "deepspeed2", "deepspeed3"))],
    ),
)
def test_one_rank_fails(watched, fault, engine):
    running = start(watched(**ENGINES[engine]), 2, partial(on_row_4, fault))
    last = ended(running, ranks=[0] if fault.startswith("is") else None)
    assert re.fullmatch(rf"rank 1 on \S+ {FAULTS[fault][1]}.* Phase: training, at step 2, with \S+ row 4\.", last)
    assert re.search(r"Stack of rank 1:\n(  .*\n)*  .*test_watchdog.py:\d+ in strike", running.output)
    assert "Stack of rank 0" not in running.output


def on_row_3(fault, rank):
    faults.on_row(3, lambda model, batch, log_probs: strike(fault) if Path("run/run.json").exists() else None)


@pytest.mark.parametrize("fault", ["is stopped", "is killed"])
@pytest.mark.full
def test_the_rank_that_holds_the_store_fails(watched, fault):
    last = ended(start(watched(), 2, partial(on_row_3, fault)), ranks=[1])
    assert re.match(r"rank 0 on \S+ cannot be reached.* at step 2", last)


def all_sleep(rank):
    faults.on_row(5 + rank, lambda *_: strike("sleeps"))
    faults.on_row(6 - rank, lambda *_: strike("sleeps"))


@pytest.mark.full
def test_all_ranks_are_stuck_at_once(watched):
    running = start(watched(), 2, all_sleep)
    assert ended(running) == "All ranks are stuck at once."
    assert re.findall(r"rank (\d) on .* at step 3", running.output) == ["0", "1"]


def test_a_look_at_the_stack_keeps_no_tensor_from_being_freed(watched, monkeypatch):
    """While a thread reads a source file, the run goes on, and leaves frames that this thread still holds."""
    readers, threads = set(), set()
    monkeypatch.setattr(linecache, "checkcache", lambda *_: readers.add(threading.current_thread().name))
    with before_pass(lambda *_: threads.update(thread.name for thread in threading.enumerate())):
        seetune.train(watched(max_steps=1))
    (looking,) = (name for name in threads if "_exchange" in name)
    assert looking not in readers


def stuck_decoder(rank):
    def stick(name):
        if name == "9-0.png" and Path("run/run.json").exists():
            strike("sleeps")

    return faults.before_decoding(stick)


@pytest.mark.full
@pytest.mark.parametrize("count", [0, 2])
def test_a_data_worker_is_stuck(watched, count):
    assert re.search(
        r"Phase: decoding media, at step \d+, with \S+ row 10\.$", ended(start(watched(), count, stuck_decoder))
    )


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.full
def test_a_rank_never_joins(watched, absent):
    running = start(watched(stall_timeout=1), 2, absent=[absent])
    assert running.finish(patience=60) == [4]
    assert f"rank {absent} never joined" in running.output.splitlines()[-1]


@contextmanager
def slow_everywhere(timeout, rank):
    """Loading, saving and the evaluation's one batch each take longer than the timeout."""

    def wait():
        time.sleep(timeout + 1)

    def slow_load(load):
        wait()
        return load()

    def slow_layer(module, *_):
        is_layer = type(module).__name__.endswith(("DecoderLayer", "VisionBlock"))
        if is_layer and not module.training and os.environ.get("RANK", "1") == "1":
            time.sleep(timeout / 3)

    with faults.around_loading(slow_load), faults.before_saving_weights(wait), register_module_forward_hook(slow_layer):
        yield


@pytest.mark.full
@pytest.mark.parametrize(("count", "timeout"), [(0, 2), (2, STALL)])
def test_slow_but_progressing_work_raises_no_alarm(watched, count, timeout):
    train = train_on(count, during=partial(slow_everywhere, timeout))
    assert "Saved to" in train(watched(max_steps=1, val_size=1, stall_timeout=timeout))


def test_a_stall_is_raised_in_the_caller_of_a_single_process(watched):
    with faults.on_row(4, lambda *_: take_a_nap()), pytest.raises(seetune.RankError, match="in take_a_nap"):
        seetune.train(watched(stall_timeout=2))
