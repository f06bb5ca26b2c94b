"""The jobs of the worker that holds a run's models."""

from typing import Any

from seetune.commands import api
from seetune.core.events import Reporter
from seetune.core.results import CorrectResult
from seetune.server.ui.ask.asked import Question
from seetune.server.ui.ask.replies import Replies

WORKER = "ask"


def answer(report: Reporter, folder: str, stamp: tuple[str, ...], spare_gpu: bool, question: Question) -> Replies:
    from seetune.server.ui.ask.answering import answered  # only here, since it imports torch

    return answered(report, folder, stamp, spare_gpu, question)


def correct(report: Reporter, click: str, folder: str, given: dict[str, Any]) -> CorrectResult:
    """`click` tells this job from an earlier one that saved the same answer."""
    return api.correct(folder, **given)
