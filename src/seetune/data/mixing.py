"""How several data sets make one epoch."""

from collections.abc import Iterator, Sequence

import numpy as np

_DRAWS_AT_ONCE = 65_536

Draws = tuple[np.ndarray, np.ndarray]
"""For each row taken, the number of its set, and how often that set was taken from before."""


def mix(sets: Sequence[np.ndarray], strategy: str, shares: Sequence[float], seed: int) -> np.ndarray:
    """The epoch's sample ids. Interleaving takes the sets in turn, or at random by `shares`."""
    if strategy == "concat" or len(sets) == 1:
        return np.concatenate(sets)
    sizes = np.array([len(ids) for ids in sets])
    ids, starts = np.concatenate(sets), np.cumsum(sizes) - sizes
    draws = _at_random(sizes, strategy, shares, seed) if shares else [_in_turn(sizes, strategy)]
    return np.concatenate([ids[starts[sources] + turns % sizes[sources]] for sources, turns in draws])


def _in_turn(sizes: np.ndarray, strategy: str) -> Draws:
    """It ends on a whole round."""
    rounds = {"interleave_under": sizes.min(), "interleave_over": sizes.max(), "interleave_once": sizes}[strategy]
    sources = np.repeat(np.arange(len(sizes)), rounds)
    turns = _times_seen_before(sources)
    order = np.argsort(turns, kind="stable")
    return sources[order], turns[order]


def _at_random(sizes: np.ndarray, strategy: str, shares: Sequence[float], seed: int) -> Iterator[Draws]:
    random, taken = np.random.default_rng(seed), np.zeros(len(sizes), dtype=np.int64)
    enough, deciding = (np.any, 0) if strategy == "interleave_under" else (np.all, -1)
    while not enough(taken >= sizes):
        sources = random.choice(len(sizes), _DRAWS_AT_ONCE, p=np.array(shares) / sum(shares))
        turns = taken[sources] + _times_seen_before(sources)
        taken += np.bincount(sources, minlength=len(sizes))
        used = turns < sizes[sources] if strategy == "interleave_once" else np.ones(len(sources), dtype=bool)
        if enough(taken >= sizes):
            last_rows = np.flatnonzero(turns == sizes[sources] - 1)
            used[last_rows[deciding] + 1 :] = False
        yield sources[used], turns[used]


def _times_seen_before(values: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    times = np.empty_like(order)
    times[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return times
