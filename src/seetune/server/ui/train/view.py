"""The routes of the Train view."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from starlette.responses import Response

from seetune.config.schema import SECTION_OF, SECTIONS
from seetune.core.errors import DataError, ResourceError, SeetuneError
from seetune.reporting.words import _
from seetune.server.ui import detached
from seetune.server.ui.draft import as_typed
from seetune.server.ui.runs.finding import find_runs
from seetune.server.ui.train import destination, estimating, opening
from seetune.server.ui.train.remarks import Places, Remark
from seetune.server.ui.train.review import Review, damaged_media, earlier_refusal, in_the_way, reviewed
from seetune.server.ui.visit import Route, Visit

FIELDS = (
    *("val_size", "output_dir", "train_vision", "train_projector", "train_language", "num_train_epochs", "max_steps"),
    *("learning_rate", "per_device_train_batch_size", "image_max_pixels", "quantization_bit"),
)
ENOUGH_STEPS = 100
_STARTING = threading.Lock()


def page(visit: Visit) -> Response:
    opened, failure = None, None
    try:
        opened = opening.opened(visit.folders, visit.get("from")) if visit.get("from") else None
    except SeetuneError as error:
        failure = str(error)
    values = {"opened": opened, "failure": failure, "files": opening.config_files(visit.folders)}
    return visit.render("train/page.html.jinja", defaults=_defaults(Review("")), **values)


def open_path(visit: Visit) -> Response:
    """Goes to the page with that file or run, unless it cannot be opened."""
    opening.opened(visit.folders, name := visit.get("from").strip())
    return visit.render("train/started.html.jinja", remarks=[], go=visit.link("train", **{"from": name}))


def _defaults(review: Review) -> dict[str, str]:
    """Returns what each field means while it is empty."""
    values: dict[str, Any] = {key: SECTIONS[SECTION_OF[key]].model_fields[key].default for key in FIELDS}
    values |= {key: value for key, value in review.defaults.items() if key in FIELDS}
    shown = {key: f"{value:g}" if isinstance(value, float) else as_typed(value) for key, value in values.items()}
    modes = {"frozen": _("Frozen"), "lora": "LoRA", "full": _("Full")}
    chosen = {key: modes[value] for key, value in shown.items() if key.startswith("train_")}
    chosen |= {"image_max_pixels": shown["image_max_pixels"] or _("Automatic")}
    chosen |= {"quantization_bit": shown["quantization_bit"] or _("Off")}
    shown |= {key: _("{value} (default)", value=value) for key, value in chosen.items()}
    if side := review.settings.get("image_size"):
        shown["image_max_pixels"] = f"image_size: {side}"
    if values["max_steps"] <= 0:
        shown["max_steps"] = _("as the epochs give")
    if not values["val_size"] and review.defaults.get("eval_dataset", "eval_dataset" in review.settings):
        shown["val_size"] = _("the evaluation data")
    return shown


def _training(visit: Visit) -> list[Path]:
    return list(filter(destination.is_training, find_runs(visit.folders)))


def checked(visit: Visit) -> Response:
    review = reviewed(visit, visit.get("tab"))
    remarks = [
        *review.remarks,
        *in_the_way(visit, review),
        *damaged_media(visit, review),
        *earlier_refusal(visit, review),
    ]
    if "dataset" not in review.settings:  # a new page has done nothing wrong
        hint = Remark(_("Choose the data to train on."), "", "dataset")
        remarks = [hint if one.key == "dataset" and one.tone == "error" else one for one in remarks]
    for name in map(visit.folders.name_of, _training(visit)):
        text = _("{run} is training. A second run would share the machine with it.", run=name)
        remarks.append(Remark(text, "warning", link=(_("See that run"), visit.link("runs", run=name))))
    run = visit.folders.name_of(review.run) if review.run else None
    return visit.render("train/checked.html.jinja", review=review, remarks=remarks, run=run, defaults=_defaults(review))


def estimated(visit: Visit) -> Response:
    review, job, remarks, notes = reviewed(visit, visit.get("tab")), None, [], []
    if review.run:
        job = visit.job("estimate", estimating.estimate, estimating.relevant(review.settings), visit.get("tab"))
        places = Places(visit.draft)
        notes = places.of_notes(job.notes)
        has_made_way = isinstance(job.error, ResourceError) and (_STARTING.locked() or _training(visit))
        remarks = places.of_error(job.error) if job.error and not has_made_way else []
        if isinstance(job.error, DataError):
            remarks = [replace(one, link=(_("See the rows"), visit.link("data"))) for one in remarks]
        if job.done and job.value:
            remarks += _on_few_steps(review, job.value.result.steps)
    remarks += [note for note in notes if note.key]
    values = {"job": job, "remarks": remarks, "notes": [note for note in notes if not note.key]}
    return visit.render("train/estimate.html.jinja", review=review, first_rows=estimating.FIRST_ROWS, **values)


def _on_few_steps(review: Review, steps: int | None) -> list[Remark]:
    """On a small set, the default epochs end when the model has learned only the form of the answers."""
    if not steps or steps >= ENOUGH_STEPS or review.settings.keys() & {"max_steps", "num_train_epochs"}:
        return []
    text = _("These epochs give only {steps} steps. A new task often needs {n} or more.", steps=steps, n=ENOUGH_STEPS)
    button = _("Train for {n} steps", n=ENOUGH_STEPS)
    return [Remark(text, "", "num_train_epochs", button=button, changes={"max_steps": str(ENOUGH_STEPS)})]


def start(visit: Visit) -> Response:
    """Starts the command and goes to its run. A second click goes to the run of the first."""
    with _STARTING:
        review = reviewed(visit, f"start {visit.get('tab')}")
        run = review.run and _twin(visit, review)
        errors = [one for one in review.remarks if one.tone == "error"]
        remarks = [] if run else [*errors, *in_the_way(visit, review), *damaged_media(visit, review)]
        if review.run and not (run or remarks):
            for worker in ("ask", "estimate"):  # the run needs their memory
                visit.site.workers[worker].end_process()
            try:
                text = review.stored_for(detached.as_argument(visit.folders, review.run))
                run = detached.start(visit.folders, review.run, ["train"], settings=text).folder.parents[1]
            except SeetuneError as error:
                remarks = Places(visit.draft).of_error(error)
    go = visit.link("runs", run=visit.folders.name_of(run)) if run else None
    return visit.render("train/started.html.jinja", remarks=remarks, go=go)


def _twin(visit: Visit, review: Review) -> Path | None:
    """Returns the run that is training with this very draft."""
    for run in _training(visit):
        started = opening.last_start(visit.folders, run)
        if started and started[1] == review.stored_for(detached.as_argument(visit.folders, run)):
            return run
    return None


ROUTES = [
    Route("page", "train", page),
    Route("part", "train-open", open_path),
    Route("part", "train-check", checked),
    Route("part", "train-estimate", estimated),
    Route("action", "train-start", start),
]
