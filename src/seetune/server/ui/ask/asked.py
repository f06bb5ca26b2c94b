"""What a request asks, and which of a run's models is to answer it."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from seetune.config.model_record import ModelRecord, read_record
from seetune.core import files
from seetune.core.digests import file_stamp
from seetune.core.errors import ConfigError
from seetune.core.task import Task
from seetune.reporting.words import _
from seetune.server.ui.answers.layout import model_folder
from seetune.server.ui.ask.held import HELD
from seetune.server.ui.visit import Visit


@dataclass(frozen=True)
class Question:
    text: str
    picture: bytes | None


@dataclass(frozen=True)
class TunedModel:
    """A run's result or, while it has none, its newest checkpoint."""

    run: Path
    folder: Path
    record: ModelRecord | None

    @property
    def task(self) -> Task:
        try:
            return Task.model_validate(self.record.run.get("task") or {} if self.record else {})
        except ValidationError:
            return Task()

    @property
    def stamp(self) -> tuple[str, ...]:
        """It changes when the run is trained into again."""
        return tuple(map(file_stamp, files.matching(self.folder, (*files.WEIGHT_FILES, files.MODEL_FILE))))


def model_of(visit: Visit, run: Path | None = None) -> TunedModel:
    run = run or visit.path("run")
    if (folder := model_folder(visit.folders, run)) is None:
        raise ConfigError(_("{run} holds no trained model.", run=visit.folders.name_of(run)))
    for name in (files.MODEL_FILE, files.EXPORT_FILE, files.STATE_FILE, files.RUN_FILE, files.CONFIG_FILE):
        visit.folders.inside(folder / name)
        visit.folders.inside(run / name)  # format 1 keeps a checkpoint's settings there
    return TunedModel(run, folder, read_record(folder))


def typed(visit: Visit, name: str) -> str:
    """Some browsers send the lines of a form with other ends than they show."""
    return visit.get(name).replace("\r\n", "\n")


def held_picture(visit: Visit) -> bytes | None:
    if visit.get("picture") and HELD.get(visit.get("picture")) is None:
        raise ConfigError(_("The picture is no longer in memory. Choose it again."))
    return HELD.get(visit.get("picture"))


def question_of(visit: Visit) -> Question:
    if (text := HELD.get(visit.get("question"))) is None:
        raise ConfigError(_("The question is no longer in memory. Ask it again."))
    return Question(text.decode(errors="replace"), held_picture(visit))
