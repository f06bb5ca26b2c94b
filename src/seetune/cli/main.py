"""The `seetune` program."""

import gc
import os
import signal
import sys
import traceback
from typing import Annotated

import typer
from rich.text import Text

from seetune.cli import chat, check, demo, doctor, estimate, eval, export, report, schema, show, train
from seetune.core import VERSION
from seetune.core.errors import ConfigError, SeetuneError
from seetune.core.processes import is_rank
from seetune.core.terminal import Outlet, fill_closed_streams, harmless_output, say
from seetune.reporting.console import plain_console

TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
INSTEAD_OF = {
    "api": "Run `seetune export RUN --to DIR`, and serve that folder with vLLM or SGLang.",
    "webui": "Write a YAML file for `seetune train`, and see its result with `seetune report RUN`.",
    "webchat": "Use `seetune chat RUN --image PATH`.",
    "env": "Use `seetune doctor`.",
    "version": "Use `seetune --version`.",
    "help": "Use `seetune --help`.",
    "infer": "Use `seetune chat RUN`, or `seetune eval RUN eval_dataset=FILE` for rows with answers.",
    "deploy": "Run `seetune export RUN --to DIR`, and serve that folder with vLLM or SGLang.",
    "merge-lora": "Run `seetune export RUN --to DIR`.",
    "web-ui": "Write a YAML file for `seetune train`, and see its result with `seetune report RUN`.",
    "app": "Use `seetune chat RUN --image PATH`.",
    "sample": "For sampled answers to your rows, run `seetune eval RUN eval_dataset=FILE do_sample=true`.",
    **train.INSTEAD_OF,
}
"""The advice for each command of LLaMA-Factory or ms-swift that seetune does not have."""
YOUNG_OBJECTS = 100_000
"""New objects between two garbage collections. Python's 700 slow the import of torch and transformers down."""

app = typer.Typer(
    help="Fine-tune vision-language models: exactly what you asked for, with no hangs and no NaN.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# A command whose result is on disk must not fail for what it prints.
for name, (function, help_text) in train.COMMANDS.items():
    app.command(name, context_settings=TAKES_SETTINGS, help=help_text)(harmless_output()(function))
app.command("check", context_settings=TAKES_SETTINGS)(check.command)
app.command("show", context_settings=TAKES_SETTINGS)(show.command)
app.command("estimate", context_settings=TAKES_SETTINGS)(estimate.command)
app.command("doctor")(doctor.command)
app.command("eval", context_settings=TAKES_SETTINGS)(harmless_output()(eval.command))
app.command("chat", context_settings=TAKES_SETTINGS)(chat.command)
app.command("export", context_settings=TAKES_SETTINGS)(harmless_output()(export.command))
app.command("report")(harmless_output()(report.command))
app.command("demo")(harmless_output()(demo.command))
app.command("schema")(schema.command)


def _refuse_foreign(context: typer.Context) -> None:
    raise ConfigError(f"seetune has no `{context.info_name}`. {INSTEAD_OF[str(context.info_name)]}")


for foreign in INSTEAD_OF:
    app.command(foreign, context_settings=TAKES_SETTINGS, hidden=True)(_refuse_foreign)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"seetune {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show it and exit.")] = False,
) -> None:
    pass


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
