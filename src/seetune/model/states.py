"""Generation through the modules that carry a state along a row, such as convolutions and linear attention.

A state cannot be cut back to a prefix. So the cache keeps these modules' inputs, and here alone a joining row goes
through a shared prefix again, as it does in training.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from seetune.core.batch import Segments
from seetune.families.row_by_row import carries_state
from seetune.model.kv_cache import CachedPass

Forward = Callable[[Tensor, Cache | None], Tensor]
"""A module's stock forward pass on [rows, tokens, width], with transformers' cache for those rows."""


class _Stacked:
    """One convolution's and one recurrence's state for each slot. All running rows take their step together."""

    def __init__(self, module: Any, slots: int) -> None:
        self._number, self._slots = module.layer_idx, slots
        self._held: dict[str, Tensor] = {}

    def empty(self) -> Cache:
        return Cache([LinearAttentionLayer()] * (self._number + 1))

    def keep(self, slots: Tensor | int, cache: Cache) -> None:
        layer = cache.layers[0]
        for name, state in (("convolution", layer.conv_states[0]), ("recurrence", layer.recurrent_states[0])):
            if state is not None:
                if name not in self._held:
                    self._held[name] = state.new_zeros(self._slots, *state.shape[1:])
                self._held[name][slots] = state[0] if isinstance(slots, int) else state

    def copy_slot(self, source: int, target: int) -> None:
        for held in self._held.values():
            held[target] = held[source]

    def step(self, forward: Forward, hidden: Tensor, own: CachedPass) -> Tensor:
        cache = self.empty()
        cache.update_conv_state(self._held["convolution"][own.slots], self._number)
        if "recurrence" in self._held:
            cache.update_recurrent_state(self._held["recurrence"][own.slots], self._number)
        output = forward(hidden, cache)
        self.keep(own.slots, cache)
        return output


class _Apart:
    """Keys and values for each slot, of an attention module that takes a token's place from the length of its cache."""

    def __init__(self, module: Any, slots: int) -> None:
        self._number = module.layer_idx
        self._held: dict[int, Cache] = {}

    def empty(self) -> Cache:
        return Cache([DynamicLayer()] * (self._number + 1))

    def keep(self, slot: int, cache: Cache) -> None:
        self._held[slot] = cache

    def copy_slot(self, source: int, target: int) -> None:
        self._held[target] = copy.deepcopy(self._held[source])

    def step(self, forward: Forward, hidden: Tensor, own: CachedPass) -> Tensor:
        return torch.cat([forward(row[None], self._held[slot]) for row, slot in zip(hidden, own.running, strict=True)])


_KINDS = {"GatedDeltaNet": _Stacked, "Lfm2ShortConv": _Stacked, "BambaMixer": _Stacked, "Llama4TextAttention": _Apart}
"""By the end of the stock class's name. The tests compare each with the stock `generate`."""


def kind_of(module: nn.Module) -> Any:
    """Returns the class that holds this module's states, or None if they are not known."""
    names = [stock.__name__ for stock in type(module).__mro__]
    return next((kind for ending, kind in _KINDS.items() if any(name.endswith(ending) for name in names)), None)


def bytes_per_token(config: Any, layers: Iterable[nn.Module], dtype: torch.dtype) -> int:
    """Returns what one place of one slot takes: keys and values, and the inputs of the modules that carry a state.

    A layer with a sliding window has as many places as any other.
    """
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    stateful = [layer for layer in layers if any(map(carries_state, layer.children()))]
    attending = config.num_hidden_layers - sum(not hasattr(layer, "self_attn") for layer in stateful)
    return (attending * 2 * heads * width + len(stateful) * config.hidden_size) * dtype.itemsize


def bytes_per_slot(layers: Iterable[nn.Module]) -> int:
    """Returns what a slot's recurrent states take, in float32, however many tokens it has."""
    shapes = ("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "head_dim", "ssm_state_size")
    stateful = [module for layer in layers for module in layer.children() if carries_state(module)]
    return 4 * sum(math.prod(getattr(module, name, 0) for name in shape) for module in stateful for shape in shapes)


@contextmanager
def with_states(modules: Sequence[Any]) -> Iterator[None]:
    """Makes the modules read and write the cache that comes with a pass's segments."""
    for module in modules:
        module.forward = partial(_forward, module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _forward(module: Any, hidden_states: Tensor, *others: Any, segments: Segments, **options: Any) -> Any:
    own: CachedPass = segments.cache
    rest: list[tuple[Any, ...]] = []

    def forward(hidden: Tensor, cache: Cache | None) -> Tensor:
        output = type(module).forward(module, hidden, *others, **options | {"cache": cache})
        if not isinstance(output, tuple):
            return output
        rest.append(output[1:])
        return output[0]

    if module not in own.cache.states:
        own.cache.states[module] = kind_of(module)(module, own.cache.slots)
    states, tokens, outputs = own.cache.states[module], hidden_states.transpose(0, 1), []
    _, inputs = own.store(module, tokens)
    if own.running:
        outputs.append(states.step(forward, tokens[: len(own.running)], own).transpose(0, 1))
    for row, whole in zip(own.joining, inputs, strict=True):
        cache, whole = states.empty(), whole.transpose(0, 1)
        outputs.append(forward(whole[:, : row.prompt_end], cache)[:, row.start :])
        states.keep(row.slot, cache)
        if row.end > row.prompt_end:
            outputs.append(forward(whole[:, row.prompt_end :], copy.deepcopy(cache)))
    joined = torch.cat(outputs, dim=1) if outputs else forward(hidden_states, None)  # filler
    return (joined, *rest[0]) if rest else joined
