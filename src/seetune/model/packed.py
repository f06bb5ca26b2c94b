"""The forward pass: a packed batch in, the log-probabilities of its targets out."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seetune.core.batch import Batch, Prediction
from seetune.core.device import CPU
from seetune.families.base import Family
from seetune.families.own_forward import StockDecoder, dummy_row
from seetune.families.row_by_row import carries_state
from seetune.model import attention, experts, linear_attention, states
from seetune.model.checkpointing import offload_inputs, split_mlps
from seetune.model.divergence import predict_taught
from seetune.model.float16 import widen_vision
from seetune.model.fused import fuse
from seetune.model.gpu_kernels import operations_with
from seetune.model.head import CHUNK_LOGITS, from_logits, predict
from seetune.model.precision import Precision


def blocks_of(stock: nn.Module, family: Family) -> list[nn.Module]:
    """Returns the vision encoder's layers, and then the language model's."""
    return [*family.vision.layers(stock), *family.decoder.layers(stock)]


@dataclass(frozen=True)
class Kernels:
    """The kernels that have passed the checks at the start of a run."""

    attention: str
    unsound: frozenset[type] = frozenset()
    """The stock classes that are not to be replaced."""
    on_gpu: frozenset[str] = frozenset()
    """The operations that run as a GPU's kernels."""
    linear: frozenset[str] = frozenset()
    """The choice for linear attention."""


Collect = Callable[[Batch, list[Tensor]], None]
"""Takes what the frozen parts made of each of a batch's fresh media."""


class PackedModel(nn.Module):
    """The module that engines wrap. Its collectives never depend on the data, so ranks cannot diverge.

    With `always_encode`, the vision encoder runs in every pass, as an engine needs that gathers each layer's weights.
    `on_layer` is called after each layer, in both directions.
    """

    def __init__(
        self,
        stock: Any,
        family: Family,
        precision: Precision,
        kernels: Kernels,
        balance_weight: float = 0,
        *,
        always_encode: bool = False,
        compiled: bool = False,
        collect: Collect | None = None,
        on_layer: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.stock = stock
        self.family = family
        self.compute_dtype = precision.compute
        self.master_dtype = precision.master
        self.device = CPU
        parts = {family.part_of(name) for name in self.trained()}
        modules = tuple(f"{name.rpartition('.')[0]}.lora_" for name in family.usage.seldom)
        self._seldom_used = [name for name in self.trained() if name in family.usage.seldom or name.startswith(modules)]
        self._in_lockstep = always_encode
        self._always_encode = bool(family.vision.kinds) and (always_encode or bool(parts - {"language"}))
        self._caches_patches = "projector" in parts and family.vision.encodes_apart
        self._chunk_logits = CHUNK_LOGITS
        self._collect = collect
        self._balance_weight = balance_weight
        self._routers = family.decoder.routers(stock) if balance_weight else []
        self._compiled = compiled
        self._dummy_row = cache(partial(dummy_row, family))
        self.use_kernel(kernels.attention)
        experts.group_tokens_by_expert(stock)
        linear_attention.apply(stock, kernels.linear)
        for module in stock.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                # PEFT would cast each adapter's input up to float32, only for autocast to cast it down again.
                module.cast_input_dtype_enabled = False
        if precision.compute == torch.float16:
            widen_vision(stock, family.vision)
        if family.decoder.packs:
            fuse(stock, self.own_blocks(), family.spec.fused, kernels.unsound, operations_with(kernels.on_gpu))
        if on_layer:
            self._call_after_each_layer(on_layer)
        if compiled:
            self._compile_layers()
        self.train()  # transformers loads models for inference, in which no layer is recomputed

    def use_kernel(self, kernel: str) -> None:
        self.kernel = kernel
        self.use_attention(attention.implementation(kernel, self._compiled))

    def use_attention(self, name: str) -> None:
        """Gives that implementation to the parts that run on ours."""
        chosen: Any = name
        if not self.family.decoder.packs:
            chosen = attention.stock_implementation(self.stock, self.kernel, for_training=True)
        elif not self.family.vision.encodes_apart:
            chosen = attention.for_language_model(self.stock, name, self.kernel)
        self.stock.set_attn_implementation(chosen)

    def share_features(self, collect: Collect) -> None:
        """Hands over the vision encoder's own output, if there is one. Models with other projectors can use it too."""
        self._collect, self._caches_patches = collect, self.family.vision.encodes_apart

    def follow_plan(self, recomputed: Collection[int], chunk_logits: int, offload_to: Path | None = None) -> None:
        """Applies a memory plan. It may be called again, since a rehearsal can lead to a leaner one.

        With `offload_to`, the recomputed layers' inputs wait off the device, and the MLPs run in pieces.
        """
        self._chunk_logits = chunk_logits
        if recomputed:
            self.stock.activation_checkpointing_enable({"use_reentrant": False})
            # That call also makes every embedding's output need a gradient, which drags frozen parts into backward.
            self.stock.disable_input_require_grads()
        for number, block in enumerate(self.blocks()):
            block.gradient_checkpointing = number in recomputed  # type: ignore[assignment]
        if offload_to:
            split_mlps(self.blocks(), True)
            offload_inputs(self.blocks(), self.device, offload_to)

    def _compile_layers(self) -> None:
        """Compiles each module directly inside a layer, so that the engines' hooks and recomputing stay outside."""
        # A norm has a variant for each width and each mode of gradients. Past its limit, the compiler leaves them out.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
        for block in self.blocks():
            for module in block.children():
                if not carries_state(module):  # its loop over the rows would be traced again for each batch
                    module.compile(dynamic=True)

    def _call_after_each_layer(self, tick: Callable[[], None]) -> None:
        def after_forward(_: nn.Module, __: Any, output: Any) -> None:
            tick()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda _: tick())

        for block in self.blocks():
            block.register_forward_hook(after_forward)

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.stock, self.family)

    def own_blocks(self) -> list[nn.Module]:
        """Returns the layers that we call once in a pass, and whose output only the next one takes.

        DeepSpeed may gather each of these whole. With any other, it would lose gradients or count them twice.
        """
        if not self.family.decoder.packs:
            return []
        return self.blocks() if self.family.vision.encodes_apart else list(self.family.decoder.layers(self.stock))

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.stock.named_parameters() if parameter.requires_grad}

    def head_weight(self) -> nn.Parameter:
        return self.stock.get_output_embeddings().weight

    def place(self, module: nn.Module, device: torch.device, own_masters: bool = True) -> None:
        """Moves a module to the device. Without `own_masters`, the engine holds the precise copy of trained weights."""
        self.device = device
        for parameter in module.parameters():
            # A sharded or quantized one is placed already.
            if type(parameter) is nn.Parameter and parameter.is_floating_point() and not hasattr(parameter, "ds_id"):
                dtype = self.master_dtype if parameter.requires_grad and own_masters else self.compute_dtype
                parameter.data = parameter.data.to(device, dtype)
        # Buffers keep their type: rotary frequencies need float32.
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(device))

    def forward(self, batch: Batch | Callable[[Any], Tensor]) -> Any:
        """Predicts a batch's targets, or runs work on the stock model. Engines gather the weights here for both."""
        with self._autocast():
            if not isinstance(batch, Batch):
                return self._with_stock_attention(batch)
            if batch.answering is not None:
                return self._continue(batch, batch.answering)
            with experts.recording(self._routers) as routings:
                prediction = self._predict(batch)
        balance = experts.balance_loss(routings, self.family.decoder.expert_shares) if routings else 0.0
        return prediction._replace(penalty=self._balance_weight * balance + self._touch_seldom_used())

    @torch.no_grad()
    def before_head(self, batch: Batch) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns a state for each target, and what turns some of those into logits. It gathers no sharded weights."""
        decoder = self.family.decoder
        self.eval()
        with self._autocast():
            if isinstance(decoder, StockDecoder):
                return decoder.logits(self.stock, batch, [None]), Tensor.float
            features, _ = self._features(batch, bool(batch.fresh))
            return self._for_head(decoder.forward(self.stock, batch, features), batch.predictors), self._logits

    def _autocast(self) -> torch.autocast:
        lowered = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, self.compute_dtype, enabled=lowered, cache_enabled=False)

    def _touch_seldom_used(self) -> Tensor | float:
        """Returns zero, by way of the trained weights that only some media reach. So they always have a gradient."""
        weights = map(self.stock.get_parameter, self._seldom_used)
        return sum((weight.flatten()[:0].sum() for weight in weights if weight.numel()), 0.0)

    def _predict(self, batch: Batch) -> Prediction:
        decoder = self.family.decoder
        if isinstance(decoder, StockDecoder):
            return self._from_logits(decoder.logits(self.stock, batch, self._dummy_passes(batch, decoder)), batch)
        features, fresh = self._features(batch, bool(batch.fresh) or self._always_encode)
        if self._collect and any(batch.keep_as):
            self._collect(batch, list(fresh))
        fresh = fresh if batch.wants_features else ()  # the vision encoder's output need not outlive the projector
        return self._scores(decoder.forward(self.stock, batch, features), batch)._replace(features=fresh)

    def _scores(self, hidden: Tensor, batch: Batch) -> Prediction:
        hidden, cap = self._for_head(hidden, batch.predictors), self.family.decoder.logit_cap
        targets, with_means = batch.targets, batch.wants_mean_log_probs
        if self._head_has_adapter:
            return self._from_logits(self._logits(hidden), batch)
        if batch.teaching:
            return predict_taught(hidden, self.head_weight(), batch, self._chunk_logits, cap)
        return predict(hidden, self.head_weight(), targets, self._chunk_logits, with_means, cap, batch.drawing)

    def _from_logits(self, logits: Tensor, batch: Batch) -> Prediction:
        if batch.teaching:
            return predict_taught(logits, None, batch, self._chunk_logits)
        return from_logits(logits, batch.targets, batch.wants_mean_log_probs, batch.drawing)

    @property
    def _head_has_adapter(self) -> bool:
        """Another tool's adapter may lie on the head. Only then does scoring call the head as a module."""
        return hasattr(self.stock.get_output_embeddings(), "base_layer")

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.stock.get_output_embeddings()(hidden).float(), self.family.decoder.logit_cap
        return logits if cap is None else (logits / cap).tanh() * cap

    def _for_head(self, hidden: Tensor, places: Tensor) -> Tensor:
        hidden, scale = hidden.index_select(0, places), self.family.decoder.logit_scale
        return (hidden if scale == 1 else hidden * scale).to(self.compute_dtype)

    @cached_property
    def _stateful(self) -> list[nn.Module]:
        layers = self.family.decoder.layers(self.stock)
        return [module for layer in layers for module in layer.children() if carries_state(module)]

    @property
    def takes_cache(self) -> bool:
        """Whether it can run the batches of generation."""
        return self.family.decoder.packs and all(map(states.kind_of, self._stateful))

    def _continue(self, batch: Batch, answering: Tensor) -> Prediction:
        """Makes one pass of generation. The vision encoder runs only if the batch has inputs for it."""
        decoder = self.family.decoder
        # Compiled layers would be compiled again for single tokens.
        eager = torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()
        with eager, states.with_states(self._stateful):
            features, fresh = self._features(batch, bool(batch.encoder_inputs))
            hidden = decoder.forward(self.stock, batch, features)
        logits = self._logits(self._for_head(hidden, answering))
        # Sharded ranks must call the head equally often, whichever of them has targets.
        if len(batch.targets) or (self._in_lockstep and self._head_has_adapter):
            return self._scores(hidden, batch)._replace(logits=logits, features=fresh)
        nothing = logits.new_empty(0)
        return Prediction(
            nothing, hits=logits.new_empty(0, dtype=torch.bool), logits=logits, features=fresh, margins=nothing
        )

    def _dummy_passes(self, batch: Batch, decoder: StockDecoder) -> list[dict[str, Any] | None]:
        """Returns the passes of the stock model that a batch needs, with None for its own.

        The stock model calls other modules for each mix of media. So in lockstep every rank makes a pass with each mix,
        in one order. Otherwise it is enough that every trained weight gets a gradient.
        """
        vision, own = self.family.vision, frozenset(media.source.kind for media in batch.media)
        mixes = [own]
        if self._in_lockstep:
            kinds = vision.kinds_in_run
            mixes = [frozenset(some) for size in range(len(kinds) + 1) for some in combinations(kinds, size)]
        elif vision.kinds and not own and (self._always_encode or decoder.text_skips_weights):
            mixes.append(frozenset({"image"}))
        return [None if mix == own else self._dummy_inputs(mix) for mix in mixes]

    def _dummy_inputs(self, kinds: frozenset[str]) -> dict[str, Any]:
        return {name: value.to(self.device) for name, value in self._dummy_row(kinds).items()}

    def _with_stock_attention(self, work: Callable[[Any], Tensor]) -> Tensor:
        self.stock.set_attn_implementation(attention.stock_implementation(self.stock, self.kernel, for_training=False))
        try:
            return work(self.stock)
        finally:
            self.use_kernel(self.kernel)

    @cached_property
    def _dummy(self) -> Any:
        return self.family.vision.dummy()[0]

    def _features(self, batch: Batch, encodes: bool) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        """Returns one row per slot, and what the cache would hold of each of the fresh media.

        The cache holds the vision encoder's output if the projector trains, and else the projector's. Without fresh
        media the encoder gets a dummy image. Taking none of its output still connects it to the loss, so each of its
        parameters gets a gradient of exactly zero instead of no gradient.
        """
        vision, fresh = self.family.vision, batch.media[: batch.fresh]
        held = batch.cached
        pieces: tuple[Tensor, ...] = ()
        if encodes:
            computed = vision.encode(self.stock, batch.encoder_inputs)
            if not self._caches_patches:
                computed = vision.project(self.stock, computed, fresh or [self._dummy])
            sizes = [media.patches if self._caches_patches else media.tokens for media in fresh]
            pieces = computed.detach()[: sum(sizes)].split(sizes) if fresh else ()
            held = computed if held is None else torch.cat([computed[: sum(sizes)], held])
        if held is None:
            return None, ()
        if self._caches_patches:
            held = vision.project(self.stock, held, batch.media or [self._dummy])
        return held.index_select(0, batch.slot_rows), pieces
