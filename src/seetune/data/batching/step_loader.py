"""Hands the loop its batches, once all ranks agree on what they really hold."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

from seetune.core.batch import Batch
from seetune.core.conversation import Origin
from seetune.core.errors import DataError
from seetune.core.events import Note, Reporter, Working
from seetune.core.findings import Problem, describe
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Layout, Pack
from seetune.data.batching.loader import PACKS_AHEAD, Alteration, LoadedPack, Loader
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks


@dataclass(frozen=True)
class StepBatches:
    """One rank's batches of a step, and that step's totals over all ranks."""

    batches: Sequence[Batch]
    divisor: float
    tokens: int
    rows: list[tuple[Origin, ...]]
    """By rank."""


@dataclass
class StepLoader:
    """The source of each step's batches on one rank. All ranks load the same steps in the same order."""

    corpus: Corpus
    loader: Loader
    weight: Callable[[Batch], float]
    """What a batch adds to the divisor of its step's loss."""
    ranks: Ranks
    report: Reporter
    broken_rows: list[str]
    """The rows whose media have failed to decode so far. Further ones are appended to this list."""
    completed: Callable[[Batch, LoadedPack], Batch] = field(default=lambda batch, _: batch)
    """Adds to a batch just before its pass. All ranks call it together, in the thread that runs the model."""
    waited: float = field(default=0.0, init=False)
    """The seconds that this rank has waited for its data so far."""

    def load_steps(
        self,
        layouts: Iterable[tuple[Layout, CachePolicy | None]],
        alterations: Iterable[Alteration | None] | None = None,
    ) -> Iterator[StepBatches]:
        """Yields the batches of each layout, and loads the next meanwhile. Without a policy, no features are cached.

        `alterations` has one for each layout. Without them, the examples are loaded as they are.
        """
        for loaded, totals in self.load_packs(layouts, alterations, PACKS_AHEAD):
            yield replace(totals, batches=self.lazily(loaded))

    def lazily(self, loaded: list[LoadedPack]) -> Sequence[Batch]:
        return _LazyBatches(loaded, self)

    def load_packs(
        self,
        layouts: Iterable[tuple[Layout, CachePolicy | None]],
        alterations: Iterable[Alteration | None] | None,
        ahead: int,
    ) -> Iterator[tuple[list[LoadedPack], StepBatches]]:
        """Yields each step's packs, of which `ahead` are expanded already, and its totals without any batches."""
        load_soon = partial(self.loader.load_soon, ahead=ahead)
        own = ((layout[self.ranks.rank], policy) for layout, policy in layouts)
        altered = zip(own, alterations or repeat(None), strict=False)
        queued = ((packs, policy, load_soon(packs, policy, alter)) for (packs, policy), alter in altered)
        current = next(queued, None)
        while current:
            following = next(queued, None)
            yield self._agreed(*current)
            current = following

    def _agreed(
        self, packs: list[Pack], policy: CachePolicy | None, loading: Future[list[LoadedPack]]
    ) -> tuple[list[LoadedPack], StepBatches]:
        step = policy.step if policy else None
        loaded: list[LoadedPack] = []

        def own_totals() -> tuple[float, int, tuple[Origin, ...], list[Problem]]:
            self.report(Working("decoding media", step, tuple(self.corpus.origin(i) for pack in packs for i in pack)))
            with self.waiting():
                loaded.extend(self.loader.complete(one, policy) for one in loading.result())
            outlines = [one.outline for one in loaded]
            rows = tuple(origin for batch in outlines for origin in batch.rows)
            self.report(Working("waiting for the other ranks' data", step, rows))
            failures = [failure for one in loaded for failure in one.failures]
            return sum(map(self.weight, outlines)), sum(batch.tokens for batch in outlines), rows, failures

        weights, tokens, rows, failures = zip(*self.ranks.together(own_totals), strict=True)
        self.handle_failures(list(chain.from_iterable(failures)))
        return loaded, StepBatches((), sum(weights), sum(tokens), list(rows))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.waited += time.monotonic() - started

    def handle_failures(self, failures: list[Problem]) -> None:
        """Skips rows whose media failed to decode, or stops the run. All ranks call it with the same rows."""
        settings = self.corpus.config.data
        if failures and settings.on_bad_row == "stop":
            raise _on_all_ranks(f"Media failed to decode.\n{describe(failures)}\nFix them, or set on_bad_row: skip.")
        for failure in failures:
            if str(failure) not in self.broken_rows:
                self.broken_rows.append(str(failure))
                self.report(Note(f"Skipped: {failure}", warning=True))
        if failures and len(self.broken_rows) > settings.max_bad_share * len(self.corpus.kept()):
            raise _on_all_ranks(
                f"The media of {len(self.broken_rows):,} rows have failed to decode, which is above max_bad_share: "
                f"{settings.max_bad_share:g}. The last was {failures[-1]}"
            )


def _on_all_ranks(message: str) -> DataError:
    error = DataError(message)
    error.on_all_ranks = True
    return error


@dataclass(frozen=True)
class _LazyBatches(Sequence[Batch]):
    """Batches that are expanded when they are asked for, and not kept. In a loop, the next is expanded meanwhile."""

    packs: list[LoadedPack]
    feed: StepLoader

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyBatches(self.packs[index], self.feed)
        return self.feed.completed(self.feed.loader.expand_soon(self.packs[index]).result(), self.packs[index])

    def __iter__(self) -> Iterator[Batch]:
        upcoming: Future[Batch] | None = None
        for number, pack in enumerate(self.packs, start=1):
            with self.feed.waiting():
                batch = (upcoming or self.feed.loader.expand_soon(pack)).result()
            upcoming = self.feed.loader.expand_soon(self.packs[number]) if number < len(self) else None
            yield self.feed.completed(batch, pack)
