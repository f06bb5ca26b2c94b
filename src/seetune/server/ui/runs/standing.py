"""How a run stands now, from its status, its records, and the commands that the page has started in it."""

import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from seetune.core import files
from seetune.core.errors import ConfigError, SeetuneError
from seetune.core.folders import Folders
from seetune.core.status import Status, is_asked_to_stop, read_status
from seetune.reporting.words import _
from seetune.server.ui.detached import Command, commands_in
from seetune.server.ui.runs.finding import last_active
from seetune.server.ui.runs.records import DAMAGE, Latest, Record, latest_of, record_of, require_own_files

State = Literal[
    "starting", "training", "stopping", "finished", "stopped", "failed", "killed", "refused", "unfinished", "unreadable"
]


@dataclass
class Standing:
    """All that the list shows of a run, and the head of its page."""

    folder: Path
    name: str
    state: State = "unfinished"
    why: str = ""
    """Why it has ended, if it has not finished."""
    setback: str = ""
    """Why the last start has failed, if that has left the run as it was."""
    status: Status | None = None
    record: Record = field(default_factory=Record)
    latest: Latest = field(default_factory=Latest)
    commands: list[Command] = field(default_factory=list)

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "training", "stopping")

    @property
    def live(self) -> Status | None:
        """The status, unless it is an earlier start's."""
        return self.status if self.is_live and self.status and self.status.is_live(self.folder) else None

    @property
    def last_start(self) -> Command | None:
        return next((command for command in reversed(self.commands) if command.name == "train"), None)

    @property
    def model(self) -> str:
        return self.record.model or (self.status.model if self.status else "")

    @property
    def dataset(self) -> list[str]:
        return self.record.dataset or (self.status.dataset if self.status else [])

    @property
    def step(self) -> int:
        return max(self.latest.step, (self.status and self.status.step) or 0)

    @property
    def total_steps(self) -> int | None:
        return self.record.total_steps or self.latest.total_steps

    @property
    def age(self) -> float:
        """The seconds since it has last trained."""
        return time.time() - (self.status.updated if self.status else last_active(self.folder))


def standing_of(folders: Folders, folder: Path) -> Standing:
    """It never raises, so that one damaged run leaves the list of the others whole."""
    run = Standing(folder, folders.name_of(folder))
    try:
        require_own_files(folders, folder)
        # In the order in which they are written last, so that a run which ends meanwhile does not seem killed.
        run.commands, run.status = commands_in(folder), read_status(folder)
        is_live = bool(run.status and run.status.is_live(folder))
        run.status = run.status if is_live else read_status(folder)
        run.record = record_of(folder)
        run.latest = latest_of(folder, run.record.measure)
        _judge(run, is_live)
    except DAMAGE as error:
        return Standing(folder, run.name, "unreadable", why_unreadable(error))
    return run


def why_unreadable(error: Exception) -> str:
    if isinstance(error, SeetuneError | OSError):
        return str(error)
    return _("A file of this run is not as seetune writes it ({error}).", error=type(error).__name__)


def _judge(run: Standing, is_live: bool) -> None:
    status, start = run.status, run.last_start
    if status and is_live:
        run.state = "starting" if status.step is None else "training"
        run.state = "stopping" if is_asked_to_stop(run.folder, status) else run.state
        return
    if start and start.is_running and not (status and status.started >= start.started):
        run.state = "starting"
        return
    if start and status and start.ended and status.started > start.ended:
        start = None  # the command line has started it since
    is_of_start = bool(start and status and status.started >= start.started)
    was_stopped = bool(start and start.exit_code == -signal.SIGTERM)
    ending = status.ending if status else None
    if run.record.is_finished or (ending and ending.exit_code == 0):
        run.state = "finished"
        run.setback = (start and start.exit_code and start.failure()) or (ending.message if ending else "")
        return
    if ending:
        run.state, run.why = _state_by(ending.exit_code), ending.message
        if run.state == "stopped" and start and start.is_running:  # until it has left, no other command can start
            run.state = "stopping"
    elif status:
        run.state = "stopped" if is_of_start and was_stopped else "killed"
        run.why = (start.failure() or "") if start and is_of_start and start.exit_code else ""
    elif start and not (run.folder / files.RUN_FILE).exists():
        is_refused = start.exit_code == ConfigError.exit_code
        run.state, run.why = "refused" if is_refused else _state_by(start.exit_code), start.failure() or ""
        return
    if start and not (is_of_start or was_stopped):
        run.setback = start.failure() or ""


def _state_by(exit_code: int | None) -> State:
    if exit_code is None or (exit_code < 0 and exit_code != -signal.SIGTERM):
        return "killed"
    return "failed" if 0 <= exit_code <= 128 else "stopped"
