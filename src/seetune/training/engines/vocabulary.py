"""The embedding and the head at stage 3, each gathered only while a pass uses it.

They are the largest tensors by far. FSDP2 would hold a second copy of one while it gathers it, and a whole float32 copy
of its gradient while it reduces that. It also cannot gather a tied weight for two places, or for our chunked loss.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from seetune.core.batch import Batch
from seetune.model.packed import PackedModel
from seetune.training.engines.sharding import VOCABULARY_PIECES


class _Gather(torch.autograd.Function):
    """The whole weight. Its gradient is added to the shard's in place, where autograd would make another copy."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, weight: "_ShardedWeight") -> Tensor:
        ctx.weight = weight
        return weight.whole()

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[None, None]:
        ctx.weight.add_gradient(upstreams[0])
        return None, None


class _ShardedWeight:
    """A matrix whose rows are spread over the ranks. The modules that own it see either the shard or all of it."""

    def __init__(self, model: PackedModel, weight: nn.Parameter, device: torch.device, options: dict[str, Any]) -> None:
        self._owners = [module for module in model.modules() if module._parameters.get("weight") is weight]
        self._device, self._dtype, self._group = device, model.compute_dtype, options["mesh"].get_group()
        # FSDP2 only cuts and offloads it, so that it is like every other shard to the optimizer and in checkpoints.
        holder = nn.Module()
        holder.weight = weight
        model.place(holder, device)
        fully_shard(holder, **options)
        self.shard: Any = holder.weight
        self.release()

    def gather(self) -> None:
        self._show(_Gather.apply(self.shard, self))

    def release(self) -> None:
        self._show(self.shard)

    def _show(self, tensor: Any) -> None:
        for owner in self._owners:
            owner._parameters["weight"] = tensor  # an attribute would have to be a leaf of the graph

    def whole(self) -> Tensor:
        whole = torch.empty(self.shard.shape, dtype=self._dtype, device=self._device)
        for rank, rows in enumerate(whole.chunk(self._group.size())):
            if rank == self._group.rank():
                rows.copy_(self.shard.to_local(), non_blocking=True)
            dist.broadcast(rows, rank, self._group)
        return whole

    def add_gradient(self, whole: Tensor) -> None:
        """Averages over the ranks in float32, as FSDP2 does, but a piece at a time."""
        if self.shard.grad is None:
            self.shard.grad = torch.zeros_like(self.shard)
        own, count = self.shard.grad.to_local(), self._group.size()
        step = -(-len(whole) // VOCABULARY_PIECES)
        for rank, rows in enumerate(whole.chunk(count)):
            for start in range(0, len(rows), step):
                piece = rows[start : start + step].to(torch.float32, copy=True)
                dist.reduce(piece, rank, group=self._group)
                if rank == self._group.rank():
                    own[start : start + step].add_(piece.to(own.device), alpha=1 / count)


class Vocabulary:
    """Shards both weights, and gathers them at points that every rank passes once, whatever its rows are."""

    def __init__(self, model: PackedModel, device: torch.device, options: dict[str, Any]) -> None:
        """Call it after the layers are sharded, and keep `shards` from the root."""
        embedding, head = model.stock.get_input_embeddings().weight, model.head_weight()
        self._embedding = _ShardedWeight(model, embedding, device, options)
        self._head = self._embedding if head is embedding else _ShardedWeight(model, head, device, options)
        self.shards = {self._embedding.shard, self._head.shard}
        self._in_batch = self._is_held = False
        layers = model.family.decoder.layers(model.stock)
        model.register_forward_pre_hook(self._begin)
        layers[0].register_forward_pre_hook(self._before_layers, prepend=True)
        layers[-1].register_forward_hook(self._after_layers)
        model.register_forward_hook(self._end, always_call=True)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps both weights gathered through any number of passes without gradients."""
        self._is_held = True
        try:
            with torch.no_grad():
                self._gather_both()
            yield
        finally:
            self._is_held = False
            self._end()

    def _gather_both(self) -> None:
        self._embedding.gather()
        if self._head is not self._embedding:
            self._head.gather()

    def _begin(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self._is_held:
            return
        self._in_batch = isinstance(arguments[0], Batch)
        if self._in_batch:
            self._embedding.gather()
        else:  # generation needs both for every token
            self._gather_both()

    def _before_layers(self, *_: Any) -> None:
        if self._in_batch:
            self._embedding.release()

    def _after_layers(self, *_: Any) -> None:
        if self._in_batch:
            self._head.gather()

    def _end(self, *_: Any) -> None:
        self._in_batch = False  # a layer that is recomputed calls its hooks again
        if not self._is_held:
            self._embedding.release()
            self._head.release()
