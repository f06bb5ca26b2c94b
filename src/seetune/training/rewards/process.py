"""A helper process for the user's rewards, so that one that hangs or crashes can be ended, and the run saved."""

import os
import pickle
import queue
import re
import signal
import subprocess
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from seetune.core.events import Alive, Reporter
from seetune.core.processes import child_environment, python_command
from seetune.distributed.stall_detector import SLOW_AT_LEAST, SLOW_FACTOR
from seetune.training.rewards.calls import Call, Fault, Loading, Started, Values
from seetune.training.rewards.returned import users_lines

TICK = 0.1
"""Time is counted in ticks, so that a job that was suspended does not wake up to a timeout."""
LEEWAY = 0.3
"""The worker writes its stack at the deadline, and is ended so many seconds later."""
CLOSING_SECONDS = 5
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class RewardProcess:
    """One for each rank. It stays for the whole run, and so does the state that the functions keep."""

    def __init__(self, loading: Loading, timeout: float, report: Reporter) -> None:
        self._timeout, self._report = timeout, report
        self._loading_timeout = max(timeout * SLOW_FACTOR, SLOW_AT_LEAST)  # a file may download and load a model
        descriptor, self._stack_path = tempfile.mkstemp(prefix="seetune-rewards-")
        self._stack_file = os.fdopen(descriptor, errors="replace")
        command = python_command("seetune.training.rewards.worker", self._stack_path, str(timeout))
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, **pipes, env=child_environment(), start_new_session=True)
        self.is_alive = True
        try:
            self.styles: dict[str, str] = self._ask(loading)
            """By entry. Those that it lacks are built in."""
        except BaseException:
            self.close()
            raise

    def values(self, call: Call) -> Values:
        """Raises a `Fault`. After a hang or a crash, the process is gone."""
        return self._ask(call)

    def _ask(self, request: Loading | Call) -> Any:
        messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._exchanging = threading.Thread(target=self._exchange, args=(request, messages), daemon=True)
        self._exchanging.start()
        sample, waited, patience, reply = None, 0.0, self._loading_timeout, Started(None)
        try:
            while isinstance(reply, Started):
                self._report(Alive())  # the wait has its own deadline
                try:
                    reply = messages.get(timeout=TICK)
                except queue.Empty:
                    waited += TICK
                    if waited > patience + LEEWAY:
                        raise self._timed_out(sample, isinstance(request, Loading)) from None
                    continue
                if isinstance(reply, Started):
                    sample, waited, patience = reply.sample, 0.0, self._timeout
        except BaseException:
            self._kill()
            raise
        if reply is None:
            raise self._crashed(sample)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _exchange(self, request: Loading | Call, messages: queue.SimpleQueue[Any]) -> None:
        """Passes the worker's messages on, up to its reply. None stands for its end."""
        process, message = self._process, None
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            while isinstance(message := pickle.load(process.stdout), Started):
                messages.put(message)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            message = None
        finally:
            messages.put(message)

    def _timed_out(self, sample: int | None, loading: bool) -> Fault:
        fix = "If it is only slow, raise reward_timeout."
        if loading:
            return Fault(f"took over {self._loading_timeout:g} s", fix)
        return Fault(f"took over reward_timeout, {self._timeout:g} s", f"{self._stack()}\n{fix}".strip("\n"), sample)

    def _crashed(self, sample: int | None) -> Fault:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_SECONDS)
        self._kill()
        code = self._process.returncode
        cause = f"the exit code {code}" if code >= 0 else f"the signal {-code} ({signal.strsignal(-code)})"
        return Fault(f"ended its process with {cause}", self._stack(), sample)

    def _stack(self) -> str:
        """The main thread is the last in the file, and its innermost frame comes first."""
        frames = _FRAME.findall(self._stack_file.read().rpartition("most recent call first")[2])
        return users_lines([traceback.FrameSummary(file, int(line), name) for file, line, name in reversed(frames)])

    def _kill(self) -> None:
        """Ends the worker and all that the functions have started."""
        if self.is_alive:
            self.is_alive = False
            with suppress(ProcessLookupError, PermissionError):
                if hasattr(os, "killpg"):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        """Gives the functions a moment to write their files."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            with suppress(OSError):  # the process is gone already
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(CLOSING_SECONDS)
        finally:
            self._kill()
            self._exchanging.join(CLOSING_SECONDS)
            if not self._exchanging.is_alive():  # closing would wait for its read
                process.stdout.close()
            self._stack_file.close()
            Path(self._stack_path).unlink(missing_ok=True)
