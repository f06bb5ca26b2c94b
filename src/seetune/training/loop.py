"""The loop that carries out the plan. It is the same for every family, engine, stage and number of ranks."""

import copy
import math
import time
from dataclasses import dataclass
from statistics import fmean

from seetune.config.schema import RunConfig
from seetune.core.errors import ConfigError, NonFiniteError
from seetune.core.events import Note, StepDone, name_rows
from seetune.data.batching.step_loader import StepBatches
from seetune.inference.evaluation import means, measure
from seetune.model.precision import half_precision_advice
from seetune.training.checkpoints.save import Saver
from seetune.training.history import History
from seetune.training.progress import Progress
from seetune.training.schedule import rate_schedule
from seetune.training.signals import StopRequest, stopped
from seetune.training.step import FiniteStep, Outcome
from seetune.training.step_source import StepSource, StepWork

ADVICE = "Lower learning_rate, and look at those rows with `seetune show`."


def _over_steps(measures: list[dict[str, float]]) -> dict[str, float]:
    """Joins the measures of several steps or updates. One that some of them lack is that of the others."""
    return means({name: (value, 1) for name, value in one.items()} for one in measures)


@dataclass
class Loop:
    """The training loop: for each step it loads the batches, trains, logs, and then evaluates and saves if due."""

    config: RunConfig
    source: StepSource
    finite_step: FiniteStep
    history: History
    saver: Saver

    def __post_init__(self) -> None:
        config, passes = self.config, self.finite_step.passes
        self.progress = self.finite_step.progress
        self.plan, self.feed = self.source.plan, self.source.feed
        self._report = self.feed.report
        self._rate_factor = rate_schedule(config.schedule, config.optimizer.learning_rate, self.plan.total_steps)
        self._alarming_loss = passes.stage.alarming_loss(passes.engine.model.stock.config.get_text_config().vocab_size)
        self._advice = ADVICE + half_precision_advice(passes.engine.model.compute_dtype)
        self._loss_was_high = False
        self._last_applied: StepBatches | None = None
        self._before_skips: Progress | None = None
        """While steps are being skipped: the run as it was after the last one that was applied."""
        self._worth_saving = True

    def run(self, stop: StopRequest) -> None:
        """Trains the steps that are left. If an error ends the run, the last sound step is saved first."""
        try:
            self._evaluate_before_training()
            self._train(stop)
        except Exception as error:
            if self._worth_saving and not self.finite_step.updating:
                self.saver.rescue(error, replicated=self.config.hardware.zero_stage == 0)
            raise

    def _evaluate_before_training(self) -> None:
        history, step = self.history, self.progress.step
        if step == 0:
            if self.config.output.eval_on_start:
                history.evaluate(0)
        elif history.intervals.evaluates(step) and not history.evaluation_at(step):
            history.compete(step, history.evaluate(step))  # the run ended before it could

    def _train(self, stop: StopRequest) -> None:
        plan, progress = self.plan, self.progress
        if self.history.out_of_patience or (progress.stopped_early and not self.config.output.force_resume):
            self._report(Note(f"The run stopped early at step {progress.step}, so no further step is trained."))
            return
        progress.stopped_early = False
        started = time.monotonic() - progress.seconds
        steps = range(progress.step + 1, plan.total_steps + 1)
        for step, work in zip(steps, self.finite_step.works(self.source, steps), strict=True):
            before = time.monotonic()
            outcomes = self.finite_step.step(step, work, self._rate_factor(step))
            if work.timed_as:
                work.measures[work.timed_as] = work.measures.get(work.timed_as, 0) + time.monotonic() - before
            if outcomes and not outcomes[0].finite and self._before_skips is None:
                self._before_skips = copy.deepcopy(progress)
            progress.step = step
            progress.seconds = time.monotonic() - started
            if outcomes or work.without_signal:  # there is neither if every row of the step has failed to decode
                self._record(work, outcomes)
            self.finite_step.mark_counted()
            self._evaluate_and_save(stop, work)
            if progress.stopped_early:
                if self.history.out_of_patience:
                    self._report(Note(f"Stopping early: no new best since step {progress.best_step}."))
                return

    def _record(self, work: StepWork, outcomes: list[Outcome]) -> None:
        progress, step = self.progress, self.progress.step
        applied = [one for one in outcomes if one.finite]
        idle = Outcome(0.0, 0.0, dict.fromkeys(self.finite_step.passes.engine.part_norms, 0.0), {}, {})
        outcome = applied[-1] if applied else next(iter(outcomes), idle)
        loss = fmean(one.loss for one in applied or [outcome])
        measures = work.measures | _over_steps([one.measures for one in applied])
        progress.rows += work.rows
        progress.tokens += work.tokens
        progress.steps_without_signal += bool(work.without_signal)
        progress.without_signal_in_a_row = progress.without_signal_in_a_row + 1 if work.without_signal else 0
        self._report(StepDone(step, loss, work.tokens, measures))
        rate = self.config.optimizer.learning_rate * self._rate_factor(step)
        values = {"loss": loss, "grad_norm": outcome.grad_norm, "learning_rate": rate}
        if not outcome.finite:
            self._record_skipped(outcome, values)
            return
        self._count_updates(work, applied, outcomes[len(applied) :])
        progress.loss_sum += loss
        progress.unlogged.append(loss)
        progress.unlogged_measures.append(measures)
        if self.history.intervals.logs(step):
            values |= {f"grad_norm_{part}": norm for part, norm in outcome.part_norms.items()}
            logged = _over_steps(progress.unlogged_measures)
            values |= logged | self.finite_step.passes.stage.derived(logged)
            self.history.log(values | {"loss": sum(progress.unlogged) / len(progress.unlogged)})
            progress.unlogged, progress.unlogged_measures = [], []
        is_high = loss > self._alarming_loss
        if is_high and not self._loss_was_high:
            text = f"Step {step} has a loss of {loss:.4g}, far worse than guessing."
            self._report(Note(f"{text} The weights may be diverging. ({outcome.name_suspects()})", warning=True))
        self._loss_was_high = is_high

    def _count_updates(self, work: StepWork, applied: list[Outcome], skipped: list[Outcome]) -> None:
        progress = self.progress
        if not applied:
            progress.idle_steps += 1
            return
        self._last_applied = work.updates[0]
        self._before_skips = None
        progress.updates += len(applied)
        progress.further_updates += len(applied) - 1
        progress.skipped_in_a_row = 0
        for outcome in skipped:
            text = f"Update {len(applied) + 1} of step {progress.step} is not finite, so the step ends without it."
            self._report(Note(f"{text} ({outcome.name_suspects()})", warning=True))

    def _record_skipped(self, outcome: Outcome, values: dict[str, float]) -> None:
        """Logs a step that was not finite, and ends the run after `max_nonfinite_steps` of them in a row."""
        progress = self.progress
        progress.skipped_in_a_row += 1
        rows = [{"rank": rank, "file": o.file, "row": o.row} for rank, own in outcome.suspects.items() for o in own]
        self.history.log({**values, "skipped": True, "rows": rows})
        what = f"loss {outcome.loss:.4g}, gradient norm {outcome.grad_norm:.4g} ({outcome.name_suspects()})"
        self._report(Note(f"Step {progress.step} is not finite and was skipped: {what}", warning=True))
        if progress.skipped_in_a_row >= self.config.schedule.max_nonfinite_steps:
            error = NonFiniteError(
                f"Stopped after {progress.skipped_in_a_row} non-finite steps in a row, none of them applied or saved. "
                f"Step {progress.step} had {what}. {self._advice}"
            )
            # The checkpoint that follows is of the last step that was applied, so that a resume tries these again.
            vars(progress).update(vars(self._before_skips))
            self._worth_saving = self._is_sound()
            raise error

    def _gives_up(self, work: StepWork) -> bool:
        """Returns whether too many steps in a row had no signal. It raises if the run ends without ever having any."""
        progress, last = self.progress, self.progress.step == self.plan.total_steps
        gives_up = progress.without_signal_in_a_row >= self.finite_step.passes.stage.patience
        if (gives_up or last) and work.without_signal and progress.steps_without_signal >= progress.sound_steps:
            self._worth_saving = False
            error = ConfigError(f"No step had a signal, so nothing was learned or saved. {work.without_signal}")
            error.on_all_ranks = True
            raise error
        if gives_up and not last:
            text = f"Stopping early: the last {progress.without_signal_in_a_row} steps had no signal."
            self._report(Note(f"{text} {work.without_signal}", warning=True))
        return gives_up

    def _evaluate_and_save(self, stop: StopRequest, work: StepWork) -> None:
        """Does what is due after a step. It sets `progress.stopped_early`, and raises if a signal asks to stop."""
        settings, progress, history, step = self.config.output, self.progress, self.history, self.progress.step
        new_best = False
        if self.history.intervals.evaluates(step):
            new_best = history.compete(step, history.evaluate(step))
        progress.stopped_early = (self._gives_up(work) or history.out_of_patience) and step < self.plan.total_steps
        last = progress.stopped_early or step == self.plan.total_steps
        if last and progress.updates == 0:
            raise NonFiniteError(f"No step was finite, so nothing was trained or saved. {self._advice}")

        stopped_by = max(self.feed.ranks.gather(stop.signal_number))
        due = self.history.intervals.saves(step) or (last and settings.save_strategy != "no")
        saves = stopped_by or due or (new_best and settings.load_best_model_at_end)
        if saves or last:
            self._require_sound()
        if saves:
            self._worth_saving = False  # a save that has failed would only fail again
            self.saver.checkpoint(resumable=bool(stopped_by) or not settings.save_only_model)
            self._worth_saving = True
        if stopped_by:
            advice = f"To go on, add resume_from_checkpoint={self.saver.checkpoint_folder(step)} to the same command"
            raise stopped(stopped_by, f"after step {step}. {advice}")

    def _is_sound(self) -> bool:
        """Returns whether the model still has a finite loss on a batch that it had one for.

        An update can wreck the model and leave every weight finite. Saved, it could push out the last sound one.
        """
        if self._last_applied is None:
            return True
        batches = self._last_applied.batches[:1]
        passes = self.finite_step.passes
        loss, *_ = measure(passes.runner, passes.stage.batch_loss, batches, "checking the model", self.progress.step)
        return math.isfinite(loss)

    def _require_sound(self) -> None:
        if self._last_applied and not self._is_sound():
            self._worth_saving = False
            raise NonFiniteError(
                f"At step {self.progress.step} the model has no finite loss even on rows that it had one for "
                f"({name_rows(self._last_applied.batches[0].rows)}), so it was not saved. Lower learning_rate."
            )
