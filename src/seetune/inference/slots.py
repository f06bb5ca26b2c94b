"""The places of the rows that are answered at once, and which tokens the cache holds in each."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from seetune.core.example import TokenSequence
from seetune.families.vision import Vision
from seetune.model.kv_cache import KeyValueCache

TEXT = -1


@dataclass(frozen=True, eq=False)
class Tokens:
    """All that the model gets of a row. Where two rows are equal in this, so are their keys and values."""

    ids: np.ndarray
    media: np.ndarray
    """For each token that features replace, a hash of its image or video, and for any other `TEXT`."""
    positions: np.ndarray
    """With the tokens on the last axis."""

    @classmethod
    def of(cls, sequence: TokenSequence, vision: Vision) -> Self:
        media = np.full(len(sequence), TEXT)
        if sequence.media:
            hashes = [abs(hash(item.identity)) for item in sequence.media]
            in_slots = np.isin(sequence.input_ids, list(vision.slot_ids))
            media[in_slots] = np.repeat(hashes, [item.tokens for item in sequence.media])
        return cls(sequence.input_ids.astype(np.int64), media, vision.positions(sequence))

    def __len__(self) -> int:
        return len(self.ids)

    def first(self, count: int) -> "Tokens":
        return Tokens(self.ids[:count], self.media[:count], self.positions[..., :count])

    def followed_by(self, text: list[int]) -> "Tokens":
        positions = self.positions[..., -1:] + np.arange(1, len(text) + 1)
        return Tokens(
            np.append(self.ids, np.array(text, dtype=np.int64)),
            np.append(self.media, np.full(len(text), TEXT)),
            np.append(self.positions, positions, axis=-1),
        )

    def in_common(self, other: "Tokens", limit: int) -> int:
        """Counts the first tokens that both have, up to `limit`. An image that may attend both ways is not cut."""
        limit = min(limit, len(self), len(other))
        ours, theirs = self.first(limit), other.first(limit)
        differs = (ours.ids != theirs.ids) | (ours.media != theirs.media)
        differs |= np.atleast_2d(ours.positions != theirs.positions).any(0)
        common = int(np.append(differs, True).argmax())
        while 0 < common < len(self) and self.media[common] != TEXT and self.media[common - 1] != TEXT:
            common -= 1
        return common


class Slots:
    """Room for `count` rows at once. A row that has ended stays in its slot until another one needs that.

    So a later prompt takes over what it has in common with any of them, also in a later call of `Runner.generate`.
    The weights must be the same in those calls.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.cache = KeyValueCache(count)
        self.tokens: dict[int, Tokens] = {}

    def clear(self) -> None:
        self.cache, self.tokens = KeyValueCache(self.count), {}

    def copy(self, sources: list[int], targets: list[int], device: torch.device) -> None:
        """Each of the `targets` takes over what its source holds."""
        self.cache.copy_slots(sources, targets, device)
        self.tokens |= {target: self.tokens[source] for source, target in zip(sources, targets, strict=True)}

    def place_for(self, tokens: Tokens, limit: int, taken: Collection[int]) -> tuple[int, int, int]:
        """Returns a free slot, the slot that has most of the first `limit` tokens, and how many of them that has."""
        # Slots that were copied hold the same object.
        distinct = {held: tokens.in_common(held, limit) for held in set(self.tokens.values())}
        common = {slot: distinct[held] for slot, held in self.tokens.items()}
        slot = next(slot for slot in range(self.count) if slot not in taken)
        source = max(common, key=lambda other: (common[other], other == slot), default=slot)
        return slot, source, common.get(source, 0)
