import json
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from seetune.cli.arguments import Run
from seetune.commands.api import eval
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.stored_yaml import escaped
from seetune.core.processes import prints_results
from seetune.core.results import EvalResult
from seetune.reporting.console import plain_console
from seetune.reporting.evaluations import rows_described
from seetune.reporting.labels import metric_label, metric_value


def command(
    run: Run = None,
    rows: Annotated[int | None, typer.Option(help="Draw only this many of the held-out rows.")] = None,
    base: Annotated[bool, typer.Option(help="Evaluate the base model too.")] = True,
    loss: Annotated[bool, typer.Option(help="Measure the loss too, which takes a pass of its own.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, with the metrics of both models.")] = False,
    overrides: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Score the tuned model beside its base on held-out rows.

    The rows are the run's own, or those of eval_dataset=FILE. The answers go into the run's report.
    """
    source, settings = split_arguments(run or [], options=("rows", "base", "loss"))
    if overrides:
        settings = escaped(merge(overrides, {}))
    result = eval(source, rows=rows, base=base, loss=loss, **settings)
    if prints_results() and as_json:
        fields = {name: getattr(result, name) for name in ("base", "tuned", "trained_on", "shared_pictures")}
        print(json.dumps({"rows": len(result.answers)} | fields))
    elif prints_results():
        _print(result)


def _print(result: EvalResult) -> None:
    models = {name: metrics for name, metrics in (("Base", result.base), ("Tuned", result.tuned)) if metrics}
    table = Table(f"On {rows_described(len(result.answers), result.trained_on)}", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in models:
        table.add_column(name, justify="right")
    for metric in result.tuned:
        table.add_row(metric_label(metric), *(metric_value(metric, own.get(metric)) for own in models.values()))
    plain_console(stderr=False).print(table)
