"""trainer_log.jsonl, with LLaMA-Factory's field names. NaN is written as NaN."""

import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from seetune.core.errors import ResourceError
from seetune.core.events import Event, Logged, Note, Planned, Reporter
from seetune.core.files import LOG_FILE, encoded
from seetune.core.output import OutputFolder

THEIR_NAMES = {"step": "current_steps", "learning_rate": "lr", "num_input_tokens_seen": "total_tokens"}
_OF_EVERY_STAGE = {
    *("step", "epoch", "loss", "learning_rate", "seconds", "num_input_tokens_seen", "skipped", "rows", "outdated"),
    *("total_steps", "percentage", "elapsed_time", "remaining_time", "throughput"),
}


def stage_measures(entries: Iterable[dict[str, Any]]) -> list[str]:
    """Returns the names of what the stage has logged beside the loss, in these entries of the history or the log."""
    names = dict.fromkeys(name for entry in entries for name in entry)
    if "rewards/accuracies" in names:
        names.pop("accuracy", None)  # the log's second name for it
    return [name for name in names if name not in _OF_EVERY_STAGE and not name.startswith(("eval_", "grad_norm"))]


class LogFile:
    """A reporter that writes trainer_log.jsonl.

    A line that cannot be written does not end the run. The next checkpoint has the whole history.
    """

    def __init__(self, output: OutputFolder, report: Reporter) -> None:
        self._output, self._report = output, report
        self._total_steps = 0
        self._has_failed = False

    def __call__(self, event: Event) -> None:
        try:
            if isinstance(event, Planned):
                self._total_steps = event.total_steps
                # From the checkpoint's history, so that steps which a resume repeats do not stand twice.
                self._output.write(LOG_FILE, self._lines(event.history))
            elif isinstance(event, Logged):
                self._output.append(LOG_FILE, self._lines([event.entry]))
        except ResourceError:
            if not self._has_failed:
                text = f"Cannot write {self._output.path / LOG_FILE}. Free some disk space before the next checkpoint."
                self._report(Note(text, warning=True))
            self._has_failed = True

    def _lines(self, entries: list[dict[str, Any]]) -> bytes:
        return encoded("".join(json.dumps(self._line(entry), ensure_ascii=False) + "\n" for entry in entries))

    def _line(self, entry: dict[str, Any]) -> dict[str, Any]:
        step, seconds, total = entry["step"], entry["seconds"], self._total_steps
        if "rewards/accuracies" in entry:
            entry = entry | {"accuracy": entry["rewards/accuracies"]}
        return {THEIR_NAMES.get(name, name): value for name, value in entry.items()} | {
            "total_steps": total,
            "percentage": round(100 * step / total, 2),
            "elapsed_time": str(timedelta(seconds=int(seconds))),
            "remaining_time": str(timedelta(seconds=int(seconds / max(step, 1) * (total - step)))),
            "throughput": round(entry["num_input_tokens_seen"] / seconds, 2) if seconds else 0,
        }
