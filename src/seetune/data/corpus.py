"""All data sets of a run: which rows train, which evaluate, and an account of every other one."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from seetune.config.datasets import DatasetSpec
from seetune.config.schema import RunConfig
from seetune.core.conversation import Origin
from seetune.core.errors import DataError
from seetune.core.events import Reporter
from seetune.core.findings import Account, Problem
from seetune.core.protocols import Family
from seetune.core.sample import Sample
from seetune.data.index import Index
from seetune.data.indexing import open_index
from seetune.data.mixing import mix

TEXT_ONLY = "no media while the language model is frozen"


@dataclass
class _Set:
    index: Index
    start: int
    """The id of its first entry. Ids run on from one set to the next."""
    account: Account
    ids: np.ndarray
    """The usable rows, repeats included."""
    chosen: np.ndarray
    """Per entry, whether `num_samples` and `max_samples` let it in."""


def _by_name(groups: list[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """A data set may be named twice."""
    named = defaultdict(list)
    for name, ids in groups:
        if len(ids):
            named[name].append(ids)
    return {name: np.concatenate(parts) for name, parts in named.items()}


class Corpus:
    def __init__(self, config: RunConfig, family: Family, report: Reporter, language_trains: bool) -> None:
        not_before = time.time() if config.data.overwrite_cache else 0
        self._config = config
        specs = (*config.train_sets, *config.eval_sets)
        indexes = [open_index(spec, family, config, report, not_before) for spec in specs]
        starts = accumulate(map(len, indexes), initial=0)
        self._sets = [self._choose(*choice) for choice in zip(specs, indexes, starts, strict=False)]
        self._starts = [one.start for one in self._sets]
        self.lengths, self.patches = self.column("length"), self.column("patches")
        self.sound_rows = sum(len(np.unique(one.ids)) for one in self._sets)
        self.accounts = tuple(one.account for one in self._sets)

        training, evaluation = self._sets[: len(config.train_sets)], self._sets[len(config.train_sets) :]
        held_out = self._hold_out(training)
        for one in evaluation:
            one.account.held_out = one.account.kept
        if not language_trains:
            self._drop_text_only(training)
        self.train = self._mix(training)
        """The sample ids of one epoch."""
        groups = _by_name([(one.index.name, one.ids) for one in evaluation] or held_out)
        if groups and not config.data.eval_on_each_dataset:
            groups = {"": np.concatenate(list(groups.values()))}
        self.evaluation = groups
        """Sample ids by the name that their loss is reported under."""
        self.reference: np.ndarray | None = None
        """By sample id, once the reference model has seen the pairs."""
        self._count_changes()

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([one.index.column(name) for one in self._sets])

    def set_numbers(self, sample_ids: Any) -> Any:
        return np.searchsorted(self._starts, sample_ids, side="right") - 1

    def sample(self, sample_id: int) -> Sample:
        one = self._sets[self.set_numbers(sample_id)]
        sample = one.index.sample(sample_id - one.start)
        return sample if self.reference is None else replace(sample, reference=tuple(self.reference[sample_id]))

    def origin(self, sample_id: int) -> Origin:
        one = self._sets[self.set_numbers(sample_id)]
        return one.index.origin(sample_id - one.start)

    def kept(self) -> np.ndarray:
        """Every row that trains or evaluates, once and in file order."""
        return np.unique(np.concatenate([self.train, *self.evaluation.values()]))

    def full_lengths(self) -> np.ndarray:
        """The tokens of every sound row before any cut, also of those that were left out for their length."""
        lengths = self.column("full_length")[np.concatenate([one.chosen for one in self._sets])]
        return lengths[lengths > 0]

    def discard(self, reasons: dict[int, str]) -> None:
        """Takes out the samples with these ids, and counts them."""
        ids = np.array(list(reasons), dtype=np.int64)
        for sample_id, trains in zip(reasons, np.isin(ids, self.train).tolist(), strict=True):
            account = self._sets[self.set_numbers(sample_id)].account
            account.drop(reasons[sample_id], 1)
            account.held_out -= not trains
        self.sound_rows -= len(ids)
        self.train = self.train[~np.isin(self.train, ids)]
        remaining = {name: group[~np.isin(group, ids)] for name, group in self.evaluation.items()}
        self.evaluation = {name: group for name, group in remaining.items() if len(group)}

    def held_out(self) -> np.ndarray:
        return np.concatenate([self.train[:0], *self.evaluation.values()])

    def digest(self, ids: np.ndarray) -> str:
        """Of those rows' tokens and media, in order."""
        return hashlib.sha256(self.column("digest")[ids].tobytes()).hexdigest()[:16]

    def problems(self) -> Iterator[Problem]:
        for one in self._sets:
            yield from (
                problem for position, found in one.index.problems() if one.chosen[position] for problem in found
            )

    def _choose(self, spec: DatasetSpec, index: Index, start: int) -> _Set:
        account = Account(spec.name, read=index.rows_in_files, kept=index.rows_in_files)
        positions = np.arange(len(index))
        if spec.num_samples and len(index):
            random = np.random.default_rng(self._config.order_seed)
            repeats = random.choice(len(index), max(spec.num_samples - len(index), 0))
            positions = np.concatenate([random.permutation(len(index))[: spec.num_samples], repeats])
            account.drop("num_samples", len(index) - len(np.unique(positions)))
        if spec.share < 1:
            drawn = np.random.default_rng(self._config.order_seed).permutation(positions)
            positions = np.sort(drawn[: math.floor(round(len(drawn) * spec.share, 6))])
            account.drop(f"only {spec.share:.0%} asked for", account.kept - len(np.unique(positions)))
        positions = positions[: self._config.data.max_samples]
        chosen = np.zeros(len(index), dtype=bool)
        chosen[positions] = True
        account.drop("max_samples", account.kept - int(chosen.sum()))
        usable = index.column("length") > 0
        for position, found in index.problems():
            if chosen[position] and not usable[position]:
                account.drop(found[-1].kind, 1)
        return _Set(index, start, account, start + positions[usable[positions]], chosen)

    def _hold_out(self, training: list[_Set]) -> list[tuple[str, np.ndarray]]:
        """The rows that `datasets` would split off for the same seed, so LLaMA-Factory's losses are comparable."""
        size = self._config.data.val_size
        if not size or not training:
            return []
        ids = np.unique(np.concatenate([one.ids for one in training]))
        count = int(size) if size >= 1 else math.ceil(size * len(ids))
        if count >= len(ids) > 0:
            raise DataError(f"val_size: {size:g} holds out all {len(ids):,} usable rows. Lower it.")
        held = np.zeros(len(self.lengths), dtype=bool)
        held[ids[np.random.default_rng(self._config.schedule.seed).permutation(len(ids))[:count]]] = True
        groups = []
        for one in training:
            own = np.unique(one.ids[held[one.ids]])
            groups.append((one.index.name, own))
            one.account.held_out = len(own)
            one.ids = one.ids[~held[one.ids]]
        return groups

    def _drop_text_only(self, training: list[_Set]) -> None:
        for one in training:
            has_media = self.patches[one.ids] > 0
            one.account.drop(TEXT_ONLY, len(np.unique(one.ids[~has_media])))
            one.ids = one.ids[has_media]

    def _mix(self, training: list[_Set]) -> np.ndarray:
        data = self._config.data
        filled = [number for number, one in enumerate(training) if len(one.ids)]
        if not filled:
            return np.empty(0, dtype=np.int64)
        shares = [data.interleave_probs[number] for number in filled] if data.interleave_probs else []
        epoch = mix([training[number].ids for number in filled], data.mix_strategy, shares, self._config.order_seed)
        all_uses = np.bincount(epoch, minlength=len(self.lengths))
        for one in training:
            uses = all_uses[one.start : one.start + len(one.index)]
            used = int(np.count_nonzero(uses))
            one.account.drop(data.mix_strategy, len(np.unique(one.ids)) - used)
            one.account.repeated = int(uses.sum()) - used
        return epoch

    def _count_changes(self) -> None:
        kept = np.zeros(len(self.lengths), dtype=bool)
        kept[self.kept()] = True
        for one in self._sets:
            for position, found in one.index.problems():
                for kind in {problem.kind for problem in found if kept[one.start + position]}:
                    one.account.changed[kind] = one.account.changed.get(kind, 0) + 1
