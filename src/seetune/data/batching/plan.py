"""The whole run, computed before it starts: which rows each step holds, and how ranks and packs share them."""

import math
from collections.abc import Callable, Hashable
from functools import cache, cached_property, lru_cache
from itertools import chain

import numpy as np

from seetune.config.schema import USUAL_ROW_TOKENS, RunConfig
from seetune.core.errors import DataError
from seetune.data.batching.load_balancing import Layout, Pack, Sizes, bundles, spread

STEPS_SEARCHED = 100
"""The steps to search for the heaviest pack. In a longer run, the heaviest steps' packs are all about full."""


class Plan:
    """The rows of every step, as a pure function of the data, the settings and the rank count. Steps count from 1."""

    def __init__(self, epoch_ids: np.ndarray, sizes: Sizes, config: RunConfig, ranks: int) -> None:
        schedule, data = config.schedule, config.data
        self._sizes, self._ranks = sizes, ranks
        self._seed = None if data.disable_shuffling else config.order_seed
        self.epoch_ids = epoch_ids
        pack_length = config.rows.cutoff_len or max(USUAL_ROW_TOKENS, int(sizes.tokens[epoch_ids].max()))
        self._groups = _pack_rows(epoch_ids, sizes.tokens, pack_length) if data.packing else None
        self._units = len(epoch_ids if self._groups is None else self._groups)
        self.step_size = schedule.per_device_train_batch_size * schedule.gradient_accumulation_steps * ranks
        self.steps_per_epoch = (math.floor if data.dataloader_drop_last else math.ceil)(self._units / self.step_size)
        if self.steps_per_epoch == 0:
            raise DataError(
                f"dataloader_drop_last leaves no step: one needs {self.step_size} rows, and there are {self._units}."
            )
        by_epochs = math.ceil(schedule.num_train_epochs * self.steps_per_epoch)
        self.total_steps = schedule.max_steps if schedule.max_steps > 0 else by_epochs
        self._by_media = data.group_by_media
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> np.ndarray:
        order = np.arange(self._units)
        if self._seed is not None:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._units)
        if not self._by_media:
            return order
        media = self._sizes.first_media[self.epoch_ids]
        _, firsts, group = np.unique(media, return_index=True, return_inverse=True)
        # A group goes where the shuffle put its first row of the file, so a large group is no likelier to come early.
        leader = np.where(media == 0, np.arange(self._units), firsts[group])
        return order[np.argsort(np.argsort(order)[leader[order]], kind="stable")]

    def epoch(self, step: int) -> int:
        """Epochs count from 0."""
        return (step - 1) // self.steps_per_epoch

    def rows(self, step: int) -> np.ndarray:
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        units = self._order(epoch)[number * self.step_size : (number + 1) * self.step_size]
        return self.epoch_ids[units] if self._groups is None else np.concatenate([self._groups[unit] for unit in units])

    def layout(self, step: int, pack_tokens: int) -> Layout:
        return spread(self.rows(step), self._sizes, self._ranks, pack_tokens)

    def most_tokens_per_rank(self) -> int:
        most = max(int(self._sizes.tokens[rows].sum()) for rows in self._all_rows)
        return most if self._ranks == 1 else most // self._ranks + int(self._sizes.tokens[self.epoch_ids].max())

    def heaviest_pack(self, weights: np.ndarray, pack_tokens: int) -> Pack:
        """Finds the run's heaviest pack, by any weight per example id. Steps are tried from the heaviest down."""
        tokens = self._sizes.tokens
        rows = np.concatenate(self._all_rows)
        starts = np.cumsum([0, *map(len, self._all_rows[:-1])])
        largest = np.maximum.reduceat(weights[rows], starts)
        densest = np.maximum.reduceat(weights[rows] / tokens[rows], starts)
        totals = np.add.reduceat(weights[rows].astype(float), starts)
        bounds = np.minimum(totals, np.maximum(largest, densest * pack_tokens))
        candidates = [int(largest.argmax()), *np.argsort(-bounds, kind="stable")[:STEPS_SEARCHED].tolist()]
        best: tuple[float, Pack] = (-1.0, [])
        for step in dict.fromkeys(candidates):
            if bounds[step] > best[0]:
                layout = spread(self._all_rows[step], self._sizes, self._ranks, pack_tokens)
                for pack in filter(None, chain.from_iterable(layout)):
                    # What its rows have in common counts once.
                    weight = float(weights[pack].sum()) * self._computed(pack) / int(tokens[pack].sum())
                    best = max(best, (weight, pack))
        return best[1]

    def _computed(self, rows: Pack | np.ndarray) -> int:
        return sum(bundle.tokens for bundle in bundles(rows, self._sizes, math.inf, math.inf))

    def computed_share(self) -> float:
        """Returns the share of the first steps' tokens that is left to compute once rows share their prefixes."""
        steps = [self.rows(step) for step in range(1, min(self.total_steps, STEPS_SEARCHED) + 1)]
        return sum(map(self._computed, steps)) / int(self._sizes.tokens[np.concatenate(steps)].sum())

    def last_uses(self) -> np.ndarray:
        """Returns per example id the last step that has its first image or video, or 0 for a row without any."""
        _, group = np.unique(self._sizes.first_media, return_inverse=True)
        last = np.zeros(len(group), dtype=np.int64)
        for step, rows in enumerate(self._all_rows, start=1):
            last[group[rows]] = step
        return np.where(self._sizes.first_media == 0, 0, last[group])

    def comes_again(self, look_of: Callable[[int, int], Hashable | None] | None) -> Callable[[int, int], bool]:
        """Returns whether a later step has an example's first image or video, as a function of a step and an id.

        If pictures change, `look_of` takes an id and an epoch. It returns None for a look that no other epoch has.
        """
        last_uses = self.last_uses()
        if look_of is None:
            return lambda step, example_id: last_uses[example_id] > step

        def picture(step: int, example_id: int) -> Hashable | None:
            look = look_of(example_id, self.epoch(step)) if last_uses[example_id] else None
            return look and (int(self._sizes.first_media[example_id]), look)

        @cache
        def last_steps() -> dict[Hashable, int]:  # only a run with a feature cache asks
            steps = enumerate(self._all_rows, start=1)
            return {key: step for step, rows in steps for one in rows.tolist() if (key := picture(step, one))}

        return lambda step, example_id: last_steps().get(picture(step, example_id), 0) > step

    def used_rows(self) -> np.ndarray:
        """Returns each row of the run once, in the order in which they first come up."""
        rows = np.concatenate(self._all_rows)
        return rows[np.sort(np.unique(rows, return_index=True)[1])]

    def repeats_media(self) -> bool:
        last = self.last_uses()
        return any((last[rows] > step).any() for step, rows in enumerate(self._all_rows, start=1))

    @cached_property
    def _all_rows(self) -> list[np.ndarray]:
        return [self.rows(step) for step in range(1, self.total_steps + 1)]


def _pack_rows(ids: np.ndarray, tokens: np.ndarray, limit: int, window: int = 1000) -> list[Pack]:
    """Groups rows for `packing: true`: first fit, longest first, within windows so that the time stays linear."""
    groups: list[Pack] = []
    for start in range(0, len(ids), window):
        some = ids[start : start + window]
        room = np.full(len(some), limit)
        packs: list[Pack] = [[] for _ in some]
        for example_id in some[np.argsort(-tokens[some], kind="stable")].tolist():
            first = int(np.argmax(room >= tokens[example_id]))
            room[first] -= tokens[example_id]
            packs[first].append(example_id)
        groups += filter(None, packs)
    return groups
