"""The `seetune` program."""

import gc
import os
import signal
import sys
import traceback

from rich.text import Text

from seetune.cli.commands import app
from seetune.core.errors import SeetuneError
from seetune.core.processes import is_rank
from seetune.core.terminal import Outlet, fill_closed_streams, say
from seetune.reporting.console import plain_console

YOUNG_OBJECTS = 100_000
"""New objects between two garbage collections. Python's 700 slow the import of torch and transformers down."""


def main() -> None:
    """Runs the command line, and turns a `SeetuneError` into a message and an exit code."""
    gc.set_threshold(YOUNG_OBJECTS)
    fill_closed_streams()
    sys.stdout, sys.stderr = Outlet(sys.stdout, needed=True), Outlet(sys.stderr)
    sys.excepthook = lambda *error: say("".join(traceback.format_exception(*error)), stderr=True, end="")
    try:
        app(prog_name="seetune")
    except SeetuneError as error:
        if not error.shown_elsewhere:
            label = ("stopped: ", "bold yellow") if error.exit_code > 128 else ("error: ", "bold red")
            plain_console().print(Text.assemble(label, str(error)), soft_wrap=True)
        _leave(error.exit_code)
    except SystemExit as end:
        if is_rank() or end.code == 128 + signal.SIGINT:
            _leave(int(end.code or 0))
        raise


def _leave(exit_code: int) -> None:
    """Exits at once. A normal exit would wait for a stuck decoder thread or for the teardown of a process group."""
    Outlet(sys.stdout).flush()
    sys.stderr.flush()
    os._exit(exit_code)
