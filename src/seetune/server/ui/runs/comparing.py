"""The page that sets runs side by side: `seetune compare`, and their curves in the same charts."""

import shlex
from urllib.parse import unquote

from starlette.responses import Response

from seetune.core.errors import ConfigError
from seetune.core.events import Reporter
from seetune.core.results import CompareResult
from seetune.reporting.charts import COLOURS
from seetune.reporting.words import _
from seetune.server.ui.detached import as_argument
from seetune.server.ui.runs.curves import drawn_of, overlaid
from seetune.server.ui.runs.finding import is_run
from seetune.server.ui.runs.records import DAMAGE, stamps_of
from seetune.server.ui.runs.standing import Standing, standing_of, why_unreadable
from seetune.server.ui.visit import Visit

MOST_RUNS = COLOURS


def compared(report: Reporter, names: list[str], stamps: object) -> CompareResult:
    """A worker's task. With other `stamps`, it is another job."""
    from seetune.commands.api import compare  # only here, since it is the worker that needs it

    return compare(*names)


def choose(visit: Visit) -> Response:
    """The list has the newest run first, and the oldest is the one to compare with."""
    names = [unquote(name, errors="surrogateescape") for name in visit.parameters.getlist("chosen")]
    _require_count(len(names))
    return visit.render("runs/go.html.jinja", address=visit.link("runs-compare", compare=names[::-1]))


def page(visit: Visit) -> Response:
    return visit.render("runs/compare.html.jinja", names=[run.name for run in _runs(visit)])


def content(visit: Visit) -> Response:
    runs = _runs(visit)
    arguments = [as_argument(visit.folders, run.folder) for run in runs]
    job = visit.job("settings", compared, arguments, [stamps_of(run.folder) for run in runs])
    try:
        charts = overlaid([run.name for run in runs], list(map(drawn_of, runs)))
    except DAMAGE as error:
        raise ConfigError(why_unreadable(error)) from None
    line = shlex.join(["seetune", "compare", *arguments])
    return visit.render("runs/comparison.html.jinja", runs=runs, job=job, charts=charts, line=line)


def _runs(visit: Visit) -> list[Standing]:
    folders = list(dict.fromkeys(map(visit.folders.inside, visit.parameters.getlist("compare"))))
    _require_count(len(folders))
    runs = [standing_of(visit.folders, folder) for folder in folders]
    for run in runs:
        if not is_run(run.folder):
            raise ConfigError(_("{run} holds no run. It may have been moved or deleted.", run=run.name))
        if run.state == "unreadable":
            raise ConfigError(f"{run.name}: {run.why}")
    return runs


def _require_count(count: int) -> None:
    if not 2 <= count <= MOST_RUNS:
        raise ConfigError(_("Choose 2 to {most} runs to compare.", most=MOST_RUNS))
