import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from seetune.cli.arguments import Settings
from seetune.commands.api import show
from seetune.config.dialects.arguments import split_arguments
from seetune.core.errors import ConfigError
from seetune.core.results import ShownRow, sequences_of
from seetune.core.terminal import say
from seetune.reporting.console import plain_console

_SLOT_RUN = re.compile(r"(<[^<>\s]+>)\1{2,}")


def command(
    settings: Settings = None,
    row: Annotated[int | None, typer.Option(help="The row with this number, counted from 1 in its file.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every kept row, not the first of each data set.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON line per row, with ids and labels.")] = False,
    pictures: Annotated[Path | None, typer.Option(help="Save each image here as the model sees it.")] = None,
) -> None:
    """Show what the model is fed, with the learned tokens marked."""
    if every and row is not None:
        raise ConfigError("--row and --all exclude each other.")
    file, overrides = split_arguments(settings or [], options=("row", "first_only", "pictures"))
    console = plain_console(stderr=False)
    console.soft_wrap = True
    for shown in show(file, row=row, first_only=not every and row is None, pictures=pictures, **overrides):
        if as_json:
            say(json.dumps(asdict(shown, dict_factory=lambda fields: {k: v for k, v in fields if k != "spans"})))
        else:
            for role, sequence in sequences_of(shown).items():
                console.print(_marked(sequence, role))


def _marked(shown: ShownRow, role: str) -> Text:
    learned = sum(label >= 0 for label in shown.labels)
    place = f"{shown.file} row {shown.row}"
    if role:
        place += f", {role}"
    text = Text()
    text.append(f"{place}: {len(shown.labels)} tokens, {learned} learned, in ⟦ ⟧\n", "bold")
    for span, is_learned in shown.spans:
        span = _SLOT_RUN.sub(lambda run: f"{run[1]} x{len(run[0]) // len(run[1])} ", span)
        text.append(f"⟦{span}⟧" if is_learned else span, "bold green" if is_learned else None)
    return text.append("".join(f"\nsaved {picture}" for picture in shown.pictures) + "\n", "dim")
