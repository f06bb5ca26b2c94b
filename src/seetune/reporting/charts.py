"""The curves of a run's history: as coordinates for the report's SVG pictures, and as PNG files."""

import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from seetune.config.paths import entry_without_folders
from seetune.config.stages.base import StageSettings
from seetune.core.output import OutputFolder
from seetune.reporting.measures import brief_measures

WIDTH, HEIGHT = 400, 150
MOST_POINTS = 400
"""The most points of a curve. A longer one is averaged in equal stretches."""
MARKED_POINTS = 30
COLOURS = 5

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Curve:
    """One line of a chart, in the picture's coordinates, with its last value."""

    name: str
    points: Points
    last: float
    colour: int

    @property
    def marks(self) -> Points:
        return self.points if len(self.points) <= MARKED_POINTS else []


@dataclass(frozen=True)
class Chart:
    """One picture of the report: its curves, grid lines and marked steps."""

    title: str
    curves: list[Curve]
    levels: list[tuple[float, float]]
    """Each grid line's height and value."""
    steps: list[tuple[float, float]]
    alarms: list[float]


def current_entries(history: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [entry_without_folders(entry) for entry in history if not entry.get("outdated")]


def series(entries: Iterable[dict[str, Any]], name: str) -> Points:
    """Returns the step and the value of each entry that has the name, less skipped steps and values not finite."""
    points = [(entry["step"], entry[name]) for entry in entries if name in entry and not entry.get("skipped")]
    return [(step, value) for step, value in points if math.isfinite(value)]


def ticks(low: float, high: float, integer: bool = False) -> list[float]:
    from matplotlib.ticker import MaxNLocator  # only here, since its import takes a while

    locator = MaxNLocator(4, steps=[1, 2, 5, 10], integer=integer)
    return [float(tick) for tick in locator.tick_values(low, high if high > low else low + 1)]


def thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MOST_POINTS) or 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(stretch[-1][0], fmean(value for _, value in stretch)) for stretch in stretches]


def chart(
    title: str, curves: Mapping[str, Points], alarms: Sequence[int] = (), keeps_colours: bool = False
) -> Chart | None:
    """Lays out the curves, or returns None if all are empty. `alarms` are steps to mark.

    With `keeps_colours`, an empty curve does not hand its colour on to the next.
    """
    thin = {name: thinned(points) for name, points in curves.items() if points}
    if not thin:
        return None
    colours = {name: number % COLOURS for number, name in enumerate(curves if keeps_colours else thin)}
    steps, values = zip(*(point for points in thin.values() for point in points), strict=True)
    x_ticks = ticks(0, max([*steps, *alarms]), integer=True)
    y_ticks = ticks(min(0, *values), max(values))

    def x(step: float) -> float:
        return round(WIDTH * step / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(HEIGHT * (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]), 1)

    drawn = [
        Curve(name, [(x(step), y(value)) for step, value in points], curves[name][-1][1], colours[name])
        for name, points in thin.items()
    ]
    levels = [(y(value), value) for value in y_ticks]
    return Chart(title, drawn, levels, [(x(step), step) for step in x_ticks], sorted(set(map(x, alarms))))


def draw_plots(output: OutputFolder, history: list[dict[str, Any]], stage: type[StageSettings]) -> None:
    """Writes a PNG file for the loss, the main measure and each one of the log lines, under LLaMA-Factory's names."""
    entries = current_entries(history)
    measures = brief_measures(stage, entries)
    for metric in {name for entry in entries for name in entry}:
        main = re.fullmatch(rf"(eval_.*)?(loss|{re.escape(stage.main_measure)})", metric)
        if main or metric in measures:
            skipped = [entry["step"] for entry in entries if metric in entry and entry.get("skipped")]
            file_name = re.sub(r"[^\w.-]", "_", f"training_{metric}.png")
            label = f"evaluation {main[2]}" if main and main[1] else metric
            output.write(file_name, _drawn(label, series(entries, metric), skipped))


def _drawn(label: str, points: Points, skipped: list[int]) -> bytes:
    from matplotlib.figure import Figure  # only here, since its import takes half a second
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    marker = "o" if len(points) < 50 else ""
    axes.plot([step for step, _ in points], [value for _, value in points], marker=marker, markersize=3)
    if skipped:
        axes.vlines(skipped, 0, 1, transform=axes.get_xaxis_transform(), colors="tab:red", label="skipped: not finite")
        axes.legend()
    axes.set_xlabel("step")
    axes.set_ylabel(label, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, dpi=120, format="png")
    return file.getvalue()
