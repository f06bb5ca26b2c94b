"""Rows joined end to end, ready for one forward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, device

from seetune.core.conversation import Origin
from seetune.core.device import upload
from seetune.core.example import Media


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: _mapped(item, change) for name, item in value.items()}
    if isinstance(value, Segments | Drawing | Batch):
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
    slot_runs: tuple[tuple[int, int, int], ...] = ()
    """Each unbroken run of slots among the queries: its segment, and its start and end among that segment's keys."""
    window: int | None = None
    """A query sees no key that lies this far before it, or further."""
    cuts: dict[str, Any] = field(default_factory=dict, compare=False)
    """The pieces that attention has cut these segments into, so that only the first layer has to."""
    cache: Any = field(default=None, compare=False)
    """In generation, a `CachedPass`. The keys that a segment has beyond its queries are then in its cache."""

    @classmethod
    def of(
        cls, lengths: Iterable[int], key_lengths: Iterable[int] | None = None, key_places: Tensor | None = None
    ) -> Segments:
        lengths = tuple(lengths)
        key_lengths = lengths if key_lengths is None else tuple(key_lengths)
        return cls(lengths, _offsets(lengths), key_lengths, _offsets(key_lengths), key_places)

    def to(self, target: device) -> Segments:
        return _mapped(self, lambda tensor: tensor.to(target, non_blocking=True))


@dataclass(frozen=True)
class Drawing:
    """How logits become the probabilities that completions are drawn from. Sampler and trainer both apply it."""

    temperature: float
    banned: Tensor
    """The tokens that are never drawn."""

    def applied(self, logits: Tensor) -> Tensor:
        """Returns new logits in float32, as [tokens, vocabulary]."""
        return (logits.float() / self.temperature).index_fill_(1, self.banned, -math.inf)

    def to(self, target: device) -> Drawing:
        return replace(self, banned=self.banned.to(target, non_blocking=True))


@dataclass(frozen=True)
class Teaching:
    """What a teacher makes of a batch's targets, on the device, and how the student is compared with that."""

    states: Tensor
    """One for each target."""
    head: Callable[[Tensor], Tensor]
    """Turns some of the states into the teacher's logits, in float32."""
    vocabulary: int
    """So many tokens are compared. Either head may have further rows."""
    beta: float
    """0 is KL(teacher, student), 1 is KL(student, teacher), and between them is the generalized Jensen-Shannon."""
    temperature: float


class Prediction(NamedTuple):
    """What the model makes of a batch."""

    log_probs: Tensor
    """For each target, its log-probability in float32."""
    penalty: Tensor | float = 0.0
    """The routers' balance loss, which adds to the batch's mean loss."""
    hits: Tensor | None = None
    """Without gradients: whether each target is the likeliest token."""
    mean_log_probs: Tensor | None = None
    """If the stage asks for it: at each target's position, the mean log-probability over the whole vocabulary."""
    logits: Tensor | None = None
    """In generation: those at the batch's `answering` positions, in float32."""
    features: tuple[Tensor, ...] = ()
    """In generation, or on request: for each of the batch's fresh media, what a later batch can bring as `cached`."""
    margins: Tensor | None = None
    """Without gradients: for each target, the probability of the likeliest token less its own."""
    divergences: Tensor | None = None
    """If the batch has a `teaching`: at each target's position, the divergence from the teacher."""


@dataclass(frozen=True)
class Batch:
    """The sequences of some rows, packed end to end without padding."""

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
    """Each once. The first `fresh` are encoded, and the features of the others are in `cached`."""
    fresh: int
    encoder_inputs: dict[str, Any]
    """The family's own arguments for one call of the vision encoder. Without fresh media they describe a dummy."""
    predictors: Tensor
    """The positions whose next token is learned."""
    targets: Tensor
    target_sequences: Tensor
    """For each target, the number of its sequence. Sequences count through the rows in order, but targets do not."""
    sequence_rows: Tensor
    """For each sequence, its row's index in `rows`."""
    extras: dict[str, Tensor]
    """The sequences' `extras`, joined: one entry per sequence, or one per target in the order of `targets`."""
    cached: Tensor | None = None
    keep_as: tuple[str, ...] = ()
    """For each of the fresh media, the name that its features are cached under, or nothing."""
    wants_mean_log_probs: bool = False
    """Whether its `Prediction` is to have `mean_log_probs`."""
    wants_features: bool = False
    """Whether its `Prediction` is to have `features`."""
    answering: Tensor | None = None
    """In generation: for each row, the position whose next token is to be chosen."""
    drawing: Drawing | None = None
    """If the targets were sampled: the distribution under which they are scored."""
    teaching: Teaching | None = None

    @property
    def tokens(self) -> int:
        """The number of tokens as the rows have them: a shared prefix counts for each."""
        return sum(self.segments.key_lengths) if self.rows else 0

    @property
    def target_rows(self) -> Tensor:
        """For each target, its row's index in `rows`."""
        return self.sequence_rows[self.target_sequences]

    @property
    def in_first_sequence(self) -> Tensor:
        """For each target, whether it is in its row's own conversation and not in a variant."""
        return self.target_sequences == torch.searchsorted(self.sequence_rows, self.target_rows)

    def per_sequence(self, values: Tensor) -> Tensor:
        """Sums one value per target to one per sequence. The sequences of a row are next to each other, in order."""
        return values.new_zeros(len(self.sequence_rows)).index_add(0, self.target_sequences, values)

    def map(self, change: Callable[[Tensor], Any]) -> Batch:
        return _mapped(self, change)

    def to(self, target: device) -> Batch:
        return upload(self, Batch.map, target)
