"""The tab that exports a run, and lists the exports that the page has made of it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count, pairwise
from pathlib import Path
from typing import Any, get_args

from starlette.responses import Response

from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.core.findings import gigabytes
from seetune.core.folders import Folders
from seetune.core.results import ExportFormat
from seetune.reporting.words import _
from seetune.server.ui import detached
from seetune.server.ui.answers.layout import run_with_result
from seetune.server.ui.answers.starting import said_by, start
from seetune.server.ui.detached import Command
from seetune.server.ui.visit import Visit

MOST_LISTED = 20


@dataclass(frozen=True)
class Export:
    """An export that has succeeded, as its command has described it."""

    command: Command
    folder: str
    format: str
    when: str
    is_there: bool
    size: str
    summary: str
    serving: list[tuple[str, str]]
    """Each engine with its command line."""
    notes: list[str]
    warnings: list[str]


def listed(folders: Folders, run: Path, commands: list[Command]) -> dict[str, Any]:
    done = [command for command in commands if command.name == "export" and command.exit_code == 0]
    exports = [_export_of(command, folders) for command in reversed(done[-MOST_LISTED:])]
    return {"exports": exports, "free_name": _free_name(folders, run)}


def start_export(visit: Visit) -> Response:
    run, folder, format = run_with_result(visit), visit.folders.inside(visit.get("to").strip()), visit.get("format")
    if format not in get_args(ExportFormat):
        raise ConfigError(_("Choose safetensors or GGUF."))
    if not _is_free(folder):  # the command would replace an earlier export, which may be another run's
        raise ConfigError(_("{name} is taken. Choose a new or empty folder.", name=visit.folders.name_of(folder)))
    return start(visit, run, "export", "--to", detached.as_argument(visit.folders, folder), "--format", format)


def _is_free(folder: Path) -> bool:
    return not any(folder.glob("[!.]*")) if folder.is_dir() else not folder.exists()


def _free_name(folders: Folders, run: Path) -> str:
    first = f"{run}-export" if folders.holds(run.parent) else run / "export"
    paths = (Path(f"{first}-{n}" if n > 1 else first) for n in count(1))
    return folders.name_of(next(path for path in paths if _is_free(path) and not path.is_symlink()))


def _size_of(folder: Path) -> str:
    with suppress(OSError):  # it may be being deleted
        return gigabytes(sum(path.lstat().st_size for path in folder.iterdir()))
    return ""


def _export_of(command: Command, folders: Folders) -> Export:
    options = dict(pairwise(command.arguments))
    folder = options.get("--to", "")
    summary, *serving = re.split(r"\n+Serve it with (.*):\n +", command.output().strip())
    is_there = folders.holds(folder) and (folders.inside(folder) / files.EXPORT_FILE).is_file()
    return Export(
        command,
        folder,
        options.get("--format", ""),
        when=f"{datetime.fromtimestamp(command.started).astimezone():%Y-%m-%d %H:%M}",
        is_there=is_there,
        size=_size_of(folders.inside(folder)) if is_there else "",
        summary=summary,
        serving=list(zip(serving[::2], serving[1::2], strict=True)),
        notes=said_by(command, "note"),
        warnings=said_by(command, "warning"),
    )
