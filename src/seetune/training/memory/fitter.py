"""Fitting a run into memory: which rows are too long for it, and which of the planner's plans passes a rehearsal."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from seetune.config.schema import USUAL_ROW_TOKENS, HardwareSettings, RunConfig
from seetune.core.device import allocated_bytes, peak_during, usable_bytes
from seetune.core.errors import ResourceError
from seetune.core.events import DataCounted, Note, Reporter, Working, name_rows
from seetune.core.example import Example
from seetune.core.findings import Problem, describe, gigabytes
from seetune.data.augmenter import Augmenter
from seetune.data.bad_rows import require_rows
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.training.memory.footprint import Footprint
from seetune.training.memory.planner import GB, MemoryPlan, Planner, Workload
from seetune.training.memory.prompts import Prompts

BEYOND_MEMORY = "beyond_memory"
ESTIMATE_ERROR = 1.1
"""An estimate that is above the budget by less than this still gets its rehearsal."""
UNTRACED = "This model cannot run without weights, so its activations are left out of the memory figures."


def workload_of(plan: Plan, corpus: Corpus, family: Family) -> Workload:
    augmenter = Augmenter(corpus, family)

    def heaviest(pack_tokens: int) -> list[list[Example]]:
        measures = corpus.lengths, corpus.patches, corpus.column("targets")
        packs = {tuple(plan.heaviest_pack(one, pack_tokens)) for one in measures if one[plan.epoch_ids].any()}
        return [[augmenter.longest(one, corpus.example(one)) for one in pack] for pack in packs]

    ids, stage = plan.epoch_ids, corpus.config.stage
    answered = Workload(int(corpus.lengths[ids].max()), plan.most_tokens_per_rank(), heaviest)
    if not stage.completion_tokens:
        return answered
    columns = (corpus.column(name)[ids] for name in ("answer_start", "patches", "first_media"))
    prompts = Prompts(corpus.config, family, lambda one: augmenter.longest(one, corpus.example(one)), ids, *columns)
    return Workload.sampled(prompts, None if stage.row_kind == "prompt" else answered)


def beside_the_model(planner: Planner) -> str:
    """Returns sentences on what only some stages need, and how to save it. Each has a space before it."""
    text, stage = "", planner.config.stage
    if planner.others:
        role = stage.reference_role
        text += (
            f" The weights include {gigabytes(planner.fixed.other_models)} for {role.name}, which is whole on every "
            f"rank, at any zero_stage. {role.bits}: 4 makes it smaller."
        )
    if stage.completion_tokens:
        text += f" Completions are planned at max_completion_length: {stage.completion_tokens}, so lowering that helps."
    return text


def budget_of(hardware: HardwareSettings, ranks: Ranks) -> float:
    given = hardware.memory_budget
    return given * GB if given else min(ranks.gather(usable_bytes(ranks.device)))


def _advice_without_trace(planner: Planner) -> str:
    keys = ("pack_tokens", "recompute_layers") if planner.family.decoder.packs else ("recompute_layers",)
    unset = " and ".join(key for key in keys if getattr(planner.config.hardware, key) is None)
    return f" The plan is therefore a lean one. With memory to spare, set {unset} to train faster." if unset else ""


class MemoryFitter:
    """The choice of a run's memory plan. Every decision here rests on values that all ranks share."""

    def __init__(self, planner: Planner, budget: float, ranks: Ranks, report: Reporter) -> None:
        """Raises `ResourceError`, before any weight is loaded, if the given budget is far too small."""
        self.planner, self.budget, self._ranks, self._report = planner, budget, ranks, report
        self._is_given = planner.config.hardware.memory_budget is not None
        roomy = None if self._is_given else planner.plainly_within(budget)
        self.choice = roomy or planner.fastest_within(budget)
        if not roomy and not planner.traceable:
            report(Note(UNTRACED + _advice_without_trace(planner), warning=True))
        if self._is_given and self.choice.needs.total > ESTIMATE_ERROR * self.budget:
            raise self._nothing_fits(self.choice.needs.total)

    def settle(self, rehearse: Callable[[MemoryPlan], None], clear_gradients: Callable[[], None]) -> MemoryPlan:
        """Rehearses ever leaner plans until one fits, and returns that. The model is left on it."""
        while True:
            try:
                peak = max(self._ranks.gather(self._measure(lambda: rehearse(self.choice))))
            except ResourceError as error:
                needs = self._traced_needs()
                peak = math.inf
                target = needs.total - needs.planned / 2
                leaner = self._leaner(target)
                if leaner is None:
                    if further := beside_the_model(self.planner):
                        raise ResourceError(f"{error}{further}") from None
                    raise
                if self._ranks.count > 1:  # the others are inside a collective, so only a new start can reach them
                    if leaner.needs.total > target:  # the new start would leave out rows to meet such a budget
                        target = min(ESTIMATE_ERROR * leaner.needs.total, (leaner.needs.total + needs.total) / 2)
                    again = f"{error} A leaner plan is left to try, with memory_budget: {target / GB:.4g}."
                    asking = ResourceError(again)
                    asking.retry_with = {"memory_budget": target / GB}
                    raise asking from None
                clear_gradients()
            else:
                if peak <= self.budget:
                    return self.choice
                needs = self._traced_needs()
                target = needs.total - max(peak - self.budget, needs.planned / 10)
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
        new, old = ((one.needs.total, one.needs.activations + one.needs.sampling) for one in (plan, self.choice))
        return plan if new < old else None

    def _measure(self, work: Callable[[], None]) -> float:
        """Runs the work and returns the device's peak bytes, or 0 where they cannot be known."""
        device, sharding, fixed = self._ranks.device, self.planner.sharding, self.planner.fixed
        if (held := allocated_bytes(device)) is not None:
            return held + peak_during(work, device)
        # A host has no count of the tensors that exist already, so that part is known only for whole replicas.
        if self._is_given and sharding.engine == "torch" and sharding.stage < 2:
            return fixed.lasting + peak_during(work, device)
        work()
        return 0

    def _nothing_fits(self, needed: float) -> ResourceError:
        packs = self.planner.workload.heaviest(self.choice.pack_tokens)
        rows = name_rows(example.origin for pack in packs for example in pack)
        return ResourceError(
            f"memory_budget: {self.budget / GB:.3g} GB is too little. Even the leanest plan needs {needed / GB:.3g} GB "
            f"per device, {self.planner.fixed.total / GB:.3g} of them for weights, gradients and optimizer, and the "
            f"rest for {rows}. Raise it, lower image_max_pixels, or set a lower cutoff_len. `seetune estimate` lists "
            f"the settings that fit.{beside_the_model(self.planner)}"
        )


@dataclass(frozen=True)
class RowLimits:
    """The search for the longest row that fits a budget. A limit is that row's tokens, or None if all fit."""

    corpus: Corpus
    config: RunConfig
    budget: float
    report: Reporter

    def for_training(self, planner: Planner, sizes: Sizes) -> int | None:
        """Returns the limit. It is None also if too few rows would be left, since then the settings do not fit."""
        settings, ids = self.config.rows, self.corpus.train
        if settings.cutoff_len or settings.on_overlong == "stop":
            return None
        if not self.config.stage.has_answers:  # a lower cutoff_len splits texts further, and loses nothing
            return None
        if planner.plainly_within(self.budget) or planner.fastest_within(self.budget).needs.total <= self.budget:
            return None
        lengths = self.corpus.lengths[ids]
        # No row is lost for the sake of a faster plan.
        free = self.config.with_changes(pack_tokens=None, recompute_layers=None, dataloader_drop_last=False)

        @cache
        def needs(limit: int) -> int:
            self.report(Working("looking for the longest row that fits the memory", slow=True))
            plan = Plan(ids[lengths <= limit], sizes, free, planner.ranks)
            return (
                replace(planner, config=free, workload=workload_of(plan, self.corpus, planner.family))
                .leanest()
                .needs.total
            )

        shortest_limit = np.quantile(lengths, 1 - self.config.data.max_bad_share, method="inverted_cdf")
        limits = np.unique(lengths[lengths >= shortest_limit]).tolist()
        if needs(limits[-1]) <= self.budget:
            return None
        # The longest row that is left must pass the rehearsal, so there is room for the estimate's error if possible.
        return _largest(limits, needs, self.budget / ESTIMATE_ERROR) or _largest(limits, needs, self.budget)

    def for_evaluation(self, planner: Planner, ids: np.ndarray, chunk_logits: int, known_to_fit: int = 0) -> int | None:
        """Returns the limit for those rows. It is None also if the model leaves no room for any row."""
        lengths = self.corpus.lengths[ids]
        if self.config.hardware.memory_budget is None:  # usual rows come in whole batches, so one is not worth a trace
            known_to_fit = max(known_to_fit, USUAL_ROW_TOKENS)
        if lengths.max(initial=0) <= known_to_fit or planner.fixed.total >= self.budget:
            return None

        def planner_for(limit: int) -> Planner:
            return replace(planner, workload=single_rows(self.corpus, ids[lengths <= limit]))

        @cache
        def needs(limit: int) -> int:
            self.report(Working("planning the memory of the evaluation rows", slow=True))
            return planner_for(limit).without_gradients(chunk_logits)

        limits = np.unique(lengths[lengths > known_to_fit]).tolist()
        if planner_for(limits[-1]).plainly_within(self.budget) or needs(limits[-1]) <= self.budget:
            return None
        return _largest(limits, needs, self.budget) or known_to_fit

    def apply(self, limit: int | None, ids: np.ndarray, ranks: Ranks) -> int | None:
        """Leaves out those of the rows that are above any rank's limit, and returns the limit for a resume.

        That is just below the shortest row that was left out, since nothing is known of other rows in between.
        """
        corpus = self.corpus
        limit = lowest(*ranks.gather(limit))
        if limit is None:
            return None
        beyond = np.unique(ids[corpus.lengths[ids] > limit])
        if not len(beyond):
            return limit
        problems = {}
        for example_id in beyond.tolist():
            origin = corpus.origin(example_id)
            message = f"the row has {corpus.lengths[example_id]:,} tokens, which the run's memory does not hold"
            problems[example_id] = Problem(origin.file, origin.row, "warning", BEYOND_MEMORY, message)
        corpus.add_problems(problems.values())
        corpus.discard(dict.fromkeys(problems, BEYOND_MEMORY))
        fix = f"Lower image_max_pixels, or allow more than {gigabytes(self.budget)} per device with memory_budget."
        self.report(Note(f"Leaving out long rows. {fix}\n{describe(problems.values())}", warning=True))
        self.report(DataCounted(corpus.accounts))
        require_rows(corpus)
        return int(corpus.lengths[beyond].min()) - 1


def lowest(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def single_rows(corpus: Corpus, ids: np.ndarray) -> Workload:
    """Returns the workload in which each row is a pack of its own."""
    measures = corpus.lengths, corpus.patches, corpus.column("targets")
    heaviest = {int(ids[measure[ids].argmax()]) for measure in measures}
    longest = int(corpus.lengths[ids].max())
    return Workload(longest, longest, lambda _: [[corpus.example(example_id)] for example_id in heaviest])


def _largest(limits: list[int], needs: Callable[[int], int], budget: float) -> int | None:
    """Returns the last of the rising limits that fits. The first is tried first, since often none does."""
    if needs(limits[0]) > budget:
        return None
    return limits[bisect_left(limits, True, lo=1, key=lambda limit: needs(limit) > budget) - 1]
