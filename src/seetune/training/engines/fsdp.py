"""PyTorch's FSDP2: stage 2 keeps a layer's weights gathered between forward and backward, and stage 3 does not."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from seetune.core.device import is_gpu
from seetune.distributed.ranks import Ranks
from seetune.model.packed import PackedModel
from seetune.training.engines.base import NativeEngine
from seetune.training.engines.optimizer import OptimizerRecipe
from seetune.training.engines.sharding import reduces_once
from seetune.training.engines.vocabulary import Vocabulary


class FsdpEngine(NativeEngine):
    """The engine that shards weights, gradients and the optimizer's state, layer by layer."""

    sharded = True

    def __init__(self, model: PackedModel, recipe: OptimizerRecipe, ranks: Ranks, stage: int, offload: bool) -> None:
        self._stage, self._offload = stage, offload
        super().__init__(model, recipe, ranks)

    def _distribute(self) -> nn.Module:
        model, device = self.model, self.ranks.device
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
        self._reduces_once = reduces_once(trained, frozen)
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (self.ranks.count,)),
            # Casting the inputs would also lower the rotary tables.
            "mp_policy": MixedPrecisionPolicy(model.compute_dtype, torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=is_gpu(device)) if self._offload else OffloadPolicy(),
        }
        # One layer at a time is read, cast and cut, so no rank ever holds the whole model.
        for block in model.blocks():
            model.place(block, device)
            fully_shard(block, reshard_after_forward=self._stage == 3, **options)
        # A model that is not packed calls its own head, and may do so several times in a pass.
        is_apart = self._stage == 3 and model.family.decoder.packs
        self._vocabulary = Vocabulary(model, device, options) if is_apart else None
        apart = self._vocabulary.shards if self._vocabulary else None
        model.place(model, device)
        # The root holds what is left. It stays gathered through all chunks of the loss.
        self._root = fully_shard(model, reshard_after_forward=False, ignored_params=apart, **options)
        self._groups = [module for module in model.modules() if isinstance(module, FSDPModule)]
        return model

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self._root.set_requires_gradient_sync(last or not self._reduces_once)
        return nullcontext()

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        layers = [group for group in self._groups if group is not self._root]
        try:
            for layer in layers:
                layer.set_reshard_after_forward(False, recurse=False)
            for group in self._groups:
                group.unshard()
            with self._vocabulary.held() if self._vocabulary else nullcontext():
                yield self.model
        finally:
            for layer in layers:
                layer.set_reshard_after_forward(self._stage == 3, recurse=False)
            for group in self._groups:
                group.reshard()

    def read(self, name: str, key: str) -> Tensor:
        shard = super().read(name, key).to(self.ranks.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()

    def write(self, name: str, key: str, value: Tensor) -> None:
        for group in self._groups:  # a pass without gradients leaves weights gathered, and the next would use those
            group.reshard()
        shard = super().read(name, key)
        assert isinstance(shard, DTensor)
        own = distribute_tensor(value, shard.device_mesh, shard.placements, src_data_rank=None)
        shard.to_local().copy_(own.to_local())
