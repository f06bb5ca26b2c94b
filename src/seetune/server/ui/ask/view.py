"""The routes of the Ask tab."""

import shlex
from pathlib import Path
from typing import Any

from starlette.responses import Response

from seetune.config.stored_yaml import escaped
from seetune.core.errors import DataError
from seetune.core.files import encoded
from seetune.data.formats.placeholders import placeholder_tags
from seetune.reporting.words import _
from seetune.server import limits
from seetune.server.picture_types import picture_type
from seetune.server.ui import detached
from seetune.server.ui.answers.layout import chosen_run, model_folder, render_tab
from seetune.server.ui.ask import correcting, tasks
from seetune.server.ui.ask.asked import Question, TunedModel, held_picture, model_of, question_of, typed
from seetune.server.ui.ask.held import HELD
from seetune.server.ui.ask.replies import Loaded
from seetune.server.ui.runs.finding import find_runs
from seetune.server.ui.train.destination import is_training
from seetune.server.ui.visit import Route, Visit

SHOWN_BY_BROWSERS = ("image/jpeg", "image/png", "image/gif", "image/webp", "image/bmp", "image/avif")
_loaded: list[Loaded] = []
"""The latest that the worker has said of its models."""


def page(visit: Visit) -> Response:
    named = visit.path("run") if visit.get("run") else None
    run = named if named and model_folder(visit.folders, named) else chosen_run(visit)
    if run is None:
        return render_tab(visit, "ask/page.html.jinja", None, tab="ask")
    model, asked = model_of(visit, run), HELD.get(visit.get("question"))
    picture = _about_picture(visit.get("picture"))
    is_gone = bool(visit.get("question")) and (asked is None or bool(visit.get("picture")) != bool(picture))
    values = {
        "text": _usual_question(model) if asked is None else asked.decode(errors="replace"),
        "question": "" if is_gone else visit.get("question"),
        "checkpoint": model.folder.name if model.folder != run else None,
        "most_pixels": limits.PICTURE_PIXELS,
    }
    return render_tab(visit, "ask/page.html.jinja", run, picture=picture, is_gone=is_gone, holding=_holding(), **values)


def _usual_question(model: TunedModel) -> str:
    """A picture goes first anyway, so a tag is shown only where leaving it out would change the prompt."""
    question, tag = model.task.question or "", placeholder_tags()["image"]
    rest = question.removeprefix(tag)
    return question if rest[:1].isspace() or tag in rest else rest


def _about_picture(key: str) -> dict[str, Any] | None:
    content = HELD.get(key)
    return {"key": key, "is_shown": picture_type(content) in SHOWN_BY_BROWSERS} if content else None


def upload(visit: Visit) -> Response:
    if visit.upload.startswith((b"ftyphei", b"ftyphev"), 4):
        raise DataError(_("This picture is HEIC, which seetune cannot read. Convert it to JPEG or PNG."))
    if not picture_type(visit.upload):
        raise DataError(_("This file is no picture. Choose a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PDF file."))
    return visit.render("ask/picture.html.jinja", picture=_about_picture(HELD.put(visit.upload)))


def preview(visit: Visit) -> Response:
    content = HELD.get(visit.get("picture")) or b""
    kind = picture_type(content)
    return Response(content, media_type=kind) if kind in SHOWN_BY_BROWSERS else Response(status_code=404)


def start(visit: Visit) -> Response:
    """Keeps the question, so that the polls and the address need only name it."""
    text, picture, tag = typed(visit, "text"), held_picture(visit), placeholder_tags()["image"]
    if not (text.strip() or picture):
        raise DataError(_("Choose a picture, or write a question."))
    if not picture and tag in text.replace(f"\\{tag}", ""):
        raise DataError(_("The question has `{tag}` where a picture goes. Choose one, or remove that.", tag=tag))
    visit.site.workers[tasks.WORKER].forget()  # their pictures would stay in memory with them
    asked = {"run": visit.get("run"), "question": HELD.put(encoded(text)), "picture": visit.get("picture") or None}
    return visit.render("ask/started.html.jinja", asked=asked)


def replies(visit: Visit) -> Response:
    model, question = model_of(visit), question_of(visit)
    busy = _run_at_work(visit)
    folder = detached.as_argument(visit.folders, model.folder)
    job = visit.job(tasks.WORKER, tasks.answer, folder, model.stamp, busy is not None, question)
    if job.value and all(job.value.loaded.since >= earlier.since for earlier in _loaded):
        _loaded[:] = [job.value.loaded] if job.value.is_ready else []
    values = {
        "asked": {name: visit.get(name) or None for name in ("run", "question", "picture")},
        "text": question.text,
        "busy": busy and visit.folders.name_of(busy),
        "line": _chat_command(folder, model, question),
        "has_preview": picture_type(question.picture or b"") in SHOWN_BY_BROWSERS,
    }
    return visit.render("ask/replies.html.jinja", job=job, holding=_holding(), **values)


def _run_at_work(visit: Visit) -> Path | None:
    """Returns a run that may need all of the GPU's memory."""
    for run in find_runs(visit.folders):
        if is_training(run) or any(command.is_running for command in detached.commands_in(run)):
            return run
    return None


def _chat_command(folder: str, model: TunedModel, question: Question) -> str:
    system = escaped({"default_system": model.task.system} if model.task.system else {})
    words = ["seetune", "chat", folder, *map("=".join, system.items())]
    return shlex.join([*words, *(["--image", "PICTURE"] if question.picture else []), "--prompt", question.text])


def _holding() -> Loaded | None:
    return next((one for one in _loaded if one.process.is_alive()), None)


def unload(visit: Visit) -> Response:
    visit.site.workers[tasks.WORKER].end_process()
    return visit.render("ask/unloaded.html.jinja")


ROUTES = [
    Route("page", "ask", page),
    Route("action", "ask-upload", upload),
    Route("part", "ask-picture", preview),
    Route("action", "ask-start", start),
    Route("part", "ask-replies", replies),
    Route("action", "ask-unload", unload),
    Route("action", "ask-correct", correcting.save),
]
