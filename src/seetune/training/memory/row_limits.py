"""Which rows are beyond the memory. They are left out, and the same ones on every rank."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from seetune.config.schema import USUAL_ROW_TOKENS, RunConfig
from seetune.core.events import DataCounted, Note, Reporter, Working
from seetune.core.findings import Problem, describe, gigabytes
from seetune.data.bad_rows import require_rows
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.training.memory.fitter import ESTIMATE_ERROR, workload_of
from seetune.training.memory.planner import Planner, Workload

BEYOND_MEMORY = "beyond_memory"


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
        if settings.cutoff_len or settings.on_overlong == "stop" or planner.fits(self.budget):
            return None
        lengths = self.corpus.lengths[ids]
        # No row is lost for the sake of a faster plan.
        free = self.config.with_changes(pack_tokens=None, recompute_layers=None, dataloader_drop_last=False)

        @cache
        def needs(limit: int) -> int:
            self.report(Working("looking for the longest row that fits the memory", slow=True))
            plan = Plan(ids[lengths <= limit], sizes, free, planner.ranks)
            return replace(planner, config=free, workload=workload_of(plan, self.corpus)).leanest().needs.total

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
        for sample_id in beyond.tolist():
            origin = corpus.origin(sample_id)
            message = f"the row has {corpus.lengths[sample_id]:,} tokens, which the run's memory does not hold"
            problems[sample_id] = Problem(origin.file, origin.row, "warning", BEYOND_MEMORY, message)
        corpus.leave_out(problems)
        fix = f"Lower image_max_pixels, or allow more than {gigabytes(self.budget)} per device with memory_budget."
        self.report(Note(f"Leaving out long rows. {fix}\n{describe(problems.values())}", warning=True))
        self.report(DataCounted(corpus.accounts))
        require_rows(corpus, self.config)
        return int(corpus.lengths[beyond].min()) - 1


def lowest(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def single_rows(corpus: Corpus, ids: np.ndarray) -> Workload:
    """Returns the workload in which each row is a pack of its own."""
    measures = corpus.lengths, corpus.patches, corpus.column("targets")
    heaviest = {int(ids[measure[ids].argmax()]) for measure in measures}
    longest = int(corpus.lengths[ids].max())
    return Workload(longest, longest, lambda _: [[corpus.example(sample_id)] for sample_id in heaviest])


def _largest(limits: list[int], needs: Callable[[int], int], budget: float) -> int | None:
    """Returns the last of the rising limits that fits. The first is tried first, since often none does."""
    if needs(limits[0]) > budget:
        return None
    return limits[bisect_left(limits, True, lo=1, key=lambda limit: needs(limit) > budget) - 1]
