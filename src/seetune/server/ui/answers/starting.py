"""The commands that the Answers view starts on a run, and how they stand."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from starlette.responses import Response

from seetune.config.dialects.dataset_info import names_files
from seetune.config.stored_yaml import escaped
from seetune.core.errors import ConfigError
from seetune.reporting.words import _
from seetune.server.ui import detached
from seetune.server.ui.answers.layout import run_with_result
from seetune.server.ui.detached import Command
from seetune.server.ui.visit import Visit

OWN_COMMANDS = ("eval", "audit", "export")


@dataclass(frozen=True)
class Progress:
    """The last thing that a running command has said of its work."""

    model: str
    """`base` or `tuned` while that one is evaluated, or else empty."""
    phase: str
    percent: int | None


def progress_of(command: Command) -> Progress:
    """Without a terminal, a command writes its notes, and lines on its progress."""
    *before, since = re.split(r"^note: Evaluating the (base|tuned) model", command.log(), flags=re.MULTILINE)
    lines = re.findall(r"^([a-z][\w' .]*\w)(?:: [\d,]+(?: \((\d{1,3})%\))?)?$", since, re.MULTILINE)
    phase, percent = lines[-1] if lines else ("", "")
    return Progress(before[-1] if before else "", phase, int(percent) if percent else None)


def said_by(command: Command, kind: str) -> list[str]:
    """Returns the command's messages of one kind, `note` or `warning`. Their further lines are indented."""
    return re.findall(rf"^{kind}: (.*(?:\n  +\S.*)*)", command.log(), re.MULTILINE)


def start(visit: Visit, run: Path, name: str, *options: str) -> Response:
    detached.start(visit.folders, run, [name, detached.as_argument(visit.folders, run), *options])
    visit.site.workers["ask"].end_process()  # its models hold memory that the command needs
    return visit.render("answers/started.html.jinja")


def start_eval(visit: Visit) -> Response:
    run, given = run_with_result(visit), visit.get("data").strip()
    if not given:
        return start(visit, run, "eval")
    path = visit.folders.inside(given)
    if not names_files(str(path)):
        raise ConfigError(_("There is no file or folder {name}.", name=visit.folders.name_of(path)))
    name = detached.as_argument(visit.folders, path)
    if re.search("[,\uff0c]", name):  # it would be read as a list of names
        name = json.dumps([name], ensure_ascii=False)
    return start(visit, run, "eval", "eval_dataset={name}".format(**escaped({"name": name})))


def start_audit(visit: Visit) -> Response:
    return start(visit, run_with_result(visit), "audit")


def stop(visit: Visit) -> Response:
    for command in detached.commands_in(run_with_result(visit)):
        if command.is_running and command.name in OWN_COMMANDS:
            command.stop()
    return Response()
