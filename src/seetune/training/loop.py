"""The loop that carries out the plan. It is the same for every family, engine and number of ranks."""

import copy
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from seetune.core.errors import NonFiniteError, SeetuneError, error_for
from seetune.core.events import Note, StepDone, name_rows
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.inference.evaluation import measure
from seetune.model.precision import half_precision_advice
from seetune.training.checkpoints.save import Saver
from seetune.training.history import History
from seetune.training.progress import Progress
from seetune.training.schedule import Course, Intervals
from seetune.training.signals import StopRequest
from seetune.training.step import FiniteStep, Outcome

ADVICE = "Lower learning_rate, and look at those rows with `seetune show`."


class Loop:
    def __init__(
        self, course: Course, feed: StepLoader, guard: FiniteStep, history: History, saver: Saver, pack_tokens: int
    ) -> None:
        self._pack_tokens = pack_tokens
        self.plan, self.rate_factor = course.plan, course.rate_factor
        self.feed, self.guard, self.history, self.saver = feed, guard, history, saver
        self.config, self.progress, self.report = guard.config, guard.progress, feed.report
        self.calendar = Intervals(self.config, self.plan.steps_per_epoch, self.plan.total_steps)
        self._alarming = guard.passes.stage.alarming_loss(guard.model.stock.config.get_text_config().vocab_size)
        self._last_uses = self.plan.last_uses()
        self._advice = ADVICE + half_precision_advice(guard.model.compute_dtype)
        self._loss_was_high = False
        self._last_applied: StepBatches | None = None
        self._before_skips: Progress | None = None
        """While steps are being skipped: the run as it was after the last one that was applied."""
        self._worth_saving = True

    def run(self, stop: StopRequest) -> None:
        try:
            self._train(stop)
        except Exception as error:
            if self._worth_saving and not self.guard.updating:
                self.saver.rescue(error, replicated=self.config.hardware.zero_stage == 0)
            raise

    def _train(self, stop: StopRequest) -> None:
        plan, progress, history = self.plan, self.progress, self.history
        if progress.step == 0 and self.config.output.eval_on_start:
            history.evaluate(0)
        if progress.step and self.calendar.evaluates(progress.step) and not history.evaluation_at(progress.step):
            history.compete(progress.step, history.evaluate(progress.step))  # the run ended before it could
        if history.out_of_patience or (progress.stopped_early and not self.config.output.force_resume):
            self.report(Note(f"The run stopped early at step {progress.step}, so no further step is trained."))
            return
        progress.stopped_early = False
        steps = range(progress.step + 1, plan.total_steps + 1)
        started = time.monotonic() - progress.seconds
        shares = self.feed.load_steps((plan.layout(step, self._pack_tokens), self._use(step)) for step in steps)
        for step, share in zip(steps, shares, strict=True):
            # There is no divisor if every row of the step has failed to decode.
            outcome = self.guard.step(step, share, self.rate_factor(step)) if share.divisor else None
            if outcome and not outcome.finite and self._before_skips is None:
                self._before_skips = copy.deepcopy(progress)
            progress.step, progress.seconds = step, time.monotonic() - started
            if outcome:
                self._record(share, outcome)
            self.guard.updating = False
            if not self._goes_on(stop):
                return

    def _use(self, step: int) -> CachePolicy:
        return CachePolicy(step, "training", lambda sample_id: self._last_uses[sample_id] > step)

    def _goes_on(self, stop: StopRequest) -> bool:
        """What happens between two steps: evaluation, saving, and the ways to stop."""
        output, progress, step = self.config.output, self.progress, self.progress.step
        new_best = self.calendar.evaluates(step) and self.history.compete(step, self.history.evaluate(step))
        progress.stopped_early = self.history.out_of_patience and step < self.plan.total_steps
        last = progress.stopped_early or step == self.plan.total_steps
        if last and progress.updates == 0:
            raise NonFiniteError(f"No step was finite, so nothing was trained or saved. {self._advice}")
        stopped_by = max(self.feed.ranks.gather(stop.signal_number))
        due = self.calendar.saves(step) or (last and output.save_strategy != "no")
        saves = stopped_by or due or (new_best and output.load_best_model_at_end)
        if saves or last:
            self._confirm_sound()
        if saves:
            with self._not_tried_again():
                self.saver.checkpoint(resumable=bool(stopped_by) or not output.save_only_model)
        if stopped_by:
            folder = self.saver.checkpoint_folder(step)
            raise stopped(
                stopped_by, f"after step {step}. To go on, add resume_from_checkpoint={folder} to the same command"
            )
        if progress.stopped_early:
            self.report(Note(f"Stopping early: no new best since step {progress.best_step}."))
        return not last

    @contextmanager
    def _not_tried_again(self) -> Iterator[None]:
        """A save that has failed would only fail again."""
        self._worth_saving = False
        yield
        self._worth_saving = True

    def _record(self, share: StepBatches, outcome: Outcome) -> None:
        progress, step = self.progress, self.progress.step
        progress.rows += sum(map(len, share.rows))
        progress.tokens += share.tokens
        self.report(StepDone(step, outcome.loss, share.tokens))
        rate = self.config.optimizer.learning_rate * self.rate_factor(step)
        values = {"loss": outcome.loss, "grad_norm": outcome.grad_norm, "learning_rate": rate}
        if not outcome.finite:
            self._skip(outcome, values)
            return
        self._last_applied, self._before_skips = share, None
        progress.updates += 1
        progress.skipped_in_a_row = 0
        progress.loss_sum += outcome.loss
        progress.unlogged.append(outcome.loss)
        progress.unlogged_measures.append(outcome.measures)
        if self.calendar.logs(step):
            values |= {f"grad_norm_{part}": norm for part, norm in outcome.part_norms.items()}
            values |= {name: fmean(one[name] for one in progress.unlogged_measures) for name in outcome.measures}
            self.history.log(values | {"loss": sum(progress.unlogged) / len(progress.unlogged)})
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
        self.history.log(values | {"skipped": True, "rows": rows})
        what = f"loss {outcome.loss:.4g}, gradient norm {outcome.grad_norm:.4g} ({outcome.name_suspects()})"
        self.report(Note(f"Step {progress.step} is not finite and was skipped: {what}", warning=True))
        if progress.skipped_in_a_row >= self.config.schedule.max_nonfinite_steps:
            error = NonFiniteError(
                f"Stopped after {progress.skipped_in_a_row} non-finite steps in a row, none of them applied or saved. "
                f"Step {progress.step} had {what}. {self._advice}"
            )
            # The checkpoint that follows is of the last step that was applied, so that a resume tries these again.
            vars(progress).update(vars(self._before_skips))
            self._worth_saving = self._is_sound()
            raise error

    def _is_sound(self) -> bool:
        """An update can wreck the model and leave every weight finite. Saved, it could push out the last sound one."""
        if self._last_applied is None:
            return True
        batches = self._last_applied.batches[:1]
        passes = self.guard.passes
        loss, _ = measure(passes.runner, passes.stage.batch_loss, batches, "checking the model", self.progress.step)
        return math.isfinite(loss)

    def _confirm_sound(self) -> None:
        if self._last_applied and not self._is_sound():
            self._worth_saving = False
            raise NonFiniteError(
                f"At step {self.progress.step} the model has no finite loss even on rows that it had one for "
                f"({name_rows(self._last_applied.batches[0].rows)}), so it was not saved. Lower learning_rate."
            )


def stopped(signal_number: int, when: str) -> SeetuneError:
    return error_for(128 + signal_number, f"Stopped by {signal.Signals(signal_number).name} {when}.")
