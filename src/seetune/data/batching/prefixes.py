"""Rows that begin alike compute that part once. A causal model gives it the same result in each of them."""

from collections.abc import Sequence

import numpy as np

SHORTEST_SHARED = 8
"""Fewer tokens, such as a role's header, save less than gathering the keys costs."""


def place_tokens(token_inputs: Sequence[np.ndarray], share: bool) -> tuple[list[int], list[np.ndarray], list[int]]:
    """Returns the order of the rows and, in that order, each row's places in the pack and its number of new tokens.

    `token_inputs` has a line for each token of each row, equal between rows exactly where the model's input is.
    """
    order = list(range(len(token_inputs)))
    if share:  # sorted, a row has most in common with the one before it
        order.sort(key=lambda row: token_inputs[row].tobytes())
    places: list[np.ndarray] = []
    new: list[int] = []
    filled = 0
    for before, row in zip([None, *order], order, strict=False):
        common = _common_start(token_inputs[before], token_inputs[row]) if share and before is not None else 0
        own = filled + np.arange(len(token_inputs[row]) - common)
        places.append(np.concatenate([places[-1][:common], own]) if common else own)
        new.append(len(own))
        filled += len(own)
    return order, places, new


def _common_start(before: np.ndarray, row: np.ndarray) -> int:
    """Counts the tokens that the row can share. It keeps its last token to itself, so that no row is empty."""
    limit = min(len(before), len(row) - 1)
    common = int(np.append((before[:limit] != row[:limit]).any(1), True).argmax())
    return common if common >= SHORTEST_SHARED else 0
