from pathlib import Path
from typing import Annotated

import typer

from seetune.commands.api import report
from seetune.core.processes import is_leader
from seetune.core.terminal import say


def command(
    run: Annotated[Path, typer.Argument(help="An output folder.", show_default=False)],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Instead of report.html in the folder.")] = None,
) -> None:
    """Write one HTML page about a run, finished or not."""
    if is_leader():
        say(str(report(run, to)))
