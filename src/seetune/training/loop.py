"""The loop that carries out the plan. It is the same for every family, engine, stage and number of ranks."""

import copy
import math
import time
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from seetune.config.schema import RunConfig
from seetune.core.errors import NonFiniteError
from seetune.core.events import Note, StepDone, name_rows
from seetune.data.augmenter import Augmenter
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.plan import Plan
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.inference.evaluation import measure
from seetune.model.precision import half_precision_advice
from seetune.training.checkpoints.save import Saver
from seetune.training.history import History
from seetune.training.progress import Progress
from seetune.training.schedule import rate_schedule
from seetune.training.signals import StopRequest, stopped
from seetune.training.step import FiniteStep, Outcome

ADVICE = "Lower learning_rate, and look at those rows with `seetune show`."


@dataclass
class Loop:
    """The training loop: for each step it loads the batches, trains, logs, and then evaluates and saves if due."""

    config: RunConfig
    plan: Plan
    pack_tokens: int
    feed: StepLoader
    augmenter: Augmenter
    finite_step: FiniteStep
    history: History
    saver: Saver

    def __post_init__(self) -> None:
        config, passes = self.config, self.finite_step.passes
        self.progress = self.finite_step.progress
        self._report = self.feed.report
        self._rate_factor = rate_schedule(config.schedule, config.optimizer.learning_rate, self.plan.total_steps)
        self._comes_again = self.plan.comes_again(self.augmenter.recurring if config.data.augment else None)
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
        layouts = ((plan.layout(step, self.pack_tokens), self._cache_policy(step)) for step in steps)
        augmentations = (partial(self.augmenter.augmented, epoch=plan.epoch(step)) for step in steps)
        for step, batches in zip(steps, self.feed.load_steps(layouts, augmentations), strict=True):
            outcome = None
            if batches.divisor:  # it is 0 if every row of the step has failed to decode
                outcome = self.finite_step.step(step, batches, self._rate_factor(step))
            if outcome and not outcome.finite and self._before_skips is None:
                self._before_skips = copy.deepcopy(progress)
            progress.step = step
            progress.seconds = time.monotonic() - started
            if outcome:
                self._record(batches, outcome)
            self.finite_step.mark_counted()
            self._evaluate_and_save(stop)
            if progress.stopped_early:
                self._report(Note(f"Stopping early: no new best since step {progress.best_step}."))
                return

    def _cache_policy(self, step: int) -> CachePolicy:
        """Returns the policy that keeps an image's features if a later step has that image."""
        return CachePolicy(step, "training", partial(self._comes_again, step))

    def _record(self, batches: StepBatches, outcome: Outcome) -> None:
        progress, step = self.progress, self.progress.step
        progress.rows += sum(map(len, batches.rows))
        progress.tokens += batches.tokens
        self._report(StepDone(step, outcome.loss, batches.tokens))
        rate = self.config.optimizer.learning_rate * self._rate_factor(step)
        values = {"loss": outcome.loss, "grad_norm": outcome.grad_norm, "learning_rate": rate}
        if not outcome.finite:
            self._record_skipped(outcome, values)
            return
        self._last_applied = batches
        self._before_skips = None
        progress.updates += 1
        progress.skipped_in_a_row = 0
        progress.loss_sum += outcome.loss
        progress.unlogged.append(outcome.loss)
        progress.unlogged_measures.append(outcome.measures)
        if self.history.intervals.logs(step):
            values |= {f"grad_norm_{part}": norm for part, norm in outcome.part_norms.items()}
            values |= {name: fmean(one[name] for one in progress.unlogged_measures) for name in outcome.measures}
            self.history.log(values | {"loss": sum(progress.unlogged) / len(progress.unlogged)})
            progress.unlogged, progress.unlogged_measures = [], []
        is_high = outcome.loss > self._alarming_loss
        if is_high and not self._loss_was_high:
            text = f"Step {step} has a loss of {outcome.loss:.4g}, far worse than guessing."
            self._report(Note(f"{text} The weights may be diverging. ({outcome.name_suspects()})", warning=True))
        self._loss_was_high = is_high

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

    def _evaluate_and_save(self, stop: StopRequest) -> None:
        """Does what is due after a step. It sets `progress.stopped_early`, and raises if a signal asks to stop."""
        settings, progress, history, step = self.config.output, self.progress, self.history, self.progress.step
        new_best = False
        if self.history.intervals.evaluates(step):
            new_best = history.compete(step, history.evaluate(step))
        progress.stopped_early = history.out_of_patience and step < self.plan.total_steps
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
