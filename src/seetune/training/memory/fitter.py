"""Fitting a run into memory: the planner's choice, tried in a rehearsal and made leaner if it must be."""

import math
from collections.abc import Callable

from seetune.config.schema import HardwareSettings
from seetune.core.device import allocated_bytes, peak_during, usable_bytes
from seetune.core.errors import ResourceError
from seetune.core.events import Note, Reporter
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.training.memory.footprint import Footprint
from seetune.training.memory.planner import GB, MemoryPlan, Planner, Workload

ESTIMATE_ERROR = 1.1
"""An estimate that is above the budget by less than this still gets its rehearsal."""


def workload_of(plan: Plan, corpus: Corpus) -> Workload:
    def heaviest(pack_tokens: int) -> list[list[int]]:
        measures = corpus.lengths, corpus.patches, corpus.column("targets")
        return [plan.heaviest_pack(measure, pack_tokens) for measure in measures if measure[plan.epoch_ids].any()]

    return Workload(
        longest=int(corpus.lengths[plan.epoch_ids].max()),
        per_rank=plan.most_tokens_per_rank(),
        heaviest=lambda tokens: [list(map(corpus.example, pack)) for pack in {*map(tuple, heaviest(tokens))}],
    )


def budget_of(hardware: HardwareSettings, ranks: Ranks) -> float:
    """Returns the bytes that a run may use on each device."""
    given = hardware.memory_budget
    return given * GB if given else min(ranks.gather(usable_bytes(ranks.device)))


class MemoryFitter:
    """The choice of a run's memory plan. Every decision here rests on values that all ranks share."""

    def __init__(self, planner: Planner, budget: float, ranks: Ranks, report: Reporter) -> None:
        """Raises `ResourceError`, before any weight is loaded, if the given budget is far too small."""
        self.planner, self.budget, self._ranks, self._report = planner, budget, ranks, report
        self._is_given = planner.config.hardware.memory_budget is not None
        self.choice = self._first_choice()
        if self._is_given and self.choice.needs.total > ESTIMATE_ERROR * self.budget:
            raise self._nothing_fits(self.choice.needs.total)

    def _first_choice(self) -> MemoryPlan:
        roomy = None if self._is_given else self.planner.plainly_within(self.budget)
        return roomy or self.planner.fastest_within(self.budget)

    def settle(self, rehearse: Callable[[MemoryPlan], None], clear_gradients: Callable[[], None]) -> MemoryPlan:
        """Rehearses ever leaner plans until one fits, and returns that. The model is left on it."""
        while True:
            try:
                peak = max(self._ranks.gather(self._measure(lambda: rehearse(self.choice))))
            except ResourceError as error:
                needs = self._traced_needs()
                peak = math.inf
                target = needs.total - needs.activations / 2
                leaner = self._leaner(target)
                if leaner is None:
                    raise
                if self._ranks.count > 1:  # the others are inside a collective, so only a new start can reach them
                    if leaner.needs.total > target:  # the new start would leave out rows to meet such a budget
                        target = min(ESTIMATE_ERROR * leaner.needs.total, (leaner.needs.total + needs.total) / 2)
                    raise _asking_for(error, target) from None
                clear_gradients()
            else:
                if peak <= self.budget:
                    return self.choice
                needs = self._traced_needs()
                target = needs.total - max(peak - self.budget, needs.activations / 10)
            leaner = self._leaner(target)
            if leaner is None:
                if self._is_given:
                    raise self._nothing_fits(peak)
                self._report(Note(f"Memory is tight: the leanest plan took {peak / GB:.3g} GB.", warning=True))
                return self.choice
            took = f"took {peak / GB:.3g} GB of {self.budget / GB:.3g}" if math.isfinite(peak) else "ran out of memory"
            self._report(Note(f"The rehearsal {took}, so it starts again on a leaner plan."))
            self.choice = leaner

    def _traced_needs(self) -> Footprint:
        if not self.choice.traced:
            self.choice = self.planner.fastest_within(self.budget)
        return self.choice.needs

    def _leaner(self, target: float) -> MemoryPlan | None:
        plan = self.planner.fastest_within(target)
        return plan if plan.needs.total < self.choice.needs.total else None

    def _measure(self, work: Callable[[], None]) -> float:
        """Runs the work and returns the device's peak bytes, or 0 where they cannot be known."""
        device, sharding, fixed = self._ranks.device, self.planner.sharding, self.planner.fixed
        if (held := allocated_bytes(device)) is not None:
            return held + peak_during(work, device)
        # A host has no count of the tensors that exist already, so that part is known only for whole replicas.
        if self._is_given and sharding.engine == "torch" and sharding.stage < 2:
            return fixed.weights + fixed.optimizer + peak_during(work, device)
        work()
        return 0

    def _nothing_fits(self, needed: float) -> ResourceError:
        return ResourceError(
            f"memory_budget: {self.budget / GB:.3g} GB is too little. Even the leanest plan needs {needed / GB:.3g} GB "
            f"per device, {self.planner.fixed.total / GB:.3g} of them for weights, gradients and optimizer, and the "
            f"rest for {self.planner.heaviest_rows(self.choice)}. Raise it, lower image_max_pixels, or set a lower "
            "cutoff_len. `seetune estimate` lists the settings that fit."
        )


def _asking_for(error: ResourceError, budget: float) -> ResourceError:
    asking = ResourceError(f"{error} A leaner plan is left to try, with memory_budget: {budget / GB:.4g}.")
    asking.retry_with = {"memory_budget": budget / GB}
    return asking
