"""The server's scores beside the run's own on the same rows, and in plain words whether serving has lost anything."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from seetune.core.findings import counted
from seetune.core.results import EndpointResult
from seetune.metrics.attempts import Measured
from seetune.metrics.bootstrap import FEWEST_GROUPS, interval_of, resampled
from seetune.metrics.table import BY_NAME, summary


def with_differences(
    result: EndpointResult, own: Mapping[str, Measured], served: Mapping[str, Measured], groups: Sequence[Hashable]
) -> EndpointResult:
    """Both are measured on the rows that the server has answered."""
    before, after = summary(own), summary(served)
    names = [name for name in after if name in before]
    sides = {"own": own, "served": served}
    draws = resampled({(side, name): sides[side][name] for side in sides for name in names}, groups)
    ranges = {name: interval_of(draws["served", name]) for name in names}
    leads = {name: interval_of(draws["served", name] - draws["own", name]) for name in names}
    return replace(
        result,
        tuned=before,
        intervals={name: interval for name, interval in ranges.items() if interval},
        differences={name: after[name] - before[name] for name in names},
        difference_intervals={name: interval for name, interval in leads.items() if interval},
    )


def with_verdict(result: EndpointResult, main: str, groups: Sequence[Hashable]) -> EndpointResult:
    """It rests on the task's main metric. `groups` are those of the answered rows."""
    rows, unanswered = len(groups), len(result.failed)
    lost, verdict = _on_answers(result, main, rows, len(set(groups)) >= FEWEST_GROUPS)
    if unanswered:
        opening = f"Serving has lost rows: the server did not answer {unanswered:,} of {rows + unanswered:,}."
        lost, verdict = True, f"{opening} On the others, {verdict[0].lower()}{verdict[1:]}"
    if result.equal_prompts not in (None, 1):
        joint = "The" if lost else "But the"
        verdict += (
            f" {joint} server does not write prompts as training did{'' if lost else ', so other rows may suffer'}."
        )
        lost = lost or None
    return replace(result, lost=lost, verdict=verdict)


def _on_answers(result: EndpointResult, main: str, rows: int, are_enough: bool) -> tuple[bool | None, str]:
    equal = f"{round(result.equal_answers * rows):,} of {counted(rows, 'answer')}"
    if result.equal_answers == 1:
        finding = "Serving has lost nothing" if result.equal_prompts in (None, 1) else "These rows show no loss"
        return False, f"{finding}: {equal} are the run's own."
    if main not in result.difference_intervals:
        return None, f"These rows cannot show whether serving has lost quality: {equal} are the run's own."
    metric, own, difference = BY_NAME[main], result.tuned[main], result.differences[main]
    shown = (format(value, metric.number_format) for value in (own + difference, own))
    facts = "{} is {} from the server and {} from the run".format(metric.label, *shown)
    facts += f", and {equal} are equal."
    if are_enough and result.difference_intervals[main][1] < 0:
        return True, f"Serving has lost quality. {facts}"
    if difference < 0:
        return None, f"Serving may have lost quality. {facts} That can be chance, so evaluate on more rows."
    return None, f"Serving changes some answers, and these rows show no loss from it. {facts}"
