"""The jobs of the worker that holds a run's models."""

from pathlib import Path
from typing import Any

from seetune.commands import api
from seetune.config.model_record import read_record
from seetune.config.runs import absolute
from seetune.core.events import Reporter
from seetune.core.results import CorrectResult
from seetune.server.ui.ask.asked import Question
from seetune.server.ui.ask.replies import Replies

WORKER = "ask"


def answer(report: Reporter, folder: str, stamp: tuple[str, ...], spare_gpu: bool, question: Question) -> Replies:
    from seetune.server.ui.ask.answering import answered  # only here, since it imports torch

    return answered(report, folder, stamp, spare_gpu, question)


def correct(report: Reporter, click: str, folder: str, given: dict[str, Any]) -> tuple[CorrectResult, list[str]]:
    """Also returns the run's data sets. `click` tells this job from an earlier one that saved the same answer."""
    return api.correct(folder, **given), _supervised_data(Path(folder))


def _supervised_data(folder: Path) -> list[str]:
    """Corrections train only beside such rows. This looks for files, so it is left to a process that is confined."""
    record = read_record(folder)
    if record is None or record.settings.get("stage", "sft") != "sft":
        return []
    return absolute(list(record.settings.get("dataset") or ()), record.working_directory)
