"""The fastest way to run a step within a budget. Nothing that it chooses changes the update."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, TypeVar

import torch

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch, Drawing
from seetune.core.device import DeviceSpec
from seetune.core.digests import digest_of
from seetune.core.example import Example, TokenSequence
from seetune.core.remembering import as_json, remembered
from seetune.data.batching.collation import blank_pixels, collate
from seetune.families.base import Family
from seetune.model import linear_attention_check
from seetune.model.attention import SAFE, fast_kernels
from seetune.model.code import code_digest
from seetune.model.divergence import SMALLER_CHUNKS
from seetune.model.head import CHUNK_LOGITS
from seetune.model.kv_cache import most_capacity
from seetune.model.loading import ModelSpec
from seetune.model.packed import blocks_of
from seetune.model.precision import Precision
from seetune.model.states import bytes_per_slot, bytes_per_token
from seetune.training.engines.sharding import Sharding
from seetune.training.memory.footprint import Footprint, Group, footprint, while_sampling
from seetune.training.memory.prompts import MadeUp, Prompts
from seetune.training.memory.tracing import BYTES_PER_LOGIT, Stretch, Trace, Tracer
from seetune.training.memory.waves import BYTES_PER_DRAWN_LOGIT, SamplingCosts, Waves

T = TypeVar("T")

GB = 2**30
SMALLEST_CHUNK_TOKENS = 16
RECOMPUTE_COST = 0.4
"""Of a layer's forward and backward pass: a half with frozen weights, and a third with trained ones."""
VALUES_PER_FEATURE, MOST_HEADS = 6, 128
"""For a bound: several times what a layer holds per input and output of its matrices, and more heads than any has."""
PROMPTS_PER_PACK = 16
"""A pack that is so many times as long as the prompt loses little by repeating it for the rest of its group."""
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
    prompts: Prompts | None = None
    """If the stage samples."""
    answered: "Workload | None" = None
    """That of the rows' own answers, if such a stage learns those in some steps."""

    @classmethod
    def sampled(cls, prompts: Prompts, answered: "Workload | None") -> "Workload":
        """Returns that of a stage that samples."""
        longest, per_rank = prompts.longest_sequence, prompts.most_tokens_per_rank()
        if answered:
            longest, per_rank = max(longest, answered.longest), max(per_rank, answered.per_rank)

        def heaviest(pack_tokens: int) -> list[list[Example]]:
            return _listed(prompts.trained_packs(pack_tokens)) + (answered.heaviest(pack_tokens) if answered else [])

        return cls(longest, per_rank, heaviest, prompts, answered)


@dataclass(frozen=True)
class OtherModel:
    """A model that stays in memory beside the one that trains. Each rank holds all of it."""

    family: Family
    model_spec: ModelSpec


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
    waves: Waves | None = None
    """If the stage samples."""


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
    others: tuple[OtherModel, ...] = ()
    _traces: dict[tuple[int, bool], list[tuple[Trace, int]]] = field(default_factory=dict, init=False)
    _forward_peaks: dict[tuple[int, bool], int] = field(default_factory=dict, init=False)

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
        rest, layers, vocabulary = self._groups
        own = footprint(rest, layers, self.sharding, self.ranks, self.config.optimizer, self.precision, vocabulary)
        return replace(own, other_models=sum(other.fixed.weights for other in self._other_planners))

    @cached_property
    def _other_planners(self) -> list["Planner"]:
        whole, precision = Sharding("torch", 0, False), replace(self.precision, master=self.precision.compute)
        return [
            Planner(self.config, other.family, other.model_spec, precision, whole, 1, self.device, self.workload)
            for other in self.others
        ]

    @cached_property
    def _groups(self) -> tuple[Group, list[Group], list[Group]]:
        """The parameters outside the layers, those of each layer, and the first ones that are gathered apart."""
        skeleton = self.model_spec.skeleton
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
        return rest, layers, apart if self._vocabulary_apart else []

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
        pack_tokens, prompts = self._pack_sizes()[0], self.workload.prompts
        packs = self.workload.heaviest(pack_tokens)
        activations = max(planner._bound(packs, pack_tokens) for planner in (self, *self._other_planners))
        recomputed = self.in_backward[: self.config.hardware.recompute_layers or 0]
        plan = MemoryPlan(pack_tokens, recomputed, CHUNK_LOGITS, replace(self.fixed, activations=activations), False)
        if prompts:
            costs = self._sampling_costs(
                prompts, lambda tokens: self._bound(_listed(prompts.read_packs(tokens)), tokens)
            )
            plan = self._with_waves(plan, prompts, costs, math.inf)
        return plan if plan.needs.total <= budget else None

    def _bound(self, packs: list[list[Example]], pack_tokens: int) -> int:
        """Returns more bytes than a pass over any of the packs needs."""
        skeleton = self.model_spec.skeleton
        tokens = max(sum(len(sequence) for example in pack for sequence in example.sequences) for pack in packs)
        patches = max(sum(media.patches for example in pack for media in example.media) for pack in packs)
        if self.workload.prompts and self.family.decoder.packs:  # a group has its prompt once
            tokens = min(tokens, max(pack_tokens, self.workload.longest))
            patches = max(sum(media.patches for row in pack for media in row.sequences[0].media) for pack in packs)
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
        return 4 * values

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
        return self._sampled_within(best or self._leanest_training(), budget)

    def _sampled_within(self, plan: MemoryPlan, budget: float) -> MemoryPlan:
        if not (prompts := self.workload.prompts):
            return plan
        costs = self._sampling_costs(prompts, lambda tokens: self._forward_peak(tokens, reading=True))
        return self._with_waves(plan, prompts, costs, budget)

    def _with_waves(self, plan: MemoryPlan, prompts: Prompts, costs: SamplingCosts, budget: float) -> MemoryPlan:
        at_once = self.config.hardware.pack_tokens or min(prompts.per_rank * prompts.longest, self.device.largest_pack)
        most = Waves(prompts.per_rank * prompts.group_size, at_once if self.family.decoder.packs else 1, True)
        waves = costs.fastest_within(budget - plan.needs.lasting, most, prompts.group_size)
        return replace(plan, waves=waves, needs=replace(plan.needs, sampling=costs.of(waves)))

    def _sampling_costs(self, prompts: Prompts, reading: Callable[[int], int]) -> SamplingCosts:
        skeleton, (rest, layers, _) = self.model_spec.skeleton, self._groups
        held, gathered = while_sampling(self.fixed, [rest, *layers], self.sharding, self.ranks, self.precision)
        # The sampler keeps the adapters joined, in the precision of its passes.
        adapters = sum(size for name, size in self.model_spec.trained_sizes().items() if name.endswith(".lora"))
        held += adapters * self.precision.compute.itemsize
        language = self.family.decoder.layers(skeleton)
        store = most_capacity(prompts.longest_sequence) * self._bytes_per_token + bytes_per_slot(language)
        copied = store // (2 * len(language))  # one tensor exists twice while it grows, or while rows move in it
        logits = skeleton.get_output_embeddings().out_features * BYTES_PER_DRAWN_LOGIT
        if not self.family.decoder.packs:  # the stock model reads the prompts of all groups in one pass
            copied += reading(1) // prompts.group_size
        return SamplingCosts(held, gathered, store, copied, logits, reading)

    @cached_property
    def _bytes_per_token(self) -> int:
        skeleton = self.model_spec.skeleton
        layers = self.family.decoder.layers(skeleton)
        return bytes_per_token(skeleton.config.get_text_config(), layers, self.precision.compute)

    def _forward_peak(self, pack_tokens: int, reading: bool = False) -> int:
        """Returns the bytes of the heaviest pass without gradients, with logits for one token. It is 0 if unknown."""
        key, prompts = (pack_tokens, reading), self.workload.prompts

        def needs(batch: Batch) -> int:
            first = replace(batch, predictors=batch.predictors[:1], targets=batch.targets[:1])
            return self._tracer.forward_peak(first, CHUNK_LOGITS) + self._beside(batch)

        if key not in self._forward_peaks:
            read = _listed(prompts.read_packs(pack_tokens)) if prompts and reading else []
            try:
                peaks = [self._remembered(needs, pack, "read") for pack in read or self.workload.heaviest(pack_tokens)]
            except _UNTRACEABLE:
                if self.family.vision.encodes_apart:
                    raise
                peaks = [0]
            self._forward_peaks[key] = max(peaks)
        return self._forward_peaks[key]

    def _beside_another(self, other: "Planner", trace: Trace, own: int, pack_tokens: int, chunk_logits: int) -> int:
        """Returns the peak of a pack that another model runs on too. `own` is that of the trained model's pass."""
        compute = self.precision.compute.itemsize
        logits = min(trace.logits, chunk_logits) if self.family.decoder.packs else trace.logits
        if not self.config.stage.compares_logits:
            return max(own, other._forward_peak(pack_tokens) + logits * (BYTES_PER_LOGIT + compute))
        # What lies before the other's head is kept through the pass, and both heads then make smaller chunks.
        head = other.model_spec.skeleton.get_output_embeddings()
        kept = trace.logits * head.in_features // head.out_features if self.family.decoder.packs else trace.logits
        compared = min(trace.logits * SMALLER_CHUNKS, chunk_logits) * BYTES_PER_LOGIT
        further = kept * compute + max(compared - logits * trace.bytes_per_logit, 0)
        return max(own + further, other._forward_peak(pack_tokens))

    def heaviest_made_up(self, plan: MemoryPlan) -> MadeUp:
        """Returns the pack of made-up completions that needs most memory under the plan."""
        assert self.workload.prompts
        packs = self.workload.prompts.trained_packs(plan.pack_tokens)
        if not (plan.traced and self.traceable):
            return packs[0]
        traces = self._traced(plan.pack_tokens, plan.offload_activations)[: len(packs)]
        peaks = [more + trace.peak(plan.recomputed, plan.chunk_logits) for trace, more in traces]
        return packs[peaks.index(max(peaks))]

    def without_gradients(self, chunk_logits: int) -> int:
        """Returns the bytes for the loss of the workload's heaviest pack, or for an answer to it."""
        per_token = self._bytes_per_token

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
        return self._sampled_within(self._leanest_training(), 0)

    def _leanest_training(self) -> MemoryPlan:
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
        longest, useful = self.workload.longest, self.device.largest_pack
        if prompts := self.workload.prompts:
            useful = max(useful, min(prompts.group_tokens(prompts.longest), PROMPTS_PER_PACK * prompts.longest))
        largest = max(min(self.workload.per_rank, useful), longest)
        return [*(largest >> halved for halved in range(math.ceil(math.log2(largest / longest)))), longest]

    def _slowness(self, pack_tokens: int, recomputed: list[int]) -> float:
        recomputing = RECOMPUTE_COST * len(recomputed) / max(len(self.in_backward), 1)
        repeating = self.workload.prompts.repetition(pack_tokens) if self.workload.prompts else 1
        return (1 + recomputing) * (1 + self.device.pass_overhead / pack_tokens) * repeating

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
            peaks = [more + trace.peak(recomputed, chunk) for trace, more in traces]
            for other, (number, (trace, _)) in product(self._other_planners, enumerate(traces)):
                peaks[number] = self._beside_another(other, trace, peaks[number], pack_tokens, chunk)
            needs = replace(self.fixed, activations=max(peaks))
            yield MemoryPlan(pack_tokens, recomputed, chunk, needs, offload_activations=offload)

    def _traced(self, pack_tokens: int, offload: bool = False) -> list[tuple[Trace, int]]:
        """Returns a trace of each of the heaviest packs, with the bytes that the trace does not see."""
        key = pack_tokens, offload
        if key not in self._traces:

            def trace(batch: Batch) -> tuple[Trace, int]:
                return self._tracer.trace(replace(batch, drawing=drawing), offload), self._beside(batch)

            drawing = Drawing(1, torch.zeros(0, dtype=torch.long)) if self.workload.prompts else None
            way = ("offloaded" if offload else "trained") + (", as drawn" if drawing else "")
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


def _listed(packs: list[MadeUp]) -> list[list[Example]]:
    return [list(pack.values()) for pack in packs]


def _described(sequence: TokenSequence) -> tuple[object, ...]:
    extras = {name: values.shape for name, values in sequence.extras.items()}
    return sequence.input_ids.tolist(), sequence.learned.tolist(), sequence.answer_start, repr(sequence.media), extras


def _written(value: object) -> str:
    """Returns a text that is the same in every process, which the order of a set is not."""
    return repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
