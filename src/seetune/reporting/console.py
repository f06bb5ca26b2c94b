"""The run on standard error: the plan, one progress bar, and notes. Redirected, it is plain lines."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from seetune.config.stages.base import StageSettings
from seetune.core.events import DataCounted, Event, Finished, Logged, Note, Planned, StepDone, Working
from seetune.core.findings import Account, counted
from seetune.core.folders import own_folders
from seetune.core.terminal import outlet, printable
from seetune.reporting.measures import brief_measures, stage_of
from seetune.reporting.pace import Pace

QUIET_SECONDS = 30
"""Redirected output gets a line after this long without one."""
PAGE_SECONDS = 1
"""The same for a new percentage, if the local page has started the command. It draws its bar from these lines."""
LONG_TASK = 5000
"""A task with more items than this gets its first line at once."""


class _PlainConsole(Console):
    """A console that prints no control characters except its own."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)  # before a table measures it

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


def plain_console(stderr: bool = True) -> Console:
    """Returns a console without markup, so that users' text stays text."""
    console = _PlainConsole(file=outlet(stderr), markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


class ConsoleReporter:
    """A reporter that shows a run's events on standard error."""

    def __init__(self) -> None:
        self._console = plain_console()
        self._live = Live(console=self._console, transient=True, redirect_stdout=False, refresh_per_second=4)
        self._spinner = Spinner("dots", style="cyan")
        self._total_steps = self._last_logged = 0
        self._stage = StageSettings
        self._counted_phase = self._share = ""
        self._pace = Pace()
        self._last_line = time.monotonic()
        self._last_step: StepDone | None = None
        self._warnings: list[str] = []

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()

    def __call__(self, event: Event) -> None:
        self._pace(event)
        match event:
            case Note(text, warning):
                if warning:
                    self._warnings.append(text.splitlines()[0].removesuffix(":"))
                self._line(Text.assemble(("warning: ", "bold yellow") if warning else ("note: ", "cyan"), text))
            case Working():
                self._working(event)
            case DataCounted():
                self._console.print(accounts_table(event.accounts))
            case Planned():
                self._total_steps, self._stage = event.total_steps, stage_of(event.settings)
                self._console.print(_parts_table(event), _named_lines(event.facts), "")
            case StepDone():
                self._last_step = event
                # After a logged step, the log's own line is likely to follow.
                follows_log = event.step > 1 and self._last_logged == event.step - 1
                quiet_seconds = math.inf if follows_log else QUIET_SECONDS
                self._show(self._step_bar(event, ""), self._line_of(event), quiet_seconds)
            case Logged(entry):
                self._last_logged = entry["step"]
                self._logged(entry)
            case Finished(folder):
                self.close()
                if self._warnings:
                    self._line(Text(f"\nThis run had {counted(len(self._warnings), 'warning')}:", "bold yellow"))
                    self._line(Text("\n".join(f"  {line}" for line in self._warnings[:10])))
                self._line(Text.assemble(("Saved to ", "bold green"), str(folder)))

    def _line(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)
        self._last_line = time.monotonic()

    def _show(self, live: RenderableType, plain: str, quiet_seconds: float = QUIET_SECONDS) -> None:
        if self._console.is_terminal:
            self._live.update(live)
            self._live.start()
        elif time.monotonic() - self._last_line > quiet_seconds:
            self._line(Text(plain))

    def _working(self, event: Working) -> None:
        status = event.phase + (f": {event.done:,}" if event.done else "")
        if self._last_step is not None:
            if event.between_steps:
                self._show(self._step_bar(self._last_step, event.phase), event.phase)
        elif event.done and event.total:
            share = f"{min(event.done / event.total, 1):.0%}"
            status += f" ({share})"
            # The first line of a long task comes at once, so that a log never looks stuck.
            is_new = event.phase != self._counted_phase and event.total > LONG_TASK
            quiet_seconds = PAGE_SECONDS if share != self._share and own_folders() else QUIET_SECONDS
            self._counted_phase, self._share = event.phase, share
            self._show(_bar(event.done, event.total, Text(status)), status, 0 if is_new else quiet_seconds)
        else:
            self._spinner.update(text=Text(status))
            self._show(self._spinner, status)

    def _logged(self, entry: dict[str, Any]) -> None:
        metrics = [f"{name} {value:.4f}" for name, value in entry.items() if name.startswith("eval_")]
        if metrics:
            self._line(Text(f"step {entry['step']}/{self._total_steps}  {'  '.join(metrics)}"))
        elif not self._console.is_terminal:
            brief = brief_measures(self._stage, [entry])
            measures = "".join(f"  {label} {entry[name]:.3f}" for name, label in brief.items())
            self._line(Text(self._step_line(entry["step"], entry) + measures))

    def _step_line(self, step: int, values: Mapping[str, Any]) -> str:
        name = self._stage.main_measure
        value = f"{values[name]:.4f}" if name in values else "none"
        left = timedelta(seconds=round(self._pace.seconds_for(self._total_steps - step)))
        speed = f"{self._pace.tokens_a_second:,.0f} tokens/s"
        return f"step {step}/{self._total_steps}  {name} {value}  {speed}  {left} left"

    def _line_of(self, event: StepDone) -> str:
        return self._step_line(event.step, event.measures | {"loss": event.loss})

    def _step_bar(self, event: StepDone, status: str) -> Table:
        text = Text.assemble(self._line_of(event), (f"  {status}", "cyan"))
        return _bar(event.step, self._total_steps, text)


@contextmanager
def own_console() -> Iterator[ConsoleReporter]:
    """Opens the console, and keeps transformers' own bars and remarks off the screen while it is open."""
    from transformers.utils import logging as transformers_logging  # only here, since its import takes a while

    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    console = ConsoleReporter()
    try:
        yield console
    finally:
        console.close()
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def _bar(done: int, total: int, text: Text) -> Table:
    row = Table.grid(padding=(0, 2))
    row.add_row(ProgressBar(total=total, completed=done, width=20), text)
    return row


def plain_table(*headers: str, numeric: slice) -> Table:
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for column in table.columns[numeric]:
        column.justify = "right"
    return table


def accounts_table(accounts: Sequence[Account]) -> Group:
    """Returns the table of how many rows of each data set were read, kept and dropped, and of their fields."""
    table = plain_table("Data set", "Read", "Train", "Evaluate", "Remarks", numeric=slice(1, 4))
    for account in accounts:
        remarks = [f"{count:,} dropped: {reason}" for reason, count in account.dropped.items()]
        remarks += [f"{count:,} {kind}" for kind, count in account.changed.items()]
        if account.repeated:
            remarks.append(f"{account.repeated:,} repeats")
        counts = account.read, account.kept - account.held_out, account.held_out
        table.add_row(account.dataset, *(f"{count:,}" for count in counts), "\n".join(remarks))
    return Group(table, *(part for account in accounts if account.read for part in _fields_of(account)))


def _fields_of(account: Account) -> list[RenderableType]:
    def named(path: str, rows: int) -> str:
        return path if rows == account.read else f"{path} ({counted(rows, 'row')})"

    lines = {
        "Read": "; ".join(
            f"{', '.join(paths)} {'' if column.startswith('for ') else 'as '}{column}"
            for column, paths in account.fields.items()
        ),
        "Ignored": ", ".join(named(path, rows) for path, rows in account.ignored.items()),
        "Left out": ", ".join(account.left_out),
    }
    title = f"{account.dataset}: media in {account.with_media:,} of {counted(account.kept, 'row')}."
    return [title, _named_lines({name: line for name, line in lines.items() if line}), ""]


def _parts_table(event: Planned) -> Table:
    table = plain_table("Part", "Trains", "Parameters", "Trainable", "Learning rate", numeric=slice(2, None))
    for part in event.parts:
        rate = "" if part.learning_rate is None else f"{part.learning_rate:g}"
        row = part.part, part.how, f"{part.parameters:,}", f"{part.trainable:,}", rate
        table.add_row(*row, style=None if part.trainable else "dim")
    return table


def _named_lines(lines: Mapping[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in lines.items():
        table.add_row(f" {name}", value)
    return table
