"""What PyTorch's own engines share: the gated, clipped step."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from seetune.core.batch import Batch, Prediction
from seetune.core.parts import Part
from seetune.distributed.ranks import Ranks
from seetune.inference.holding import Holder
from seetune.training.engines.optimizer import OptimizerRecipe, set_rate_factor


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gradient_factor(norm: float, max_norm: float, loss_scale: float) -> float:
    """Takes the loss scale out, and clips as `torch.nn.utils.clip_grad_norm_` does."""
    return (min(max_norm / (norm + 1e-6), 1.0) if max_norm else 1.0) / loss_scale


def joined_norms(shares: list[dict[Part, float]], loss_scale: float) -> dict[Part, float]:
    return {part: math.hypot(*(share[part] for share in shares)) / loss_scale for part in shares[0]}


class NativeEngine(Holder):
    """On its own it trains one device. Subclasses wrap or shard the placed model first."""

    sharded = False
    """Whether each rank holds only its share of a gradient."""

    def __init__(self, model: Any, recipe: OptimizerRecipe, ranks: Ranks) -> None:
        self.ranks = ranks
        super().__init__(model, ranks.device)
        self.trained: dict[str, nn.Parameter] = model.trained()
        self.shapes = {name: parameter.shape for name, parameter in self.trained.items()}
        self.state_keys = recipe.state_keys
        self.part_norms: dict[Part, float] = {}
        self._by_part: dict[Part, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in self.trained.items():
            self._by_part[recipe.part_of(name)].append(parameter)
        self._parameters = dict(model.stock.named_parameters())
        self._max_norm = recipe.settings.max_grad_norm
        self.optimizer, self.local_optimizer = self._optimizers(recipe)
        self._moments = recipe.moments(self.local_optimizer)
        self._moments.allocate()

    def _optimizers(self, recipe: OptimizerRecipe) -> tuple[Optimizer, Optimizer]:
        """The one to step, and the one that holds this rank's state."""
        optimizer = recipe.build(self.trained)
        return optimizer, optimizer

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def accumulate(self, batch: Batch, loss: Callable[[Prediction], Tensor], loss_scale: float, last: bool) -> Tensor:
        if not self.model.training:
            self.model.train()
        with self._accumulating(last):
            value = loss(self.wrapped(batch))
            # PyTorch averages gradients over the ranks, and we want their sum.
            (value * (loss_scale * self.ranks.count)).backward()
        return value.detach()

    def gradient_sizes(self) -> dict[str, float]:
        local = {name: _local(p.grad) for name, p in self._parameters.items() if p.grad is not None}
        sizes = self.ranks.gather({name: float(g.abs().max()) if g.numel() else 0.0 for name, g in local.items()})
        return {name: float(torch.tensor([rank.get(name, 0.0) for rank in sizes]).max()) for name in local}

    @torch.no_grad()
    def step(self, rate_factor: float, loss_scale: float, allowed: bool) -> float:
        by_part = {part: [_local(p.grad) for p in own if p.grad is not None] for part, own in self._by_part.items()}
        gradients = [gradient for own in by_part.values() for gradient in own]
        norms = self.ranks.gather({part: float(nn.utils.get_total_norm(own)) for part, own in by_part.items()})
        # Replicas should agree. Taking one rank's word keeps them equal even if rounding differs between devices.
        self.part_norms = joined_norms(norms if self.sharded else norms[:1], loss_scale)
        norm = math.hypot(*self.part_norms.values())
        if allowed and math.isfinite(norm):
            if (factor := gradient_factor(norm, self._max_norm, loss_scale)) != 1:
                torch._foreach_mul_(gradients, factor)
            set_rate_factor(self.optimizer, rate_factor)
            self.optimizer.step()
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def read(self, name: str, key: str) -> Tensor:
        parameter = self.trained[name]
        return parameter.detach() if key == "weight" else self._moments.read(parameter, key)

    def write(self, name: str, key: str, value: Tensor) -> None:
        if key == "weight":
            self.trained[name].detach().copy_(value)
        else:
            self._moments.write(self.trained[name], key, value)

    def set_update_count(self, updates: int) -> None:
        self._moments.set_update_count(updates)
