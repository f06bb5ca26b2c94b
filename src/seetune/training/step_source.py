"""What a stage takes each step's rows from, and what it hands the loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain

import numpy as np

from seetune.core.conversation import Origin
from seetune.data.augmenter import Augmenter
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.loader import Alteration
from seetune.data.batching.plan import Plan
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.data.batching.step_media import StepMedia
from seetune.inference.runner import Runner
from seetune.training.memory.planner import MemoryPlan
from seetune.training.step_rows import PlacedRow, StepRows


@dataclass(frozen=True)
class StepWork:
    """One step as the loop carries it out. All but the batches are equal on all ranks."""

    updates: Sequence[StepBatches]
    """The batches of each update of the weights. There may be none."""
    rows: int
    tokens: int
    measures: dict[str, float] = field(default_factory=dict)
    """Those that are known before the first update."""
    without_signal: str = ""
    """If the step has nothing to learn from: why, and what to do if that goes on."""
    timed_as: str = ""
    """The measure that the seconds of its updates are added to, if they are logged."""
    undrawn: Mapping[int, Sequence[Origin]] = field(default_factory=dict)
    """By rank, the rows that had no token to sample. The step then counts as not finite."""

    @classmethod
    def of(cls, batches: StepBatches) -> "StepWork":
        """Returns one update, or none if every row has failed to decode."""
        return cls([batches] if batches.divisor else [], sum(map(len, batches.rows)), batches.tokens)


@dataclass(frozen=True)
class StepSource:
    """The planned rows of each step, whose media are decoded one step ahead, and the model that trains on them."""

    plan: Plan
    memory: MemoryPlan
    feed: StepLoader
    augmenter: Augmenter
    policy: Runner
    keeps_features: bool
    """Whether the parts that make a picture's features are frozen, so that training can use those of another pass."""
    remembered: dict[str, float]
    """The stage may keep a few numbers here for its measures. Checkpoints hold them."""

    def batches(self, steps: range) -> Iterator[StepBatches]:
        """Yields the batches that the plan has for each step."""
        layouts = ((self.plan.layout(step, self.memory.pack_tokens), self._cache_policy(step)) for step in steps)
        return self.feed.load_steps(layouts, self._augmentations(steps))

    def rows(self, steps: range, by_cost: bool = False) -> Iterator[StepRows]:
        """Yields this rank's rows of each step, for a stage that makes its examples from them.

        Unless `by_cost`, each rank gets an equal number, since what a row costs is not known before it is sampled.
        """
        feed, rank = self.feed, self.feed.ranks.rank

        def shares(step: int) -> list[list[int]]:
            if by_cost:
                return [list(chain(*packs)) for packs in self.plan.layout(step, self.memory.pack_tokens)]
            return [share.tolist() for share in np.array_split(self.plan.rows(step), feed.ranks.count)]

        layouts = (([[share] for share in shares(step)], self._cache_policy(step)) for step in steps)
        loading = feed.load_packs(layouts, self._augmentations(steps), ahead=0)
        for step, ((loaded,), _) in zip(steps, loading, strict=True):
            by_rank, sound = shares(step), set(loaded.outline.rows)
            planned = enumerate(zip(by_rank[rank], loaded.pending.examples, strict=True), sum(map(len, by_rank[:rank])))
            own = [PlacedRow(place, one, example) for place, (one, example) in planned if example.origin in sound]
            media = StepMedia(loaded, feed.loader, step)
            yield StepRows(step, own, media, feed, self.policy, self.memory, self.keeps_features)

    def _augmentations(self, steps: range) -> Iterator[Alteration]:
        return (partial(self.augmenter.augmented, epoch=self.plan.epoch(step)) for step in steps)

    @cached_property
    def _comes_again(self) -> Callable[[int, int], bool]:
        return self.plan.comes_again(self.augmenter.recurring if self.feed.corpus.config.data.augment else None)

    def _cache_policy(self, step: int) -> CachePolicy:
        """Returns the policy that keeps an image's features if a later step has that image."""
        return CachePolicy(step, "training", partial(self._comes_again, step))
