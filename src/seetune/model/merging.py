"""Adapters merged into a model's weights: in float32, and one layer at a time to spare memory."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from seetune.model import adapters
from seetune.model.adapters import StoredAdapter


def replace_whole(model: Any, stack: Sequence[StoredAdapter]) -> None:
    """Puts in the tensors that the adapters hold whole, in their own types."""
    for adapter in stack:
        _untie_if_apart(model, adapter)
        held = model.state_dict(keep_vars=True)
        for name in adapter.whole:
            tensor = adapter.tensors[name]
            dtype = tensor.dtype if isinstance(held[name], nn.Parameter) else held[name].dtype
            held[name].data = tensor.to(dtype, copy=True)


def _untie_if_apart(model: Any, adapter: StoredAdapter) -> None:
    """Unties the head if the adapter treats it apart: PEFT trains separate copies, and LoRA adapts only the head."""
    head = model.get_output_embeddings()
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p is head.weight]
    present = [adapter.tensors[name] for name in names if name in adapter.tensors]
    apart = present and not (len(present) == len(names) and torch.equal(present[0], present[-1]))
    if len(names) > 1 and (apart or any(name.removesuffix(".weight") in adapter.targets for name in names)):
        head.weight = nn.Parameter(head.weight.detach().clone())


def layers_of(stack: Sequence[StoredAdapter]) -> list[str]:
    return sorted({path for adapter in stack for path in adapter.targets})


def merge_layer(model: Any, path: str, stack: Sequence[StoredAdapter]) -> list[tuple[str, nn.Parameter, Tensor]]:
    """Merges the adapters into one layer, whose matrices stay in float32. Call `replace_whole` first.

    Returns each matrix with its name and its earlier value.
    """
    layer = model.get_submodule(path)
    matrices = {f"{path}.{name}": p for name, p in layer.named_parameters(recurse=False) if p.ndim > 1}
    before = {name: parameter.data for name, parameter in matrices.items()}
    for parameter in matrices.values():
        parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
    # What earlier adapters added is gone from a matrix that a later one replaces.
    first = max((number for number, adapter in enumerate(stack) if matrices.keys() & adapter.tensors.keys()), default=0)
    for adapter in stack[first:]:
        if path in adapter.targets:
            alone = replace(adapter, tensors={k: t for k, t in adapter.tensors.items() if k.startswith(f"{path}.")})
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"The following \w+_pattern keys")  # they are for other layers
                adapters.attach_stored(_holding(layer, path), alone).merge_and_unload()
    return [(name, parameter, before[name]) for name, parameter in matrices.items()]


def _holding(layer: nn.Module, path: str) -> nn.Module:
    """Returns a model of that layer alone. It keeps its path, which `rank_pattern` and `alpha_pattern` go by."""
    for name in reversed(path.split(".")):
        parent = nn.Module()
        parent.add_module(name, layer)
        layer = parent
    return layer
