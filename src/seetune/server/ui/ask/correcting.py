"""Saving a corrected answer with `seetune correct`, and which rows have one."""

import shlex
import uuid
from functools import lru_cache
from pathlib import Path
from typing import Any

from starlette.responses import Response

from seetune.commands.correct import store
from seetune.core import files
from seetune.core.digests import file_stamp
from seetune.core.errors import DataError
from seetune.server.ui import detached
from seetune.server.ui.ask import tasks
from seetune.server.ui.ask.asked import model_of, question_of, typed
from seetune.server.ui.visit import TEMPLATES, VISIT, Visit
from seetune.server.ui.yaml_text import in_one_line


def save(visit: Visit) -> Response:
    """It waits for the job, since a form that asked again would save whatever has been typed meanwhile."""
    model, given = model_of(visit), dict[str, Any](answer=typed(visit, "answer"))
    if visit.get("file"):
        given |= {"file": visit.get("file"), "row": visit.number("row", 1)}
    else:
        question = question_of(visit)
        given |= {"prompt": question.text} | ({"image": question.picture} if question.picture else {})
    folder, click = detached.as_argument(visit.folders, model.folder), uuid.uuid4().hex
    arguments = click, folder, given | {"to": store.usual_folder(model.folder)}
    while not (job := visit.site.workers.job(tasks.WORKER, click, tasks.correct, *arguments)).done:
        pass
    if job.error:
        raise job.error
    options = (("--" + name, "PICTURE" if name == "image" else str(value)) for name, value in given.items())
    saved, data_sets = job.value
    values = {
        "run": visit.folders.name_of(model.run),
        "file": (file := visit.folders.name_of(saved.file)),
        "line": shlex.join(["seetune", "correct", folder, *(word for option in options for word in option)]),
    }
    return visit.render("ask/saved.html.jinja", saved=saved, settings=_to_train(visit, data_sets, file), **values)


def _to_train(visit: Visit, data_sets: list[str], file: str) -> str:
    """Returns the lines that train on the corrections, and on those data sets."""
    if not data_sets:
        return f"stage: sft\ndataset: {in_one_line(file)}"
    own = [visit.folders.name_of(Path(name)) if Path(name).is_absolute() else name for name in data_sets]
    return f"dataset: {in_one_line(list(dict.fromkeys([*own, file])))}"


def is_corrected(run: str, content: str | None, file: str, row: int) -> bool:
    """A row is known by its content. An earlier release has stored only its place."""
    folders = VISIT.get().folders
    rows = store.usual_folder(folders.inside(run)) / files.CORRECTIONS_FILE
    field, mark = (files.REPLACES, content) if content else (store.CORRECTS, f"{file} row {row}")
    return folders.holds(rows) and mark in _listed(rows, file_stamp(rows), field)


@lru_cache(maxsize=4)
def _listed(file: Path, stamp: str, field: str) -> frozenset[str]:
    try:
        return frozenset(store.listed_in((row for _, row in store.read_rows(file)), field))
    except (DataError, OSError):  # the next saving says what is wrong
        return frozenset()


TEMPLATES.globals["is_corrected"] = is_corrected
