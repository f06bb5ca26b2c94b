"""The memory that one pack's forward and backward pass need, found by running the real modules on tensors without data.

Only the last layer of each kind runs. The others count as copies of it, so a trace takes the same time at any depth.
"""

import copy
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch
from seetune.families.base import Family
from seetune.model import adapters
from seetune.model.attention import SAFE, like_safe_in_memory
from seetune.model.checkpointing import split_mlps
from seetune.model.head import CHUNK_LOGITS
from seetune.model.layers import change_input, change_output, kinds_of, skip
from seetune.model.loading import ModelSpec
from seetune.model.packed import Kernels, PackedModel
from seetune.model.precision import Precision

BYTES_PER_LOGIT = 8
"""A chunk of logits and its log-softmax are alive together. Under a `Drawing`, so is a shaped copy."""


@dataclass
class Stretch:
    """A stretch of the pass between two layer boundaries."""

    level: int
    """So many layers have run and hold their activations."""
    peak: int = 0
    """Beside those."""


@dataclass
class Trace:
    """The memory of one pack's forward and backward pass, by layer."""

    kept: list[int]
    """Per layer, the bytes that it holds for the backward pass."""
    recomputed: list[int]
    """The same if it is recomputed."""
    logits: int
    bytes_per_logit: int
    offload: bool
    stretches: list[Stretch] = field(default_factory=list)
    second_forward: dict[int, int] = field(default_factory=dict)
    """By layer, the peak while it is recomputed, beside what the layers before it hold."""

    def peak(self, recomputed_layers: list[int], chunk_logits: int) -> int:
        """Returns the peak bytes if those layers are recomputed, and logits come in chunks of that size."""
        held = [self.recomputed[n] if n in recomputed_layers else kept for n, kept in enumerate(self.kept)]
        if self.offload:  # only the input of the layer that runs is on the device
            held = [0] * len(held)
        fewer_logits = max(min(self.logits, CHUNK_LOGITS) - chunk_logits, 0) * self.bytes_per_logit
        peaks = []
        for stretch in self.stretches:
            in_head = stretch.level == len(held)
            peaks.append(stretch.peak + sum(held[: stretch.level]) - (fewer_logits if in_head else 0))
        peaks += [peak + sum(held[: n + 1]) for n, peak in self.second_forward.items() if n in recomputed_layers]
        return max(peaks) + max(self.recomputed) if self.offload else max(peaks)


class _Meter(TorchDispatchMode):
    """Counts the storage that operations make, for as long as it lives.

    If it `keeps_indices`, what follows from integers alone is really computed, so that a model can read it.
    """

    def __init__(self, keeps_indices: bool) -> None:
        super().__init__()
        self._keeps_indices = keeps_indices
        self.live = self.peak = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(t.untyped_storage() for t in tree_leaves(args) if isinstance(t, Tensor))
        if func is torch.ops.aten._grouped_mm.default:  # without data it takes only bfloat16
            left, right, offsets = args[:3]
            groups = [len(offsets)] if right.ndim == 2 else []
            result = left.new_empty(*groups, len(left), right.shape[-1])
        elif self._keeps_indices:
            result = _with_real_indices(func, args, kwargs or {})
        else:
            result = func(*args, **(kwargs or {}))
        for storage in (t.untyped_storage() for t in tree_leaves(result) if isinstance(t, Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _with_real_indices(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not any(isinstance(tensor, FakeTensor) for tensor in given):
        result = None if given else func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point():
            return result
        with unset_fake_temporarily():
            return func(*args, **kwargs)
    if func._opname in ("index", "index_put", "index_put_"):  # how much a mask picks is known only from its data
        with unset_fake_temporarily():
            indices = [one for index in args[1] for one in (index.nonzero().unbind(1) if _is_mask(index) else [index])]
        args = args[0], indices, *args[2:]
    return func(*args, **kwargs)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)


class _OnBackward(torch.autograd.Function):
    """An identity that calls a function when the backward pass reaches it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, call: Callable[[], None]) -> Tensor:
        ctx.call = call
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, None]:
        ctx.call()
        return upstreams[0], None


class Tracer:
    """A copy of the model on tensors without data, which measures the memory of a pass."""

    def __init__(
        self,
        config: RunConfig,
        family: Family,
        model_spec: ModelSpec,
        precision: Precision,
        kernel: str,
        linear: frozenset[str],
        head_apart: bool,
    ) -> None:
        """With `head_apart`, the gradient of a tied head does not wait for the embedding's."""
        stock = copy.deepcopy(model_spec.skeleton)
        family.decoder.prepare(stock)
        self._in_backward = model_spec.selection.layers_in_backward(stock, family)
        self._stands_for = self._thin_out(stock, family, model_spec)
        present = dict(stock.named_modules())
        if targets := [path for path in model_spec.selection.lora if path in present]:
            adapters.attach(stock, model_spec.lora_config, targets)
        for name, parameter in stock.named_parameters(remove_duplicate=False):
            parameter.requires_grad_(adapters.is_adapter_weight(name) or name in model_spec.selection.full)
        if head_apart:
            stock.get_output_embeddings().weight = copy.deepcopy(stock.get_output_embeddings().weight)
        self._keeps_indices = not family.vision.encodes_apart  # a model's own code may look at ids, sizes and masks
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._make_fake(stock, precision)
        kernels = Kernels("sdpa" if kernel == SAFE else kernel, linear=linear)
        self._model = PackedModel(stock, family, precision, kernels, config.optimizer.moe_aux_loss_coef)
        if kernel == SAFE:
            self._model.use_attention(like_safe_in_memory())

    def _thin_out(self, stock: Any, family: Family, model_spec: ModelSpec) -> list[int]:
        """Keeps one layer of each kind. Returns, for each layer, the number of the one that runs in its place."""
        paths = {module: path for path, module in stock.named_modules()}
        trained = sorted({*model_spec.selection.lora, *model_spec.selection.full})
        encoder, language = family.vision.layers(stock), family.decoder.layers(stock)
        blocks = [*encoder, *language]
        alike = kinds_of(list(encoder), stock.config) + kinds_of(list(language), stock.config.get_text_config())
        kinds = [
            (
                *(alike[number], number in self._in_backward),
                *(name.removeprefix(paths[block]) for name in trained if name.startswith(f"{paths[block]}.")),
            )
            for number, block in enumerate(blocks)
        ]
        last = {kind: number for number, kind in enumerate(kinds)}
        for number, block in enumerate(blocks):
            if number != last[kinds[number]]:
                skip(block, blocks[last[kinds[number]]], needs_gradient=number in self._in_backward)
        return [last[kind] for kind in kinds]

    def _make_fake(self, stock: nn.Module, precision: Precision) -> None:
        fakes: dict[Tensor, nn.Parameter] = {}
        with self._fakes:
            for module in stock.modules():
                for name, parameter in module.named_parameters(recurse=False):
                    if parameter not in fakes:
                        dtype = precision.master if parameter.requires_grad else precision.compute
                        fake = nn.Parameter(torch.empty(parameter.shape, dtype=dtype), parameter.requires_grad)
                        fake.grad = torch.empty_like(fake) if fake.requires_grad else None
                        fakes[parameter] = fake
                    setattr(module, name, fakes[parameter])
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))

    def _without_data(self, batch: Batch) -> Batch:
        def fake(tensor: Tensor) -> Tensor:
            return tensor if self._keeps_indices and not tensor.is_floating_point() else self._fakes.from_tensor(tensor)

        return batch.map(fake)

    def forward_peak(self, batch: Batch, chunk_logits: int) -> int:
        """Returns the peak bytes of a pass without gradients, in which no layer keeps anything."""
        model, meter, fake_batch = self._model, _Meter(self._keeps_indices), self._without_data(batch)
        split_mlps(model.blocks(), False)
        model.follow_plan((), chunk_logits)
        with self._fakes, meter, torch.no_grad():
            model(fake_batch)
        return meter.peak

    def trace(self, batch: Batch, offload: bool) -> Trace:
        model, meter, count = self._model, _Meter(self._keeps_indices), len(self._stands_for)
        logits = len(batch.targets) * len(model.head_weight())
        per_logit = BYTES_PER_LOGIT + (model.compute_dtype.itemsize if batch.drawing else 0)
        trace = Trace([0] * count, [0] * count, logits, per_logit, offload, [Stretch(0)])
        split_mlps(model.blocks(), offload)
        model.follow_plan((), CHUNK_LOGITS)
        entered: dict[int, int] = {}

        def begin(level: int) -> None:
            ending = trace.stretches[-1]
            ending.peak = meter.peak - sum(trace.kept[: ending.level])
            trace.stretches.append(Stretch(level))
            meter.peak = meter.live

        def watch(number: int, block: nn.Module) -> None:
            def before(hidden: Tensor) -> Tensor:
                begin(number)
                entered[number] = meter.live
                return _OnBackward.apply(hidden, lambda: begin(number))

            def after(output: Tensor) -> Tensor:
                if number in self._in_backward and self._stands_for[number] == number:
                    trace.kept[number], trace.recomputed[number] = meter.live - entered[number], output.nbytes
                working = meter.peak - entered[number]
                begin(number + 1)

                def before_backward() -> None:
                    trace.second_forward[number] = meter.live - sum(trace.kept[: number + 1]) + working
                    begin(number)

                return _OnBackward.apply(output, before_backward)

            hooks.enter_context(change_input(block, before))
            hooks.enter_context(change_output(block, after))

        fake_batch = self._without_data(batch)
        with ExitStack() as hooks, self._fakes, meter:
            for number, block in enumerate(model.blocks()):
                watch(number, block)
            prediction = model(fake_batch)
            (prediction.log_probs.sum() + prediction.penalty).backward()
            begin(0)
        trace.kept, trace.recomputed = ([held[n] for n in self._stands_for] for held in (trace.kept, trace.recomputed))
        return trace
