"""What `train` says of itself in its output folder, and the request to stop that it looks for there."""

import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from seetune.core import files
from seetune.core.process_id import ProcessId

STOP_FILE = ".seetune-stop"
"""A file and no signal, so that it works on Windows and between machines, and can never reach another process."""
SILENT_SECONDS, SILENT_SECONDS_IF_SLOW = 120, 3600
"""A run on another machine counts as gone when its status is older."""
LARGEST_BYTES = 2**22


class Ending(BaseModel):
    """How a start of `train` has ended. The exit code is 0 if it has finished, and above 128 if it was stopped."""

    exit_code: int
    message: str = ""


class Status(BaseModel):
    """The last start of `train` in a folder. Times are in seconds since 1970."""

    format_version: Annotated[int, Field(le=files.FORMAT_VERSION)] = files.FORMAT_VERSION
    process: ProcessId
    """The one that records the ending: our launcher, or else rank 0."""
    folder: str
    started: FiniteFloat
    updated: FiniteFloat
    model: str = ""
    dataset: list[str] = []
    phase: str = "starting"
    """Empty within a step."""
    done: int | None = None
    total: int | None = None
    slow: bool = False
    step: int | None = None
    """None until all is ready for the first step."""
    total_steps: int | None = None
    seconds_left: FiniteFloat | None = None
    warnings: list[str] = []
    warning_count: int = 0
    ending: Ending | None = None
    before: "Status | None" = None
    """Until the first step, the status that this one has replaced. A refusal puts it back."""

    def is_live(self, folder: Path) -> bool:
        """`folder` is where it was read. A copy of a live run's folder does not stay live."""
        if self.ending or (self.process.is_here and not self.process.is_alive()):
            return False
        if self.process.is_here and self.folder == str(folder.resolve()):
            return True
        return abs(time.time() - self.updated) < (SILENT_SECONDS_IF_SLOW if self.slow else SILENT_SECONDS)


def read_status(folder: Path) -> Status | None:
    """Returns None if the folder has none, or if the file of that name is not ours."""
    with suppress(ValidationError):
        return Status.model_validate(_small_json(folder / files.STATUS_FILE))
    return None


def write_status(folder: Path, status: Status) -> None:
    files.write_json(folder / files.STATUS_FILE, status.model_dump())


def ask_to_stop(folder: Path, status: Status) -> None:
    files.write_json(folder / STOP_FILE, asdict(status.process))


def is_asked_to_stop(folder: Path, status: Status) -> bool:
    """The request names its process, so one that a killed run has left behind stops no other."""
    return _small_json(folder / STOP_FILE) == asdict(status.process)


def _small_json(path: Path) -> dict[str, object]:
    with suppress(OSError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= LARGEST_BYTES:
            return files.read_json(path)
    return {}
