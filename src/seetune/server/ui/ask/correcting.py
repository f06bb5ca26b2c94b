"""Saving a corrected answer with `seetune correct`, and which rows have one."""

import shlex
import uuid
from functools import lru_cache
from pathlib import Path
from typing import Any

from starlette.responses import Response

from seetune.commands.correct import store
from seetune.config.runs import absolute
from seetune.core import files
from seetune.core.digests import file_stamp
from seetune.core.errors import DataError
from seetune.server.ui import detached
from seetune.server.ui.ask import tasks
from seetune.server.ui.ask.asked import TunedModel, model_of, question_of, typed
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
    values = {
        "run": visit.folders.name_of(model.run),
        "file": (file := visit.folders.name_of(job.value.file)),
        "line": shlex.join(["seetune", "correct", folder, *(word for option in options for word in option)]),
    }
    return visit.render("ask/saved.html.jinja", saved=job.value, settings=_to_train(visit, model, file), **values)


def _to_train(visit: Visit, model: TunedModel, file: str) -> str:
    """Returns the lines that train on the corrections. They are supervised rows, which other stages' rows are not."""
    record = model.record
    if record is None or record.settings.get("stage", "sft") != "sft":
        return f"stage: sft\ndataset: {in_one_line(file)}"
    names = absolute(list(record.settings.get("dataset") or ()), record.working_directory)
    own = [visit.folders.name_of(Path(name)) if Path(name).is_absolute() else name for name in names]
    return f"dataset: {in_one_line(list(dict.fromkeys([*own, file])))}"


def is_corrected(run: str, file: str, row: int) -> bool:
    folders = VISIT.get().folders
    rows = store.usual_folder(folders.inside(run)) / files.CORRECTIONS_FILE
    return folders.holds(rows) and f"{file} row {row}" in _corrected_places(rows, file_stamp(rows))


@lru_cache(maxsize=4)
def _corrected_places(file: Path, stamp: str) -> frozenset[str]:
    try:
        return frozenset(place for _, row in store.read_rows(file) for place in store.places_of(row))
    except (DataError, OSError):  # the next saving says what is wrong
        return frozenset()


TEMPLATES.globals["is_corrected"] = is_corrected
