"""Hands the loop its batches, once all ranks agree on what they really hold."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import tee
from typing import Any

from seetune.config.schema import DataSettings
from seetune.core.batch import Batch
from seetune.core.conversation import Origin
from seetune.core.errors import DataError
from seetune.core.events import Note, Reporter, Working
from seetune.core.findings import Problem, describe
from seetune.core.protocols import Objective
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Layout, Pack
from seetune.data.batching.loader import Loaded, Loader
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
    corpus: Corpus
    loader: Loader
    objective: Objective
    ranks: Ranks
    settings: DataSettings
    report: Reporter
    broken_rows: list[str]
    waited: float = 0.0
    """Seconds that this rank has waited for its data."""

    def shares(self, layouts: Iterable[tuple[Layout, CachePolicy | None]]) -> Iterator[StepBatches]:
        """Outside a step there is no `CachePolicy`, and the feature cache is left alone."""
        to_load, to_name = tee((layout[self.ranks.rank], use) for layout, use in layouts)
        for (packs, use), loading in zip(to_name, self.loader.one_ahead(to_load), strict=True):
            yield self._share(packs, use, loading)

    def _share(self, packs: list[Pack], use: CachePolicy | None, loading: Future[list[Loaded]]) -> StepBatches:
        step, loaded = use.step if use else None, list[Loaded]()

        def own_totals() -> tuple[Any, ...]:
            self.report(Working("decoding media", step, tuple(self.corpus.origin(i) for pack in packs for i in pack)))
            with self.waiting():
                loaded.extend(self.loader.complete(one, use) for one in loading.result())
            outlines = [one.outline for one in loaded]
            rows = tuple(origin for batch in outlines for origin in batch.rows)
            self.report(Working("waiting for the other ranks' data", step, rows))
            return (
                sum(map(self.objective.weight, outlines)),
                sum(batch.tokens for batch in outlines),
                rows,
                [failure for one in loaded for failure in one.failures],
            )

        totals: list[Any] = list(zip(*self.ranks.together(own_totals), strict=True))
        self.handle([failure for failures in totals[3] for failure in failures])
        return StepBatches(Batches(loaded, self), sum(totals[0]), sum(totals[1]), list(totals[2]))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.waited += time.monotonic() - started

    def handle(self, failures: list[Problem]) -> None:
        """All ranks call it with the same rows."""
        if failures and self.settings.on_bad_row == "stop":
            raise _on_all_ranks(f"Media failed to decode.\n{describe(failures)}\nFix them, or set on_bad_row: skip.")
        for failure in failures:
            if str(failure) not in self.broken_rows:
                self.broken_rows.append(str(failure))
                self.report(Note(f"Skipped: {failure}", warning=True))
        if failures and len(self.broken_rows) > self.settings.max_bad_share * len(self.corpus.kept()):
            raise _on_all_ranks(
                f"The media of {len(self.broken_rows):,} rows have failed to decode, which is above max_bad_share: "
                f"{self.settings.max_bad_share:g}. The last was {failures[-1]}"
            )


def _on_all_ranks(message: str) -> DataError:
    error = DataError(message)
    error.on_all_ranks = True
    return error


@dataclass(frozen=True)
class Batches(Sequence[Batch]):
    """Each is expanded when it is asked for, and not kept. In a loop, the next one is expanded in the background."""

    packs: list[Loaded]
    feed: StepLoader

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Batches(self.packs[index], self.feed)
        return self.feed.loader.expand_soon(self.packs[index]).result()

    def __iter__(self) -> Iterator[Batch]:
        upcoming: Future[Batch] | None = None
        for number, pack in enumerate(self.packs, start=1):
            with self.feed.waiting():
                batch = (upcoming or self.feed.loader.expand_soon(pack)).result()
            upcoming = self.feed.loader.expand_soon(self.packs[number]) if number < len(self) else None
            yield batch
