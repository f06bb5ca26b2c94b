"""Whole replicas: stage 0, and stage 1 with the optimizer's state spread over the ranks."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from seetune.core.batch import Batch
from seetune.training.engines.base import NativeEngine
from seetune.training.engines.optimizer import OptimizerRecipe


class _Replica(nn.Module):
    """The model. Without a batch it returns zero, by way of every trained weight."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch | None) -> Any:
        if batch is not None:
            return self.model(batch)
        return sum(weight.flatten()[:0].sum() for weight in self.parameters() if weight.requires_grad)


class DdpEngine(NativeEngine):
    """The engine in which every rank holds the whole model and the whole optimizer.

    The gradients lie in DDP's buckets for the whole run. One that was dropped after a step would come back beside its
    bucket, in the first pack that is not reduced.
    """

    def _distribute(self) -> nn.Module:
        # Every trained parameter gets a gradient in every pass, so there is no search for unused ones.
        replica = _Replica(super()._distribute())
        wrapped = DistributedDataParallel(replica, broadcast_buffers=False, gradient_as_bucket_view=True)
        # Only a reduced pass moves the gradients into the buckets, and DDP makes new buckets after its first.
        for _ in range(2):
            wrapped.zero_grad()
            wrapped(None).backward()
        self._reached: set[Tensor] = set()
        for parameter in self.model.trained().values():
            parameter.register_post_accumulate_grad_hook(self._reached.add)
        return wrapped

    def gradient_sizes(self) -> dict[str, float]:
        unreached = {name for name, parameter in self.trained.items() if parameter not in self._reached}
        return {name: size for name, size in super().gradient_sizes().items() if name not in unreached}

    def _reset_gradients(self) -> None:
        torch._foreach_zero_([parameter.grad for parameter in self._parameters.values() if parameter.grad is not None])

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        assert isinstance(self.wrapped, DistributedDataParallel)
        return nullcontext() if last else self.wrapped.no_sync()


class ShardedOptimizerEngine(DdpEngine):
    """ZeRO stage 1: the optimizer's state of each parameter lies on one rank."""

    def _optimizers(self, recipe: OptimizerRecipe) -> tuple[Optimizer, Optimizer]:
        optimizer = ZeroRedundancyOptimizer(recipe.groups(self.trained), recipe.kind, **recipe.options)
        return optimizer, optimizer.optim

    @cached_property
    def _owners(self) -> dict[str, int]:
        own = [name for name, parameter in self.trained.items() if parameter in self.local_optimizer.state]
        return {name: rank for rank, names in enumerate(self.ranks.gather(own)) for name in names}

    def read(self, name: str, key: str) -> Tensor:
        if key == "weight":
            return super().read(name, key)
        owner = self._owners[name]
        held = super().read(name, key) if owner == self.ranks.rank else torch.empty_like(self.trained[name])
        return self.ranks.broadcast(held, owner)

    def write(self, name: str, key: str, value: Tensor) -> None:
        if key == "weight" or self._owners[name] == self.ranks.rank:
            super().write(name, key, value)
