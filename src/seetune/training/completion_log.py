"""The files of a run's rewarded completions: completions.jsonl with all of them, and a few groups for the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice

from seetune.core.errors import ResourceError
from seetune.core.events import Event, Note, Sampled, Working
from seetune.core.files import COMPLETIONS_FILE, GROUPS_FILE
from seetune.data.batching.plan import Plan
from seetune.reporting.step_lines import lines_up_to, step_lines, steps_in_common
from seetune.training.kept_groups import kept_groups
from seetune.training.planning import Run
from seetune.training.progress import Progress

LINES_AT_ONCE = 1000


class CompletionLog:
    """A reporter that writes both, on the rank that has called `begin`. A full disk does not end the run."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self._run, self._plan, self._output = run, plan, run.output
        self._writes = self._has_failed = False

    def begin(self, progress: Progress) -> None:
        """Leaves only the steps that led to the present weights. Call it while run.json is still the last start's."""
        self._writes = self._run.config.stage.logs_completions
        for name in (COMPLETIONS_FILE, GROUPS_FILE):
            with self._failure_noted(name):
                self._keep_steps(name, progress)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Sampled) and self._writes:
            entries = (
                {"group": number, "file": group.origin.file, "row": group.origin.row}
                | {name: value for name, value in vars(completion).items() if name != "extra" or value}
                for number, group in enumerate(event.groups, 1)
                for completion in group.completions
            )
            with self._failure_noted(COMPLETIONS_FILE):
                self._output.append(COMPLETIONS_FILE, step_lines(event.step, entries))
            if groups := kept_groups(event, self._run, self._plan):
                with self._failure_noted(GROUPS_FILE):
                    self._output.append(GROUPS_FILE, step_lines(event.step, map(asdict, groups)))

    def _keep_steps(self, name: str, progress: Progress) -> None:
        output, checkpoint = self._output, self._run.start.checkpoint
        folders = [] if output.is_foreign(name) else [output.path]
        if checkpoint and self._writes:
            folders.append(checkpoint.folder.resolve().parent)
        steps = {one: steps_in_common(one, progress.line, progress.step) for one in folders if (one / name).is_file()}
        source = max(steps, key=steps.__getitem__, default=None)
        if not source or not steps[source]:
            output.remove([name])
            return
        self._run.report(Working(f"reading {name}", slow=True))
        lines = lines_up_to(source / name, steps[source])
        if source == output.path:
            output.truncate(name, sum(map(len, lines)))
            return
        output.remove([name])
        while some := b"".join(islice(lines, LINES_AT_ONCE)):
            output.append(name, some)

    @contextmanager
    def _failure_noted(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ResourceError, OSError):
            if not self._has_failed:
                text = f"Cannot write {self._output.path / name}, so it lacks some steps."
                fix = "Free some disk space before the next checkpoint, or set log_completions: false."
                self._run.report(Note(f"{text} {fix}", warning=True))
            self._has_failed = True
