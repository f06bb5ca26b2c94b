"""Rows joined end to end, ready for one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, device

from seetune.core.conversation import Origin
from seetune.core.device import upload
from seetune.core.sample import Media


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: _mapped(item, change) for name, item in value.items()}
    if isinstance(value, Segments | Batch):
        return replace(value, **_mapped(vars(value), change))
    return value


@dataclass(frozen=True)
class Segments:
    """The borders that attention must not cross in a flat run of tokens or patches."""

    lengths: tuple[int, ...]
    offsets: Tensor
    """Cumulative lengths from 0, as int32. The lengths stay on the host so that reading them never waits for a GPU."""
    key_lengths: tuple[int, ...]
    key_offsets: Tensor
    """A segment may have more keys than queries. If it is causal, its queries are the last of them."""
    key_places: Tensor | None = None
    """Where each key lies among the queries, if segments share a prefix that only the first of them holds."""

    @classmethod
    def of(
        cls, lengths: Iterable[int], key_lengths: Iterable[int] | None = None, key_places: Tensor | None = None
    ) -> Segments:
        lengths = tuple(lengths)
        key_lengths = lengths if key_lengths is None else tuple(key_lengths)
        return cls(lengths, _offsets(lengths), key_lengths, _offsets(key_lengths), key_places)

    def to(self, target: device) -> Segments:
        return _mapped(self, lambda tensor: tensor.to(target))


class Prediction(NamedTuple):
    log_probs: Tensor
    """Of the batch's targets."""
    penalty: Tensor | float = 0.0
    """The routers' balance loss, which adds to the batch's mean loss."""
    hits: Tensor | None = None
    """Without gradients: whether each target is the likeliest token."""


@dataclass(frozen=True)
class Batch:
    rows: tuple[Origin, ...]
    """Empty for filler, which keeps a rank in step with the others and has no loss."""
    input_ids: Tensor
    positions: Tensor
    segments: Segments
    media_slots: Tensor
    """The token positions that features replace."""
    slot_rows: Tensor
    """For each of those, its row among the features of `media`."""
    media: tuple[Media, ...]
    """Each once. The first `fresh` go through the tower, and the features of the others are in `cached`."""
    fresh: int
    encoder_inputs: dict[str, Any]
    """The family's own arguments for one tower call. Without fresh media they describe a stand-in."""
    predictors: Tensor
    """The positions whose next token is learned."""
    targets: Tensor
    target_rows: Tensor
    """For each target, its row's index in this batch."""
    target_sides: Tensor
    """For each target, 1 if it is in a pair's rejected answer, and else 0."""
    reference: Tensor
    """For each row, `Sample.reference`."""
    cached: Tensor | None = None
    keep_as: tuple[str, ...] = ()
    """For each of the fresh media, the name that its features are cached under, or nothing."""

    @property
    def tokens(self) -> int:
        """As the rows have them: a shared prefix counts for each."""
        return sum(self.segments.key_lengths) if self.rows else 0

    def by_answer(self, values: Tensor) -> Tensor:
        """One value per target, summed to [rows, 2]: each row's answer, and its rejected one."""
        places = 2 * self.target_rows + self.target_sides
        return values.new_zeros(2 * len(self.rows)).index_add(0, places, values).view(-1, 2)

    def map(self, change: Callable[[Tensor], Any]) -> Batch:
        return _mapped(self, change)

    def to(self, target: device) -> Batch:
        return upload(self, Batch.map, target)
