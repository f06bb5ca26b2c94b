"""The metrics of generated answers. A new one is a function and a line in `METRICS`."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from seetune.core.results import Answer
from seetune.metrics import text
from seetune.metrics.box_overlap import best_box_iou


class Attempt(NamedTuple):
    """A generated answer, with the answers that are right. None of them has its thoughts."""

    text: str
    right: Sequence[str]
    """The row's label, and then its further accepted answers."""
    stopped: bool = True


def _mean(scores: Sequence[float], answers: Sequence[Answer]) -> float:
    return fmean(scores)


def _mean_by_label_length(scores: Sequence[float], answers: Sequence[Answer]) -> float:
    return fmean(scores, [max(len(answer.label), 1) for answer in answers])


@dataclass(frozen=True)
class Metric:
    """One way to score answers, and to sum up the scores of a data set."""

    name: str
    label: str
    """Its name in tables and charts."""
    score: Callable[[Attempt], float | None]
    """Returns None for a row that the metric says nothing about."""
    larger_is_better: bool = True
    number_format: str = ".3f"
    reduce: Callable[[Sequence[float], Sequence[Answer]], float] = _mean


def _on_text(compare: Callable[[str, Sequence[str]], float | None]) -> Callable[[Attempt], float | None]:
    """Makes a score for which an accent is the same, whether it is one code point with its letter or two."""
    composed = partial(unicodedata.normalize, "NFC")
    return lambda attempt: compare(composed(attempt.text), [composed(label) for label in attempt.right])


def _best(
    compare: Callable[[str, str], float], pick: Callable[[Iterable[float]], float] = max
) -> Callable[[Attempt], float | None]:
    """Makes a score that is the best against any of the right answers."""
    return _on_text(lambda answer, labels: pick(compare(answer, label) for label in labels))


METRICS = (
    Metric("exact_match", "Exact match", _best(text.exact_match), number_format=".1%"),
    Metric("anls", "ANLS", _best(text.anls)),
    Metric(
        "cer",
        "Character error rate",
        _best(text.character_error_rate, min),
        larger_is_better=False,
        number_format=".1%",
        reduce=_mean_by_label_length,
    ),
    Metric("bleu-4", "BLEU-4", _on_text(text.bleu), number_format=".1f"),
    Metric("rouge-1", "ROUGE-1", _best(partial(text.rouge_n, size=1)), number_format=".1f"),
    Metric("rouge-2", "ROUGE-2", _best(partial(text.rouge_n, size=2)), number_format=".1f"),
    Metric("rouge-l", "ROUGE-L", _best(text.rouge_l), number_format=".1f"),
    Metric("box_iou", "Box overlap (IoU)", _on_text(best_box_iou)),
    Metric("stop_rate", "Answers that stop", lambda attempt: float(attempt.stopped), number_format=".1%"),
)
BY_NAME = {metric.name: metric for metric in METRICS}


def scores_of(attempt: Attempt, metrics: Sequence[Metric] = METRICS) -> dict[str, float]:
    scores = {metric.name: metric.score(attempt) for metric in metrics}
    return {name: score for name, score in scores.items() if score is not None}


def summary(answers: Sequence[Answer], metrics: Sequence[Metric]) -> dict[str, float]:
    values = {}
    for metric in metrics:
        if scored := [answer for answer in answers if metric.name in answer.scores]:
            values[metric.name] = metric.reduce([answer.scores[metric.name] for answer in scored], scored)
    return values


def goodness(scores: dict[str, float]) -> tuple[float, ...]:
    """Returns a key that sorts answers from the worst to the best."""
    return scores.get("box_iou", scores["rouge-l"] / 100), scores["exact_match"], -scores["cer"]
