"""The first tab: an evaluation's scores, and the answers of both models, worst first."""

from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from markupsafe import Markup
from starlette.responses import FileResponse, Response

from seetune.config.model_record import read_record
from seetune.config.runs import row_settings
from seetune.core.digests import file_stamp
from seetune.core.errors import ConfigError
from seetune.core.events import Reporter
from seetune.core.folders import Folders
from seetune.reporting.evaluations import Evaluation, heading
from seetune.reporting.gallery import Gallery, data_sets_of, has_full_marks, kind_and_metric, shown_row
from seetune.reporting.page import REPORT_FILE
from seetune.reporting.words import LANGUAGE, _
from seetune.server.ui.answers.cards import Cards, Wish
from seetune.server.ui.answers.layout import run_with_result
from seetune.server.ui.answers.stored import WORKER, Stored, evaluations_in
from seetune.server.ui.visit import TEMPLATES, Visit

REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
"""The file may be somebody else's, and its address holds the token."""


@dataclass(frozen=True)
class Scores:
    """One of a run's evaluations, without its rows."""

    headings: list[str]
    """Of all the run's evaluations."""
    number: int
    """Its own place among them."""
    html: Markup
    has_base: bool
    has_answers: bool
    data: str
    """The `eval_dataset` that it was made on, unless its rows are the run's own."""


def results(visit: Visit, stored: Stored) -> dict[str, Any]:
    record, job, cards = read_record(stored.run), None, None
    if stored.stamp:
        job = visit.job(WORKER, _scores, stored, visit.number("on", 0), LANGUAGE.get())
    if job and job.value and job.value.has_answers:
        wish = Wish(visit.get("only"), visit.number("page", 1))
        cards = visit.job(WORKER, _answers, stored, job.value.number, wish, visit.folders)
    has_own_rows = bool(record and (record.settings.get("eval_dataset") or record.settings.get("val_size")))
    has_report = bool(file_stamp(stored.run / REPORT_FILE))
    return {"job": job, "cards": cards, "has_own_rows": has_own_rows, "has_report": has_report}


def report_file(visit: Visit) -> Response:
    path = visit.folders.inside(run_with_result(visit) / REPORT_FILE)
    if not file_stamp(path):
        raise ConfigError(_("This run has no report. `seetune report` writes one."))
    return FileResponse(path, media_type="text/html", headers={"Content-Security-Policy": REPORT_POLICY})


def _scores(report: Reporter, stored: Stored, number: int, language: str) -> Scores | None:
    """Renders them here, since that reads all rows. None if nothing is stored of the run's weights."""
    context = copy_context()
    context.run(LANGUAGE.set, language)
    with stored.damage_explained():
        return context.run(_rendered, stored, number)


def _rendered(stored: Stored, number: int) -> Scores | None:
    own, served = evaluations_in(stored)
    if not own:
        return None
    number = min(number, len(own) - 1)
    evaluation, template = own[number], TEMPLATES.get_template("answers/scores.html.jinja")
    html = template.render(evaluation=evaluation, served=served, data_sets=data_sets_of(evaluation))
    has_base, has_answers = bool(evaluation["metrics"].get("base")), bool(evaluation["rows"])
    data = _other_data(evaluation, stored.run)
    return Scores(list(map(heading, own)), number, Markup(html), has_base, has_answers, data)


def _other_data(evaluation: Evaluation, run: Path) -> str:
    record, names = read_record(run), evaluation.get("row_settings", {}).get("eval_dataset", [])
    own = row_settings(record.settings, record.working_directory) if record else {}
    return names[0] if len(names) == 1 and names != own.get("eval_dataset") else ""


def _answers(report: Reporter, stored: Stored, number: int, wish: Wish, folders: Folders) -> Cards:
    with stored.damage_explained():
        evaluation, cards = evaluations_in(stored)[0][number], Cards.chosen(_groups(stored, number), wish)
        kind, metric = kind_and_metric(evaluation)
        rows = [shown_row(evaluation["rows"][place], kind, data_sets_of(evaluation)) for place in cards.places]
        return cards.showing(Gallery(kind, metric, rows), stored.run, folders, report)


@lru_cache(4)
def _groups(stored: Stored, number: int) -> dict[str, Sequence[int]]:
    evaluation = evaluations_in(stored)[0][number]
    rows, metric = evaluation["rows"], kind_and_metric(evaluation)[1]
    wrong, worse = [], []
    for place, row in enumerate(rows):
        tuned, base = row["tuned"]["scores"], row.get("base", {}).get("scores", {})
        if metric in tuned and metric != "reward" and not has_full_marks(tuned, metric):
            wrong.append(place)
        if metric in tuned and metric in base and tuned[metric] < base[metric]:
            worse.append(place)
    return {"": range(len(rows)), "wrong": wrong, "worse": worse}
