"""Mixtures of experts. transformers holds a layer's experts in one tensor, so an idle one just has a zero gradient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

Routing = tuple[Tensor, Tensor, Tensor]
"""A router's logits, and the weights and numbers of the experts that it chose."""


def expert_banks(model: nn.Module) -> dict[str, list[str]]:
    """The modules that hold routed experts, by path, with the names of their tensors."""
    banks = {
        path: [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
        for path, module in model.named_modules()
        if path.endswith(".experts")
    }
    return {path: names for path, names in banks.items() if names}


def group_tokens_by_expert(stock: Any) -> None:
    """Left to choose, transformers copies an expert's weights for each of its tokens in a GPU's passes without
    gradients, which the memory plan has no room for."""
    for module in stock.modules():
        if isinstance(module, PreTrainedModel) and module.config._experts_implementation == "auto":
            module.config._experts_implementation_internal = "grouped_mm"


def routers(model: nn.Module) -> list[nn.Module]:
    return [m for path, m in model.named_modules() if path.endswith(".mlp.gate") and hasattr(m, "num_experts")]


@contextmanager
def recording(watched: list[nn.Module]) -> Iterator[list[Routing]]:
    routings: list[Routing] = []

    def record(_: nn.Module, __: Any, routing: Routing) -> None:
        routings.append(routing)

    with ExitStack() as hooks:
        for router in watched:
            hooks.enter_context(router.register_forward_hook(record))
        yield routings


def balance_loss(routings: list[Routing], shares: Callable[[Tensor], Tensor]) -> Tensor:
    """The Switch Transformer's, over all layers at once as in transformers. It is lowest when the load is even."""
    preferred = shares(torch.cat([logits for logits, _, _ in routings]))
    chosen = torch.cat([numbers for _, _, numbers in routings])
    load = torch.zeros_like(preferred).scatter_(1, chosen, 1.0).mean(0)
    return len(load) * (load * preferred.mean(0)).sum()
