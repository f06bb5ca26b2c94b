"""Counts in bins that double, which suits lengths that span three orders of magnitude."""

import numpy as np


def histogram(values: np.ndarray) -> dict[int, int]:
    """By each bin's largest value, a power of two. Bins run from the first that is filled to the last."""
    if not len(values):
        return {}
    powers = np.ceil(np.log2(values)).astype(int)
    return {2**power: int(count) for power, count in enumerate(np.bincount(powers)) if power >= powers.min()}
