"""The metrics of generated answers, and which of them mean something for a task."""

import math
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from seetune.core.task import Task
from seetune.metrics import classes, detection, fields, short_answers, text
from seetune.metrics.attempts import Attempt, Measured, among, mean_of
from seetune.metrics.box_overlap import best_box_iou

Measure = Callable[[Sequence[Attempt], Task], Measured]
Score = Callable[[Attempt], float | None]
"""Returns None for a row that it says nothing about."""


@dataclass(frozen=True)
class Metric:
    """One way to score a set of answers."""

    name: str
    label: str
    """Its name in tables and charts."""
    measure: Measure
    number_format: str = ".3f"
    larger_is_better: bool = True


def _mean(score: Score) -> Measure:
    return lambda attempts, _: mean_of([score(attempt) for attempt in attempts])


def _on_text(compare: Callable[[str, Sequence[str]], float | None]) -> Score:
    """Makes a score for which an accent is the same, whether it is one code point with its letter or two."""
    composed = partial(unicodedata.normalize, "NFC")
    return lambda attempt: compare(composed(attempt.text), [composed(label) for label in attempt.right])


def _best(compare: Callable[[str, str], float], pick: Callable[[Iterable[float]], float] = max) -> Score:
    """Makes a score that is the best against any of the right answers."""
    return _on_text(lambda answer, labels: pick(compare(answer, label) for label in labels))


def _error_rate(attempts: Sequence[Attempt], _: Task) -> Measured:
    score = _best(text.character_error_rate, min)
    return mean_of([score(one) for one in attempts], sizes=[max(len(one.right[0]), 1) for one in attempts])


def _box_iou(attempt: Attempt) -> float | None:
    return _on_text(best_box_iou)(attempt) if attempt.boxes is None else detection.mean_iou(attempt)


EXACT = Metric("exact_match", "Exact match", _mean(_best(text.exact_match)), ".1%")
ANLS = Metric("anls", "ANLS", _mean(_best(text.anls)))
BOX_IOU = Metric("box_iou", "Box overlap (IoU)", _mean(_box_iou))
STOPS = Metric("stop_rate", "Answers that stop", _mean(lambda attempt: float(attempt.stopped)), ".1%")
OF_TEXT = (
    EXACT,
    ANLS,
    Metric("cer", "Character error rate", _error_rate, ".1%", larger_is_better=False),
    Metric("bleu-4", "BLEU-4", _mean(_on_text(text.bleu)), ".1f"),
    Metric("rouge-1", "ROUGE-1", _mean(_best(partial(text.rouge_n, size=1))), ".1f"),
    Metric("rouge-2", "ROUGE-2", _mean(_best(partial(text.rouge_n, size=2))), ".1f"),
    Metric("rouge-l", "ROUGE-L", _mean(_best(text.rouge_l)), ".1f"),
    BOX_IOU,  # for those rows of a mixed set that have boxes
    STOPS,
)
OF_SHORT_ANSWERS = (
    Metric("vqa_accuracy", "VQA accuracy", _mean(_on_text(short_answers.vqa_accuracy)), ".1%"),
    Metric("relaxed_accuracy", "Relaxed accuracy", _mean(_best(short_answers.relaxed_accuracy)), ".1%"),
)
OF_CLASSES = (
    Metric("class_accuracy", "Accuracy", lambda rows, task: classes.accuracy(rows, task.classes), ".1%"),
    Metric("macro_f1", "Macro F1", lambda rows, task: classes.macro_f1(rows, task.classes)),
)
OF_BOXES = (
    Metric("box_f1", "Box F1", lambda rows, _: detection.f1(rows)),
    Metric("box_precision", "Box precision", lambda rows, _: detection.precision(rows)),
    Metric("box_recall", "Box recall", lambda rows, _: detection.recall(rows)),
    Metric("map50", "mAP at IoU 0.5", lambda rows, _: detection.mean_average_precision(rows, detection.AT_50)),
    Metric("map", "mAP", lambda rows, _: detection.mean_average_precision(rows, detection.FROM_50_TO_95)),
)
OF_JSON = (
    Metric("field_f1", "Field F1", lambda rows, _: fields.field_f1(rows)),
    Metric("all_fields_right", "All fields right", _mean(fields.all_fields_right), ".1%"),
    Metric("valid_json", "Valid JSON", _mean(fields.valid_json), ".1%"),
)
REWARD = Metric("reward", "Reward", _mean(lambda attempt: attempt.rewards.get("reward")))
METRICS = (REWARD, *OF_TEXT, *OF_SHORT_ANSWERS, *OF_CLASSES, *OF_BOXES, *OF_JSON)
BY_NAME = {metric.name: metric for metric in METRICS}


def metrics_for(task: Task) -> tuple[Metric, ...]:
    return {
        "text": (*OF_SHORT_ANSWERS, *OF_TEXT) if task.short_answers else OF_TEXT,
        "classes": (*OF_CLASSES, EXACT, ANLS, STOPS),
        "boxes": (*OF_BOXES, BOX_IOU, STOPS),
        "json": (*OF_JSON, STOPS),
    }[task.kind]


def main_metric(task: Task, measured_names: Collection[str] = ()) -> str:
    """Returns the name of the metric by which a model is set against its controls."""
    if REWARD.name in measured_names:
        return REWARD.name
    return "rouge-l" if task.kind == "text" and not task.short_answers else metrics_for(task)[0].name


def measured(attempts: Sequence[Attempt], task: Task, metrics: Sequence[Metric] = ()) -> dict[str, Measured]:
    """Measures those metrics, or else the task's. Those that need a label leave out the rows without one."""
    found, places = {}, labelled_places(attempts)
    labelled = [attempts[place] for place in places]
    for metric in metrics or metrics_for(task):
        if metric in (REWARD, STOPS) or len(labelled) == len(attempts):
            found[metric.name] = metric.measure(attempts, task)
        elif labelled:
            found[metric.name] = among(metric.measure(labelled, task), places, len(attempts))
    return found


def labelled_places(attempts: Sequence[Attempt]) -> list[int]:
    return [place for place, attempt in enumerate(attempts) if attempt.has_label]


def measured_rewards(attempts: Sequence[Attempt]) -> dict[str, Measured]:
    names = dict.fromkeys(name for attempt in attempts for name in attempt.rewards)
    return {name: mean_of([attempt.rewards.get(name) for attempt in attempts]) for name in names}


def summary(measures: Mapping[str, Measured]) -> dict[str, float]:
    """Returns the set's scores, less those that none of its rows has."""
    values = {name: one.value for name, one in measures.items()}
    return {name: value for name, value in values.items() if not math.isnan(value)}


def row_scores(measures: Mapping[str, Measured], row: int) -> dict[str, float]:
    return {name: score for name, one in measures.items() if (score := one.rows[row]) is not None}


def details_of(attempts: Sequence[Attempt], task: Task) -> dict[str, Any]:
    """Returns the scores of each class or field, and for classes how they were confused."""
    attempts = [attempt for attempt in attempts if attempt.has_label]
    if task.kind == "classes":
        return classes.details(attempts, task.classes)
    if task.kind == "boxes":
        return detection.details(attempts)
    return fields.details(attempts) if task.kind == "json" else {}


def goodness(scores: Mapping[str, float]) -> tuple[float, ...]:
    """Returns a key that sorts the answers of one task from the worst to the best."""
    names = (REWARD.name, "box_f1", "class_accuracy", "field_f1", "all_fields_right", "vqa_accuracy")
    by_task = [scores[name] for name in names if name in scores]
    overlap = scores.get("box_iou", scores.get("rouge-l", 100) / 100)
    return by_task[0] if by_task else overlap, overlap, scores.get("exact_match", 0), -scores.get("cer", 0)
