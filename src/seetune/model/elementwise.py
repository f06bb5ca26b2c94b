"""The norm, the rotary embedding and an MLP's gate in torch's own operations, with few passes over their tensors.

Each keeps for the backward pass what its GPU kernel keeps, so that a memory plan holds for both. Without
gradients they go around autograd, whose bookkeeping takes longer than their work on the few tokens of generation.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

Activation = Literal["silu", "gelu"]
"""GELU is the approximation by tanh."""


def _normalized(hidden: Tensor, weight: Tensor, epsilon: float, rounds_last: bool) -> tuple[Tensor, Tensor]:
    """Also returns the factor of each row."""
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(weight.shape[0]).add_(epsilon).rsqrt_()
    if rounds_last:
        return (hidden * scale).mul_(weight).to(hidden.dtype), scale
    normal = (hidden * scale).to(hidden.dtype)
    return normal.mul_(weight) if weight.dtype == normal.dtype else normal * weight, scale


class _Normalize(torch.autograd.Function):
    """It keeps its input alone, where autograd would also keep the normalized copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, rounds_last: bool) -> Tensor:
        normal, scale = _normalized(hidden, weight, epsilon, rounds_last)
        ctx.save_for_backward(hidden, weight, scale)
        return normal

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, scale = ctx.saved_tensors
        upstream = upstreams[0]
        normal = hidden * scale
        factors = weight.float()
        by_factors = upstream * normal
        by_weight = by_factors.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = by_factors.mul_(factors).mean(-1, keepdim=True)
        return normal.mul_(-along).addcmul_(upstream, factors).mul_(scale), by_weight, None, None


def normalize(hidden: Tensor, weight: Tensor, epsilon: float, offset: float, rounds_last: bool) -> Tensor:
    """RMS norm, times `offset + weight`. Llama rounds to the input's type before that product, and Gemma after."""
    arguments = hidden, offset + weight.float() if offset else weight, epsilon, rounds_last
    return _Normalize.apply(*arguments) if torch.is_grad_enabled() else _normalized(*arguments)[0]


class _Rotate(torch.autograd.Function):
    """Its derivative is the same rotation backwards."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(upstreams[0], cos, sin, -1), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    width = cos.shape[-1]
    if width < heads.shape[-1]:
        return torch.cat([_rotated(heads[..., :width], cos, sin, direction), heads[..., width:]], dim=-1)
    rotated = heads * cos
    (first, second), (left, right), sin = rotated.chunk(2, -1), heads.chunk(2, -1), sin[..., : width // 2]
    first.addcmul_(right, sin, value=-direction)
    second.addcmul_(left, sin, value=direction)
    return rotated.to(heads.dtype)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates [tokens, heads, width] by tables of [tokens, width or less], whose two halves are equal."""
    cos, sin = cos[:, None], sin[:, None]
    if not torch.is_grad_enabled():
        return _rotated(query, cos, sin, 1), _rotated(key, cos, sin, 1)
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)


def _activated(gate: Tensor, activation: Activation) -> Tensor:
    return silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")


class _Gate(torch.autograd.Function):
    """It keeps its two inputs, where autograd would also keep the activated one."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _activated(gate, activation).mul_(up)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        by_gate = upstreams[0] * up
        if ctx.activation == "silu":
            torch.ops.aten.silu_backward(by_gate, gate, grad_input=by_gate)
        else:
            torch.ops.aten.gelu_backward(by_gate, gate, approximate="tanh", grad_input=by_gate)
        return by_gate, _activated(gate, ctx.activation).mul_(upstreams[0]), None


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return _Gate.apply(gate, up, activation) if torch.is_grad_enabled() else _activated(gate, activation).mul_(up)


def gated_with_adapters(
    gate: Tensor, up: Tensor, narrow: Tensor, to_gate: Tensor, to_up: Tensor, activation: Activation
) -> Tensor:
    """Adds two adapters of one rank first. `narrow` has the rows of both, side by side."""
    of_gate, of_up = narrow.chunk(2, dim=1)
    return gated(gate.addmm(of_gate, to_gate.T), up.addmm(of_up, to_up.T), activation)


class Operations(NamedTuple):
    """The forms that a model computes with. A GPU's kernels take the place of these."""

    normalize: Callable[..., Tensor] = normalize
    rotate: Callable[..., tuple[Tensor, Tensor]] = rotate
    gated: Callable[..., Tensor] = gated
    gated_with_adapters: Callable[..., Tensor] = gated_with_adapters
