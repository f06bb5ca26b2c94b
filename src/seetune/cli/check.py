import json
import math
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from seetune.cli.arguments import Settings
from seetune.commands.api import check
from seetune.config.dialects.arguments import split_arguments
from seetune.core.errors import DataError
from seetune.core.findings import describe
from seetune.core.results import CheckResult
from seetune.core.terminal import say
from seetune.reporting.console import accounts_table, plain_console

BAR_WIDTH = 30
EXAMPLES = 10


def command(
    settings: Settings = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read the media's headers only.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, with every problem.")] = False,
) -> None:
    """Find every problem in the settings and the data, without loading weights.

    The exit code is 2 if train would refuse them.
    """
    file, overrides = split_arguments(settings or [], options=("quick",))
    result = check(file, quick=quick, **overrides)
    if as_json:
        say(json.dumps(result, default=vars))
    elif result.datasets:
        _print(result)
    if result.refusal:
        raise DataError(result.refusal)


def _print(result: CheckResult) -> None:
    console = plain_console(stderr=False)
    console.print(accounts_table(result.datasets))
    for title, bins in (("Tokens per row", result.lengths), ("Media tokens per row", result.media_tokens)):
        if bins:
            console.print(Text(title, "bold"), _bars(bins), "")
    console.print(f"The longest row has {result.cutoff_that_fits:,} tokens.\n")
    if result.group_by_media_gain > 1.05:
        console.print(f"group_by_media: true would compute {result.group_by_media_gain:g} times fewer tokens.\n")
    for severity, style in (("warning", "bold yellow"), ("error", "bold red")):
        found = [problem for problem in result.problems if problem.severity == severity and problem.row]
        if found:
            console.print(
                Text.assemble((f"{severity.title()}s\n", style), describe(found, EXAMPLES), "\n"), soft_wrap=True
            )
    if not result.refusal:
        console.print(
            Text(f"Ready to train: {result.rows_kept:,} of {result.rows_read:,} rows are kept.", "bold green")
        )


def _bars(bins: dict[int, int]) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify)
    for largest, count in bins.items():
        bar = "█" * math.ceil(count * BAR_WIDTH / max(bins.values()))
        table.add_row(f"up to {largest:,}", f"{count:,}", Text(bar, "cyan"))
    return table
