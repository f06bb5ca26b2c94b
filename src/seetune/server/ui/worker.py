"""A worker's process. It reads jobs from standard input, and writes their events and values to standard output."""

import inspect
import os
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from seetune.core.errors import SeetuneError, system_failures_explained
from seetune.core.events import Event, Note, Working
from seetune.server.ui.workers import SoFar

PROGRESS_SECONDS = 0.2


class _Unwanted(BaseException):
    """It is no `Exception`, which a task might take for the fault of one row."""


class _Session:
    """The two pipes. Whatever a task prints or reads goes elsewhere."""

    def __init__(self) -> None:
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unwanted, self._writing = threading.Event(), threading.Lock()
        self._last_phase, self._last_sent = "", 0.0

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self._send("end", self._failure_of(*self._jobs.get()))

    def _listen(self) -> None:
        """None asks for the end of the job. The process ends with the page, however that ends."""
        try:
            with suppress(EOFError):
                while True:
                    if job := pickle.load(self._requests):
                        self._unwanted.clear()
                        self._jobs.put(job)
                    else:
                        self._unwanted.set()
        finally:
            os._exit(0)

    def _failure_of(self, task: Callable[..., Any], arguments: tuple[Any, ...]) -> SeetuneError | None:
        self._last_phase = ""
        try:
            with system_failures_explained():
                result = task(self._report, *arguments)
                for value in result if inspect.isgenerator(result) else [result]:
                    self._send("value", value)
                    self._end_if_unwanted()
        except _Unwanted:
            return SeetuneError("Newer work has taken its place.")
        except SeetuneError as error:
            return error
        except Exception as error:
            self._send("traceback", traceback.format_exc())
            return SeetuneError(f"This failed with {type(error).__name__}. The terminal of `seetune ui` says where.")
        return None

    def _report(self, event: Event) -> None:
        self._end_if_unwanted()
        if isinstance(event, SoFar):
            self._send("value", event.value)
        elif isinstance(event, Note):
            self._send("event", event)
        elif isinstance(event, Working):
            now = time.monotonic()
            if event.phase != self._last_phase or now - self._last_sent > PROGRESS_SECONDS:
                self._last_phase, self._last_sent = event.phase, now
                self._send("event", replace(event, rows=()))

    def _end_if_unwanted(self) -> None:
        if self._unwanted.is_set() and threading.current_thread() is threading.main_thread():
            raise _Unwanted

    def _send(self, kind: str, content: object) -> None:
        message = pickle.dumps((kind, content))
        with self._writing:
            self._replies.write(message)
            self._replies.flush()


if __name__ == "__main__":
    _Session().serve()
