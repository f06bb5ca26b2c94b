"""Keeps seetune_status.json up to date, for `seetune ui` and `seetune stop`. No failure of it ends a run."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from seetune.config.schema import RunConfig
from seetune.core import files
from seetune.core.errors import ConfigError, RankError, ResourceError, SeetuneError
from seetune.core.events import Event, Note, Planned, StepDone, Working
from seetune.core.process_id import ProcessId
from seetune.core.processes import LAUNCHER
from seetune.core.status import STOP_FILE, Ending, Status, is_asked_to_stop, read_status, write_status
from seetune.core.urls import without_secrets_in
from seetune.reporting.pace import Pace

WRITE_SECONDS = 1
SIGN_OF_LIFE_SECONDS = 20
PATIENCE, PATIENCE_AFTER_A_STALL = 30, 3
"""The seconds that the end of a run waits for this file. A stuck disk may be the cause of a stall."""
MOST_WARNINGS, LONGEST_TEXT = 50, 6000
_NAMES_A_SECRET = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")


class StatusFile:
    """A reporter that only takes notes, which a thread writes. As a context, it records how its block ends."""

    def __init__(self, folder: Path, config: RunConfig) -> None:
        self._folder, self._config, self._made = folder.resolve(), config, time.time()
        self._pace, self._warnings = Pace(), list[str]()
        self._fields: dict[str, Any] = {}
        self._own: Status | None = None
        self._writing, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def begin(self, stop: Callable[[], None]) -> None:
        """Call it with the folder's lock. `stop` is called from another thread, when `seetune stop` asks for that."""
        if not self._config.output.do_train:
            return
        before, now = read_status(self._folder), time.time()
        if before is None and os.path.lexists(self._folder / files.STATUS_FILE):
            return  # it is somebody else's
        try:
            process = ProcessId.of(int(os.environ.get(LAUNCHER, 0)))
        except (psutil.Error, OSError):
            return  # the launcher has been killed, or the system hides its processes
        if before and not before.ending and before.process == process:
            before = before.before  # our launcher has started the ranks again, and a request to stop still holds
        else:
            with suppress(OSError):
                (self._folder / STOP_FILE).unlink()  # in a notebook, an earlier run's would name this process too
        self._own = Status(
            process=process,
            folder=str(self._folder),
            started=now,
            updated=now,
            model=self._config.model.model_name_or_path,
            dataset=self._config.flat()["dataset"],
            before=before and before.model_copy(update={"before": None}),
        )
        with suppress(OSError, SeetuneError):
            write_status(self._folder, self._own)
            for left_by_a_kill in self._folder.glob(f".{files.STATUS_FILE}.*.partial"):
                left_by_a_kill.unlink()
        threading.Thread(target=self._keep_up, args=(self._own, stop), daemon=True).start()

    def __call__(self, event: Event) -> None:
        self._pace(event)
        within_a_step = {"phase": "", "done": None, "total": None, "slow": False}
        changes: dict[str, Any] = {}
        match event:
            case Note(text, warning=True):
                self._warnings = [*self._warnings, self._as_stored(text)][:MOST_WARNINGS]
                changes = {"warnings": self._warnings, "warning_count": self._fields.get("warning_count", 0) + 1}
            case Working() if event.step is None or event.between_steps or "step" not in self._fields:
                changes = {"phase": event.phase, "done": event.done, "total": event.total, "slow": event.slow}
            case Working():
                changes = within_a_step | {"slow": event.slow}
            case Planned():
                changes = within_a_step | {"step": event.steps_done, "total_steps": event.total_steps, "before": None}
            case StepDone():
                left = self._pace.seconds_for(self._fields["total_steps"] - event.step)
                changes = within_a_step | {"step": event.step, "seconds_left": round(left, 3)}
        if changes:
            self._fields = self._fields | changes  # a new one, since the thread may be reading the old

    def end(self, error: BaseException | None) -> None:
        """Records the ending. Any thread may call it, and so may our launcher once its ranks are gone."""
        if not self._ended.is_set():
            self._ended.set()
            writer = threading.Thread(target=self._record, args=(self._ending_by(error),), daemon=True)
            writer.start()
            writer.join(PATIENCE_AFTER_A_STALL if isinstance(error, RankError) else PATIENCE)

    def _keep_up(self, own: Status, stop: Callable[[], None]) -> None:
        written, written_at, is_stopping = dict[str, Any](), time.monotonic(), False
        while not self._ended.wait(WRITE_SECONDS):
            if not is_stopping and (is_stopping := is_asked_to_stop(self._folder, own)):
                stop()
            fields = self._fields
            # In a slow phase, the watchdog would take this writing for progress, and never see a stall.
            is_due = not fields.get("slow") and time.monotonic() - written_at > SIGN_OF_LIFE_SECONDS
            if fields != written or is_due:
                written, written_at = fields, time.monotonic()
                with self._writing, suppress(SeetuneError):
                    if not self._ended.is_set() and self._may_write():
                        write_status(self._folder, own.model_copy(update=fields | {"updated": time.time()}))

    def _may_write(self) -> bool:
        """Returns whether the file is missing or of this start. The lock is released a moment before the end."""
        if stored := read_status(self._folder):
            return stored.started >= self._made and stored.process == (self._own or stored).process
        return not os.path.lexists(self._folder / files.STATUS_FILE)

    def _record(self, ending: Ending) -> None:
        with self._writing, suppress(OSError, SeetuneError):
            status = self._own.model_copy(update=self._fields) if self._own else read_status(self._folder)
            if status is None or not self._may_write():
                return
            status.updated = time.time()
            if not status.process.is_here or status.process.pid != os.getpid():
                if self._own:  # our launcher knows more of the ending, and may start the ranks again
                    write_status(self._folder, status)
                return
            (self._folder / STOP_FILE).unlink(missing_ok=True)
            if status.step is not None or ending.exit_code not in (0, ConfigError.exit_code):
                self._write_last(status.model_copy(update={"ending": ending, "before": None}))
            elif status.before:  # it was refused or had nothing to do, so the folder stays as it was
                self._write_last(status.before)
            else:
                (self._folder / files.STATUS_FILE).unlink()

    def _write_last(self, status: Status) -> None:
        try:
            write_status(self._folder, status)
        except ResourceError:
            # On a full disk this may make room. Left there, it would show a notebook's run as live for good.
            (self._folder / files.STATUS_FILE).unlink()
            write_status(self._folder, status)

    def _ending_by(self, error: BaseException | None) -> Ending:
        if error is None:
            return Ending(exit_code=0)
        if isinstance(error, SeetuneError):
            return Ending(exit_code=error.exit_code, message=self._as_stored(str(error)))
        if isinstance(error, KeyboardInterrupt):
            return Ending(exit_code=128 + signal.SIGINT, message="Stopped by Ctrl-C, with no new checkpoint.")
        return Ending(exit_code=1, message=self._as_stored(f"{type(error).__name__}: {error}"))

    def _as_stored(self, text: str) -> str:
        """Another library's error may quote a secret. A long text keeps its end, which names the trouble."""
        config = self._config
        secrets = [*config.model.secrets.values(), config.hub.hub_token, config.trackers.swanlab_api_key]
        secrets += [value for name, value in os.environ.items() if _NAMES_A_SECRET.search(name) and len(value) > 7]
        for secret in filter(None, secrets):
            text = text.replace(secret, "[secret]")
        text, half = without_secrets_in(text), LONGEST_TEXT // 2
        return text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
