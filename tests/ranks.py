"""Real ranks without the imports: one server process imports everything once, and each rank is forked from it."""

import atexit
import multiprocessing
import os
import socket
import sys
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

from watching import keeping_new_adapter

import seetune

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preloaded"])
PATIENCE = 200
NEW_ADAPTER = "KEEP_NEW_ADAPTER_IN"
"""The variable that names a file for the adapter that rank 0 starts with."""

ENGINES = {
    "ddp": {"engine": "torch", "zero_stage": 0},
    "zero1": {"engine": "torch", "zero_stage": 1},
    "fsdp2": {"engine": "torch", "zero_stage": 2},
    "fsdp3": {"engine": "torch", "zero_stage": 3},
    "fsdp3-offload": {"engine": "torch", "zero_stage": 3, "offload": "cpu"},
    **{f"deepspeed{stage}": {"engine": "deepspeed", "zero_stage": stage} for stage in range(4)},
    "deepspeed2-offload": {"engine": "deepspeed", "zero_stage": 2, "offload": "cpu"},
    "deepspeed3-offload": {"engine": "deepspeed", "zero_stage": 3, "offload": "cpu"},
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def forked(target, *arguments):
    os.environ["PYTHONPATH"] = os.pathsep.join({str(Path(__file__).parent): 0, os.environ.get("PYTHONPATH", ""): 0})
    process = FORKS.Process(target=target, args=arguments)
    process.start()
    return process


def _train(work, settings, environment, log, prepare):
    """A failure ends the process with its exit code."""
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(log.parent)
    rank = int(environment.get("RANK", 0))
    with ExitStack() as stack:
        if rank == 0 and NEW_ADAPTER in environment:
            stack.enter_context(keeping_new_adapter(environment[NEW_ADAPTER]))
        prepared = prepare(rank) if prepare else None
        if isinstance(prepared, AbstractContextManager):
            stack.enter_context(prepared)
        try:
            work(settings | (prepared if isinstance(prepared, dict) else {}))
        except seetune.SeetuneError as error:
            if not error.shown_elsewhere:
                print(error, file=sys.stderr, flush=True)
            os._exit(error.exit_code)
    sys.stdout.flush()


def _train_once(*request):
    _train(*request)
    os._exit(0)


def _train_on_request(connection):
    """Answers each request that succeeds, and ends with the first that fails."""
    with suppress(EOFError):
        while True:
            _train(*connection.recv())
            connection.send(None)
    os._exit(0)


def _kill(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


@dataclass
class Running:
    processes: list
    log: Path

    @property
    def output(self):
        return self.log.read_text()

    def finish(self, ranks=None, patience=PATIENCE):
        """The exit codes of those ranks. Then no rank is left."""
        awaited = [self.processes[rank] for rank in ranks or range(len(self.processes))]
        deadline = time.monotonic() + patience
        try:
            while alive := [process.sentinel for process in awaited if process.is_alive()]:
                assert wait(alive, deadline - time.monotonic()), f"The ranks hang:\n{self.output}"
            return [process.exitcode for process in awaited]
        finally:
            self.kill()

    def kill(self):
        _kill(self.processes)


def _requests(work, settings, count, prepare, port=None):
    """What each rank is to do, and the file that they all print to."""
    log = Path(settings["output_dir"]).parent / "ranks.log"
    log.write_text("")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port or free_port()), "WORLD_SIZE": str(count)}
    places = [meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)] or [{}]
    return [(work, settings, os.environ | place, log, prepare) for place in places], log


def start(settings, count, prepare=None, absent=(), port=None, work=seetune.train):
    """Starts new ranks. With no count there is no group.

    `prepare(rank)` runs first in each rank. It may return settings for that rank, or a context for the run.
    """
    requests, log = _requests(work, settings, count, prepare, port)
    return Running([forked(_train_once, *one) for rank, one in enumerate(requests) if rank not in absent], log)


class StandingRanks:
    """Ranks that take one run after another, as those of a script that calls `seetune.train` in a loop do.

    The first run in a process takes three times as long as a later one.
    """

    MOST_RUNS = 40
    """Each run meets at a new port, and rank 0 keeps the store of each."""

    def __init__(self, count):
        self.count, self.processes, self.connections, self.runs = count, [], [], 0
        atexit.register(self.end)

    def train(self, work, settings, during):
        if self.runs % self.MOST_RUNS == 0:
            self.end()
            self.connections, theirs = zip(*(FORKS.Pipe() for _ in range(self.count)), strict=True)
            self.processes = [forked(_train_on_request, connection) for connection in theirs]
            for connection in theirs:
                connection.close()
        self.runs += 1
        requests, log = _requests(work, settings, self.count, during)
        try:
            for connection, request in zip(self.connections, requests, strict=True):
                connection.send(request)
            for connection in self.connections:
                assert connection.poll(PATIENCE), f"The ranks hang:\n{log.read_text()}"
                connection.recv()
        except EOFError:
            self.end()
            raise AssertionError(f"A rank has failed:\n{log.read_text()}") from None
        except BaseException:
            self.end()
            raise
        return log.read_text()

    def end(self):
        _kill(self.processes)
        self.processes, self.connections, self.runs = [], [], 0


_standing = cache(StandingRanks)


def train_on(count, prepare=None, during=None, work=seetune.train):
    """Like `work`, on that many ranks. It returns what they printed.

    `during(rank)` gives a context for the run. It must undo what it does, since other tests use the same ranks.
    `prepare` need not, and gets new ranks.
    """

    def train(settings):
        if count and not prepare:
            return _standing(count).train(work, settings, during)
        running = start(settings, count, prepare or during, work=work)
        assert set(running.finish()) == {0}, running.output
        return running.output

    return train


def eventually(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found
