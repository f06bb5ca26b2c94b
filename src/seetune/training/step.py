"""One optimizer step: forward, backward and update. It is never applied if anything in it is not finite."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seetune.core.batch import Batch, Prediction
from seetune.core.conversation import Origin
from seetune.core.errors import NonFiniteError
from seetune.core.events import Note, Working, name_rows
from seetune.core.parts import Part
from seetune.data.batching.step_loader import StepBatches
from seetune.inference.evaluation import Totals, means, totals_of
from seetune.inference.runner import Runner
from seetune.model.attention import SAFE
from seetune.training.engines.base import Engine
from seetune.training.progress import Progress
from seetune.training.stages.base import Stage
from seetune.training.step_source import StepSource, StepWork

STEPS_BEFORE_LARGER_SCALE = 2000
Suspects = Mapping[int, Sequence[Origin]]


@dataclass(frozen=True)
class Passes:
    """The forward and backward passes of an engine. `runner` runs the same weights without gradients."""

    engine: Engine
    stage: Stage
    runner: Runner

    def accumulate(
        self, phase: str, step: int | None, batches: Sequence[Batch], divisor: float, loss_scale: float
    ) -> tuple[float, list[Origin], Totals]:
        """Runs this rank's batches forward and backward.

        Returns its part of the step's loss, its rows whose own loss is not finite, and its measures.
        """
        losses = []
        seen: list[tuple[tuple[Origin, ...], Tensor, Tensor]] = []
        measures: list[dict[str, Tensor]] = []
        for number, host_batch in enumerate(batches, start=1):
            with self.runner.on_device(host_batch, phase, step) as batch:

                def loss(prediction: Prediction, batch: Batch = batch, host_batch: Batch = host_batch) -> Tensor:
                    seen.append((host_batch.rows, host_batch.target_rows, prediction.log_probs.detach()))
                    summed, own_measures = self.stage.batch_loss(prediction, batch)
                    measures.append(own_measures)
                    return (summed + prediction.penalty * self.stage.weight(host_batch)) / divisor

                losses.append(self.engine.accumulate(batch, loss, loss_scale, last=number == len(batches)))
        total = float(torch.stack(losses).sum())
        if math.isfinite(total):
            return total, [], totals_of(measures)
        not_finite = []
        for rows, target_rows, log_probs in seen:
            not_finite += [rows[row] for row in target_rows[~log_probs.isfinite().cpu()].unique()]
        return total, not_finite, {}


@dataclass(frozen=True)
class Outcome:
    """The loss, gradient norms and measures of one step over all ranks. It was applied if it is `finite`."""

    loss: float
    grad_norm: float
    part_norms: dict[Part, float]
    measures: dict[str, float]
    suspects: Suspects
    """By rank: the rows whose own loss was not finite or, if there are none, all rows of the step."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    def name_suspects(self) -> str:
        return _named(self.suspects)


def _named(suspects: Suspects) -> str:
    return "; ".join(f"rank {rank}: {name_rows(rows)}" for rank, rows in suspects.items())


@dataclass
class FiniteStep:
    """An optimizer step that is tried again, at a lower loss scale or on the safe kernel, if it is not finite.

    Every decision here rests on values that all ranks share, so all ranks take the same path.
    """

    passes: Passes
    seed: int
    progress: Progress
    updating: bool = False
    """True from the moment that the weights may change until `mark_counted`. They cannot be saved then."""
    _applied: int = 0
    """The updates of the current step so far."""

    def works(self, source: StepSource, steps: range) -> Iterator[StepWork]:
        """Yields the stage's work for each step. After one that cannot be sampled, the stage starts anew."""
        while steps:
            for work in self._until_undrawn(source, steps):
                yield self._drawn_on_safe_kernel(source, steps[0], work) if work.undrawn else work
                steps = steps[1:]

    def step(self, step: int, work: StepWork, rate_factor: float) -> list[Outcome]:
        """Makes the step's updates in turn, up to the first that is not finite."""
        outcomes = [Outcome(math.nan, math.nan, {}, {}, work.undrawn)] if work.undrawn else []
        for batches in work.updates:
            outcomes.append(self._with_safe_kernel(step, batches, rate_factor))
            if not outcomes[-1].finite:
                break
            self._applied += 1
        self.passes.runner.store_features(step)  # the last attempt's, not those of a kernel that has failed
        return outcomes

    def mark_counted(self) -> None:
        """Notes that `progress` includes the last step, so that it fits the weights again."""
        self.updating, self._applied = False, 0

    def _until_undrawn(self, source: StepSource, steps: range) -> Iterator[StepWork]:
        try:
            yield from self.passes.stage.steps(source, steps)
            return
        except NonFiniteError as error:
            if not (undrawn := error.undrawn):
                raise
        yield StepWork([], 0, 0, undrawn=undrawn)  # only now is the error freed, with the tensors of its frames

    def _drawn_on_safe_kernel(self, source: StepSource, step: int, failed: StepWork) -> StepWork:
        """Samples the step again on the safe attention kernel, and keeps that if it helps."""
        model = self.passes.engine.model
        if (fast := model.kernel) == SAFE:
            return failed
        model.use_kernel(SAFE)
        (retried,) = self._until_undrawn(source, range(step, step + 1))
        if retried.undrawn:
            model.use_kernel(fast)
            return failed
        self._keep_safe_kernel(step, fast, failed.undrawn)
        return retried

    def _keep_safe_kernel(self, step: int, fast: str, suspects: Suspects) -> None:
        self.progress.safe_kernel = True
        text = f"Step {step} was not finite on the {fast} attention kernel, but is on the safe one, which stays on."
        self.passes.runner.report(Note(f"{text} ({_named(suspects)})", warning=True))

    def _with_safe_kernel(self, step: int, batches: StepBatches, rate_factor: float) -> Outcome:
        """If the step is not finite, tries the safe attention kernel, and keeps that if it helps."""
        model = self.passes.engine.model
        outcome = self._with_loss_scale(step, batches, rate_factor)
        fast = model.kernel
        if outcome.finite or fast == SAFE:
            return outcome
        model.use_kernel(SAFE)
        retried = self._with_loss_scale(step, batches, rate_factor)
        if not retried.finite:
            model.use_kernel(fast)
            return outcome
        self._keep_safe_kernel(step, fast, outcome.suspects)
        return retried

    def _with_loss_scale(self, step: int, batches: StepBatches, rate_factor: float) -> Outcome:
        """In float16, tries a step whose gradient overflows again at half the scale, so its rows are not lost."""
        if self.passes.engine.model.compute_dtype != torch.float16:
            return self._attempt(step, batches, rate_factor, loss_scale=1)
        progress = self.progress
        scale = progress.loss_scale
        outcome = self._attempt(step, batches, rate_factor, scale)
        while not outcome.finite and math.isfinite(outcome.loss) and scale > 1:
            scale /= 2
            outcome = self._attempt(step, batches, rate_factor, scale)
        if outcome.finite:
            progress.steps_at_scale = progress.steps_at_scale + 1 if scale == progress.loss_scale else 0
            progress.loss_scale = scale
            if progress.steps_at_scale == STEPS_BEFORE_LARGER_SCALE:
                progress.loss_scale = scale * 2
                progress.steps_at_scale = 0
        return outcome

    def _attempt(self, step: int, batches: StepBatches, rate_factor: float, loss_scale: float) -> Outcome:
        """Accumulates the gradient, adds up the ranks' losses, and updates the weights if both are finite."""
        passes, engine, ranks = self.passes, self.passes.engine, self.passes.engine.ranks
        # Dropout depends on these alone, so a retry or a resume draws the same and there is no state to save.
        seeds = np.random.SeedSequence([self.seed, step, ranks.rank]).generate_state(self._applied + 1)
        torch.manual_seed(int(seeds[-1]))
        own = passes.accumulate("training", step, batches.batches, batches.divisor, loss_scale)

        passes.runner.report(Working("updating the weights", step, batches.rows[ranks.rank]))
        losses, not_finite, totals = zip(*ranks.gather(own), strict=True)
        loss = sum(losses)
        self.updating = bool(self._applied) or math.isfinite(loss)
        grad_norm = engine.step(rate_factor, loss_scale, allowed=math.isfinite(loss))
        self.updating = bool(self._applied) or (math.isfinite(loss) and math.isfinite(grad_norm))

        by_rank = not_finite if any(not_finite) else batches.rows
        suspects = {rank: list(rows) for rank, rows in enumerate(by_rank) if rows}
        return Outcome(loss, grad_norm, engine.part_norms, means(totals), suspects)
