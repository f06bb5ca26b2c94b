"""The answer to "Did it learn to see?", as the report and the model card head it, and the report's chart of it."""

from dataclasses import dataclass
from typing import NamedTuple

from seetune.metrics.verdict import verdict_sentences
from seetune.reporting.charts import ticks
from seetune.reporting.evaluations import Evaluation
from seetune.reporting.labels import metric_label, metric_value
from seetune.reporting.scores import MODEL_NAMES, interval_described
from seetune.reporting.words import LANGUAGE, _

MEANINGS = {
    "tuned": "this model",
    "base": "before tuning",
    "constant": "the same for every row",
    "shuffled": "tuned, on wrong pictures",
}


class Bar(NamedTuple):
    """One model's score. Lengths are in percent of the chart's width."""

    model: str
    name: str
    meaning: str
    value: str
    length: float
    interval: str
    """It is empty if there is none."""
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    """The tuned model beside its base and its controls, by the task's main metric."""

    question: str
    answer: str
    reason: str
    metric: str
    bars: list[Bar]
    to_beat: float | None
    """The length of the better control's bar."""


def verdict_of(evaluation: Evaluation) -> Verdict | None:
    """Returns None for an evaluation of an earlier release, which has no controls."""
    if "verdict" not in evaluation:
        return None
    metric, by_model = evaluation["main_metric"], evaluation["metrics"] | evaluation["controls"]
    scores = {model: by_model[model][metric] for model in MEANINGS if metric in by_model.get(model, ())}
    intervals = {model: evaluation["intervals"].get(model, {}).get(metric, ()) for model in scores}
    values = [0, *scores.values(), *(end for ends in intervals.values() for end in ends)]
    bottom, top = min(values), ticks(0, max(values))[-1]  # a reward may be negative

    def length(value: float) -> float:
        return round(100 * (value - bottom) / (top - bottom), 1)

    def bar(model: str) -> Bar:
        score, ends = scores[model], intervals[model]
        interval = interval_described(*(metric_value(metric, end) for end in ends)) if ends else ""
        low, high = map(length, ends or (score, score))
        value = metric_value(metric, score)
        return Bar(model, _(MODEL_NAMES[model]), _(MEANINGS[model]), value, length(score), interval, low, high)

    to_beat = max((scores[model] for model in evaluation["controls"] if model in scores), default=None)
    is_ahead = to_beat is not None and scores.get("tuned", 0) > to_beat
    answers = {True: _("Yes."), False: _("Not proven.") if is_ahead else _("No."), None: _("These rows cannot tell.")}
    return Verdict(
        # Beating a constant answer alone says nothing about the pictures.
        question=_("Did it learn to see?") if "shuffled" in evaluation["controls"] else _("Did it learn?"),
        answer=answers[evaluation["learned"]],
        reason=evaluation["verdict"] if LANGUAGE.get() == "en" else _in_chinese(evaluation, scores),
        metric=metric_label(metric),
        bars=list(map(bar, scores)),
        to_beat=None if to_beat is None else length(to_beat),
    )


def _in_chinese(evaluation: Evaluation, scores: dict[str, float]) -> str:
    """Says the stored verdict again, from the facts that it was made of."""
    metric, is_from_training = evaluation["main_metric"], evaluation.get("constant_from") == "training"
    shown = {model: metric_value(metric, score) for model, score in scores.items()}
    facts = evaluation["learned"], metric_label(metric), shown, evaluation.get("trained_on"), is_from_training
    return "".join(verdict_sentences(*facts, say=_))
