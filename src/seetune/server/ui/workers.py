"""Helper processes for the page's slow work. Each keeps its imports and caches, and does one job at a time."""

import pickle
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from seetune.core.errors import ResourceError, SeetuneError
from seetune.core.events import Alive, Note, Working
from seetune.core.folders import Folders
from seetune.core.processes import child_environment, python_command
from seetune.core.terminal import say

WAIT = 0.7
"""The seconds that a request waits for its job. A quick one then needs no second request."""
FORGOTTEN = 20.0
"""A job that no tab has asked for in that many seconds makes way for another."""
GRACE = 15.0
"""The seconds in which a job must end once it is asked to. Then its process is killed."""
IDLE = 900.0
"""After that many seconds without a job, a process ends and gives its memory back."""
KEPT_JOBS = 16


@dataclass(frozen=True)
class SoFar(Alive):
    """A task reports this in place of yielding the value, where that comes to it in a callback."""

    value: Any


@dataclass(eq=False)
class Job:
    """One call of a task, as far as it has come."""

    task: Callable[..., Any]
    arguments: tuple[Any, ...]
    value: Any = None
    """What the task has returned, or has yielded last."""
    error: SeetuneError | None = None
    progress: Working | None = None
    notes: list[Note] = field(default_factory=list)
    has_started: bool = False
    done: bool = False
    asked: dict[str, float] = field(default_factory=dict)
    """When each tab that still wants it has last asked."""

    def is_wanted(self) -> bool:
        return time.monotonic() - max(self.asked.values(), default=-FORGOTTEN) < FORGOTTEN


class Worker:
    """One process with its jobs. Two threads serve it: one hands out the jobs, and one reads the replies."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._changed = threading.Condition()
        self._jobs: list[Job] = []
        self._running: Job | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        threading.Thread(target=self._hand_out, daemon=True).start()

    def job(self, tab: str, task: Callable[..., Any], arguments: tuple[Any, ...]) -> Job:
        with self._changed:
            same_task = [job for job in self._jobs if job.task is task]
            for other in same_task:
                other.asked.pop(tab, None)
            job = next((job for job in same_task if job.arguments == arguments), None)
            if job is None:
                self._jobs.append(job := Job(task, arguments))
            job.asked[tab] = time.monotonic()
            self._changed.notify_all()
            self._changed.wait_for(lambda: job.done, WAIT)
            if job.error:  # it has been seen, and its cause may pass
                self._drop(job)
            return replace(job, notes=list(job.notes))  # it stays as it is while a template reads it

    def result_of(self, task: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the value of that job if it is done, and starts none."""
        with self._changed:
            done = (job for job in self._jobs if job.done and job.task is task and job.arguments == arguments)
            return next((job.value for job in done), None)

    def forget(self, *start: Any) -> None:
        """Drops the results of the jobs whose arguments start so. They are then done again."""
        with self._changed:
            self._jobs = [job for job in self._jobs if not (job.done and job.arguments[: len(start)] == start)]

    def leave(self, tab: str) -> None:
        """That tab's jobs go on only until another is waiting, so a reload finds them still at work."""
        with self._changed:
            for job in self._jobs:
                job.asked.pop(tab, None)

    def end_process(self) -> None:
        """Frees its memory. A job that runs fails, and the next one gets a new process."""
        with self._changed:
            if process := self._process:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        with suppress(psutil.Error):  # it has ended by itself
                            child.kill()
                process.kill()
                self._changed.wait_for(lambda: self._process is not process, GRACE)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.end_process()
            self._changed.notify_all()

    def _drop(self, job: Job) -> None:
        self._jobs = [other for other in self._jobs if other is not job]

    def _next(self) -> Job | None:
        return next((job for job in self._jobs if not job.has_started and job.is_wanted()), None)

    def _hand_out(self) -> None:
        with self._changed:
            while not self._closed:
                if not self._changed.wait_for(lambda: self._closed or self._next(), IDLE):
                    self.end_process()
                elif job := None if self._closed else self._next():
                    self._run(job)
                    unused = [job for job in self._jobs if job.done or not job.is_wanted()]
                    for old in unused[:-KEPT_JOBS]:
                        self._drop(old)

    def _run(self, job: Job) -> None:
        job.has_started, self._running = True, job
        try:
            self._send((job.task, job.arguments))
        except OSError as error:
            self._take("end", ResourceError(f"The page cannot start a helper process: {error}"))
        while not job.done and (job.is_wanted() or not self._next()):
            self._changed.wait(1)
        if not job.done:
            self._drop(job)
            self._send(None)
            if not self._changed.wait_for(lambda: job.done, GRACE):
                self.end_process()

    def _send(self, message: object) -> None:
        if self._process is None:
            self._process = subprocess.Popen(
                python_command("seetune.server.ui.worker"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._folders.home,
                env=child_environment() | self._folders.environment(),
                start_new_session=True,  # Ctrl-C is for the page, which then ends it
            )
            threading.Thread(target=self._read, args=(self._process,), daemon=True).start()
        assert self._process.stdin
        with suppress(OSError):  # `_read` sees that the process has gone
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with suppress(Exception):  # after a reply that cannot be read, no later one can
            while True:
                self._take(*pickle.load(process.stdout))
        process.kill()
        text = f"The page's helper process has ended with the code {process.wait()}. It may have run out of memory."
        with self._changed:
            self._process = None
            self._take("end", ResourceError(text))
            self._changed.notify_all()

    def _take(self, kind: str, content: Any) -> None:
        with self._changed:
            if (job := self._running) is None:
                return
            if kind == "value":
                job.value = content
            elif kind == "traceback":
                say(content, stderr=True, end="")
            elif kind == "end":
                job.error, job.done, self._running = content, True, None
                self._changed.notify_all()
            elif isinstance(content, Note):
                job.notes.append(content)
            else:
                job.progress = content


class Workers:
    """The workers by name. Each starts with its first job."""

    def __init__(self, folders: Folders) -> None:
        self._folders, self._lock = folders, threading.Lock()
        self._named: dict[str, Worker] = {}

    def __getitem__(self, name: str) -> Worker:
        with self._lock:
            if name not in self._named:
                self._named[name] = Worker(self._folders)
            return self._named[name]

    def job(self, name: str, tab: str, task: Callable[..., Any], *arguments: Any) -> Job:
        """Returns the job that calls `task(report, *arguments)` in that worker, and starts it if it is new.

        The task is a module's function, and may be a generator. It runs in the home folder. A job is known by its
        arguments, so they must hold all that its result depends on. It replaces the tab's earlier job of that task,
        which ends at its next event or value unless another tab wants it.
        """
        return self[name].job(tab, task, arguments)

    def leave(self, tab: str) -> None:
        for worker in list(self._named.values()):
            worker.leave(tab)

    def close(self) -> None:
        for worker in list(self._named.values()):
            worker.close()
