"""The result of `compare`, for people to read."""

import json
from typing import Any

from rich.table import Table
from rich.text import Text

from seetune.cli.printing import STYLES, one_line
from seetune.core.findings import counted
from seetune.core.results import ComparedScore, CompareResult
from seetune.reporting.console import plain_console, plain_table
from seetune.reporting.labels import metric_label, metric_value


def print_compare(result: CompareResult) -> None:
    console = plain_console(stderr=False)

    def say(*lines: str, style: str = "") -> None:
        for line in lines:
            console.print(Text(line, style), soft_wrap=True)

    if result.settings:
        table = plain_table("Settings that differ", *result.runs, numeric=slice(0))
        for key, values in result.settings.items():
            table.add_row(key, *map(_setting, values))
        console.print(table)
    else:
        say("No stored setting differs.")
    say(*result.notes)
    if result.scores:
        console.print(_scores(result))
        say("In brackets are the 95% intervals. A difference is to the first run, on the same rows.", "")
    if result.disagreements:
        say("The rows on which the runs differ most", "", style="bold")
    for answers in result.disagreements:
        first = answers[0]
        say(
            f"{first.file} row {first.row}",
            *(f"   {file}" for file in first.media),
            f"   label: {one_line(first.label)}",
        )
        say(*(f"   {run}: {one_line(one.predict)}" for run, one in zip(result.runs, answers, strict=True)), "")
    say(*result.verdicts, style="bold")
    say(*result.warnings, style=STYLES["warning"])
    if result.commands:
        say(
            "To give the runs more rows in common, run this, and compare again:",
            *(f"   {command}" for command in result.commands),
        )


def _setting(value: Any) -> str:
    if value in (None, [], {}):
        return "unset"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _scores(result: CompareResult) -> Table:
    table = plain_table(f"On {counted(result.rows, 'common row')} ({result.data})", *result.runs, numeric=slice(0))
    for metric, scores in result.scores.items():
        table.add_row(metric_label(metric, result.scores), *(_score(metric, one) for one in scores))
    return table


def _score(metric: str, score: ComparedScore) -> str:
    def within(interval: tuple[float, float] | None) -> str:
        return f" ({metric_value(metric, interval[0])} to {metric_value(metric, interval[1])})" if interval else ""

    text = metric_value(metric, score.value) + within(score.interval)
    if score.difference is None:
        return text
    difference = "+" * (score.difference >= 0) + metric_value(metric, score.difference)
    return f"{text}\n{difference}{within(score.difference_interval)}: {score.verdict}"
