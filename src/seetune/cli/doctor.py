import json
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from seetune.commands.api import doctor
from seetune.core.errors import ConfigError, RankError
from seetune.core.processes import prints_results
from seetune.core.results import DoctorResult
from seetune.core.terminal import say
from seetune.reporting.console import plain_console

STYLES = {"ok": "green", "warning": "bold yellow", "error": "bold red"}


def command(
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that the ranks may go without progress.")] = 30,
) -> None:
    """Test this machine: versions, devices, kernels, communication and known faults.

    The exit code is 2 if torch cannot use the GPU, and 4 if the ranks cannot communicate.
    """
    result = doctor(timeout)
    if prints_results() and as_json:
        say(json.dumps(result, default=vars))
    elif prints_results():
        _print(result)
    for finding in result.findings:
        if finding.status == "error":
            raise ConfigError(finding.detail) if finding.name == "GPU" else RankError(finding.detail)


def _print(result: DoctorResult) -> None:
    console = plain_console(stderr=False)
    console.print(", ".join(f"{name} {release}" for name, release in result.versions.items() if release))
    console.print("\n".join(result.devices), "\n")
    table = Table.grid(padding=(0, 2))
    for finding in result.findings:
        source = f"\nSource: {finding.source}" if finding.source and finding.status != "ok" else ""
        table.add_row(
            Text(finding.status, STYLES[finding.status]), finding.name, finding.detail.splitlines()[-1] + source
        )
    console.print(table)
