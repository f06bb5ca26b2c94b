"""The interface of all engines, and the engine for one device, which PyTorch's other engines extend."""

import math
from abc import ABC, abstractmethod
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
from seetune.model.packed import PackedModel
from seetune.training.engines.optimizer import Moments, OptimizerRecipe, set_rate_factor


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gradient_factor(norm: float, max_norm: float, loss_scale: float) -> float:
    """Returns the factor that takes the loss scale out and clips as `torch.nn.utils.clip_grad_norm_` does."""
    clipping = min(max_norm / (norm + 1e-6), 1.0) if max_norm else 1.0
    return clipping / loss_scale


def joined_norms(shards: list[dict[Part, float]], loss_scale: float) -> dict[Part, float]:
    return {part: math.hypot(*(shard[part] for shard in shards)) / loss_scale for part in shards[0]}


class Engine(ABC):
    """The holder of a model's weights and optimizer in training. All ranks call the same methods in the same order."""

    _moments: Moments

    def __init__(self, model: PackedModel, recipe: OptimizerRecipe, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self.module: nn.Module = model
        """What a `Runner` calls for passes without gradients."""
        self.shapes: dict[str, torch.Size] = {name: parameter.shape for name, parameter in model.trained().items()}
        """The trained parameters, by name."""
        self.state_keys = recipe.state_keys
        """What is held for each of them: `weight`, then the optimizer's tensors."""
        self.part_norms: dict[Part, float] = {}
        """Each trained part's gradient norm at the last `step`, before clipping."""
        self._max_norm = recipe.settings.max_grad_norm

    @abstractmethod
    def accumulate(self, batch: Batch, loss: Callable[[Prediction], Tensor], loss_scale: float, last: bool) -> Tensor:
        """Adds the gradient of `loss(prediction)` to the step's sum over batches and ranks. Returns the loss."""

    @abstractmethod
    def gradient_sizes(self) -> dict[str, float]:
        """Returns the largest magnitude in each parameter's gradient. It is slow, and meant for the rehearsal."""

    @abstractmethod
    def step(self, rate_factor: float, loss_scale: float, allowed: bool) -> float:
        """Clips and updates, if allowed and the gradient is finite. Clears the gradient and returns its norm."""

    def clear_gradients(self) -> None:
        """Ends a step without an update."""
        self.step(rate_factor=0, loss_scale=1, allowed=False)

    def gathered(self) -> AbstractContextManager[nn.Module]:
        """Gathers all weights once, for passes without gradients. Calls of the module that it gives need no other rank.

        All ranks enter it together, and each leaves it alone. No gathered copy outlives it.
        """
        return nullcontext(self.module)

    @abstractmethod
    def read(self, name: str, key: str) -> Tensor:
        """Returns one tensor of the training state, whole and in full precision, however it is sharded."""

    @abstractmethod
    def write(self, name: str, key: str, value: Tensor) -> None:
        """Sets one tensor of the training state. Every rank passes the whole value."""

    def set_update_count(self, updates: int) -> None:
        """Sets the last piece of the optimizer's state: how many steps it has applied."""
        self._moments.set_update_count(updates)


class NativeEngine(Engine):
    """The engine for one device. Subclasses wrap or shard the model in `_distribute`."""

    sharded = False
    """Whether each rank holds only its share of a gradient."""

    def __init__(self, model: PackedModel, recipe: OptimizerRecipe, ranks: Ranks) -> None:
        super().__init__(model, recipe, ranks)
        self.wrapped = self._distribute()
        self.trained: dict[str, nn.Parameter] = model.trained()
        self._by_part: dict[Part, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in self.trained.items():
            self._by_part[recipe.part_of(name)].append(parameter)
        self._parameters = dict(model.stock.named_parameters())
        self.optimizer, self.local_optimizer = self._optimizers(recipe)
        self._moments = recipe.moments(self.local_optimizer)
        self._moments.allocate()

    def _distribute(self) -> nn.Module:
        """Puts the model on the device, and returns the module to call in training."""
        self.model.place(self.model, self.ranks.device)
        return self.model

    def _optimizers(self, recipe: OptimizerRecipe) -> tuple[Optimizer, Optimizer]:
        """Returns the optimizer to step, and the one that holds this rank's state."""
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
        # Replicas should agree. Using rank 0's norm keeps them equal even if rounding differs between devices.
        self.part_norms = joined_norms(norms if self.sharded else norms[:1], loss_scale)
        norm = math.hypot(*self.part_norms.values())
        if allowed and math.isfinite(norm):
            factor = gradient_factor(norm, self._max_norm, loss_scale)
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            set_rate_factor(self.optimizer, rate_factor)
            self.optimizer.step()
        self._reset_gradients()
        return norm

    def _reset_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def read(self, name: str, key: str) -> Tensor:
        parameter = self.trained[name]
        return parameter.detach() if key == "weight" else self._moments.read(parameter, key)

    def write(self, name: str, key: str, value: Tensor) -> None:
        if key == "weight":
            self.trained[name].detach().copy_(value)
        else:
            self._moments.write(self.trained[name], key, value)
