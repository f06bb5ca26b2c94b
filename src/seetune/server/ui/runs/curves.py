"""The charts of one run or of several. However long a log is, reading it takes a small share of the time."""

import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from seetune.core import files
from seetune.core.digests import file_stamp
from seetune.reporting.charts import Chart, Points, chart, thinned
from seetune.reporting.curves import Curves, charts_of, curves_of
from seetune.reporting.measures import Trend, stage_of, time_shares, trend_of
from seetune.reporting.stored_run import history_of, run_settings
from seetune.reporting.words import LANGUAGE
from seetune.server.ui.runs.standing import Standing

REST = 20
"""The log of a live run is read again only after this many times as long as reading it has taken."""
KEPT_RUNS = 32


@dataclass(frozen=True)
class Drawn:
    """A run's charts, and what it takes to draw them beside another's."""

    charts: list[Chart]
    curves: Curves
    trend: Trend | None
    time_shares: dict[str, float]
    stamp: str
    rests_until: float


_KEPT: OrderedDict[tuple[Path, str], Drawn] = OrderedDict()


def drawn_of(run: Standing) -> Drawn:
    key = run.folder, LANGUAGE.get()
    stamp = file_stamp(run.folder / files.LOG_FILE) or file_stamp(run.folder / files.TRAINER_STATE)
    kept = _KEPT.get(key)
    if kept and (kept.stamp == stamp or (run.is_live and time.monotonic() < kept.rests_until)):
        return kept
    began = time.thread_time()
    entries, stage = history_of(run.folder), stage_of(run_settings(run.folder))
    curves = curves_of(entries, stage)
    charts, trend, shares = charts_of(curves, entries), trend_of(stage, entries), time_shares(entries)
    # The last point stays as it is, since a chart names its value.
    thin = {
        title: {name: thinned(points)[:-1] + points[-1:] for name, points in own.items()}
        for title, own in curves.items()
    }
    rests_until = time.monotonic() + REST * (time.thread_time() - began)
    _KEPT[key] = drawn = Drawn(charts, thin, trend, shares, stamp, rests_until)
    if len(_KEPT) > KEPT_RUNS:
        _KEPT.popitem(last=False)
    return drawn


def overlaid(names: list[str], runs: list[Drawn]) -> list[Chart]:
    """Returns a chart for each curve that two runs have, or for any if none is shared. A run keeps its colour."""
    by_title: dict[str, dict[str, Points]] = {}
    for name, run in zip(names, runs, strict=True):
        for title, own in run.curves.items():
            for curve, points in own.items():
                whole = f"{title}: {curve}" if curve else title
                by_title.setdefault(whole, {one: [] for one in names})[name] = points
    charts = [one for title, curves in by_title.items() if (one := chart(title, curves, keeps_colours=True))]
    return [one for one in charts if len(one.curves) > 1] or charts
