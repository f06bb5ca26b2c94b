"""One optimizer step: forward, backward and update. It is never applied if anything in it is not finite."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seetune.core.batch import Batch, Prediction
from seetune.core.conversation import Origin
from seetune.core.events import Note, Working, name_rows
from seetune.core.parts import Part
from seetune.data.batching.step_loader import StepBatches
from seetune.inference.evaluation import Totals, means, totals_of
from seetune.inference.runner import Runner
from seetune.model.attention import SAFE
from seetune.training.engines.base import Engine
from seetune.training.progress import Progress
from seetune.training.stages.base import Stage

STEPS_BEFORE_LARGER_SCALE = 2000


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
    suspects: dict[int, list[Origin]]
    """By rank: the rows whose own loss was not finite or, if there are none, all rows of the step."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    def name_suspects(self) -> str:
        return "; ".join(f"rank {rank}: {name_rows(rows)}" for rank, rows in self.suspects.items())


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

    def step(self, step: int, updates: Sequence[StepBatches], rate_factor: float) -> list[Outcome]:
        """Makes the step's updates in turn, up to the first that is not finite."""
        outcomes = []
        for batches in updates:
            outcomes.append(self._with_safe_kernel(step, batches, rate_factor))
            if not outcomes[-1].finite:
                break
            self._applied += 1
        self.passes.runner.store_features(step)  # the last attempt's, not those of a kernel that has failed
        return outcomes

    def mark_counted(self) -> None:
        """Notes that `progress` includes the last step, so that it fits the weights again."""
        self.updating, self._applied = False, 0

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
        self.progress.safe_kernel = True
        text = f"Step {step} was not finite on the {fast} attention kernel, but is on the safe one, which stays on."
        self.passes.runner.report(Note(f"{text} ({outcome.name_suspects()})", warning=True))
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
        measures = means({name: total for name, total in one.items() if total[1]} for one in totals)  # of this step
        return Outcome(loss, grad_norm, engine.part_norms, measures, suspects)
