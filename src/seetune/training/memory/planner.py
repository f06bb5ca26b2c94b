"""The fastest way to run a step within a budget. Nothing that it chooses changes the update."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, TypeVar

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch
from seetune.core.device import DeviceSpec
from seetune.core.digests import digest_of
from seetune.core.example import Example, TokenSequence
from seetune.core.remembering import as_json, remembered
from seetune.data.batching.collation import blank_pixels, collate
from seetune.families.base import Family
from seetune.model import linear_attention_check
from seetune.model.attention import SAFE, fast_kernels
from seetune.model.code import code_digest
from seetune.model.head import CHUNK_LOGITS
from seetune.model.loading import ModelSpec
from seetune.model.packed import blocks_of
from seetune.model.precision import Precision
from seetune.model.states import bytes_per_token
from seetune.training.engines.sharding import Sharding
from seetune.training.memory.footprint import Footprint, Group, footprint
from seetune.training.memory.tracing import Stretch, Trace, Tracer

T = TypeVar("T")

GB = 2**30
SMALLEST_CHUNK_TOKENS = 16
RECOMPUTE_COST = 0.4
"""Of a layer's forward and backward pass: a half with frozen weights, and a third with trained ones."""
VALUES_PER_FEATURE, MOST_HEADS = 6, 128
"""For a bound: several times what a layer holds per input and output of its matrices, and more heads than any has."""
_CHOOSING_KEYS = {"memory_budget", "pack_tokens", "recompute_layers"}
"""These choose among traces, and change none."""
_UNTRACEABLE = (RuntimeError, AssertionError, LookupError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's rows and packs, as far as they decide its memory."""

    longest: int
    """The tokens of the longest row."""
    per_rank: int
    """The most tokens that one rank has in a step."""
    heaviest: Callable[[int], list[list[Example]]]
    """For a pack size, the packs that may need most memory."""


@dataclass(frozen=True)
class MemoryPlan:
    """One way to run a step, and the memory that it needs."""

    pack_tokens: int
    recomputed: list[int]
    """By their number among the vision encoder's and then the language model's layers."""
    chunk_logits: int
    needs: Footprint
    traced: bool = True
    """If not, `needs` is only a bound."""
    offload_activations: bool = False
    """The last resort: MLPs run in pieces, and the inputs of the layers wait off the device."""


@dataclass(frozen=True)
class Planner:
    """An estimator of a run's memory, which compares pack sizes, recomputed layers and chunks of logits."""

    config: RunConfig
    family: Family
    model_spec: ModelSpec
    precision: Precision
    sharding: Sharding
    ranks: int
    device: DeviceSpec
    workload: Workload
    _traces: dict[tuple[int, bool], list[tuple[Trace, int]]] = field(default_factory=dict, init=False)

    @property
    def kernel(self) -> str:
        """The attention kernel that the run starts on. A later change to the safe one needs no more memory."""
        if self.config.hardware.safe_attention:
            return SAFE
        return next(iter(fast_kernels(self.device, self.precision.compute)))

    @cached_property
    def _linear(self) -> frozenset[str]:
        """The choice for linear attention. If a kernel is dropped later, the rehearsal finds a leaner plan."""
        if not (self.model_spec.trains and self.family.decoder.packs):
            return frozenset()
        return linear_attention_check.candidates(self.model_spec.skeleton, self.device, self.precision.compute)

    @property
    def _vocabulary_apart(self) -> bool:
        return self.sharding.engine == "torch" and self.sharding.stage == 3 and self.family.decoder.packs

    @cached_property
    def fixed(self) -> Footprint:
        """The memory of the weights, the gradients and the optimizer, which no plan changes."""
        skeleton, config = self.model_spec.skeleton, self.config
        trained, quantized = self.model_spec.trained_sizes(), self.model_spec.quantized
        compute = self.precision.compute.itemsize
        sizes = {
            name: parameter.numel() * (self.model_spec.quantized_bytes if name in quantized else compute)
            for name, parameter in skeleton.named_parameters()
            if name not in trained
        }

        def group(names: list[str]) -> Group:
            return Group(sum(sizes.get(name, 0) for name in names), sum(trained.get(name, 0) for name in names))

        names = [*sizes, *trained]
        layers = [group([name for name in names if name.startswith(path)]) for path in self._layer_paths]
        rest = group([name for name in names if not name.startswith(self._layer_paths)])
        words = {skeleton.get_input_embeddings().weight, skeleton.get_output_embeddings().weight}
        apart = [group([name]) for name, weight in skeleton.named_parameters() if weight in words]
        vocabulary = apart if self._vocabulary_apart else []
        return footprint(rest, layers, self.sharding, self.ranks, config.optimizer, self.precision, vocabulary)

    @cached_property
    def _layer_paths(self) -> tuple[str, ...]:
        paths = {module: f"{path}." for path, module in self.model_spec.skeleton.named_modules()}
        return tuple(paths[block] for block in blocks_of(self.model_spec.skeleton, self.family))

    @cached_property
    def in_backward(self) -> list[int]:
        return self.model_spec.selection.layers_in_backward(self.model_spec.skeleton, self.family)

    @cached_property
    def _how_it_runs(self) -> tuple[Any, ...]:
        """The tracer's last arguments, all of which go into the key of a cached trace."""
        # From these stages on, the engine keeps the master weights apart and computes with lowered copies.
        masters_apart = self.sharding.stage >= (1 if self.sharding.engine == "deepspeed" else 2)
        precision = replace(self.precision, master=self.precision.compute) if masters_apart else self.precision
        return precision, self.kernel, self._linear, self._vocabulary_apart

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self.config, self.family, self.model_spec, *self._how_it_runs)

    def plainly_within(self, budget: float) -> MemoryPlan | None:
        """Returns the fastest plan if even a generous bound fits. That spares a small run the seconds of tracing."""
        pack_tokens, skeleton = self._pack_sizes()[0], self.model_spec.skeleton
        packs = self.workload.heaviest(pack_tokens)
        tokens = max(sum(len(sequence) for example in pack for sequence in example.sequences) for pack in packs)
        patches = max(sum(media.patches for example in pack for media in example.media) for pack in packs)
        encoder_inputs = patches if self.family.vision.encodes_apart else max(patches, tokens)
        values = 2 * CHUNK_LOGITS
        for name, parameter in skeleton.named_parameters():
            if parameter.ndim > 1 and name.startswith(self._layer_paths):
                *experts, rows, columns = parameter.shape
                count = tokens if self.family.part_of(name) == "language" else encoder_inputs
                values += count * math.prod(experts) * (rows + columns) * VALUES_PER_FEATURE
        # The model's own attention may hold the scores, and its own head holds all logits.
        if not self.family.vision.encodes_apart:
            values += patches**2 * len(self._layer_paths) * MOST_HEADS
        if not self.family.decoder.packs:
            values += tokens**2 * len(self._layer_paths) * MOST_HEADS
            values += tokens * skeleton.get_output_embeddings().out_features * VALUES_PER_FEATURE
        needs = replace(self.fixed, activations=4 * values)
        recomputed = self.in_backward[: self.config.hardware.recompute_layers or 0]
        return MemoryPlan(pack_tokens, recomputed, CHUNK_LOGITS, needs, traced=False) if needs.total <= budget else None

    def fastest_within(self, budget: float) -> MemoryPlan:
        """Returns the fastest plan that fits or, if none does, the leanest. The caller compares its `needs`."""
        best: MemoryPlan | None = None
        for pack_tokens in self._pack_sizes():
            if best and self._slowness(best.pack_tokens, best.recomputed) <= self._slowness(pack_tokens, []):
                break
            plans = self._plans(pack_tokens, last_resort=best is None)
            fitting = next((plan for plan in plans if plan.needs.total <= budget), None)
            if fitting is None:
                continue
            slowness = self._slowness(fitting.pack_tokens, fitting.recomputed)
            if best is None or slowness < self._slowness(best.pack_tokens, best.recomputed):
                best = fitting
        return best or self.leanest()

    def without_gradients(self, chunk_logits: int) -> int:
        """Returns the bytes for the loss of the workload's heaviest pack, or for an answer to it."""
        skeleton = self.model_spec.skeleton
        layers = self.family.decoder.layers(skeleton)
        per_token = bytes_per_token(skeleton.config.get_text_config(), layers, self.precision.compute)

        def needs(batch: Batch) -> int:
            return self._tracer.forward_peak(batch, chunk_logits) + self._beside(batch) + per_token * batch.tokens

        try:
            way = f"without gradients, {chunk_logits} logits at a time, {per_token} bytes kept of a token"
            return self.fixed.total + max(self._remembered(needs, pack, way) for pack in self.workload.heaviest(1))
        except _UNTRACEABLE:
            if self.family.vision.encodes_apart:
                raise
            return self.fixed.total

    def leanest(self) -> MemoryPlan:
        return min(self._plans(self._pack_sizes()[-1], last_resort=True), key=lambda plan: plan.needs.total)

    @cached_property
    def traceable(self) -> bool:
        """Whether the model runs on tensors without data. If not, its activations are unknown."""
        try:
            return self.family.vision.encodes_apart or bool(self._traced(self._pack_sizes()[0]))
        except _UNTRACEABLE:
            return False

    def _pack_sizes(self) -> list[int]:
        """Returns the pack sizes to try, each half of the one before, down to the longest row."""
        if not self.family.decoder.packs:
            return [1]
        if given := self.config.hardware.pack_tokens:
            return [given]
        longest = self.workload.longest
        largest = max(min(self.workload.per_rank, self.device.largest_pack), longest)
        return [*(largest >> halved for halved in range(math.ceil(math.log2(largest / longest)))), longest]

    def _slowness(self, pack_tokens: int, recomputed: list[int]) -> float:
        recomputing = RECOMPUTE_COST * len(recomputed) / max(len(self.in_backward), 1)
        return (1 + recomputing) * (1 + self.device.pass_overhead / pack_tokens)

    def _plans(self, pack_tokens: int, last_resort: bool) -> Iterator[MemoryPlan]:
        """Yields the fastest first. Smaller chunks of logits cost less time than a recomputed layer."""
        given, layers = self.config.hardware.recompute_layers, self.in_backward
        smallest = SMALLEST_CHUNK_TOKENS * self.model_spec.skeleton.get_output_embeddings().out_features
        quartered = [CHUNK_LOGITS // 4**times for times in range(6)]
        chunks = [*(chunk for chunk in quartered if chunk > smallest), smallest]
        is_smallest = pack_tokens == self._pack_sizes()[-1]
        if not self.traceable:
            if is_smallest:
                yield MemoryPlan(pack_tokens, layers[:given], chunks[0], self.fixed)
            return
        counts = range(len(layers) + 1) if given is None else [given]
        ways = [(layers[:count], False) for count in counts]
        if last_resort and is_smallest and self.family.decoder.packs and counts[-1] >= len(layers):
            ways.append((layers, True))
        for (recomputed, offload), chunk in product(ways, chunks):
            traces = self._traced(pack_tokens, offload)
            needs = replace(self.fixed, activations=max(more + trace.peak(recomputed, chunk) for trace, more in traces))
            yield MemoryPlan(pack_tokens, recomputed, chunk, needs, offload_activations=offload)

    def _traced(self, pack_tokens: int, offload: bool = False) -> list[tuple[Trace, int]]:
        """Returns a trace of each of the heaviest packs, with the bytes that the trace does not see."""
        key = pack_tokens, offload
        if key not in self._traces:

            def trace(batch: Batch) -> tuple[Trace, int]:
                return self._tracer.trace(batch, offload), self._beside(batch)

            way = "offloaded" if offload else "trained"
            self._traces[key] = [self._remembered(trace, pack, way) for pack in self.workload.heaviest(pack_tokens)]
        return self._traces[key]

    def _remembered(self, measure: Callable[[Batch], T], pack: list[Example], way: str) -> T:
        """Measures the pack, unless the cache has the result. The plan follows from these for any budget."""
        key = self._digest and (self._digest, way, [list(map(_described, row.sequences)) for row in pack])
        return remembered("traces", key, lambda: measure(self._blank_batch(pack)), (Trace, Stretch))

    @cached_property
    def _digest(self) -> str | None:
        """Of all that a trace depends on besides its pack. It is None if the model's code cannot be told."""
        config, family, spec = self.config, self.family, self.model_spec
        if not (code := code_digest(spec.skeleton)):
            return None
        lora = spec.lora_config.to_dict() if spec.lora_config else {}
        try:
            proved = as_json((family.decoder, family.usage)) if family.spec.generic else None
        except TypeError:
            return None
        return digest_of(
            {
                "model": (code, spec.skeleton.config.to_json_string(), family.name, family.fingerprint, proved),
                "vision": (family.vision.kinds_in_run, self._layer_paths, config.media.model_dump(mode="json")),
                "trains": as_json((spec.selection, spec.quantized, config.optimizer.moe_aux_loss_coef)),
                "lora": {name: _written(one) for name, one in lora.items()},
                "runs": list(map(_written, (*self._how_it_runs, self.device))),
                # The whole section, so that a new setting cannot be forgotten.
                "hardware": config.hardware.model_dump(mode="json", exclude=_CHOOSING_KEYS),
            }
        )

    def _blank_batch(self, examples: list[Example]) -> Batch:
        media = [item for example in examples for item in example.media]
        blank = {item.identity: blank_pixels(item, self.family.vision) for item in media}
        return collate(examples, [blank[item.identity] for item in media], self.family)

    def _beside(self, batch: Batch) -> int:
        """Returns the bytes of the batch's copy on a GPU, and of a quantized layer's unpacked weights."""
        sizes: list[int] = []
        if self.device.is_gpu:
            batch.map(lambda tensor: sizes.append(tensor.nbytes))
        skeleton = self.model_spec.skeleton
        unpacked = max((skeleton.get_parameter(name).numel() for name in self.model_spec.quantized), default=0)
        return sum(sizes) + 2 * unpacked * self.precision.compute.itemsize


def _described(sequence: TokenSequence) -> tuple[object, ...]:
    extras = {name: values.shape for name, values in sequence.extras.items()}
    return sequence.input_ids.tolist(), sequence.learned.tolist(), sequence.answer_start, repr(sequence.media), extras


def _written(value: object) -> str:
    """Returns a text that is the same in every process, which the order of a set is not."""
    return repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
