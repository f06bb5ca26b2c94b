"""Decodes the next step's media in the background while this step computes, and expands them one pack at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from seetune.config.schema import DataSettings, MediaSettings
from seetune.core.batch import Batch, Drawing
from seetune.core.device import is_gpu
from seetune.core.errors import BadRow, DataError
from seetune.core.events import Alive, Note, Reporter
from seetune.core.example import Example, Identity, Media
from seetune.core.findings import Problem, describe
from seetune.core.memory import host_memory_explained
from seetune.core.processes import usable_cores
from seetune.data.batching.collation import decode, outline, with_pixels
from seetune.data.batching.feature_cache import CachePolicy, FeatureCache
from seetune.data.batching.load_balancing import Pack
from seetune.data.batching.shelf import Shelf, Shelved
from seetune.families.base import Family

MOST_DECODERS = 8
Alteration = Callable[[int, Example], Example]
"""Takes an example with its id, and returns what one step has in its place."""
PACKS_AHEAD = 2
"""Of the next step, the packs that are expanded before it begins."""


@lru_cache(maxsize=1)
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _background_pool(workers: int, name: str) -> ThreadPoolExecutor:
    """Returns threads in which torch starts no OpenMP team.

    Once a process has more OpenMP threads than cores, even idle ones, they sleep between operations instead of
    spinning. Each small operation of the training thread then takes two or three times as long.
    """
    openmp = _openmp()

    def work_alone() -> None:
        torch.get_num_threads()  # torch sets a thread's limit at its first use, which would undo ours
        openmp.limit(limits=1)  # for this thread only, unlike torch.set_num_threads

    return ThreadPoolExecutor(workers, name, initializer=work_alone)


def decoder_pool(data: DataSettings) -> ThreadPoolExecutor:
    return _background_pool(data.dataloader_num_workers or min(usable_cores(), MOST_DECODERS), "seetune-decode")


@dataclass
class _PendingPack:
    """One pack on its way to a batch."""

    examples: list[Example]
    media: dict[Identity, Media]
    shelf: Shelf
    names: dict[Identity, str] = field(default_factory=dict)
    """The media's names in the feature cache."""
    keep: set[Identity] = field(default_factory=set)
    """The media whose features a later step needs."""
    decoding: dict[Identity, Future[Shelved | BadRow]] = field(default_factory=dict)
    """The media that are missing here are to come from the cache, or from `held`."""
    held: Mapping[Identity, Shelved] = field(default_factory=dict)
    """Features that an earlier pass of the same step has made."""


@dataclass
class LoadedPack:
    """A pack whose rows are settled. Of its media it holds only bytes."""

    pending: _PendingPack
    outline: Batch
    """Without the vision encoder's inputs and the cached features."""
    fresh: list[Shelved]
    failures: list[Problem]
    """Rows whose media broke only now. They are missing from the batch; nothing takes their place."""
    ready: Batch | None = None
    """With the vision encoder's inputs, if they were made ahead. It is handed out once."""


def _broken_midway(failures: list[Problem]) -> DataError:
    return DataError(f"Media failed to decode in the middle of a step.\n{describe(failures)}\nFix them.")


class Loader:
    """The threads that turn packs of example ids into batches.

    Threads suffice, because Pillow and torch release the interpreter lock while they work.
    """

    def __init__(
        self,
        example_of: Callable[[int], Example],
        family: Family,
        media: MediaSettings,
        data: DataSettings,
        device: torch.device,
        report: Reporter,
        cache: FeatureCache | None = None,
        with_mean_log_probs: bool = False,
    ) -> None:
        self.example_of, self.family, self._report, self.cache = example_of, family, report, cache
        self._timeout = media.media_timeout
        self.with_mean_log_probs = with_mean_log_probs
        self._pin = is_gpu(device)  # so that it can fetch a batch while the host goes on
        # This step's next pack has threads of its own, or it would queue behind all media of the next step.
        self._decoders, self._expanders = decoder_pool(data), decoder_pool(data)
        self._collator, self._packer = _background_pool(1, "seetune-collate"), _background_pool(1, "seetune-pack")
        self._spill_error: Exception | None = None
        self._warned = False

    def load_soon(
        self,
        packs: Sequence[Pack],
        policy: CachePolicy | None,
        alter: Alteration | None = None,
        ahead: int = PACKS_AHEAD,
    ) -> Future[list[LoadedPack]]:
        """Queues one step's packs. Steps are loaded in the order of these calls."""
        return self._collator.submit(self._load, packs, policy, alter, ahead)

    def load_now(
        self,
        examples: list[Example],
        drawing: Drawing | None,
        decoded: LoadedPack | None = None,
        features: Mapping[Identity, Shelved] | None = None,
    ) -> LoadedPack:
        """Packs examples that were made during their step. Media are decoded unless the last two have them."""
        media = {item.identity: item for example in examples for item in example.media}
        held = {identity: features[identity] for identity in media if features and identity in features}
        pending = _PendingPack(examples, media, self._shelf(), held=held)
        if decoded:
            pending = replace(pending, shelf=decoded.pending.shelf, decoding=decoded.pending.decoding)
        loaded = self._collate(self._start_decoding(pending, held))
        if loaded.failures:
            raise _broken_midway(loaded.failures)
        return replace(loaded, outline=replace(loaded.outline, drawing=drawing))

    def complete(self, loaded: LoadedPack, policy: CachePolicy | None) -> LoadedPack:
        """Settles which features come from the cache, now that the step before has written its own."""
        if self._spill_error and not self._warned:
            self._warned = True
            text = f"A step's pictures all stay in host memory, since they cannot wait on disk: {self._spill_error}"
            self._report(Note(text, warning=True))
        pending, cache = loaded.pending, self.cache
        if cache is None or policy is None:
            return loaded
        cached = {identity for identity, name in pending.names.items() if cache.holds(name, policy.step)}
        if cached == pending.media.keys() - pending.decoding.keys():
            return loaded
        return self._collate(self._start_decoding(pending, cached))

    def expand(self, loaded: LoadedPack) -> Batch:
        """Returns the whole batch, with its pixels and cached features. It is the same at every call."""
        batch = loaded.ready or self._with_pixels(loaded)
        loaded.ready = None
        if held := loaded.pending.held:
            return replace(batch, cached=torch.cat([held[media.identity]() for media in batch.media[batch.fresh :]]))
        names = {media.identity: loaded.pending.names[media.identity] for media in batch.media[batch.fresh :]}
        if self.cache is None or not names:
            return batch
        with host_memory_explained("reading their cached features", batch.rows):
            found = {identity: self.cache.read(name) for identity, name in names.items()}
            cached = {identity: features for identity, features in found.items() if features is not None}
            if len(cached) == len(found):
                return replace(batch, cached=torch.cat(list(cached.values())))
        # The cache has been emptied during the step.
        again = self._collate(self._start_decoding(loaded.pending, cached))
        if again.outline.rows != batch.rows:
            raise _broken_midway(again.failures)
        return self.expand(again)

    def resized(self, loaded: LoadedPack, media: Media) -> Shelved | BadRow:
        """Returns one of the pack's media. One that was expected from the cache is decoded now."""
        only = replace(loaded.pending, media={media.identity: media})
        return self._start_decoding(only, ()).decoding[media.identity].result()

    def expand_soon(self, loaded: LoadedPack) -> Future[Batch]:
        return self._packer.submit(self.expand, loaded)

    def close(self) -> None:
        for pool in (self._collator, self._packer, self._decoders, self._expanders):
            pool.shutdown(wait=False, cancel_futures=True)

    def _shelf(self) -> Shelf:
        return Shelf(partial(setattr, self, "_spill_error"))

    def _load(
        self, packs: Sequence[Pack], policy: CachePolicy | None, alter: Alteration | None, ahead: int
    ) -> list[LoadedPack]:
        shelf = self._shelf()
        started = [self._plan_decoding(pack, policy, alter, shelf) for pack in packs]
        step = []
        for number, pending in enumerate(started):
            loaded = self._collate(pending)
            step.append(replace(loaded, ready=self._with_pixels(loaded)) if number < ahead else loaded)
        return step

    def _plan_decoding(
        self, pack: Pack, policy: CachePolicy | None, alter: Alteration | None, shelf: Shelf
    ) -> _PendingPack:
        cache = self.cache
        examples = list(map(self.example_of, pack))
        if alter:
            examples = list(map(alter, pack, examples))
        distinct = {media.identity: media for example in examples for media in example.media}
        pending = _PendingPack(examples, distinct, shelf)
        if cache is None or policy is None:
            return self._start_decoding(pending, ())
        names = self._decoders.map(lambda media: cache.name(media, policy), pending.media.values())
        pending.names = dict(zip(pending.media, names, strict=True))
        expected = [identity for identity, name in pending.names.items() if cache.expects(name, policy.step)]
        for example_id, example in zip(pack, examples, strict=True):
            if policy.needed_later(example_id):
                pending.keep.update(media.identity for media in example.media)
        for identity in pending.keep.difference(expected):
            cache.promise(pending.names[identity], policy.step)
        return self._start_decoding(pending, expected)

    def _start_decoding(self, pending: _PendingPack, cached: Collection[Identity]) -> _PendingPack:
        def shelved(media: Media) -> Shelved | BadRow:
            try:
                return pending.shelf.put(self.family.vision.resized(media, decode(media, self._timeout)))
            except BadRow as bad:  # a copy, since its traceback would keep the whole step alive in a cycle
                return BadRow(bad.kind, bad.message)

        wanted = [identity for identity in pending.media if identity not in cached]
        jobs = {i: pending.decoding.get(i) or self._decoders.submit(shelved, pending.media[i]) for i in wanted}
        return replace(pending, decoding=jobs)

    def _collate(self, pending: _PendingPack) -> LoadedPack:
        examples, failures = [], []
        shelved: list[Any] = []
        for example in pending.examples:
            self._report(Alive())
            jobs = [pending.decoding.get(media.identity) for media in example.media]
            with host_memory_explained("resizing its media", [example.origin]):
                results = [job.result() if job else None for job in jobs]
            if bad := next((result for result in results if isinstance(result, BadRow)), None):
                failures.append(Problem(example.origin.file, example.origin.row, "error", bad.kind, str(bad)))
            else:
                shelved += results
                examples.append(example)
        with host_memory_explained("packing", (example.origin for example in examples)):
            batch, fresh = outline(examples, shelved, self.family)
        keep_as = [pending.names[m.identity] if m.identity in pending.keep else "" for m in batch.media[: batch.fresh]]
        batch = replace(batch, keep_as=tuple(keep_as), wants_mean_log_probs=self.with_mean_log_probs)
        return LoadedPack(pending, batch, fresh, failures)

    def _with_pixels(self, loaded: LoadedPack) -> Batch:
        def expanded(media: Media, shelved: Shelved) -> Tensor:
            self._report(Alive())
            return self.family.vision.expanded(media, shelved())

        with host_memory_explained("packing the media", loaded.outline.rows):
            pixels = list(self._expanders.map(expanded, loaded.outline.media, loaded.fresh))
            batch = with_pixels(loaded.outline, pixels, self.family)
            return batch.map(Tensor.pin_memory) if self._pin else batch
