"""The server's scores beside the run's own on the same rows, and in plain words whether serving has lost anything."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from seetune.core.findings import counted
from seetune.core.results import EndpointResult
from seetune.metrics.attempts import Measured
from seetune.metrics.bootstrap import FEWEST_GROUPS, interval_of, resampled
from seetune.metrics.table import BY_NAME, summary

NO_LOSS_SHOWN = "These rows show no loss."


def with_differences(
    result: EndpointResult, own: Mapping[str, Measured], served: Mapping[str, Measured], groups: Sequence[Hashable]
) -> EndpointResult:
    before, after = summary(own), summary(served)
    names = [name for name in after if name in before]
    sides = {"own": own, "served": served}
    draws = resampled({(side, name): sides[side][name] for side in sides for name in names}, groups)
    ranges = {name: interval_of(draws["served", name]) for name in names}
    leads = {name: interval_of(draws["served", name] - draws["own", name]) for name in names}
    return replace(
        result,
        intervals={name: interval for name, interval in ranges.items() if interval},
        differences={name: after[name] - before[name] for name in names},
        difference_intervals={name: interval for name, interval in leads.items() if interval},
    )


def with_verdict(
    result: EndpointResult, own: Mapping[str, float], main: str, groups: Sequence[Hashable]
) -> EndpointResult:
    """It rests on the task's main metric. `own` are the run's metrics."""
    lost, finding = _finding(result, main, groups)
    sentences = [finding, _figures(result, own, main, len(groups))]
    if result.equal_prompts not in (None, 1):
        sentences.append("The server does not write prompts as training did, so other rows may fare worse.")
    return replace(result, lost=lost, verdict=" ".join(sentences))


def _finding(result: EndpointResult, main: str, groups: Sequence[Hashable]) -> tuple[bool | None, str]:
    if result.failed:
        rows = f"{len(result.failed):,} of {len(groups):,}"
        return True, f"Serving has lost rows: the server did not answer {rows}. Each counts as an empty answer."
    if result.equal_answers == 1:
        return (False, "Serving has lost nothing.") if result.equal_prompts in (None, 1) else (None, NO_LOSS_SHOWN)
    if main not in result.difference_intervals:
        return None, "These rows cannot show whether serving has lost quality."
    if len(set(groups)) >= FEWEST_GROUPS and result.difference_intervals[main][1] < 0:
        return True, "Serving has lost quality."
    if result.differences[main] < 0:
        return None, "Serving may have lost quality, but on so few rows that can be chance."
    return None, f"Serving changes some answers. {NO_LOSS_SHOWN}"


def _figures(result: EndpointResult, own: Mapping[str, float], main: str, rows: int) -> str:
    equal = f"{round(result.equal_answers * rows):,} of {counted(rows, 'answer')} equal the run's."
    if result.equal_answers == 1 or main not in result.differences:
        return equal
    metric = BY_NAME[main]
    theirs, ours = (format(own[main] + lead, metric.number_format) for lead in (result.differences[main], 0))
    return f"{metric.label} is {theirs} from the server and {ours} from the run, and {equal}"
