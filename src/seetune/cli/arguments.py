"""The argument that the commands which read a config or a run have in common."""

from typing import Annotated

import typer

from seetune.config.schema import SECTION_OF


def _keys(incomplete: str) -> list[str]:
    """Returns the keys for the shell's completion. If there are none, the shell completes a file's name."""
    return [f"{key}=" for key in SECTION_OF if incomplete and key.startswith(incomplete)]


Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value | --key value]...",
        help="A LLaMA-Factory or ms-swift YAML file, settings that override it, or both.",
        show_default=False,
        autocompletion=_keys,
    ),
]
Run = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="RUN [key=value | --key value]...",
        help="An output folder, a checkpoint, an export or a LLaMA-Factory YAML file, and overrides.",
        show_default=False,
        autocompletion=_keys,
    ),
]
