"""The routes of the Runs view: the list, a run's page, and what stops and resumes it."""

import math
import shlex
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import yaml
from markupsafe import Markup
from starlette.responses import Response

from seetune.commands.stop import stop_run
from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.reporting.groups import shown_groups
from seetune.reporting.stored_run import data_sets_of, run_record, run_settings
from seetune.reporting.words import LANGUAGE, _
from seetune.server.ui.data import view as data
from seetune.server.ui.detached import as_argument
from seetune.server.ui.runs import comparing, resuming
from seetune.server.ui.runs.curves import drawn_of
from seetune.server.ui.runs.finding import find_runs, is_run
from seetune.server.ui.runs.records import DAMAGE, require_own_files, stamps_of
from seetune.server.ui.runs.standing import Standing, standing_of, why_unreadable
from seetune.server.ui.runs.wording import ago, badge_of, duration, key_of
from seetune.server.ui.visit import TEMPLATES, Route, Visit

RUNS_OF_A_PAGE = 50
TEMPLATES.globals["runs_words"] = {"ago": ago, "badge": badge_of, "duration": duration, "key": key_of}


def first_page(visit: Visit) -> Response:
    """A redirect would lose a proxy's prefix. runs.js puts the view's own address into the browser's bar."""
    return page(visit) if find_runs(visit.folders) else data.page(visit)


def page(visit: Visit) -> Response:
    if not visit.get("run"):
        return visit.render("runs/page.html.jinja", **_listed(visit))
    shown = _shown(visit)
    return visit.render("runs/run.html.jinja", 200 if shown["run"] else 404, **shown)


def listing(visit: Visit) -> Response:
    return visit.render("runs/list.html.jinja", **_listed(visit))


def progress(visit: Visit) -> Response:
    return visit.render("runs/progress.html.jinja", **_shown(visit))


def groups(visit: Visit) -> Response:
    folder = visit.path("run")
    require_own_files(visit.folders, folder)
    try:
        kept, names = shown_groups(folder, sys.maxsize), data_sets_of(run_settings(folder))
        return visit.render("runs/groups.html.jinja", groups=kept, data_sets=names)
    except DAMAGE as error:
        raise ConfigError(why_unreadable(error)) from None


def stop(visit: Visit) -> Response:
    run = standing_of(visit.folders, visit.path("run"))
    if run.live:
        stop_run(run.folder, wait=False)
    elif run.is_live and run.last_start:
        run.last_start.stop()
    else:
        raise ConfigError(_("This run has ended already."))
    return Response()


def resume(visit: Visit) -> Response:
    resuming.resume(visit.folders, standing_of(visit.folders, visit.path("run")), visit.get("consent"))
    return Response()


def _listed(visit: Visit) -> dict[str, Any]:
    found = find_runs(visit.folders)
    pages = math.ceil(len(found) / RUNS_OF_A_PAGE)
    number = max(min(visit.number("page", 1), pages), 1)
    shown = found[(number - 1) * RUNS_OF_A_PAGE : number * RUNS_OF_A_PAGE]
    runs = [standing_of(visit.folders, folder) for folder in shown]
    return {"runs": runs, "count": len(found), "page": number, "pages": pages}


def _shown(visit: Visit) -> dict[str, Any]:
    """A damaged file spoils only the section that shows it."""
    folder, faults = visit.path("run"), []
    if not is_run(folder):
        return {"run": None}
    run = standing_of(visit.folders, folder)

    def read(section: Callable[[Standing], Any]) -> Any:
        try:
            return None if run.state == "unreadable" else section(run)
        except DAMAGE as error:
            faults.append(why_unreadable(error))
            return None

    return {
        "run": run,
        "resumption": read(partial(resuming.resumption_of, visit.folders)),
        "drawn": read(drawn_of),
        "details": read(lambda run: _details(run.folder, run.is_live, stamps_of(run.folder), LANGUAGE.get())),
        "has_groups": read(lambda run: (run.folder / files.GROUPS_FILE).exists()),
        "stop_line": shlex.join(["seetune", "stop", as_argument(visit.folders, folder)]),
        "faults": list(dict.fromkeys(faults)),
    }


@lru_cache(32)
def _details(folder: Path, is_live: bool, stamps: tuple[str, ...], language: str) -> Markup:
    """Renders what trains, the data and the settings, which would else be most of each poll's work."""
    settings = run_settings(folder)
    rendered = TEMPLATES.get_template("runs/details.html.jinja").render(
        is_live=is_live,
        stored=run_record(folder),
        accounts=files.read_json(folder / files.ACCOUNTS_FILE),
        adapters=settings.get("adapter_name_or_path"),
        data_sets=data_sets_of(settings),
        settings=yaml.safe_dump(settings, allow_unicode=True, sort_keys=False) if settings else "",
    )
    return Markup(rendered)  # the template has escaped it


ROUTES = [
    Route("page", "runs", page),
    Route("part", "runs-list", listing),
    Route("part", "runs-progress", progress),
    Route("part", "runs-groups", groups),
    Route("action", "runs-stop", stop),
    Route("action", "runs-resume", resume),
    Route("part", "runs-choose", comparing.choose),
    Route("page", "runs-compare", comparing.page),
    Route("part", "runs-comparison", comparing.content),
]
