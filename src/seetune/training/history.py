"""The run's log and its evaluations: which of them still hold, and which was the best."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seetune.config.schema import OutputSettings
from seetune.core.events import Logged, Note, Reporter
from seetune.training.checkpoints.folder import Checkpoint
from seetune.training.progress import Progress


def is_evaluation(entry: dict[str, Any]) -> bool:
    return any(name.startswith("eval_") for name in entry)


def choice_of_best(metric: str, settings: OutputSettings) -> str:
    return f"the {'largest' if settings.seeks_largest else 'smallest'} {metric}"


def outdate(progress: Progress, measured_with: str, best_by: str) -> bool:
    """Sets aside what a resumed run has measured in another way. Returns whether that undoes its best step."""
    other_rows, other_choice = progress.measured_with != measured_with, progress.best_by != best_by
    progress.measured_with, progress.best_by = measured_with, best_by
    if other_rows:
        for entry in filter(is_evaluation, progress.history):
            entry["outdated"] = True
    if progress.best_step is None or not (other_rows or other_choice):
        return False
    progress.best_metric, progress.best_step, progress.evaluations_since_best = None, None, 0
    return True


@dataclass(frozen=True)
class History:
    progress: Progress
    settings: OutputSettings
    steps_per_epoch: int
    best_metric: str
    measure: Callable[[int], dict[str, float]]
    """Evaluates the present weights, which are those after the given step."""
    report: Reporter

    @property
    def out_of_patience(self) -> bool:
        return self.progress.evaluations_since_best >= (self.settings.early_stopping_steps or math.inf)

    def log(self, values: dict[str, Any]) -> None:
        progress = self.progress
        step = values.get("step", progress.step)
        entry = {"step": step, "epoch": step / self.steps_per_epoch, **values}
        entry |= {"seconds": round(progress.seconds, 3), "num_input_tokens_seen": progress.tokens}
        progress.history.append(entry)
        self.report(Logged(entry))

    def evaluation_at(self, step: int) -> dict[str, float] | None:
        for entry in reversed(self.progress.history):
            if entry["step"] == step and self.best_metric in entry and not entry.get("outdated"):
                return {name: value for name, value in entry.items() if name.startswith("eval_")}
        return None

    def evaluate(self, step: int) -> dict[str, float]:
        metrics = self.measure(step)
        self.log({"step": step, **metrics})
        return metrics

    def compete(self, step: int, metrics: dict[str, float]) -> bool:
        """Returns whether this is the best so far."""
        progress = self.progress
        value, sign = metrics.get(self.best_metric, math.nan), -1 if self.settings.seeks_largest else 1
        progress.evaluations_since_best += 1
        if math.isfinite(value) and (progress.best_metric is None or sign * value < sign * progress.best_metric):
            progress.best_metric, progress.best_step, progress.evaluations_since_best = value, step, 0
        return progress.best_step == step

    def choose_again(self, checkpoints: list[Checkpoint], restore: Callable[[Checkpoint], None]) -> None:
        """Only the steps whose checkpoints are left can still become the result."""
        steps = ", ".join(str(one.progress.step) for one in checkpoints) or "none"
        self.report(Note(f"The evaluation has changed, so the best is chosen again among the saved steps: {steps}."))
        for checkpoint in checkpoints:
            step = checkpoint.progress.step
            if (metrics := self.evaluation_at(step)) is None:
                restore(checkpoint)
                metrics = self.evaluate(step)
            self.compete(step, metrics)

    def final_evaluation(self) -> dict[str, float]:
        """The metrics of the saved weights. They are measured only if the history does not hold them."""
        progress = self.progress
        best = progress.best_step if self.settings.load_best_model_at_end else None
        step = progress.step if best is None else best
        return self.evaluation_at(step) or self.evaluate(step)
