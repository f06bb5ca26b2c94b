"""A deadline on everything. Each rank watches all ranks, from threads that no collective can block."""

import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from seetune.core.errors import ConfigError, SeetuneError
from seetune.core.events import Alive, CalledOff, Event, Working, name_rows
from seetune.core.processes import data_moved
from seetune.distributed.heartbeats import Beat, Failure, Heartbeats
from seetune.distributed.stall_detector import STORE_PATIENCE, StallDetector

T = TypeVar("T")

STACK_FRAMES = 8
_COLLECTIVE_FRAMES = ("torch/distributed/", "deepspeed/comm/", "torch/autograd/graph.py", "torch/nn/parallel/")
_LOST_PEER = ("gloo", "nccl", "connection", "broken pipe", "socket")


def try_store(work: Callable[[], T], otherwise: T) -> T:
    """Returns the result of a call to the store, or `otherwise` if the store is gone or slow."""
    result: Future[T] = Future()

    def attempt() -> None:
        try:
            result.set_result(work())
        except (RuntimeError, SeetuneError):
            result.set_result(otherwise)

    threading.Thread(target=attempt, daemon=True).start()
    with suppress(TimeoutError):
        return result.result(STORE_PATIENCE)
    return otherwise


def is_lost_peer(error: Exception) -> bool:
    """Returns whether the error only says that another rank is gone."""
    return isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _LOST_PEER)


class Watchdog:
    """A reporter that turns events into heartbeats, and calls `end` when any rank fails or stalls.

    One thread talks to the store and another checks the deadlines, so a blocked store cannot block the check.
    """

    def __init__(self, heartbeats: Heartbeats, rank: int, timeout: float, end: Callable[[Failure], None]) -> None:
        self._heartbeats, self._rank, self._end = heartbeats, rank, end
        self._tick = 0.25 * max(1, heartbeats.count / 8)
        self._watched = threading.get_ident()
        self._detector = StallDetector(heartbeats.count, timeout)
        self._working = Working("starting", slow=True)
        self._pulse = self._progress = self._position = 0
        self._now = self._answered = 0.0
        self._refused = False
        self._beats: dict[int, Beat] = {}
        self._posted: Failure | None = None
        self._called_off: Failure | None = None
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._exchange, self._watch)]
        for thread in self._threads:
            thread.start()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Working):
            if error := sys.exception():  # what is done on the way out, such as saving, is not where it failed
                vars(error).setdefault("raised_while", self._working)
            self._working = event
            if event.step is not None:
                self._position += 1
        if isinstance(event, Working | Alive):
            self._progress += 1
        if isinstance(event, CalledOff):
            self._called_off = Failure(event.message, event.exit_code)

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(1)

    def conclude(self, error: Exception) -> Failure:
        """Makes this rank's failure known to all, unless it only follows from another's. Returns the first."""
        if isinstance(error, SeetuneError):
            # Most refusals are every rank's. One that rank 0 does not post first is about this node's files.
            message = str(error)
            if self._rank > 0 and error.exit_code == ConfigError.exit_code:
                time.sleep(1)
                message = f"On rank {self._rank} ({socket.gethostname()}): {error}"
            failure = Failure(message, error.exit_code, error.retry_with)
        else:
            beat = self._beat(vars(error).get("raised_while", self._working), traceback.extract_tb(error.__traceback__))
            failure = Failure(beat.describe(self._rank, f"raised {type(error).__name__}: {error}"))
            if is_lost_peer(error):
                failure = self._cause_elsewhere() or failure
        self._stopped.set()
        return try_store(lambda: self._heartbeats.post(failure), otherwise=failure)

    def _cause_elsewhere(self) -> Failure | None:
        waited = STORE_PATIENCE + 4 * self._tick
        for _ in range(round(waited / self._tick)):
            if self._posted:
                break
            time.sleep(self._tick)
        return self._posted or self._store_failure() or self._detector.silent(self._now, STORE_PATIENCE, grace=0)

    def _beat(self, working: Working, frames: traceback.StackSummary) -> Beat:
        return Beat(
            host=socket.gethostname(),
            pulse=self._pulse,
            progress=self._progress,
            position=self._position,
            phase=working.phase,
            slow=working.slow,
            step=working.step,
            rows=name_rows(working.rows),
            stack="".join(f"  {f.filename}:{f.lineno} in {f.name}\n" for f in frames[-STACK_FRAMES:]),
            waiting=bool(frames) and any(place in frames[-1].filename for place in _COLLECTIVE_FRAMES),
        )

    def _stack(self) -> traceback.StackSummary:
        """Returns the watched thread's stack. `StackSummary.extract` would keep tensors alive while it reads files."""
        innermost = islice(traceback.walk_stack(sys._current_frames().get(self._watched)), STACK_FRAMES)
        places = [(frame.f_code.co_filename, line, frame.f_code.co_name, "") for frame, line in innermost]
        return traceback.StackSummary.from_list(places[::-1])

    def _exchange(self) -> None:
        moved = 0
        while True:
            self._pulse += 1
            # A download or one large file reports nothing, but it moves data.
            before = moved
            moved = data_moved()
            if self._working.slow and moved != before:
                self._progress += 1
            try:
                self._heartbeats.publish(self._rank, self._beat(self._working, self._stack()))
                self._beats = self._heartbeats.beats()
                self._posted = self._heartbeats.failure()
            except RuntimeError:
                self._refused = True
                return
            self._answered = self._now
            if self._stopped.wait(self._tick):
                return

    def _store_failure(self) -> Failure | None:
        return self._detector.unreachable(self._heartbeats.place, self._now - self._answered, self._refused)

    def _watch(self) -> None:
        # Time is counted in ticks, so a suspended laptop or a paused job wakes up to no alarm.
        while not self._stopped.wait(self._tick):
            self._now += self._tick
            self._detector.hear(self._beats, self._answered)
            # The beats are judged as of the store's last answer: news that cannot arrive blames no other rank.
            failure = self._posted or self._store_failure() or self._detector.failure(self._answered)
            if failure := failure or self._called_off:
                self._finish(failure)
                return

    def _finish(self, failure: Failure) -> None:
        first = try_store(lambda: self._heartbeats.post(failure), otherwise=failure)
        # A failure that all ranks meet gives each a moment to reach it, and to write its last log line.
        if not self._stopped.wait(1):
            self._end(first)
