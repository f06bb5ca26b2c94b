"""An evaluation's scores as tables of plain text, which the console, the report and the model card each lay out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from seetune.core.results import EvalResult
from seetune.core.task import Task
from seetune.reporting.labels import metric_label, metric_value
from seetune.reporting.words import _, _n

MODEL_NAMES = {"base": "Base", "tuned": "Tuned", "constant": "Constant answer", "shuffled": "Shuffled pictures"}
MOST_LINES = 30
MOST_IN_A_MATRIX = 12
NO_CLASS = "(no class)"
_COLUMNS = {"precision": "Precision", "recall": "Recall", "f1": "F1", "ap50": "AP at IoU 0.5"}


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    is_matrix: bool = False


def task_described(task: Task) -> str:
    return f"classes ({len(task.classes):,})" if task.kind == "classes" else task.kind


def distinct_answers(result: EvalResult) -> str:
    answers = _n("{n} distinct answer", "{n} distinct answers", result.distinct_answers)
    return _(
        "The model gives {answers} to {rows}.", answers=answers, rows=_n("{n} row", "{n} rows", len(result.answers))
    )


def interval_described(low: str, high: str) -> str:
    return _("{low} to {high}", low=low, high=high)


def score_table(result: EvalResult, title: str = "") -> TextTable:
    """Returns a line for each metric, with a column for the model, its base and each control."""
    scores = {"base": result.base, "tuned": result.tuned} | result.controls
    intervals = result.other_intervals | {"tuned": result.intervals}

    def cell(model: str, name: str) -> str:
        return _cell(partial(metric_value, name), scores[model].get(name), intervals.get(model, {}).get(name))

    models = [model for model in MODEL_NAMES if scores.get(model)]
    rows = [[metric_label(name, result.tuned), *(cell(model, name) for model in models)] for name in result.tuned]
    note = _("The 95% intervals are in brackets.") if result.intervals else ""
    return TextTable([title, *(_(MODEL_NAMES[model]) for model in models)], rows, note)


def served_table(result: EvalResult, title: str = "") -> TextTable:
    """Returns a line for each metric of the answers, with the run's score, the server's and their difference."""
    endpoint = result.endpoint
    assert endpoint is not None

    def line(name: str) -> list[str]:
        def signed(value: float) -> str:
            return "+" * (value > 0) + metric_value(name, value)

        served = _cell(partial(metric_value, name), result.served[name], endpoint.intervals.get(name))
        difference = _cell(signed, endpoint.differences.get(name), endpoint.difference_intervals.get(name))
        return [metric_label(name), metric_value(name, result.tuned.get(name)), served, difference]

    shares = {_("Equal answers"): endpoint.equal_answers, _("Prompts of equal length"): endpoint.equal_prompts}
    rows = [[label, "", _("unknown") if share is None else _share(share), ""] for label, share in shares.items()]
    note = _("The 95% intervals are in brackets. That of a difference is from the same draws of the rows for both.")
    return TextTable([title, _("Tuned"), _("Served"), _("Difference")], [*map(line, result.served), *rows], note)


def _share(share: float) -> str:
    """One row in thousands that differs must not round away."""
    return f"{share if share == 1 else min(share, 0.999):.1%}"


def _cell(shown: Callable[[float], str], value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None:
        return ""
    return f"{shown(value)} ({interval_described(*map(shown, interval))})" if interval else shown(value)


def detail_tables(details: Mapping[str, Any]) -> list[TextTable]:
    """Returns the scores of each class or field, and the confusion matrix. Long tables keep their worst lines."""
    titles = {"classes": _("Class"), "fields": _("Field")}
    tables = [_by_name(title, details[key]) for key, title in titles.items() if details.get(key)]
    return [*tables, _confusion(details)] if details.get("confusion") else tables


def _by_name(title: str, lines: list[dict[str, Any]]) -> TextTable:
    note = ""
    if len(lines) > MOST_LINES:
        note = _("These are the {most} lowest of {n}. evaluation.json has all.", most=MOST_LINES, n=f"{len(lines):,}")
        lines = sorted(lines, key=lambda line: (not line["count"], line["f1"]))[:MOST_LINES]
    columns = [key for key in _COLUMNS if key in lines[0]]
    rows = [
        [line["name"] or _("(unnamed)"), f"{line['count']:,}", *(f"{line[key]:.3f}" for key in columns)]
        for line in lines
    ]
    return TextTable([title, _("In the labels"), *(_(_COLUMNS[key]) for key in columns)], rows, note)


def _confusion(details: Mapping[str, Any]) -> TextTable:
    counts = {(cell["label"], cell["answer"]): cell["count"] for cell in details["confusion"]}
    classes = [line["name"] for line in details["classes"]]
    if len(classes) > MOST_IN_A_MATRIX:
        wrong = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda pair: -counts[pair])[
            :MOST_IN_A_MATRIX
        ]
        rows = [[label, answer or _(NO_CLASS), f"{counts[label, answer]:,}"] for label, answer in wrong]
        return TextTable([_("Label"), _("Answer"), _("Rows")], rows, _("These are the most frequent confusions."))
    answers = [*classes, None] if any(pair[1] is None for pair in counts) else classes
    labels = [line["name"] for line in details["classes"] if line["count"]]
    rows = [[label, *(f"{counts.get((label, answer), 0):,}" for answer in answers)] for label in labels]
    return TextTable(
        [_("Label"), *(answer or _(NO_CLASS) for answer in answers)],
        rows,
        _("Each column is an answer of the model."),
        is_matrix=True,
    )
