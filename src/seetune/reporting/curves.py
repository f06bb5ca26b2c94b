"""Which curves of a run's history are drawn, and in which charts, in the report and on the local page."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from seetune.config.stages.base import StageSettings
from seetune.core.parts import PARTS
from seetune.reporting.charts import Chart, Points, chart, current_entries, series
from seetune.reporting.labels import metric_label
from seetune.reporting.log_file import stage_measures
from seetune.reporting.measures import labelled
from seetune.reporting.words import _

Curves = dict[str, dict[str, Points]]
"""By a chart's title, and then by the curve's name."""


def curves_of(log: list[dict[str, Any]], stage: type[StageSettings]) -> Curves:
    """The first chart is that of the stage's main measure."""
    entries = [entry for entry in current_entries(log) if not entry.get("skipped")]
    evaluated = list(dict.fromkeys(key for entry in entries for key in entry if key.startswith("eval_")))

    def with_evaluation(name: str) -> dict[str, Points]:
        curves = {_("training"): series(entries, name)}
        for key in evaluated:
            if key.endswith(f"_{name}"):
                data_set = key.removesuffix(f"_{name}").removeprefix("eval").removeprefix("_")
                curves[f"{_('evaluation')} {data_set}".strip()] = series(entries, key)
        return curves

    measures, main = stage_measures(entries), stage.main_measure
    labels = labelled({name: _in_parts(label) for name, label in stage.measure_labels.items()}, measures)
    unlabelled = {name: _(metric_label(name)) for name in measures if name not in labels}
    labels = {main: _(metric_label(main))} | labels | unlabelled
    by_title: Curves = defaultdict(dict)
    for name, label in labels.items():
        title, _colon, curve = label.partition(": ")
        if label:
            by_title[title] |= {curve: series(entries, name)} if curve else with_evaluation(name)
    by_title.setdefault(_("Loss"), {_("training"): series(entries, "loss")})  # the evaluation's is then of another kind
    by_title[_("Gradient norm")] = {_(part): series(entries, f"grad_norm_{part}") for part in PARTS}
    by_title[_("Learning rate")] = {"": series(entries, "learning_rate")}
    by_title[_("Tokens a second")] = {"": _speeds(entries)}
    drawn_already = tuple(f"_{name}" for name in labels)
    for key in evaluated:
        points = series(entries, key)
        if len(points) > 1 and not key.endswith(drawn_already):
            by_title[_(metric_label(key.removeprefix("eval_")))][_("evaluation")] = points
    return dict(by_title)


def charts_of(curves: Curves, log: list[dict[str, Any]]) -> list[Chart]:
    """The first chart marks the steps that were skipped."""
    skipped = [entry["step"] for entry in log if entry.get("skipped")]
    charts = (chart(title, own, () if number else skipped) for number, (title, own) in enumerate(curves.items()))
    return [one for one in charts if one]


def _in_parts(label: str) -> str:
    """Translates a chart's title, and the curve's name that may follow it."""
    return ": ".join(map(_, label.split(": ")))


def _speeds(entries: list[dict[str, Any]]) -> Points:
    """Returns the tokens per second between each logged step and the one before it."""
    timed = [entry for entry in entries if "loss" in entry and "seconds" in entry]
    speeds = []
    for before, now in pairwise([{"seconds": 0, "num_input_tokens_seen": 0}, *timed]):
        seconds = now["seconds"] - before["seconds"]
        if seconds > 0:
            speeds.append((now["step"], (now["num_input_tokens_seen"] - before["num_input_tokens_seen"]) / seconds))
    return speeds
