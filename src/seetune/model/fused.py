"""Stock norms and attention modules with the same weights and results, in fewer passes over their tensors.

A compiler fuses these itself, so under one the stock code runs.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from seetune.core.batch import Segments

Rotary = tuple[Tensor, Tensor]


class _Normalize(torch.autograd.Function):
    """It keeps its input alone, where autograd would also keep the normalized copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        normal = (hidden * scale).to(hidden.dtype)
        return normal.mul_(weight) if weight.dtype == normal.dtype else normal * weight

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        upstream, normal, factors = upstreams[0], hidden * scale, weight.float()
        by_factors = upstream * normal
        by_weight = by_factors.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = by_factors.mul_(factors).mean(-1, keepdim=True)
        return normal.mul_(-along).addcmul_(upstream, factors).mul_(scale), by_weight, None


class _Rotate(torch.autograd.Function):
    """Rotary embedding. Its derivative is the same rotation backwards."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(upstreams[0], cos, sin, -1), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Both halves of `sin` are the same."""
    rotated, half = heads * cos, heads.shape[-1] // 2
    rotated[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-direction)
    rotated[..., half:].addcmul_(heads[..., :half], sin[..., :half], value=direction)
    return rotated.to(heads.dtype)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary, segments: Segments) -> Tensor:
    """From [tokens, heads, width] to [tokens, heads x width]."""
    cos, sin = (table.view(len(query), 1, -1) for table in rotary)
    query, key = _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)
    kernel = AttentionInterface()[module.config._attn_implementation]
    batched = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    dropout = module.attention_dropout * module.training
    return kernel(module, *batched, None, module.scaling, dropout, segments)[0].reshape(len(query), -1)


def _norm(self: Any, hidden_states: Tensor) -> Tensor:
    return _Normalize.apply(hidden_states, self.weight, self.variance_epsilon)


def _text_attention(
    self: Any, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> tuple[Tensor, None]:
    rows = hidden_states.squeeze(0)
    query, key, value = (to(rows).unflatten(1, (-1, self.head_dim)) for to in (self.q_proj, self.k_proj, self.v_proj))
    if hasattr(self, "q_norm"):
        query, key = self.q_norm(query), self.k_norm(key)
    return self.o_proj(_attend(self, query, key, value, position_embeddings, segments))[None], None


def _tower_attention(
    self: Any, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> Tensor:
    query, key, value = self.qkv(hidden_states).unflatten(1, (3, self.num_heads, -1)).unbind(1)
    return self.proj(_attend(self, query, key, value, position_embeddings, segments))


_TEXT = "Qwen2", "Llama", "Qwen2VL", "Qwen2_5_VL", "Qwen3VLText", "Qwen3VLMoeText"
_TOWERS = "", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"
FORWARDS: dict[str, Any] = {
    **{f"{name}RMSNorm": _norm for name in (*_TEXT, "DeepseekV3")},
    **{f"{name}Attention": _text_attention for name in _TEXT},
    **{f"{name}VisionAttention": _tower_attention for name in _TOWERS},
}
"""By the name of the stock class. Others with like names compute something else, such as Qwen3.5's norm."""


@cache
def _fused_class(stock: Any) -> type[nn.Module]:
    fused = FORWARDS[stock.__name__]

    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        packed = fused is _norm or "segments" in options  # generation has a cache instead
        return (fused if packed and not torch.compiler.is_compiling() else stock.forward)(self, *arguments, **options)

    return type(f"Fused{stock.__name__}", (stock,), {"forward": forward})


def fuse(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if type(module).__name__ in FORWARDS:
            module.__class__ = _fused_class(module.__class__)
