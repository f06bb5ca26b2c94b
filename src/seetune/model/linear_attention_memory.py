"""What the kernels of flash-linear-attention allocate, for the planner's tensors without data, which they cannot take.

The tests compare these sizes with the library's own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CHUNK = 64
"""The tokens that the kernels take at a time."""


@dataclass(frozen=True)
class _Needs:
    """A kernel's output, and its numbers of values beside that output and the gradients."""

    output: torch.Size
    kept: int | None = None
    """For the backward pass. With None it keeps its inputs."""
    forward: int = 0
    backward: int = 0


class _Allocate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, needs: _Needs, *inputs: Tensor) -> Tensor:
        ctx.needs, ctx.inputs = needs, [(tensor.shape, tensor.dtype) for tensor in inputs]
        ctx.save_for_backward(*(inputs if needs.kept is None else [inputs[0].new_empty(needs.kept)]))
        _working = inputs[0].new_empty(needs.forward)
        return inputs[0].new_empty(needs.output)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        _working = upstreams[0].new_empty(ctx.needs.backward)
        return None, *(upstreams[0].new_empty(shape, dtype=dtype) for shape, dtype in ctx.inputs)


def convolution(_: Any, __: Any, mixed: Tensor, weight: Tensor) -> Tensor:
    return _Allocate.apply(_Needs(mixed.shape, backward=mixed.numel()), mixed, weight)


def delta_rule(_: Any, rows: Any, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Tensor:
    _, tokens, heads, width = value.shape
    both, values = query.numel() + key.numel(), value.numel()
    keys_by_value_head = tokens * heads * key.shape[-1]
    states = len(rows.chunks) * heads * key.shape[-1] * width
    needs = _Needs(
        value.shape,
        kept=both + values + tokens * heads * CHUNK,
        forward=both + keys_by_value_head + 2 * values + states,
        backward=3 * keys_by_value_head + 3 * values + 2 * states,
    )
    return _Allocate.apply(needs, query, key, value, *others)


def gated_norm(_: Any, __: Any, heads: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return _Allocate.apply(_Needs(heads.shape), heads, gate, weight)
