"""The linear attention of Qwen3.5 and Qwen3-Next on a whole pack, where the stock layer takes one row at a time.

The layer has three operations beside its projections. Each has a plain form, and a kernel in flash-linear-attention.
`linear_attention_check.py` chooses between them at the start of a run.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.functional import conv1d, silu, softplus

from seetune.core.batch import Segments
from seetune.core.outside_code import hidden
from seetune.model import linear_attention_memory as memory
from seetune.model.linear_attention_memory import CHUNK

LAYERS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
PACKING = "packing"
"""In a choice, beside the names of operations: the layer takes a whole pack."""


def stock_class(module: nn.Module) -> Any:
    """Returns transformers' class of a layer that we can pack, and None for any other module."""
    return next((kind for kind in type(module).__mro__ if kind.__name__ in LAYERS), None)


@dataclass(frozen=True)
class Rows:
    """A pack's rows, each with its own copy of a shared prefix."""

    lengths: tuple[int, ...]
    offsets: Tensor
    chunks: Tensor
    """For each chunk of 64 tokens, its row and its number there. The library would wait for the device to count."""
    apart: Tensor
    """Where each token lies once the rows are further apart than the convolution reaches."""
    own: Tensor | None
    """Where the pack's tokens lie among these, if it holds a shared prefix only once."""

    @classmethod
    def of(cls, segments: Segments, reach: int) -> "Rows":
        """Only the first layer of a pass works them out."""
        if (name := f"linear attention {reach}") not in segments.cuts:
            lengths, device = segments.key_lengths, segments.key_offsets.device
            chunks = [(row, number) for row, length in enumerate(lengths) for number in range(-(-length // CHUNK))]
            spans = [range(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
            apart = [torch.arange(span.start, span.stop) + row * reach for row, span in enumerate(spans)]
            own = [torch.arange(span.stop - own, span.stop) for span, own in zip(spans, segments.lengths, strict=True)]
            segments.cuts[name] = cls(
                lengths,
                segments.key_offsets,
                torch.tensor(chunks, dtype=torch.int32).to(device, non_blocking=True),
                torch.cat(apart).to(device, non_blocking=True),
                None if segments.key_places is None else torch.cat(own).to(device, non_blocking=True),
            )
        return segments.cuts[name]


@cache
def library(module: str) -> Any:
    """Imports a part of flash-linear-attention, without its models, which would replace some of transformers'."""
    logging.getLogger("fla").setLevel(logging.ERROR)  # it advises on versions, where the check at the start decides
    with hidden("fla.layers", "fla.models"), warnings.catch_warnings(action="ignore"):
        return import_module(f"fla.{module}")


def _plain_convolution(_: Any, rows: Rows, mixed: Tensor, weight: Tensor) -> Tensor:
    """Puts zeros between the rows, so that one call takes them all and none reaches into the next."""
    channels, reach = len(weight), weight.shape[-1] - 1
    length = mixed.shape[1] + reach * (len(rows.lengths) - 1)
    spread = mixed.new_zeros(1, length, channels).index_copy_(1, rows.apart, mixed)
    convolved = conv1d(spread.mT, weight.to(mixed.dtype), padding=reach, groups=channels)
    return silu(convolved.mT.index_select(1, rows.apart))


def _fast_convolution(_: Any, rows: Rows, mixed: Tensor, weight: Tensor) -> Tensor:
    return library("modules.causal_conv1d").causal_conv1d(
        mixed, weight.squeeze(1).to(mixed.dtype), activation="silu", cu_seqlens=rows.offsets, chunk_indices=rows.chunks
    )[0]


def _plain_delta_rule(layer: Any, rows: Rows, *inputs: Tensor) -> Tensor:
    one_row = sys.modules[stock_class(layer).__module__].torch_chunk_gated_delta_rule
    by_row = zip(*(tensor.split(list(rows.lengths), 1) for tensor in inputs), strict=True)
    return torch.cat([one_row(*row, use_qk_l2norm_in_kernel=True)[0] for row in by_row], dim=1)


def _fast_delta_rule(_: Any, rows: Rows, *inputs: Tensor) -> Tensor:
    return library("ops.gated_delta_rule").chunk_gated_delta_rule(
        *inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=rows.offsets, chunk_indices=rows.chunks, chunk_size=CHUNK
    )[0]


def _plain_gated_norm(layer: Any, _: Rows, heads: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    wide = heads.float()
    normal = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + layer.layer_norm_epsilon)
    return (weight * normal.to(heads.dtype) * silu(gate.float())).to(heads.dtype)


def _fast_gated_norm(layer: Any, _: Rows, heads: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    # The library's other gated norm would stop to tune itself again whenever a pack has a new size.
    norm = library("modules.norm.layernorm_gated").rmsnorm_fn
    return norm(heads, weight.float(), None, gate, layer.layer_norm_epsilon)


@dataclass(frozen=True)
class Operation:
    """The forms of one operation. All take the layer, the rows, and then tensors."""

    plain: Callable[..., Tensor]
    fast: Callable[..., Tensor]
    traced: Callable[..., Tensor]
    """It only allocates what the fast one does."""


OPERATIONS = {
    "convolution": Operation(_plain_convolution, _fast_convolution, memory.convolution),
    "delta rule": Operation(_plain_delta_rule, _fast_delta_rule, memory.delta_rule),
    "gated norm": Operation(_plain_gated_norm, _fast_gated_norm, memory.gated_norm),
}


def _projections(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns queries, keys and values side by side, the output's gate, and the logits of strength and decay."""
    if hasattr(layer, "in_proj_qkv"):
        mixed, gate = layer.in_proj_qkv(hidden_states), layer.in_proj_z(hidden_states)
        return mixed, gate, layer.in_proj_b(hidden_states), layer.in_proj_a(hidden_states)
    fused = layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)  # Qwen3-Next
    *three, gate, strength, decay = layer.fix_query_key_value_ordering(*fused)
    return torch.cat([one.flatten(2) for one in three], dim=-1), gate, strength, decay


def packed_forward(layer: Any, hidden_states: Tensor, segments: Segments, chosen: Collection[str]) -> Tensor:
    """Runs the layer on a pack, with the kernels of the `chosen` operations."""
    rows = Rows.of(segments, layer.conv_kernel_size - 1)

    def run(name: str, *inputs: Tensor) -> Tensor:
        forms = OPERATIONS[name]
        kernel = forms.traced if isinstance(hidden_states, FakeTensor) else forms.fast
        return (kernel if name in chosen else forms.plain)(layer, rows, *inputs)

    mixed, gate, strength, decay = _projections(layer, hidden_states)
    strength, decay = strength.sigmoid(), -layer.A_log.float().exp() * softplus(decay.float() + layer.dt_bias)
    if (places := segments.key_places) is not None:  # each row's state has to pass through the shared prefix
        mixed, strength, decay = (tensor.index_select(1, places) for tensor in (mixed, strength, decay))
    mixed = run("convolution", mixed, layer.conv1d.weight)
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    query, key = (tensor.unflatten(2, (-1, layer.head_k_dim)) for tensor in (query, key))
    heads = run("delta rule", query, key, value.unflatten(2, (-1, layer.head_v_dim)), decay, strength)
    if rows.own is not None:
        heads = heads.index_select(1, rows.own)
    return layer.out_proj(run("gated norm", heads, gate.reshape(heads.shape), layer.norm.weight).flatten(2))


@cache
def _packed_class(row_by_row: Any, chosen: frozenset[str]) -> type[nn.Module]:
    def forward(
        self: Any, hidden_states: Tensor, *others: Any, segments: Segments | None = None, **options: Any
    ) -> Any:
        if segments is None:
            return row_by_row.forward(self, hidden_states, *others, **options)
        return packed_forward(self, hidden_states, segments, chosen)

    return type("PackedLinearAttention", (row_by_row,), {"forward": forward})


def apply(model: nn.Module, chosen: frozenset[str]) -> None:
    """Makes the model's linear attention follow a choice. Without segments, it stays as it is."""
    module: Any
    for module in filter(stock_class, model.modules()) if PACKING in chosen else ():
        module.__class__ = _packed_class(module.__class__, chosen)
