"""Mixtures of experts. transformers holds a layer's experts in one tensor, so an idle one just has a zero gradient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

Routing = tuple[Tensor, Tensor, Tensor]
"""A router's logits, and the weights and numbers of the experts that it chose."""


def group_tokens_by_expert(stock: Any) -> None:
    """Makes the experts use a grouped matrix product, unless the config names another way.

    Left to choose, transformers copies an expert's weights for each of its tokens in a GPU's passes without gradients.
    The memory plan has no room for that.
    """
    for module in stock.modules():
        if isinstance(module, PreTrainedModel) and module.config._experts_implementation == "auto":
            module.config._experts_implementation_internal = "grouped_mm"


@contextmanager
def recording(watched: list[nn.Module]) -> Iterator[list[Routing]]:
    """Yields a list that collects what these routers decide."""
    routings: list[Routing] = []
    with ExitStack() as hooks:
        for router in watched:
            hooks.enter_context(router.register_forward_hook(lambda _, __, routing: routings.append(routing)))
        yield routings


def balance_loss(routings: list[Routing], shares: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the Switch Transformer's loss, over all layers at once as in transformers. An even load lowers it."""
    preferred = shares(torch.cat([logits for logits, _, _ in routings]))
    chosen = torch.cat([numbers for _, _, numbers in routings])
    load = torch.zeros_like(preferred).scatter_(1, chosen, 1.0).mean(0)
    return len(load) * (load * preferred.mean(0)).sum()
