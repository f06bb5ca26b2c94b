"""How the rows of one step are shared out among ranks and packs. It never changes the update."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

Pack = list[int]
"""The example ids of one micro-batch. An empty pack is filler."""
Layout = list[list[Pack]]
"""Packs by rank. Every rank has the same number."""


@dataclass(frozen=True)
class Sizes:
    """The sizes of all examples, each as an array by example id."""

    tokens: np.ndarray
    cost: np.ndarray
    """Estimated work in any unit, the vision encoder's included."""
    first_media: np.ndarray
    """Equal for rows that start with the same image or video, and 0 for rows that have nothing to share."""
    prefix: np.ndarray
    """Equal for rows that are alike up to the end of that."""
    prefix_tokens: np.ndarray


class Bundle(NamedTuple):
    """Rows that stay in one pack. What they share counts once."""

    cost: float
    tokens: int
    rows: Pack


def bundles(ids: Sequence[int] | np.ndarray, sizes: Sizes, most_tokens: float, most_cost: float) -> Iterator[Bundle]:
    """Yields the rows in bundles that begin with the same image or video, each within the two limits."""
    by_media = defaultdict(list)
    for row, media in zip(np.asarray(ids).tolist(), sizes.first_media[ids].tolist(), strict=True):
        by_media[media].append(row)
    for media, rows in by_media.items():
        cost, tokens = 0.0, 0
        held: Pack = []
        for row in sorted(rows, key=sizes.prefix.__getitem__):
            own_cost, own_tokens = float(sizes.cost[row]), int(sizes.tokens[row])
            shares = held and sizes.prefix[row] == sizes.prefix[held[-1]]
            more = own_tokens - (int(sizes.prefix_tokens[row]) if shares else 0)
            joined = cost + own_cost * more / own_tokens, tokens + more
            if held and not (media and joined[1] <= most_tokens and joined[0] <= most_cost):
                yield Bundle(cost, tokens, held)
                joined, held = (own_cost, own_tokens), []
            cost, tokens = joined
            held.append(row)
        yield Bundle(cost, tokens, held)


def spread(ids: Sequence[int] | np.ndarray, sizes: Sizes, ranks: int, pack_tokens: int) -> Layout:
    """Spreads the rows over the fewest packs, of about equal cost. A row above `pack_tokens` has its own pack."""
    units = list(bundles(ids, sizes, pack_tokens, math.inf))
    fair_share = sum(unit.cost for unit in units) / ranks
    if ranks > 1 and max(units).cost > fair_share:
        # Computing a prefix twice is faster than leaving a rank idle. Each piece has room for it once more.
        units = list(bundles(ids, sizes, pack_tokens, fair_share + float(sizes.cost[ids].max())))
    units.sort(reverse=True)
    filled = sum(min(unit.tokens, pack_tokens) for unit in units)
    fewest = max(math.ceil(filled / pack_tokens / ranks), 1)
    attempts = (_fill(units, per_rank * ranks, pack_tokens) for per_rank in count(fewest))
    packs = next(filter(None, attempts))
    layout: Layout = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    # Packs of like cost run at the same time, since sharded ranks wait for each other at every layer.
    for start in range(0, len(packs), ranks):
        idle_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, (cost, pack) in zip(idle_first, packs[start : start + ranks], strict=True):
            layout[rank].append(sorted(pack))
            loads[rank] += cost
    return layout


def _fill(units: list[Bundle], packs: int, pack_tokens: int) -> list[tuple[float, Pack]] | None:
    """Puts each bundle into the cheapest pack with room. Returns them costliest first, or None if they overflow."""
    heap: list[tuple[float, int, int, Pack]] = [(0.0, number, 0, []) for number in range(packs)]
    for cost, tokens, rows in units:
        too_full = []
        while heap and heap[0][2] and heap[0][2] + tokens > pack_tokens:
            too_full.append(heapq.heappop(heap))
        if not heap:
            return None
        load, number, used, pack = heap[0]
        pack += rows
        heapq.heapreplace(heap, (load + cost, number, used + tokens, pack))
        for entry in too_full:
            heapq.heappush(heap, entry)
    return [(load, pack) for load, _, _, pack in sorted(heap, reverse=True)]
