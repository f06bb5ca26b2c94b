"""Whole replicas: stage 0, and stage 1 with the optimizer's state spread over the ranks."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from seetune.training.engines.base import NativeEngine
from seetune.training.engines.optimizer import OptimizerRecipe


class DdpEngine(NativeEngine):
    """The engine in which every rank holds the whole model and the whole optimizer."""

    def _distribute(self) -> nn.Module:
        # Every trained parameter gets a gradient in every pass, so there is no search for unused ones.
        return DistributedDataParallel(super()._distribute(), broadcast_buffers=False, gradient_as_bucket_view=True)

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
