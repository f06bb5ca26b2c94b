"""Commands that outlive the page. Each leaves its words, its output and its exit code in its run's folder."""

import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from pydantic import BaseModel, Field, ValidationError

from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.core.folders import Folders
from seetune.core.process_id import ProcessId
from seetune.core.processes import child_environment, python_command
from seetune.core.terminal import printable
from seetune.reporting.words import _

RECORDS = "seetune_commands"
"""In a run's folder. It has a numbered folder for each command."""
TAIL_BYTES = 32_000
START_SECONDS = 30
_COMMAND, _ENDING, _SETTINGS, _OUTPUT, _LOG = "command.json", "ending.json", "settings.yaml", "output.txt", "log.txt"
_STARTING = threading.Lock()


@dataclass(frozen=True)
class Command:
    """A command that the page has started, as its record has it now."""

    folder: Path
    arguments: list[str]
    """What follows `seetune`."""
    started: float
    is_running: bool
    exit_code: int | None
    """It is negative after a signal that the command did not handle, and None if nothing has recorded an end."""
    supervisor: ProcessId
    ended: float | None = None

    @property
    def name(self) -> str:
        return self.arguments[0]

    @property
    def line(self) -> str:
        return shlex.join(["seetune", *self.arguments])

    def output(self) -> str:
        return _tail(self.folder / _OUTPUT)

    def log(self) -> str:
        """Returns the end of its standard error."""
        return _tail(self.folder / _LOG)

    def failure(self) -> str | None:
        """Says why it has ended, unless it runs or has succeeded."""
        if self.is_running or self.exit_code == 0:
            return None
        if self.exit_code is None:
            return _("The command has gone without a word, as when its machine is switched off.")
        if self.exit_code < 0:
            names = {-known: known.name for known in signal.Signals}
            text = _("The command was ended by {signal}.", signal=names.get(self.exit_code, -self.exit_code))
            return f"{text} {_('The system does that when memory runs out.')}" if self.exit_code == -9 else text
        *before, last = re.split(r"^(?:error|stopped): ", self.log(), flags=re.MULTILINE)
        return last.strip() if before else "\n".join(last.strip().splitlines()[-1:])

    def stop(self) -> None:
        """Sends SIGTERM to the command. The record may be a copy or somebody else's, so its process is checked."""
        with suppress(psutil.Error):
            supervisor = psutil.Process(self.supervisor.pid) if self.supervisor.is_alive() else None
            if supervisor and str(self.folder / _ENDING) in supervisor.cmdline():
                # The supervisor itself would die of it without a word, while it starts and on Windows.
                deadline = time.monotonic() + START_SECONDS
                while not supervisor.children() and self.supervisor.is_alive() and time.monotonic() < deadline:
                    time.sleep(0.05)
                for process in supervisor.children() or [supervisor]:
                    process.terminate()


class _Record(BaseModel):
    """command.json and ending.json."""

    arguments: list[str] = Field(min_length=1)
    started: float
    supervisor: ProcessId
    exit_code: int | None = None


def commands_in(run: Path) -> list[Command]:
    """Returns them in the order of their starts."""
    found = map(_read, sorted(run.glob(f"{RECORDS}/[0-9]*")))
    return [command for command in found if command]


def start(folders: Folders, run: Path, arguments: Sequence[str], settings: str | None = None) -> Command:
    """Starts `seetune ARGUMENTS` in the home folder. `settings` are stored as a YAML file, and named after them."""
    with _STARTING:
        if busy := next((command for command in commands_in(run) if command.is_running), None):
            raise ConfigError(_("seetune {command} is at work in this run. Wait for its end.", command=busy.name))
        records = folders.inside(run / RECORDS)
        files.check_writable(records)
        numbers = [int(path.name[:4]) for path in records.glob("[0-9]" * 4 + "-*")]
        folder = records / f"{max(numbers, default=0) + 1:04}-{arguments[0]}"
        folder.mkdir()
        if settings is not None:
            files.write_text(folder / _SETTINGS, settings)
            arguments = [*arguments, as_argument(folders, folder / _SETTINGS)]
        with (folder / _OUTPUT).open("xb") as output, (folder / _LOG).open("xb") as log:
            process = subprocess.Popen(
                python_command("seetune.server.ui.supervisor", str(folder / _ENDING), *arguments),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                cwd=folders.home,
                env=child_environment() | folders.environment(),
                start_new_session=True,
                creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
            )
        supervisor, now = ProcessId.of(process.pid), time.time()
        record = {"arguments": list(arguments), "started": now, "supervisor": asdict(supervisor)}
        files.write_json(folder / _COMMAND, {"format_version": files.FORMAT_VERSION, **record})
    threading.Thread(target=process.wait, daemon=True).start()
    return Command(folder, list(arguments), now, True, None, supervisor)


def as_argument(folders: Folders, path: Path) -> str:
    """Returns the path in a form that the command line does not take for an option."""
    name = folders.name_of(path)
    return f"./{name}" if name.startswith(("-", "~")) else name


def _read(folder: Path) -> Command | None:
    if folder.is_symlink() or folder.parent.is_symlink() or not _is_plain(folder / _COMMAND):
        return None
    stored, ending, ended = files.read_json(folder / _COMMAND), folder / _ENDING, None
    try:
        is_alive = _Record.model_validate(stored).supervisor.is_alive()  # first, since it records the end as it goes
        if _is_plain(ending):
            stored, ended = stored | files.read_json(ending), ending.stat().st_mtime
        own = _Record.model_validate(stored)
    except ValidationError:
        return None
    is_running = is_alive and own.exit_code is None
    return Command(folder, own.arguments, own.started, is_running, own.exit_code, own.supervisor, ended)


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _tail(path: Path) -> str:
    if not _is_plain(path):
        return ""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        return printable(file.read(TAIL_BYTES).decode(errors="replace"))
