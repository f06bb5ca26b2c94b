"""The routes of the Answers view.

A tab has a light part that is polled, with the state of the run's commands. The results are a part within it, whose
address changes only when they do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.responses import Response

from seetune.core import files
from seetune.server.ui import detached
from seetune.server.ui.answers import exports, scores, starting, suspects
from seetune.server.ui.answers.layout import awaited, chosen_run, render_tab, run_with_result
from seetune.server.ui.answers.stored import Stored
from seetune.server.ui.visit import Route, Visit


@dataclass(frozen=True)
class Tab:
    """A tab with the command that it starts."""

    route: str
    command: str
    template: str
    file: str = ""
    """Where the command stores its results, if that is in the run's folder."""
    results: Callable[[Visit, Stored], dict[str, Any]] | None = None

    def page(self, visit: Visit) -> Response:
        run = chosen_run(visit)
        values = self._state(visit, run) if run else {}
        if run and self.results:
            values |= self.results(visit, values["stored"])
        return render_tab(visit, "answers/page.html.jinja", run, tab=self.route, is_filled=True, **values)

    def state(self, visit: Visit) -> Response:
        run = run_with_result(visit)
        return self._part(visit, run, "answers/state.html.jinja", self._state(visit, run))

    def filled(self, visit: Visit) -> Response:
        assert self.results
        run = run_with_result(visit)
        stored = Stored.of(visit.folders, run, self.file)
        values = self.results(visit, stored) | self._warned(stored, detached.commands_in(run))
        return self._part(visit, run, self.template, values)

    def _part(self, visit: Visit, run: Path, template: str, values: dict[str, Any]) -> Response:
        return visit.render(template, run=visit.folders.name_of(run), tab=self.route, is_filled=False, **values)

    def _state(self, visit: Visit, run: Path) -> dict[str, Any]:
        stored, commands = Stored.of(visit.folders, run, self.file), detached.commands_in(run)
        running = next((command for command in commands if command.is_running), None)
        last = next((command for command in reversed(commands) if command.name == self.command), None)
        values: dict[str, Any] = {"stored": stored, "template": self.template, "has_results": bool(self.results)}
        values |= {"running": running, "progress": running and starting.progress_of(running)}
        values |= {"failed": None} | self._warned(stored, commands)
        # Results from the command line may have come since.
        if last and last.failure() is not None and last.started > stored.written:
            values["failed"] = last
        return values if self.results else values | exports.listed(visit.folders, run, commands)

    def _warned(self, stored: Stored, commands: list[detached.Command]) -> dict[str, Any]:
        """Returns the command that has stored the results, if the page has started it, and its warnings."""
        own = (command for command in commands if command.name == self.command and command.exit_code == 0)
        done = next((command for command in own if command.started < stored.written <= (command.ended or 0)), None)
        return {"done": done, "warnings": starting.said_by(done, "warning") if done else []}


TABS = (
    Tab("answers", "eval", "answers/answers.html.jinja", files.EVALUATION_FILE, scores.results),
    Tab("answers-suspects", "audit", "answers/suspects.html.jinja", files.AUDIT_FILE, suspects.results),
    Tab("answers-export", "export", "answers/exports.html.jinja"),
)
ROUTES = [
    *(Route("page", tab.route, tab.page) for tab in TABS),
    *(Route("part", f"{tab.route}-state", tab.state) for tab in TABS),
    *(Route("part", f"{tab.route}-results", tab.filled) for tab in TABS if tab.results),
    Route("part", "answers-awaited", awaited),
    Route("page", "answers-report", scores.report_file),
    Route("action", "answers-start-eval", starting.start_eval),
    Route("action", "answers-start-audit", starting.start_audit),
    Route("action", "answers-start-export", exports.start_export),
    Route("action", "answers-stop", starting.stop),
]
