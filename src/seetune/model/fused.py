"""Which stock modules get a forward method from `forwards.py`, and the inputs on which each is checked.

`kernel_check.py` compares each with its stock form at the start of a run. A compiler fuses them itself, so under one
the stock code runs.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache, update_wrapper
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import Linear as PeftLinear
from torch import Tensor, nn

from seetune.core.batch import Segments
from seetune.model import forwards
from seetune.model.elementwise import Operations
from seetune.model.products import prefers_onednn

_GATED_MLP = "down_proj", "act_fn", "gate_proj", "up_proj"
"""The names that the code of Llama's MLP uses, as that of most models does."""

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


NORM = Replacement(forwards.rms_norm, _norm_example)
REPLACEMENTS = {
    "RMSNorm": NORM,
    "VisionAttention": Replacement(forwards.vision_attention, _attention_example, needs_segments=True),
    "Attention": Replacement(forwards.text_attention, _attention_example, needs_segments=True, only_in_blocks=True),
    "Conv3d": Replacement(forwards.patch_projection, _patch_example),
}
"""By the end of the stock class's name; the first that fits. Each family names the classes that may be replaced."""
MLP = Replacement(forwards.gated_mlp, _mlp_example, only_in_blocks=True)
LAYER_NORM = Replacement(forwards.narrow_layer_norm, _norm_example, only_in_blocks=True)
LINEAR = Replacement(forwards.linear_layer, _linear_example)
LORA = Replacement(forwards.lora_layer, _linear_example, only_in_blocks=True)


def _is_gated_mlp(module: Any) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    if code is None or code.co_names != _GATED_MLP:
        return False
    is_linear = hasattr(module.gate_proj, "out_features")  # Gemma 4's vision encoder wraps its layers
    return is_linear and type(module.act_fn).__name__ in forwards.ACTIVATIONS


def replacement_for(module: Any, names: Collection[str]) -> Replacement | None:
    if type(module) is PeftLinear:
        is_plain = not (module.lora_variant or any(module.lora_bias.values()))
        return LORA if is_plain and type(module.base_layer) is nn.Linear else None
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
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if ("segments" in options or not replacement.needs_segments) and not torch.compiler.is_compiling():
            return replacement.forward(self, forms, *arguments, **options)
        return stock.forward(self, *arguments, **options)

    # The compiler allows each piece of code only a few variants, so the classes must not share one.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_{stock.__name__}")
    update_wrapper(forward, stock.forward)  # its signature tells whether an MLP can run in pieces
    return type(f"Fused{stock.__name__}", (stock,), {"forward": forward, "our_forward": replacement.forward})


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
