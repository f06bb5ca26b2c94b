import json
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from seetune.cli.arguments import Settings
from seetune.commands.api import estimate
from seetune.config.dialects.arguments import split_arguments
from seetune.config.stored_yaml import to_yaml
from seetune.core.findings import counted, gigabytes
from seetune.core.results import EstimateResult
from seetune.core.terminal import say
from seetune.reporting.console import plain_console


def command(
    settings: Settings = None,
    gpus: Annotated[int | None, typer.Option(help="The number of GPUs on all nodes.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GB", help="The memory of each GPU.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object, in bytes.")] = False,
) -> None:
    """Say how much memory a run needs per device, and what to change if it does not fit."""
    file, overrides = split_arguments(settings or [], options=("gpus", "gpu_memory"))
    result = estimate(file, gpus=gpus, gpu_memory=gpu_memory, **overrides)
    if as_json:
        say(json.dumps(result, default=vars))
    else:
        _print(result)


def _print(result: EstimateResult) -> None:
    console = plain_console(stderr=False)
    console.print(f"{result.parameters:,} parameters, {result.trainable_parameters:,} trainable\n")
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    for name, size in result.bytes.items():
        table.add_row(f" {name.title()}", gigabytes(size), style="bold" if name == "total" else None)
    console.print(Text(f"On each of {counted(result.gpus, 'device')}", "bold"), table, "")
    disk = f", and {gigabytes(result.disk_bytes)} for the whole run" if result.disk_bytes else ""
    console.print(f"Disk: {gigabytes(result.checkpoint_bytes)} per checkpoint{disk}.")
    budget = f"the {gigabytes(result.budget_bytes)} that tensors may use"
    if result.fits:
        plan = f"packs of {result.pack_tokens:,} tokens and {counted(result.recomputed_layers, 'layer')} recomputed"
        least = f"It would run, more slowly, in as little as {gigabytes(result.least_bytes)}."
        console.print(Text.assemble(("It fits", "bold green"), f" in {budget}, with {plan}.\n{least}"))
        return
    after = "These do, fastest first:" if result.alternatives else "Lower image_max_pixels, or set a lower cutoff_len."
    console.print(Text.assemble(("It does not fit", "bold red"), f" in {budget}. {after}"))
    for one in result.alternatives:
        console.print(Text(f"\n# {gigabytes(one.total)} on each of {counted(one.gpus, 'device')}", "dim"))
        console.print(to_yaml(one.settings).strip())
