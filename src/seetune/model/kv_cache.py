"""The keys and values of the rows that are being answered, and attention over them.

Each row has a slot. A layer holds its keys as one tensor of [slots, heads, capacity, width], and its values as another.
Both keep their shape and address while rows join and leave. They are replaced only when a row outgrows the capacity.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seetune.core.batch import Segments
from seetune.families.decoder import Reach
from seetune.model.reach import Attend, attend_within

CAPACITY_STEP, GROWTH = 128, 1.25
SPAN_STEP = 32
"""A step attends over a multiple of this many places, so that many steps in a row have the same shapes."""

AttendMasked = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Query, key and value as [batch, heads, length, width], and a mask that is added to the scores."""


class KeyValueCache:
    """The tensors of all layers. A layer gets its own at its first call, which tells their shape and type."""

    def __init__(self, slots: int) -> None:
        self.slots, self.capacity = slots, 0
        self.tensors: dict[Any, Tensor] = {}
        self.states: dict[Any, Any] = {}
        """What the modules that mix tokens without attention carry from step to step."""

    def reserve(self, tokens: int) -> None:
        if tokens > self.capacity:
            self.capacity = _rounded_up(max(tokens, GROWTH * self.capacity), CAPACITY_STEP)

    def tensor(self, name: Any, like: Tensor) -> Tensor:
        """Returns the tensor of that name. `like` is [tokens, heads, width]."""
        held = self.tensors.get(name)
        if held is None or held.shape[2] < self.capacity:
            self.tensors[name] = like.new_zeros(self.slots, like.shape[1], self.capacity, like.shape[2])
            if held is not None:
                self.tensors[name][:, :, : held.shape[2]] = held
        return self.tensors[name]

    def copy_slots(self, sources: list[int], targets: list[int], device: torch.device) -> None:
        read, written = torch.tensor([sources, targets]).to(device, non_blocking=True)
        for tensor in self.tensors.values():
            tensor.index_copy_(0, written, tensor.index_select(0, read))
        for states in self.states.values():
            for source, target in zip(sources, targets, strict=True):
                states.copy_slot(source, target)


def most_capacity(tokens: int) -> int:
    """Returns the largest capacity that rows of up to that many tokens can lead to."""
    outgrown = _rounded_up(tokens, CAPACITY_STEP) - CAPACITY_STEP
    return _rounded_up(max(tokens, GROWTH * outgrown), CAPACITY_STEP)


@dataclass(frozen=True)
class Joining:
    """A row whose prompt a pass reads. Its first `start` tokens are in the slot `source` already."""

    slot: int
    source: int
    start: int
    prompt_end: int
    end: int
    """Beyond `prompt_end` lie tokens that are only scored. The answer takes their places."""


@dataclass
class CachedPass:
    """What one pass does with the cache. It has one token for each running row, and then those of the joining rows."""

    cache: KeyValueCache
    running: list[int]
    """The slots of the running rows, in rising order."""
    lengths: list[int]
    """The tokens that each of them has in the cache."""
    joining: list[Joining]
    prompts: Segments
    """Those of the joining rows alone."""
    device: torch.device
    _layers: int = 0
    _masks: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.cache.reserve(max([length + 1 for length in self.lengths] + [row.end for row in self.joining], default=0))
        self.slots, self._places = torch.tensor([self.running, self.lengths]).long().to(self.device, non_blocking=True)

    def store(self, name: Any, new: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Writes the pass's [tokens, heads, width]. Returns the whole tensor, and each joining row's part of it."""
        held = self.cache.tensor(name, new)
        first = len(self.running)
        if first:
            held[self.slots, :, self._places] = new[:first]
        rows = []
        for row in self.joining:  # in order, since one may take its prefix from another
            own = held[row.slot].transpose(0, 1)
            if row.source != row.slot:
                own[: row.start] = held[row.source].transpose(0, 1)[: row.start]
            own[row.start : row.end] = new[first : first + row.end - row.start]
            own[row.end :].zero_()  # a mask does not hide an earlier row's NaN
            first += row.end - row.start
            rows.append(own[: row.end])
        return held, rows

    def attend(
        self,
        reach: Reach,
        window: int | None,
        attend: Attend,
        masked: AttendMasked,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        """Stores the next layer's keys and values, and attends. All tensors are [tokens, heads, width]."""
        if not (self.running or self.joining):  # filler, which keeps a rank in step
            return torch.zeros_like(query)
        self._layers += 1
        keys, own_keys = self.store(("keys", self._layers), key)
        values, own_values = self.store(("values", self._layers), value)
        first, outputs = len(self.running), []
        if self.running:
            mask = self._mask(window or 0, reach.chunk, query.dtype)
            outputs.append(self._step(masked, query[:first], keys, values, mask))
        if self.joining:
            whole = torch.cat(own_keys), torch.cat(own_values)
            outputs.append(attend_within(reach, window, attend, query[first:], *whole, self.prompts))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _step(self, masked: AttendMasked, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Attends in all slots up to the last running one, which needs no copy of their keys."""
        slots, span = len(mask), mask.shape[3]
        has_gaps = slots > len(query)
        if has_gaps:
            query = query.new_zeros(slots, *query.shape[1:]).index_copy_(0, self.slots, query)
        # The heads that share keys count as more queries of one head.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        output = masked(grouped, keys[:slots, :, :span], values[:slots, :, :span], mask).flatten(1, 2)
        return output.index_select(0, self.slots) if has_gaps else output

    def _mask(self, window: int, chunk: int, dtype: torch.dtype) -> Tensor:
        """Returns [slots, 1, 1, span]. A slot without a running row sees its first place."""
        if (window, chunk) not in self._masks:
            last = self._places.new_zeros(self.running[-1] + 1).index_copy_(0, self.slots, self._places)[:, None]
            places = torch.arange(_rounded_up(max(self.lengths) + 1, SPAN_STEP), device=self.device)
            hidden = places > last
            if window:
                hidden |= places <= last - window
            if chunk:
                hidden |= places < last - last % chunk
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
            self._masks[window, chunk] = mask[:, None, None]
        return self._masks[window, chunk]


def _rounded_up(number: float, step: int) -> int:
    return math.ceil(number / step) * step
