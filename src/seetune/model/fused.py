"""Stock modules with the same weights and results, in fewer passes over their tensors.

`kernel_check.py` compares each with its stock form at the start of a run. A compiler fuses them itself, so under one
the stock code runs.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import Linear as PeftLinear
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, pad
from transformers import AttentionInterface

from seetune.core.batch import Segments
from seetune.model.elementwise import Activation, Operations, gated_with_adapters
from seetune.model.products import THIN, prefers_onednn
from seetune.model.projections import Projection, have_one_scale, plain_linear, project, projection_of

Rotary = tuple[Tensor, Tensor]
ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu"}
_GATED_MLP = "down_proj", "act_fn", "gate_proj", "up_proj"
"""The names that the code of Llama's MLP uses, as that of most models does."""
ALIGNMENT = 8
"""cuBLAS keeps its fastest kernels for matrices whose rows are a multiple of this."""


def _projections(*layers: Any) -> list[Projection] | None:
    """Returns their tensors, if computing with those is the same as calling the layers."""
    found = []
    for layer in layers:
        is_known = type(layer) is nn.Linear or getattr(type(layer), "replacement", None) in (LINEAR, LORA)
        if not is_known or layer._forward_hooks or layer._forward_pre_hooks or not (own := projection_of(layer)):
            return None
        found.append(own)
    return found if have_one_scale(found) else None


def _together(rows: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    projections = _projections(*layers)
    return project(rows, projections) if projections else [layer(rows) for layer in layers]


def _attend(
    module: Any, forms: Operations, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary, segments: Segments
) -> Tensor:
    """Rotates and attends, from [tokens, heads, width] to [tokens, heads x width]."""
    query, key = forms.rotate(query, key, *(table.view(len(query), -1) for table in rotary))
    kernel = AttentionInterface()[module.config._attn_implementation]
    batched = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    dropout = module.attention_dropout if module.training else 0.0
    window = getattr(module, "sliding_window", None)
    output, _ = kernel(module, *batched, None, module.scaling, dropout, segments, sliding_window=window)
    return output.reshape(len(query), -1)


def norm_settings(norm: Any) -> tuple[float, float, bool]:
    """Returns what `Operations.normalize` takes after the weight."""
    if hasattr(norm, "eps"):  # the form of Gemma 1 to 3, whose weight starts at zero
        return norm.eps, 1.0, True
    is_like_gemma_4 = hasattr(norm, "with_scale")
    return norm.variance_epsilon, 0.0, is_like_gemma_4


def _norm(self: Any, forms: Operations, hidden_states: Tensor) -> Tensor:
    return forms.normalize(hidden_states, self.weight, *norm_settings(self))


def _layer_norm(self: Any, _: Operations, hidden: Tensor) -> Tensor:
    """On a GPU, autocast would copy input and output in float32. The kernel computes in float32 without that."""
    with torch.autocast(hidden.device.type, enabled=self.weight is not None and self.weight.dtype != hidden.dtype):
        return layer_norm(hidden, self.normalized_shape, self.weight, self.bias, self.eps)


def _text_attention(
    self: Any, forms: Operations, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> tuple[Tensor, None]:
    projected = _together(hidden_states.squeeze(0), self.q_proj, self.k_proj, self.v_proj)
    query, key, value = (tensor.unflatten(1, (-1, self.head_dim)) for tensor in projected)
    gate = None
    if self.q_proj.out_features == 2 * self.o_proj.in_features:  # Qwen3.5 follows each query with a gate
        query, gate = query.unflatten(1, (-1, 2)).unbind(2)
    if hasattr(self, "q_norm"):
        query, key = self.q_norm(query), self.k_norm(key)
    output = _attend(self, forms, query, key, value, position_embeddings, segments)
    if gate is not None:
        output = output * gate.sigmoid().flatten(1)
    return self.o_proj(output)[None], None


def _vision_attention(
    self: Any, forms: Operations, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> Tensor:
    query, key, value = self.qkv(hidden_states).unflatten(1, (3, self.num_heads, -1)).unbind(1)
    return self.proj(_attend(self, forms, query, key, value, position_embeddings, segments))


def _aligned(gate: Projection, up: Projection, down: Projection) -> list[Projection]:
    """Widens an MLP without adapters by units that are always zero."""
    more = -len(gate.weight) % ALIGNMENT
    inner = [
        Projection(pad(one.weight, (0, 0, 0, more)), None if one.bias is None else pad(one.bias, (0, more)))
        for one in (gate, up)
    ]
    return [*inner, Projection(pad(down.weight, (0, more)), down.bias)]


def _gated_mlp(self: Any, forms: Operations, hidden: Tensor) -> Tensor:
    rows, activation = hidden.flatten(0, -2), ACTIVATIONS[type(self.act_fn).__name__]
    projections = _projections(self.gate_proj, self.up_proj, self.down_proj)
    if not projections:
        inner = forms.gated(*_together(rows, self.gate_proj, self.up_proj), activation)
        return self.down_proj(inner).unflatten(0, hidden.shape[:-1])
    gate, up, down = projections
    # The padded weights are copies, which a backward pass would keep.
    is_worth_aligning = rows.is_cuda and not rows.requires_grad and len(gate.weight) % ALIGNMENT
    if is_worth_aligning and all(one.up is None and not one.weight.requires_grad for one in projections):
        gate, up, down = _aligned(gate, up, down)
    has_kernel = forms.gated_with_adapters is not gated_with_adapters
    if has_kernel and gate.up is not None and up.up is not None and gate.up.shape[1] == up.up.shape[1] <= THIN:
        inner = forms.gated_with_adapters(*project(rows, [gate, up], adds_adapters=False), activation)
    else:
        inner = forms.gated(*project(rows, [gate, up]), activation)
    return project(inner, [down])[0].unflatten(0, hidden.shape[:-1])


def _patch_projection(self: Any, _: Operations, patches: Tensor) -> Tensor:
    """Convolves whole patches by a matrix product. Some torch releases run the convolution 10 times slower."""
    return linear(patches.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


def _linear(self: Any, _: Operations, hidden: Tensor) -> Tensor:
    return plain_linear(self, hidden)


def _lora(self: Any, _: Operations, x: Tensor) -> Tensor:
    """Adds the adapter in place. PEFT makes three more tensors of the output's size, which costs more than the rest."""
    if self.disable_adapters and self.merged:
        return PeftLinear.forward(self, x)
    rows = x.flatten(0, -2)
    if projection := projection_of(self):
        return project(rows, [projection])[0].unflatten(0, x.shape[:-1])
    output = plain_linear(self.base_layer, rows)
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
    rotary = tuple(torch.randn(*rows, module.head_dim // 2, generator=random).tile(2).to(device) for _ in range(2))
    options = {"position_embeddings": rotary, "segments": Segments.of(_LENGTHS).to(device)}
    return hidden, options | ({"cu_seqlens": np.array([0, tokens])} if in_encoder else {"attention_mask": None})


def _mlp_example(module: Any, random: torch.Generator, _: torch.device) -> Example:
    return 3 * torch.randn(2, 8, module.gate_proj.in_features, generator=random), {}


def _patch_example(module: Any, random: torch.Generator, _: torch.device) -> Example:
    return torch.randn(4, module.in_channels, *module.kernel_size, generator=random), {}


def _linear_example(module: Any, random: torch.Generator, _: torch.device) -> Example:
    return torch.randn(2, 8, module.in_features, generator=random), {}


@dataclass(frozen=True)
class Replacement:
    """A forward method of ours for a stock class."""

    forward: Callable[..., Any]
    example: Callable[[Any, torch.Generator, torch.device], Example]
    needs_segments: bool = False
    """The stock model's own generation has a cache instead, and gets the stock method."""
    only_in_blocks: bool = False
    """For one that uses its submodules' weights without calling them. Engines gather a block whole."""


NORM = Replacement(_norm, _norm_example)
REPLACEMENTS = {
    "RMSNorm": NORM,
    "VisionAttention": Replacement(_vision_attention, _attention_example, needs_segments=True),
    "Attention": Replacement(_text_attention, _attention_example, needs_segments=True, only_in_blocks=True),
    "Conv3d": Replacement(_patch_projection, _patch_example),
}
"""By the end of the stock class's name; the first that fits. Each family names the classes that may be replaced."""
MLP = Replacement(_gated_mlp, _mlp_example, only_in_blocks=True)
LAYER_NORM = Replacement(_layer_norm, _norm_example, only_in_blocks=True)
LINEAR = Replacement(_linear, _linear_example)
LORA = Replacement(_lora, _linear_example, only_in_blocks=True)


def _is_gated_mlp(module: Any) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_names == _GATED_MLP and type(module.act_fn).__name__ in ACTIVATIONS


def replacement_for(module: Any, names: Collection[str]) -> Replacement | None:
    if type(module) is PeftLinear:
        return LORA if not module.lora_variant and type(module.base_layer) is nn.Linear else None
    if type(module) is nn.Linear:
        return LINEAR if prefers_onednn() else None
    if type(module) is nn.LayerNorm:
        return LAYER_NORM if module.weight is not None and module.weight.ndim == 1 else None
    if _is_gated_mlp(module):
        return MLP
    name = type(module).__name__
    if name not in names or not getattr(module, "with_scale", True):  # such a norm has no weight
        return None
    return next(replacement for ending, replacement in REPLACEMENTS.items() if name.endswith(ending))


def adapter_layers(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for block in blocks for module in block.modules() if type(module) is PeftLinear]


@cache
def _fused_class(stock: Any, replacement: Replacement, forms: Operations) -> type[nn.Module]:
    @wraps(stock.forward)  # its signature tells whether an MLP can run in pieces
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if ("segments" in options or not replacement.needs_segments) and not torch.compiler.is_compiling():
            return replacement.forward(self, forms, *arguments, **options)
        return stock.forward(self, *arguments, **options)

    return type(f"Fused{stock.__name__}", (stock,), {"forward": forward, "replacement": replacement})


def fuse(
    model: nn.Module, blocks: Iterable[nn.Module], names: Collection[str], unsound: Collection[type], forms: Operations
) -> None:
    """Gives the named classes and the common ones their faster forms. `unsound` classes stay."""
    in_blocks = {module for block in blocks for module in block.modules()}
    # PEFT, and whoever merges an adapter, must find the plain layers inside it.
    wrappers = [module for module in model.modules() if hasattr(module, "base_layer")]
    wrapped = {inner for wrapper in wrappers for child in wrapper.children() for inner in child.modules()}
    module: Any
    for module in model.modules():
        replacement = None if type(module) in unsound or module in wrapped else replacement_for(module, names)
        if replacement and (module in in_blocks or not replacement.only_in_blocks):
            module.__class__ = _fused_class(module.__class__, replacement, forms)
