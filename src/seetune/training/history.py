"""The run's log and its evaluations, and which of them was the best."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seetune.config.schema import OutputSettings
from seetune.core.events import Logged, Note, Reporter
from seetune.training.checkpoints.folder import Checkpoint
from seetune.training.progress import Progress


@dataclass(frozen=True)
class History:
    """The keeper of the log and of the best step, both of which lie in `progress`."""

    progress: Progress
    settings: OutputSettings
    steps_per_epoch: int
    best_metric: str
    measure: Callable[[int], dict[str, float]]
    """Evaluates the present weights, which are those after the given step."""
    report: Reporter

    @property
    def out_of_patience(self) -> bool:
        """Whether `early_stopping_steps` evaluations have brought no new best."""
        return self.progress.evaluations_since_best >= (self.settings.early_stopping_steps or math.inf)

    def log(self, values: dict[str, Any]) -> None:
        progress = self.progress
        step = values.get("step", progress.step)
        entry = {"step": step, "epoch": step / self.steps_per_epoch, **values}
        entry |= {"seconds": round(progress.seconds, 3), "num_input_tokens_seen": progress.tokens}
        progress.history.append(entry)
        self.report(Logged(entry))

    def evaluation_at(self, step: int) -> dict[str, float] | None:
        """Returns the metrics that were logged at that step, unless they are outdated."""
        for entry in reversed(self.progress.history):
            if entry["step"] == step and self.best_metric in entry and not entry.get("outdated"):
                return {name: value for name, value in entry.items() if name.startswith("eval_")}
        return None

    def evaluate(self, step: int) -> dict[str, float]:
        metrics = self.measure(step)
        self.log({"step": step, **metrics})
        return metrics

    def compete(self, step: int, metrics: dict[str, float]) -> bool:
        """Counts an evaluation towards the best step and early stopping. Returns whether it is the best so far."""
        progress = self.progress
        value = metrics.get(self.best_metric, math.nan)
        sign = -1 if self.settings.seeks_largest else 1
        progress.evaluations_since_best += 1
        if math.isfinite(value) and (progress.best_metric is None or sign * value < sign * progress.best_metric):
            progress.best_metric, progress.best_step, progress.evaluations_since_best = value, step, 0
        return progress.best_step == step

    def choose_again(self, checkpoints: list[Checkpoint], restore: Callable[[Checkpoint], None]) -> None:
        """Finds the best among those checkpoints, since only a step that is saved can still become the result."""
        steps = ", ".join(str(one.progress.step) for one in checkpoints) or "none"
        self.report(Note(f"The evaluation has changed, so the best is chosen again among the saved steps: {steps}."))
        for checkpoint in checkpoints:
            step = checkpoint.progress.step
            metrics = self.evaluation_at(step)
            if metrics is None:
                restore(checkpoint)
                metrics = self.evaluate(step)
            self.compete(step, metrics)

    def final_evaluation(self) -> dict[str, float]:
        """Returns the metrics of the saved weights. They are measured only if the history does not hold them."""
        progress = self.progress
        best = progress.best_step if self.settings.load_best_model_at_end else None
        step = progress.step if best is None else best
        return self.evaluation_at(step) or self.evaluate(step)
