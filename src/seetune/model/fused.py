"""Stock modules with the same weights and results, in fewer passes over their tensors.

`kernel_check.py` compares each with its stock form at the start of a run. A compiler fuses them itself, so under one
the stock code runs.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import Linear as PeftLinear
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AttentionInterface

from seetune.core.batch import Segments

Rotary = tuple[Tensor, Tensor]


class _Normalize(torch.autograd.Function):
    """RMS norm. It keeps its input alone, where autograd would also keep the normalized copy.

    Llama rounds to the input's type before it applies the weight, and Gemma after.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, rounds_last: bool) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        if rounds_last:
            return (hidden * scale).mul_(weight).to(hidden.dtype)
        normal = (hidden * scale).to(hidden.dtype)
        return normal.mul_(weight) if weight.dtype == normal.dtype else normal * weight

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


class _Rotate(torch.autograd.Function):
    """Rotary embedding. Its derivative is the same rotation backwards."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, dim=-1)
        return _rotated(heads, cos, first, second, 1)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, dim=-1)
        return _rotated(upstreams[0], cos, second, first, -1), None, None


def _rotated(heads: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int) -> Tensor:
    rotated = heads * cos
    half = heads.shape[-1] // 2
    rotated[..., :half].addcmul_(heads[..., half:], first_sin, value=-direction)
    rotated[..., half:].addcmul_(heads[..., :half], second_sin, value=direction)
    return rotated.to(heads.dtype)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary, segments: Segments) -> Tensor:
    """Rotates and attends, from [tokens, heads, width] to [tokens, heads x width]."""
    cos, sin = (table.view(len(query), 1, -1) for table in rotary)
    query, key = _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)
    kernel = AttentionInterface()[module.config._attn_implementation]
    batched = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    dropout = module.attention_dropout if module.training else 0.0
    window = getattr(module, "sliding_window", None)
    output, _ = kernel(module, *batched, None, module.scaling, dropout, segments, sliding_window=window)
    return output.reshape(len(query), -1)


def _norm(self: Any, hidden_states: Tensor) -> Tensor:
    if hasattr(self, "eps"):  # the form of Gemma 1 to 3, whose weight starts at zero
        return _Normalize.apply(hidden_states, 1 + self.weight.float(), self.eps, True)
    is_like_gemma_4 = hasattr(self, "with_scale")
    return _Normalize.apply(hidden_states, self.weight, self.variance_epsilon, is_like_gemma_4)


def _text_attention(
    self: Any, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> tuple[Tensor, None]:
    rows = hidden_states.squeeze(0)
    query, key, value = (to(rows).unflatten(1, (-1, self.head_dim)) for to in (self.q_proj, self.k_proj, self.v_proj))
    if hasattr(self, "q_norm"):
        query, key = self.q_norm(query), self.k_norm(key)
    return self.o_proj(_attend(self, query, key, value, position_embeddings, segments))[None], None


def _vision_attention(
    self: Any, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> Tensor:
    query, key, value = self.qkv(hidden_states).unflatten(1, (3, self.num_heads, -1)).unbind(1)
    return self.proj(_attend(self, query, key, value, position_embeddings, segments))


def _patch_projection(self: Any, patches: Tensor) -> Tensor:
    """Convolves whole patches by a matrix product. Some torch releases run the convolution 10 times slower."""
    return linear(patches.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


def _lora(self: Any, x: Tensor) -> Tensor:
    """Adds the adapter in place. PEFT makes three more tensors of the output's size, which costs more than the rest."""
    if self.disable_adapters or self.merged:
        return PeftLinear.forward(self, x)
    rows = x.flatten(0, -2)
    output = self.base_layer(rows)
    narrow = linear(self.lora_dropout.default(rows), self.lora_A.default.weight)
    # Autocast passes over operations in place. In this layout, a CPU computes the gradients up to four times as fast.
    up = self.lora_B.default.weight.T.to(output.dtype, memory_format=torch.contiguous_format, copy=True)
    return output.addmm_(narrow, up, alpha=self.scaling["default"]).unflatten(0, x.shape[:-1])


Example = tuple[Tensor, dict[str, Any]]
"""A module's input on the CPU, and its other arguments on the device."""
_LENGTHS = 9, 7


def _norm_example(module: Any, random: torch.Generator, _: torch.device) -> Example:
    sizes = torch.logspace(-3, 1, 16)[:, None]  # epsilon shows only in small rows
    return sizes * torch.randn(len(sizes), len(module.weight), generator=random), {}


def _attention_example(module: Any, random: torch.Generator, device: torch.device) -> Example:
    tokens = sum(_LENGTHS)
    in_encoder = hasattr(module, "qkv")
    rows = (tokens,) if in_encoder else (1, tokens)
    hidden = 3 * torch.randn(*rows, (module.qkv if in_encoder else module.q_proj).in_features, generator=random)
    rotary = tuple(torch.randn(*rows, module.head_dim, generator=random).to(device) for _ in range(2))
    options = {"position_embeddings": rotary, "segments": Segments.of(_LENGTHS).to(device)}
    return hidden, options | ({"cu_seqlens": np.array([0, tokens])} if in_encoder else {"attention_mask": None})


def _patch_example(module: Any, random: torch.Generator, _: torch.device) -> Example:
    return torch.randn(4, module.in_channels, *module.kernel_size, generator=random), {}


def _lora_example(module: Any, random: torch.Generator, _: torch.device) -> Example:
    return torch.randn(2, 8, module.in_features, generator=random), {}


@dataclass(frozen=True)
class Replacement:
    """A forward method of ours for a stock class."""

    forward: Callable[..., Any]
    example: Callable[[Any, torch.Generator, torch.device], Example]
    needs_segments: bool = False
    """Generation has a cache instead, and gets the stock method."""


REPLACEMENTS = {
    "RMSNorm": Replacement(_norm, _norm_example),
    "VisionAttention": Replacement(_vision_attention, _attention_example, needs_segments=True),
    "Attention": Replacement(_text_attention, _attention_example, needs_segments=True),
    "Conv3d": Replacement(_patch_projection, _patch_example),
}
"""By the end of the stock class's name; the first that fits. Each family names the classes that may be replaced."""
LORA = Replacement(_lora, _lora_example)


def replacement_for(module: Any, names: Collection[str]) -> Replacement | None:
    if type(module) is PeftLinear:
        return LORA if not module.lora_variant and type(module.base_layer) is nn.Linear else None
    name = type(module).__name__
    if name not in names or not getattr(module, "with_scale", True):  # such a norm has no weight
        return None
    return next(replacement for ending, replacement in REPLACEMENTS.items() if name.endswith(ending))


def adapter_layers(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the LoRA layers in these blocks.

    Engines gather a block whole. Our form needs that, since it uses its submodules' weights without calling them.
    """
    return [module for block in blocks for module in block.modules() if type(module) is PeftLinear]


@cache
def _fused_class(stock: Any, replacement: Replacement) -> type[nn.Module]:
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        applies = ("segments" in options or not replacement.needs_segments) and not torch.compiler.is_compiling()
        return (replacement.forward if applies else stock.forward)(self, *arguments, **options)

    return type(f"Fused{stock.__name__}", (stock,), {"forward": forward})


def fuse(model: nn.Module, blocks: Iterable[nn.Module], names: Collection[str], unsound: Collection[type]) -> None:
    """Gives the named classes, and the LoRA layers in `blocks`, their faster forms. `unsound` classes stay."""
    module: Any
    for module in [*(one for one in model.modules() if type(one) is not PeftLinear), *adapter_layers(blocks)]:
        if type(module) not in unsound and (replacement := replacement_for(module, names)):
            module.__class__ = _fused_class(module.__class__, replacement)
