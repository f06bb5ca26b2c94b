"""The forward pass: a packed batch in, the log-probabilities of its targets out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seetune.core.batch import Batch
from seetune.core.device import CPU
from seetune.families.base import Family
from seetune.model import attention, experts
from seetune.model.activation_offload import spill_inputs, split_mlps
from seetune.model.float16 import widen_vision
from seetune.model.fused import fuse
from seetune.model.head import CHUNK_LOGITS, predict
from seetune.model.precision import Precision


def blocks_of(stock: nn.Module, family: Family) -> list[nn.Module]:
    return [*family.vision.layers(stock), *family.decoder.layers(stock)]


@dataclass(frozen=True)
class Kernels:
    """What has passed the checks at the start of a run."""

    attention: str
    unsound: frozenset[type] = frozenset()
    """The stock classes that are not to be replaced."""


class PackedModel(nn.Module):
    """The module that engines wrap. Its collectives never depend on the data, so ranks cannot diverge."""

    def __init__(
        self, stock: Any, family: Family, precision: Precision, kernels: Kernels, balance_weight: float = 0
    ) -> None:
        super().__init__()
        self.stock = stock
        self.family = family
        self.compute_dtype, self.master_dtype = precision.compute, precision.master
        parts = {family.part_of(name) for name in self.trained()}
        self.always_see, self._projector_trains = bool(parts - {"language"}), "projector" in parts
        self.chunk_logits, self.device = CHUNK_LOGITS, CPU
        self.collect: Callable[[Batch, list[Tensor]], None] | None = None
        """Takes what the frozen parts made of each of a batch's fresh media."""
        self._balance_weight, self._routers = balance_weight, experts.routers(stock) if balance_weight else []
        self._compiled = False
        self.use_kernel(kernels.attention)
        experts.group_tokens_by_expert(stock)
        for module in stock.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                # PEFT would cast each adapter's input up to float32, only for autocast to cast it down again.
                module.cast_input_dtype_enabled = False
        if precision.compute == torch.float16:
            widen_vision(stock, family)
        if family.decoder.packing == "kernels":
            fuse(stock, self.blocks(), kernels.unsound)
        self.train()  # transformers loads models for inference, in which no layer is recomputed

    def use_kernel(self, kernel: str) -> None:
        self.kernel = kernel
        if self.family.decoder.packing == "kernels":
            self.stock.set_attn_implementation(attention.implementation(kernel, self._compiled))
        else:
            self.stock.set_attn_implementation(attention.stock_implementation(self.stock, kernel, for_training=True))

    def recompute(self, layers: Collection[int], spill_to: Path | None = None) -> None:
        """With a folder, it is frugal too."""
        if layers:
            self.stock.activation_checkpointing_enable({"use_reentrant": False})
            # That call also makes every embedding's output need a gradient, which drags a frozen tower into backward.
            self.stock.disable_input_require_grads()
        for number, block in enumerate(self.blocks()):
            block.gradient_checkpointing = number in layers  # type: ignore[assignment]
        if spill_to:
            split_mlps(self.blocks(), True)
            spill_inputs(self.blocks(), self.device, spill_to)

    def compile_layers(self) -> None:
        """Each module directly inside a layer, so that the engines' hooks and recomputing stay outside."""
        self._compiled = True
        self.use_kernel(self.kernel)
        for block in self.blocks():
            for name, module in block.named_children():
                if name != "linear_attn":  # it loops over the rows
                    module.compile(dynamic=True)

    def after_each_layer(self, tick: Callable[[], None]) -> None:
        """In both directions."""

        def after_forward(_: nn.Module, __: Any, output: Any) -> None:
            tick()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: tick())

        for block in self.blocks():
            block.register_forward_hook(after_forward)

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.stock, self.family)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.stock.named_parameters() if parameter.requires_grad}

    def head_weight(self) -> nn.Parameter:
        return self.stock.get_output_embeddings().weight

    def place(self, module: nn.Module, device: torch.device) -> None:
        self.device = device
        for parameter in module.parameters():
            # A sharded or quantized one is placed already.
            if type(parameter) is nn.Parameter and parameter.is_floating_point() and not hasattr(parameter, "ds_id"):
                dtype = self.master_dtype if parameter.requires_grad else self.compute_dtype
                parameter.data = parameter.data.to(device, dtype)
        # Buffers keep their type: rotary frequencies need float32.
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(device))

    def forward(self, batch: Batch | Callable[[Any], Tensor]) -> Any:
        """Work on the stock model comes through here too, since this is where engines gather the weights."""
        lowered = self.compute_dtype != torch.float32
        with torch.autocast(self.device.type, self.compute_dtype, enabled=lowered, cache_enabled=False):
            if not isinstance(batch, Batch):
                return self._with_stock_attention(batch)
            with experts.recording(self._routers) as routings:
                hidden = self.family.decoder.forward(
                    self.stock, self.family.decoder.embed(self.stock, batch, self._features(batch)), batch
                )
        hidden = hidden.index_select(0, batch.predictors).to(self.compute_dtype)
        prediction = predict(hidden, self.head_weight(), batch.targets, self.chunk_logits, batch.wants_mean_log_probs)
        balance = experts.balance_loss(routings, self.family.decoder.expert_shares) if routings else 0.0
        return prediction._replace(penalty=self._balance_weight * balance)

    def _with_stock_attention(self, work: Callable[[Any], Tensor]) -> Tensor:
        self.stock.set_attn_implementation(attention.stock_implementation(self.stock, self.kernel, for_training=False))
        try:
            return work(self.stock)
        finally:
            self.use_kernel(self.kernel)

    @cached_property
    def _stand_in(self) -> Any:
        return self.family.vision.dummy()[0]

    def _features(self, batch: Batch) -> Tensor | None:
        """One row per slot. The cache holds the tower's output if the projector trains, and else the projector's.

        Without fresh media the tower sees a stand-in. Taking none of its output still connects it to the loss, so each
        of its parameters gets a gradient of exactly zero instead of no gradient.
        """
        if not (batch.fresh or self.always_see):
            return None if batch.cached is None else batch.cached.index_select(0, batch.slot_rows)
        fresh = batch.media[: batch.fresh]
        seen = self.family.vision.encode(self.stock, batch.encoder_inputs)
        if self._projector_trains:
            seen = self._with_cached(batch, seen, [media.patches for media in fresh])
            features = self.family.vision.project(self.stock, seen, batch.media or [self._stand_in])
        else:
            features = self.family.vision.project(self.stock, seen, fresh or [self._stand_in])
            features = self._with_cached(batch, features, [media.tokens for media in fresh])
        return features.index_select(0, batch.slot_rows)

    def _with_cached(self, batch: Batch, computed: Tensor, sizes: list[int]) -> Tensor:
        if self.collect and any(batch.keep_as):
            self.collect(batch, list(computed.split(sizes)))
        return computed if batch.cached is None else torch.cat([computed[: sum(sizes)], batch.cached])
