"""One optimizer step that is never applied if anything in it is not finite."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from seetune.config.schema import RunConfig
from seetune.core.conversation import Origin
from seetune.core.events import Note, Working, name_rows
from seetune.core.parts import Part
from seetune.data.batching.step_loader import StepBatches
from seetune.inference.evaluation import means
from seetune.model.attention import SAFE
from seetune.model.packed import PackedModel
from seetune.training.passes import Passes
from seetune.training.progress import Progress

STEPS_BEFORE_LARGER_SCALE = 2000


@dataclass(frozen=True)
class Outcome:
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
    """Every decision here rests on values that all ranks share, so all ranks take the same path."""

    passes: Passes
    model: PackedModel
    config: RunConfig
    progress: Progress
    updating: bool = False
    """From the moment that the weights may change until the loop has counted the step. They cannot be saved then."""

    def step(self, step: int, share: StepBatches, rate_factor: float) -> Outcome:
        outcome = self._with_safe_kernel(step, share, rate_factor)
        self.passes.runner.store_features(step)  # the last attempt's, not those of a kernel that has failed
        return outcome

    def _with_safe_kernel(self, step: int, share: StepBatches, rate_factor: float) -> Outcome:
        outcome = self._with_loss_scale(step, share, rate_factor)
        fast = self.model.kernel
        if outcome.finite or fast == SAFE:
            return outcome
        self.model.use_kernel(SAFE)
        retried = self._with_loss_scale(step, share, rate_factor)
        if not retried.finite:
            self.model.use_kernel(fast)
            return outcome
        self.progress.safe_kernel = True
        self.passes.runner.report(
            Note(
                f"Step {step} was not finite on the {fast} attention kernel, but is on the safe one, which stays on. "
                f"({outcome.name_suspects()})",
                warning=True,
            )
        )
        return retried

    def _with_loss_scale(self, step: int, share: StepBatches, rate_factor: float) -> Outcome:
        """In float16, a step whose gradient overflows is tried again at half the scale, so its rows are not lost."""
        if self.model.compute_dtype != torch.float16:
            return self._attempt(step, share, rate_factor, loss_scale=1)
        progress, scale = self.progress, self.progress.loss_scale
        outcome = self._attempt(step, share, rate_factor, scale)
        while not outcome.finite and math.isfinite(outcome.loss) and scale > 1:
            scale /= 2
            outcome = self._attempt(step, share, rate_factor, scale)
        if outcome.finite:
            progress.steps_at_scale = progress.steps_at_scale + 1 if scale == progress.loss_scale else 0
            progress.loss_scale = scale
            if progress.steps_at_scale == STEPS_BEFORE_LARGER_SCALE:
                progress.loss_scale, progress.steps_at_scale = scale * 2, 0
        return outcome

    def _attempt(self, step: int, share: StepBatches, rate_factor: float, loss_scale: float) -> Outcome:
        passes, ranks = self.passes, self.passes.runner.ranks
        # Dropout depends on these three alone, so a retry or a resume draws the same and there is no state to save.
        torch.manual_seed(
            int(np.random.SeedSequence([self.config.schedule.seed, step, ranks.rank]).generate_state(1)[0])
        )
        own = passes.accumulate("training", step, share.batches, share.divisor, loss_scale)
        passes.runner.report(Working("updating the weights", step, share.rows[ranks.rank]))
        results = ranks.gather(own)
        loss = sum(part for part, _, _ in results)
        self.updating = math.isfinite(loss)
        grad_norm = passes.engine.step(rate_factor, loss_scale, allowed=math.isfinite(loss))
        self.updating = self.updating and math.isfinite(grad_norm)
        culprits = {rank: rows for rank, (_, rows, _) in enumerate(results) if rows}
        suspects = culprits or {rank: list(rows) for rank, rows in enumerate(share.rows) if rows}
        return Outcome(loss, grad_norm, passes.engine.part_norms, means(totals for *_, totals in results), suspects)
