"""Decodes the next step's media in the background while this step computes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch
from seetune.core.device import is_gpu
from seetune.core.errors import BadRow
from seetune.core.events import Alive, Reporter
from seetune.core.findings import Problem
from seetune.core.processes import usable_cores
from seetune.core.protocols import Family
from seetune.core.sample import Identity, Media, Sample
from seetune.data.collation import collate, decode
from seetune.data.corpus import Corpus
from seetune.data.features import FeatureCache, Use
from seetune.data.spreading import Pack

MOST_DECODERS = 8


@lru_cache(maxsize=1)
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _background_pool(workers: int, name: str) -> ThreadPoolExecutor:
    """Threads in which torch starts no OpenMP team.

    Once a process has more OpenMP threads than cores, even idle ones, they sleep between operations instead of
    spinning. Each small operation of the training thread then takes two or three times as long.
    """
    openmp = _openmp()

    def work_alone() -> None:
        torch.get_num_threads()  # torch sets a thread's limit at its first use, which would undo ours
        openmp.limit(limits=1)  # for this thread only, unlike torch.set_num_threads

    return ThreadPoolExecutor(workers, name, initializer=work_alone)


def decoder_pool(config: RunConfig) -> ThreadPoolExecutor:
    return _background_pool(config.data.dataloader_num_workers or min(usable_cores(), MOST_DECODERS), "seetune-decode")


@dataclass
class _Order:
    """One pack on its way to a batch."""

    samples: list[Sample]
    media: dict[Identity, Media]
    names: dict[Identity, str] = field(default_factory=dict)
    """In the feature cache."""
    keep: set[Identity] = field(default_factory=set)
    decoding: dict[Identity, Future[Tensor]] = field(default_factory=dict)
    """The media that are missing here are to come from the cache."""


@dataclass(frozen=True)
class Loaded:
    order: _Order
    batch: Batch
    failures: list[Problem]
    """Rows whose media broke only now. They are missing from the batch; nothing takes their place."""


class Loader:
    """Threads suffice, because Pillow and torch release the interpreter lock while they work."""

    def __init__(
        self, corpus: Corpus, family: Family, config: RunConfig, device: torch.device, report: Reporter
    ) -> None:
        self._report = report
        self._pin = is_gpu(device)  # so that it can fetch a batch while the host goes on
        self._corpus, self._family, self._timeout = corpus, family, config.media.media_timeout
        self._decoders = decoder_pool(config)
        self._collator = _background_pool(1, "seetune-collate")
        self.cache: FeatureCache | None = None

    def one_ahead(self, work: Iterable[tuple[Sequence[Pack], Use | None]]) -> Iterator[Future[list[Loaded]]]:
        """Each item is handed out once the one after it has been queued."""
        previous = None
        for packs, use in work:
            current = self._collator.submit(self._load, packs, use)
            if previous is not None:
                yield previous
            previous = current
        if previous is not None:
            yield previous

    def complete(self, loaded: Loaded, use: Use | None) -> Loaded:
        """Adds the cached features, now that the step before has written its own."""
        order, cache = loaded.order, self.cache
        if cache is None or use is None:
            return loaded
        found = {identity: cache.read(name, use.step) for identity, name in order.names.items()}
        cached = {identity: features for identity, features in found.items() if features is not None}
        if cached.keys() != order.media.keys() - order.decoding.keys():
            loaded = self._collated(self._started(order, cached))
        batch = loaded.batch
        if stored := [cached[media.identity] for media in batch.media[batch.fresh :]]:
            batch = replace(batch, cached=torch.cat(stored))
        return replace(loaded, batch=batch)

    def close(self) -> None:
        for pool in (self._collator, self._decoders):
            pool.shutdown(wait=False, cancel_futures=True)

    def _load(self, packs: Sequence[Pack], use: Use | None) -> list[Loaded]:
        orders = [self._ordered(pack, use) for pack in packs]
        return [self._collated(order) for order in orders]

    def _ordered(self, pack: Pack, use: Use | None) -> _Order:
        samples, cache = [self._corpus.sample(sample_id) for sample_id in pack], self.cache
        order = _Order(samples, {media.identity: media for sample in samples for media in sample.all_media})
        if cache is None or use is None:
            return self._started(order, ())
        names = self._decoders.map(lambda media: cache.name(media, use), order.media.values())
        order.names = dict(zip(order.media, names, strict=True))
        expected = [identity for identity, name in order.names.items() if cache.expects(name, use.step)]
        order.keep = {
            m.identity for i, s in zip(pack, samples, strict=True) if use.needed_later(i) for m in s.all_media
        }
        for identity in order.keep.difference(expected):
            cache.promise(order.names[identity], use.step)
        return self._started(order, expected)

    def _started(self, order: _Order, cached: Iterable[Identity]) -> _Order:
        def pixels(media: Media) -> Tensor:
            return self._family.pixels(media, decode(media, self._timeout))

        wanted = [identity for identity in order.media if identity not in cached]
        jobs = {i: order.decoding.get(i) or self._decoders.submit(pixels, order.media[i]) for i in wanted}
        return replace(order, decoding=jobs)

    def _collated(self, order: _Order) -> Loaded:
        samples, failures = [], []
        pixels: list[Tensor | None] = []
        for sample in order.samples:
            self._report(Alive())
            try:
                pixels += [job.result() if (job := order.decoding.get(m.identity)) else None for m in sample.all_media]
                samples.append(sample)
            except BadRow as bad:
                failures.append(Problem(sample.origin.file, sample.origin.row, "error", bad.kind, str(bad)))
        batch = collate(samples, pixels, self._family)
        keep_as = [order.names[m.identity] if m.identity in order.keep else "" for m in batch.media[: batch.fresh]]
        batch = replace(batch, keep_as=tuple(keep_as))
        return Loaded(order, batch.map(Tensor.pin_memory) if self._pin else batch, failures)
