"""Two other ways to run a loaded model whose adapter lies apart from its weights: without it, and merged."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from seetune.families.decoder import stacked_weights
from seetune.model.loading import ModelSpec


def _layers(model: nn.Module) -> list[LoraLayer]:
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


def only_adds(tuned: ModelSpec, base: ModelSpec) -> bool:
    """Whether the tuned model, with its adapter off, is the base model bit for bit."""
    adapter = tuned.continued
    if adapter is None or tuned.merged or adapter.whole or tuned.settings.without_adapters() != base.settings:
        return False
    # PiSSA and its like take the adapter's start out of the weights.
    starts_at_zero = adapter.config.init_lora_weights in (True, False, "gaussian")
    return starts_at_zero and tuned.quantized == base.quantized


def is_start_without_adapter(trained: ModelSpec) -> bool:
    """Whether a model that trains is, with its adapter off, still the model that it started as."""
    return trained.continued is None and not trained.selection.full


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    # Private. `enable_adapters` would also change which weights train, under the engine's hands.
    for layer in _layers(model):
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in _layers(model):
            layer._disable_adapters = False


@torch.no_grad()
def merge_where_exact(model: nn.Module) -> None:
    """Merges the adapter into plain float32 weights for good. Fewer bits would round a part of it away.

    A head that is tied to the embedding keeps its adapter apart too, since the embedding must not change.
    """
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def takes_it(weight: nn.Parameter) -> bool:
        return type(weight) is nn.Parameter and weight.dtype == torch.float32 and uses[id(weight)] == 1

    for layer in _layers(model):
        base = layer.get_base_layer()
        if (type(base) is nn.Linear or stacked_weights(base)) and all(map(takes_it, base.parameters())):
            layer.merge()
