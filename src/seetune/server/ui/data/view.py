"""The routes of the Data view. Its three parts show the fields, the rows and the check."""

import os

from starlette.responses import Response

from seetune.config.datasets import COLUMNS
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError
from seetune.core.events import Working
from seetune.data.formats.fields import LEFT_OUT
from seetune.reporting.words import _
from seetune.server.ui import draft
from seetune.server.ui.data import choosing, fields, tasks
from seetune.server.ui.data.inputs import Inputs, inputs_of
from seetune.server.ui.data.nearby import nearby
from seetune.server.ui.data.shown import FIRST_PAGES, MOST_FIELDS, PAGE_ROWS, Wish
from seetune.server.ui.visit import Route, Visit
from seetune.server.ui.workers import Job


def page(visit: Visit) -> Response:
    return visit.render("data/page.html.jinja")


def rows(visit: Visit) -> Response:
    inputs = inputs_of(visit.draft, visit.folders)
    if not inputs.has_data:
        return visit.render("data/start.html.jinja", nearby=nearby(visit.folders).data)
    if not inputs.has_model:
        return visit.render("data/start.html.jinja", nearby=None)
    wish = Wish(visit.get("only"), max(visit.number("page", 1), 1), visit.number("row", 0))
    check = visit.job("check", tasks.check, inputs)
    checked, job = check.value, None
    if checked and checked.problems_file:
        job = visit.job("rows", tasks.page, inputs, checked.started, checked.problems_file, wish)
    elif checked:  # it is refused, and only its first rows can be had
        wish = Wish("", min(wish.page, FIRST_PAGES), 0)
        job = visit.job("rows", tasks.first_page, inputs, wish)
    elif not wish.only and wish.page <= FIRST_PAGES and wish.row <= FIRST_PAGES * PAGE_ROWS:
        job = visit.job("rows", tasks.first_page, inputs, wish)
    refusal = checked.result.refusal if checked and not checked.problems_file else None
    if check.error and not job:
        raise check.error
    shown = {"stage": _stage(inputs, check), "doing": _doing(job.progress if job else None), "first_pages": FIRST_PAGES}
    hint = _about_commas(visit, inputs) if refusal else None
    return visit.render("data/rows.html.jinja", job=job, wish=wish, refusal=refusal, hint=hint, **shown)


def check(visit: Visit) -> Response:
    if not (inputs := _usable_inputs(visit)) or not inputs.has_model:
        return Response()
    job = visit.job("check", tasks.check, inputs)
    doing = _doing(job.progress) if job.has_started else _("Waiting for another check…")
    shown = {"stage": _stage(inputs, job), "doing": doing, "command": inputs.command("check")}
    return visit.render("data/check.html.jinja", job=job, **shown)


def check_again(visit: Visit) -> Response:
    if inputs := _usable_inputs(visit):
        for worker in ("check", "rows"):
            visit.site.workers[worker].forget(inputs)
    return Response()


def mapping(visit: Visit) -> Response:
    if not (inputs := _usable_inputs(visit)):
        return Response()
    job, stage, later = visit.job("rows", fields.survey, inputs), None, []
    if job.done and inputs.has_model:
        check = visit.job("check", tasks.check, inputs)
        later = [name for account in (check.value.result.datasets if check.value else ()) for name in account.ignored]
        stage = _stage(inputs, check)
    survey = job.value or fields.Survey()
    chosen = fields.chosen_uses(inputs.settings, survey.examples)
    return visit.render(
        "data/fields.html.jinja",
        job=job,
        stage=stage,
        survey=survey,
        names=list(dict.fromkeys([*survey.examples, *chosen, *later[:MOST_FIELDS]])),
        chosen=chosen,
        of_data=digest_of(inputs.names("dataset")),
        takes_prompt=survey.takes_prompt or "prompt" in inputs.settings,
        columns=COLUMNS,
        left_out=LEFT_OUT,
    )


def map_field(visit: Visit) -> Response:
    """Without a field, it undoes the whole mapping."""
    if "field" in visit.parameters:
        return draft.with_draft(visit, fields.with_use(visit.draft, visit.get("field"), visit.get("use")))
    return draft.with_draft(visit, fields.without_uses(visit.draft))


def _usable_inputs(visit: Visit) -> Inputs | None:
    """The part with the rows says what is wrong with the draft."""
    try:
        inputs = inputs_of(visit.draft, visit.folders)
    except ConfigError:
        return None
    return inputs if inputs.has_data else None


def _stage(inputs: Inputs, check: Job) -> str | None:
    """It changes when the check knows more. A part that sees this has the others load again."""
    known = check.value and (check.value.started, check.value.problems_file)
    return None if check.error else digest_of([repr(inputs), known])


def _doing(progress: Working | None) -> str:
    """The commands' phases name files, so they cannot be translated whole."""
    phase = progress.phase if progress else ""
    if not phase or phase.startswith("reading the model"):
        return _("Reading the model's tokenizer…")
    if phase == "decoding media":
        return _("Opening every picture…")
    return _("Looking for duplicates…") if phase == "looking for duplicates" else _("Reading the rows…")


def _about_commas(visit: Visit, inputs: Inputs) -> str | None:
    typed = inputs.settings.get("dataset")
    if not (isinstance(typed, str) and inputs.names("dataset") != (typed,) and visit.folders.holds(typed)):
        return None
    is_there = os.path.exists(visit.folders.inside(typed))  # noqa: PTH110 (Path raises on long text)
    return _("A comma separates data sets. To use {name}, choose it with Browse.", name=typed) if is_there else None


ROUTES = [
    Route("page", "data", page),
    Route("part", "data-rows", rows),
    Route("part", "data-check", check),
    Route("action", "data-check-again", check_again),
    Route("part", "data-fields", mapping),
    Route("part", "data-map", map_field),
    *choosing.ROUTES,
]
