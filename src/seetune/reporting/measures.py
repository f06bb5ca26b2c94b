"""Which of a stage's measures are shown, under which names, and how the main one has moved."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from seetune.config.schema import STAGES
from seetune.config.stages.base import StageSettings
from seetune.reporting.log_file import stage_measures
from seetune.reporting.words import _, _n

SECONDS = "seconds/"
"""What the names of a step's phases start with."""


def stage_of(settings: Mapping[str, Any]) -> type[StageSettings]:
    return STAGES.get(settings.get("stage", ""), StageSettings)


def labelled(labels: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    """Returns the label of each name that has one, in the labels' order. A `*` stands for any text in both.

    If a `*` fits only one name, that name's label is empty, since the only part of a sum says no more than the sum.
    """
    found: dict[str, str] = {}
    for pattern, label in labels.items():
        fits = re.compile("(.+)".join(map(re.escape, pattern.split("*"))), re.DOTALL).fullmatch
        matches = [match for match in map(fits, names) if match]
        for match in matches:
            found[match[0]] = label if not match.groups() else label.replace("*", match[1]) * (len(matches) > 1)
    return found


def brief_measures(stage: type[StageSettings], entries: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Returns the measures that a log line shows beside the main one, each with its short name."""
    names = [name for name in stage_measures(entries) if name != stage.main_measure]
    shown = labelled(stage.brief_labels, names) if stage.brief_labels else {name: name for name in names}
    return {name: label for name, label in shown.items() if label}


def by_step(entries: Iterable[dict[str, Any]], name: str) -> list[float]:
    """Returns a value for each logged step. An entry holds the mean of the steps since the one before."""
    values: list[float] = []
    before = 0
    for entry in entries:
        if "loss" in entry and not entry.get("skipped"):
            if math.isfinite(entry.get(name, math.nan)):
                values += [entry[name]] * (entry["step"] - before)
            before = entry["step"]
    return values


@dataclass(frozen=True)
class Trend:
    """The means of a measure over all steps, and over the first and the last tenth of them."""

    name: str
    mean: float
    start: float
    end: float
    steps: int
    """The number of steps in a tenth."""

    @property
    def sentence(self) -> str:
        return _n(
            "The mean {measure} was {start} in the first step, and {end} in the last step.",
            "The mean {measure} was {start} in the first {n} steps, and {end} in the last {n} steps.",
            self.steps,
            measure=_(self.name),
            start=f"{self.start:.3f}",
            end=f"{self.end:.3f}",
        )


def trend_of(stage: type[StageSettings], entries: Iterable[dict[str, Any]]) -> Trend | None:
    """Returns that of the stage's main measure, unless that is the loss or has no value yet."""
    name = stage.main_measure
    values = by_step(entries, name) if name != "loss" else []
    steps = math.ceil(len(values) / 10)
    return Trend(name, fmean(values), fmean(values[:steps]), fmean(values[-steps:]), steps) if values else None


def time_shares(entries: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Returns the share of the steps' time that each phase has taken, if the stage logs its phases."""
    phases = (name for name in stage_measures(entries) if name.startswith(SECONDS))
    seconds = {name.removeprefix(SECONDS): sum(by_step(entries, name)) for name in phases}
    total = sum(seconds.values())
    return {phase: own / total for phase, own in seconds.items()} if total else {}
