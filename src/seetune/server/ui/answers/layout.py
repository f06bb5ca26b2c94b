"""The run that the tabs of the Answers view are about, and the heading that they share."""

import re
from pathlib import Path
from typing import Any

from starlette.responses import Response

from seetune.core.errors import ConfigError
from seetune.core.folders import Folders
from seetune.reporting.words import _
from seetune.server.ui.runs.finding import find_runs, has_result
from seetune.server.ui.visit import Visit

TAB_ROUTES = ("answers", "answers-suspects", "ask", "answers-export")


def run_with_result(visit: Visit) -> Path:
    """Returns the run that a part or an action names."""
    run = visit.path("run")
    if not has_result(run):
        raise ConfigError(_("{run} holds no trained model.", run=visit.folders.name_of(run)))
    return run


def chosen_run(visit: Visit) -> Path | None:
    """Returns the run that the address names, or else the newest with a result. None if there is no such result."""
    named = [visit.path("run")] if visit.get("run") else find_runs(visit.folders)
    return next(filter(has_result, named), None)


def model_folder(folders: Folders, run: Path) -> Path | None:
    """Returns the run if it has a result, or else its newest checkpoint."""
    numbered = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]{1,18}", path.name)]
    newest_first = sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))
    return next(filter(has_result, filter(folders.holds, (run, *newest_first))), None)


def render_tab(visit: Visit, template: str, run: Path | None, /, **values: Any) -> Response:
    """Renders a template that extends the layout, with the run's name as `run`. Without a run, it says why."""
    runs = find_runs(visit.folders)
    if run:
        return visit.render(template, run=visit.folders.name_of(run), finished=_finished(visit, runs), **values)
    values = _without_result(visit, runs) | {"tab": values["tab"]}
    return visit.render("answers/no_result.html.jinja", 404 if values["is_missing"] else 200, **values)


def awaited(visit: Visit) -> Response:
    """Says why there is no result, and leads to the tab once there is one."""
    run, tab = chosen_run(visit), visit.get("then") if visit.get("then") in TAB_ROUTES else TAB_ROUTES[0]
    values = {"arrived": visit.folders.name_of(run)} if run else _without_result(visit, find_runs(visit.folders))
    return visit.render("answers/awaited.html.jinja", tab=tab, **values)


def _finished(visit: Visit, runs: list[Path]) -> list[str]:
    return [visit.folders.name_of(one) for one in runs if has_result(one)]


def _without_result(visit: Visit, runs: list[Path]) -> dict[str, Any]:
    named = visit.path("run") if visit.get("run") else next(iter(runs), None)
    return {
        "arrived": None,
        "run": visit.folders.name_of(named) if named else "",
        "finished": _finished(visit, runs),
        "is_missing": named is not None and named not in runs,
        "has_checkpoint": bool(named and model_folder(visit.folders, named)),
    }
