"""Which rows `val_size` holds out. Rows that belong together stay on one side."""

from collections.abc import Sequence

import numpy as np

Marks = tuple[np.ndarray, np.ndarray]
"""Rows, each with a value. Rows that have the same value belong together, and a row may come up several times."""

RECONSIDERED = 64
"""So many of the last groups that fit may give way to others, to come nearer to the size."""


def groups_of(count: int, marks: Sequence[Marks]) -> np.ndarray:
    """For each row, the first row of its group. If A belongs with B, and B with C, all three are one group."""
    # These are slow to import, and a run without val_size needs none.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows, firsts = [], []
    for marked, values in marks:
        _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
        rows.append(marked)
        firsts.append(marked[first[inverse]])
    links = np.concatenate(rows), np.concatenate(firsts)
    _, labels = connected_components(coo_array((np.ones(len(links[0])), links), (count, count)), directed=False)
    return np.unique(labels, return_index=True)[1][labels]


def hold_out(groups: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Per row, whether it is held out. It needs two groups, and leaves at least one on each side.

    Rows that stand alone are drawn as `datasets` draws them, so LLaMA-Factory's losses are comparable. A group goes
    where its first row is drawn, so a large one is no likelier to come early.
    """
    order = np.random.default_rng(seed).permutation(len(groups))
    order = order[groups[order] == order]
    sizes = np.bincount(groups)[order]
    settled = max(int(np.searchsorted(np.cumsum(sizes), wanted, side="right")) - RECONSIDERED, 0)
    further = _nearest_sum(sizes[settled:].tolist(), wanted - int(sizes[:settled].sum()))
    return np.isin(groups, [*order[:settled], *order[settled:][further]])


def _nearest_sum(sizes: list[int], wanted: int) -> list[int]:
    """The places of some sizes, but not of none or all, whose sum is nearest. Early ones are preferred."""
    beyond = min(sum(sizes), 2 * wanted + min(sizes))
    possible = (1 << beyond) - 1
    sums, steps = 1, []  # bit n says that some of the sizes so far add up to n
    for place, size in enumerate(sizes):
        if (more := (sums | sums << size) & possible) != sums:
            steps.append((place, sums))
            sums = more
        if sums >> wanted & 1:
            break
    reached = [total for total, bit in enumerate(reversed(f"{sums:b}")) if total and bit == "1"]
    total, places = min(reached, key=lambda total: abs(total - wanted)), []
    for place, before in reversed(steps):
        if not before >> total & 1:
            places.append(place)
            total -= sizes[place]
    return places
