"""The run's log and its evaluations on the held-out rows, and which of them was the best."""

import math
from dataclasses import dataclass, field
from typing import Any

from seetune.config.schema import OutputSettings, RunConfig
from seetune.core.errors import ConfigError
from seetune.core.events import Logged, Note, Reporter
from seetune.core.manifest import damage
from seetune.inference.evaluation import TEACHER_FORCED, Evaluator, metric_name
from seetune.inference.scoring import Scored, Scoring
from seetune.metrics.functions import is_own, own_names
from seetune.metrics.table import BY_NAME
from seetune.training.checkpoints.folder import Checkpoint
from seetune.training.checkpoints.save import Saver
from seetune.training.progress import Progress
from seetune.training.schedule import Intervals


def generates_answers(config: RunConfig, scoring: Scoring) -> bool:
    is_asked_for = config.output.predict_with_generate or config.stage.main_measure != "loss"
    return is_asked_for or bool(scoring.own) or scoring.best_metric in BY_NAME


def evaluate_held_out(evaluator: Evaluator, best_metric: str, step: int) -> tuple[dict[str, float], Scored | None]:
    """Returns the metrics of every evaluation set: those that the settings ask for, and `best_metric`.

    If there is one set and it was answered, its answers come too.
    """
    settings, groups = evaluator.config.output, evaluator.feed.corpus.evaluation
    with_answers = generates_answers(evaluator.config, evaluator.scoring)
    shows_accuracy = settings.compute_accuracy or best_metric.endswith(TEACHER_FORCED)
    found: dict[str, float] = {}
    scored = None
    for group, ids in groups.items():
        of_set = evaluator.loss_of_set(ids, step)
        with_loss = evaluator.config.stage.main_measure == "loss" and (shows_accuracy or not of_set)
        scored = evaluator.evaluate(ids, step, with_loss=with_loss, with_answers=with_answers)
        metrics = scored.metrics | of_set
        shown = (name for name in metrics if name != TEACHER_FORCED or shows_accuracy)
        found |= {metric_name(group, name): metrics[name] for name in shown}
    if best_metric not in found and is_own(evaluator.scoring.best_metric, own_names(settings.custom_metric)):
        raise ConfigError(f"metric_for_best_model: this run has no '{best_metric}'. It reports: {', '.join(found)}.")
    return found, scored if with_answers and len(groups) == 1 else None


@dataclass(frozen=True)
class History:
    """The keeper of the log and of the best step, both of which lie in `progress`."""

    progress: Progress
    settings: OutputSettings
    intervals: Intervals
    best_metric: str
    evaluator: Evaluator
    report: Reporter
    answers: dict[int, Scored] = field(default_factory=dict)
    """Those of the latest evaluation and of the best, by step, so that the result need not give them again."""

    @property
    def out_of_patience(self) -> bool:
        """Whether `early_stopping_steps` evaluations have brought no new best."""
        return self.progress.evaluations_since_best >= (self.settings.early_stopping_steps or math.inf)

    def log(self, values: dict[str, Any]) -> None:
        progress = self.progress
        step = values.get("step", progress.step)
        entry = {"step": step, "epoch": step / self.intervals.steps_per_epoch, **values}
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
        metrics, scored = evaluate_held_out(self.evaluator, self.best_metric, step)
        for earlier in self.answers.keys() - {self.progress.best_step}:
            del self.answers[earlier]
        if scored:
            self.answers[step] = scored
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

    def choose_again(self, saver: Saver) -> None:
        """Finds the best among the saved steps, if other evaluation settings have set the resumed best aside."""
        if saver.resumed is None or saver.resumed.progress.best_step is None or self.progress.best_step is not None:
            return
        if not (self.settings.load_best_model_at_end or self.settings.early_stopping_steps):
            return

        def contenders() -> list[Checkpoint]:  # only a step that is saved can still become the result
            evaluated = [one for one in saver.earlier_checkpoints() if self.intervals.evaluates(one.progress.step)]
            return [one for one in evaluated if one.pieces and not damage(one.folder)]

        checkpoints = saver.store.ranks.leader_only(contenders)
        steps = ", ".join(str(one.progress.step) for one in checkpoints) or "none"
        self.report(Note(f"The evaluation has changed, so the best is chosen again among the saved steps: {steps}."))
        for checkpoint in checkpoints:
            step = checkpoint.progress.step
            metrics = self.evaluation_at(step)
            if metrics is None:
                saver.store.load(checkpoint)
                metrics = self.evaluate(step)
            self.compete(step, metrics)
        saver.store.load(saver.resumed)

    @property
    def final_step(self) -> int:
        """The step whose weights are saved as the result."""
        best = self.progress.best_step if self.settings.load_best_model_at_end else None
        return self.progress.step if best is None else best

    def final_evaluation(self) -> dict[str, float]:
        """Returns the metrics of the saved weights. They are measured only if the history does not hold them."""
        return self.evaluation_at(self.final_step) or self.evaluate(self.final_step)
