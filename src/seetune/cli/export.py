from pathlib import Path
from typing import Annotated

import typer

from seetune.cli.arguments import Run
from seetune.commands.api import export
from seetune.config.dialects.arguments import split_arguments
from seetune.core.processes import is_leader
from seetune.core.terminal import say


def command(
    run: Run = None, to: Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder.")] = None
) -> None:
    """Merge the adapters into a standalone model, and verify it in a fresh process."""
    source, overrides = split_arguments(run or [], options=("to",))
    if is_leader():
        result = export(source, to, **overrides)
        say(
            f"Exported to {result.folder}, in {result.dtype}. Logits differ by {result.merge_error:.0e} after merging, "
            f"and by {result.reload_error:.0e} after reloading."
        )
