"""The loop that carries out the plan. It is the same for every family, engine and number of ranks."""

import math
import signal
import time
from statistics import fmean
from typing import Any

from seetune.core.errors import NonFiniteError, error_for
from seetune.core.events import Logged, Note, StepDone, name_rows
from seetune.data.features import Use
from seetune.model.precision import half_precision_advice
from seetune.training.evaluation import Evaluation
from seetune.training.feed import Feed, Share
from seetune.training.guard import Guard, Outcome
from seetune.training.saving import Saver
from seetune.training.schedule import Calendar, Course
from seetune.training.signals import StopRequest

ADVICE = "Lower learning_rate, and look at those rows with `seetune show`."


class Loop:
    def __init__(self, course: Course, feed: Feed, guard: Guard, evaluation: Evaluation, saver: Saver) -> None:
        self.plan, self.rate_factor, self.best_metric = course.plan, course.rate_factor, course.best_metric
        self.feed, self.guard, self.evaluation, self.saver = feed, guard, evaluation, saver
        self.config, self.progress, self.report = guard.config, guard.progress, feed.report
        self._calendar = Calendar(self.config, self.plan.steps_per_epoch, self.plan.total_steps)
        self._alarming = feed.objective.alarming_loss(guard.model.stock.config.get_text_config().vocab_size)
        self._last_uses = self.plan.last_uses()
        self._advice = ADVICE + half_precision_advice(guard.model.compute_dtype)
        self._loss_was_high = False
        self._last_applied: Share | None = None

    def run(self) -> None:
        plan, progress = self.plan, self.progress
        steps = range(progress.step + 1, plan.total_steps + 1)
        if progress.step == 0 and self.config.output.eval_on_start:
            self._log(self.evaluation.run(0))
        started = time.monotonic() - progress.seconds
        with StopRequest() as stop:
            shares = self.feed.shares((plan.layout(step), self._use(step)) for step in steps)
            for step, share in zip(steps, shares, strict=True):
                progress.step = step
                if share.divisor:  # else every row of the step has failed to decode
                    outcome = self.guard.step(step, share, self.rate_factor(step))
                    progress.seconds = time.monotonic() - started
                    self._record(share, outcome)
                if not self._goes_on(stop):
                    return

    def _use(self, step: int) -> Use:
        return Use(step, "training", lambda sample_id: self._last_uses[sample_id] > step)

    def _goes_on(self, stop: StopRequest) -> bool:
        """What happens between two steps: evaluation, saving, and the ways to stop."""
        output, progress, step = self.config.output, self.progress, self.progress.step
        new_best = self._calendar.evaluates(step) and self._evaluate()
        out_of_patience = progress.evaluations_since_best >= (output.early_stopping_steps or math.inf)
        last = out_of_patience or step == self.plan.total_steps
        if last and progress.updates == 0:
            raise NonFiniteError(f"No step was finite, so nothing was trained or saved. {self._advice}")
        stopped_by = max(self.feed.ranks.gather(stop.signal_number))
        saves = stopped_by or self._calendar.saves(step) or (new_best and output.load_best_model_at_end)
        if saves or last:
            self._confirm_sound()
        if saves:
            self.saver.checkpoint(resumable=bool(stopped_by) or not output.save_only_model)
        if stopped_by:
            raise error_for(
                128 + stopped_by,
                f"Stopped by {signal.Signals(stopped_by).name} after step {step}. "
                f"To go on, add resume_from_checkpoint={self.saver.checkpoint_folder(step)} to the same command.",
            )
        if out_of_patience:
            self.report(Note(f"Stopping early: no new best since step {progress.best_step}."))
        return not last

    def final_evaluation(self) -> dict[str, float]:
        """The metrics of the saved weights. They are measured only if the history does not hold them."""
        progress = self.progress
        best = progress.best_step if self.config.output.load_best_model_at_end else None
        step = progress.step if best is None else best
        if not (
            entry := next((e for e in progress.history[::-1] if e["step"] == step and self.best_metric in e), None)
        ):
            self._log(entry := self.evaluation.run(step))
        return {name: value for name, value in entry.items() if name.startswith("eval_")}

    def _log(self, values: dict[str, Any]) -> None:
        progress = self.progress
        entry = {"step": progress.step, "epoch": progress.step / self.plan.steps_per_epoch, **values}
        entry |= {"seconds": round(progress.seconds, 3), "num_input_tokens_seen": progress.tokens}
        progress.history.append(entry)
        self.report(Logged(entry))

    def _record(self, share: Share, outcome: Outcome) -> None:
        progress, step = self.progress, self.progress.step
        progress.rows += sum(map(len, share.rows))
        progress.tokens += share.tokens
        self.report(StepDone(step, outcome.loss, share.tokens))
        rate = self.config.optimizer.learning_rate * self.rate_factor(step)
        values = {"loss": outcome.loss, "grad_norm": outcome.grad_norm, "learning_rate": rate}
        if not outcome.finite:
            self._skip(outcome, values)
            return
        self._last_applied = share
        progress.updates += 1
        progress.skipped_in_a_row = 0
        progress.loss_sum += outcome.loss
        progress.unlogged.append(outcome.loss)
        progress.unlogged_measures.append(outcome.measures)
        if self._calendar.logs(step):
            values |= {f"grad_norm_{part}": norm for part, norm in outcome.part_norms.items()}
            values |= {name: fmean(one[name] for one in progress.unlogged_measures) for name in outcome.measures}
            self._log(values | {"loss": sum(progress.unlogged) / len(progress.unlogged)})
            progress.unlogged, progress.unlogged_measures = [], []
        if outcome.loss > self._alarming and not self._loss_was_high:
            self.report(
                Note(
                    f"Step {step} has a loss of {outcome.loss:.4g}, far worse than guessing. The weights may be "
                    f"diverging. ({outcome.name_suspects()})",
                    warning=True,
                )
            )
        self._loss_was_high = outcome.loss > self._alarming

    def _skip(self, outcome: Outcome, values: dict[str, Any]) -> None:
        progress = self.progress
        progress.skipped_in_a_row += 1
        rows = [{"rank": rank, "file": o.file, "row": o.row} for rank, own in outcome.suspects.items() for o in own]
        self._log(values | {"skipped": True, "rows": rows})
        what = f"loss {outcome.loss:.4g}, gradient norm {outcome.grad_norm:.4g} ({outcome.name_suspects()})"
        self.report(Note(f"Step {progress.step} is not finite and was skipped: {what}", warning=True))
        if progress.skipped_in_a_row >= self.config.schedule.max_nonfinite_steps:
            raise NonFiniteError(
                f"Stopped after {progress.skipped_in_a_row} non-finite steps in a row, none of them applied or saved. "
                f"Step {progress.step} had {what}. {self._advice}"
            )

    def _evaluate(self) -> bool:
        """Returns whether this is the best so far."""
        progress = self.progress
        metrics = self.evaluation.run(progress.step)
        self._log(metrics)
        value, sign = metrics.get(self.best_metric, math.nan), -1 if self.config.output.seeks_largest else 1
        progress.evaluations_since_best += 1
        if math.isfinite(value) and (progress.best_metric is None or sign * value < sign * progress.best_metric):
            progress.best_metric, progress.best_step, progress.evaluations_since_best = value, progress.step, 0
        return progress.best_step == progress.step

    def _confirm_sound(self) -> None:
        """An update can wreck the model and leave every weight finite. Saved, it could push out the last sound one."""
        if self._last_applied is None:
            return
        batches = self._last_applied.batches[:1]
        if not math.isfinite(self.guard.passes.measure("checking the model", self.progress.step, batches)[0]):
            raise NonFiniteError(
                f"At step {self.progress.step} the model has no finite loss even on rows that it had one for "
                f"({name_rows(batches[0].rows)}), so it was not saved. Lower learning_rate."
            )
