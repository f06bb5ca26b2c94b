"""The planner of `train`, asked about a machine that may not be this one."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import USUAL_ROW_TOKENS, RunConfig
from seetune.core.conversation import Origin, Visual
from seetune.core.device import CPU, MODERN_GPU, DeviceSpec, gpu_count, open_device, spec_of, usable_bytes
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working, ignore
from seetune.core.example import Example, TokenSequence
from seetune.core.findings import counted
from seetune.core.results import Alternative, EstimateResult
from seetune.data.bad_rows import admit
from seetune.data.batching.plan import Plan
from seetune.families import load_family
from seetune.families.base import Family
from seetune.model.loading import training_spec
from seetune.model.precision import training_precision
from seetune.training.engines.sharding import choose_sharding
from seetune.training.memory.disk import disk_need
from seetune.training.memory.fitter import workload_of
from seetune.training.memory.planner import GB, Planner, Workload
from seetune.training.memory.row_limits import RowLimits
from seetune.training.planning import plot_course, sizes_of
from seetune.training.preparation import Prepared, own_console, prepare

ASSUMED_GPU_MEMORY = 80
PHOTO = (1920, 1080)
MOST_ALTERNATIVES = 4
MOST_GPUS = 256


@dataclass(frozen=True)
class _Question:
    family: Family
    workload: Workload
    device: DeviceSpec
    budget: float

    def planner(self, config: RunConfig, gpus: int, report: Reporter = ignore) -> Planner:
        hardware = config.hardware
        precision = training_precision(hardware, self.device, report)
        model_spec, sharding = training_spec(config, self.family, report), choose_sharding(hardware, gpus, report)
        return Planner(config, self.family, model_spec, precision, sharding, gpus, self.device, self.workload)


def run_estimate(
    config: RunConfig, notes: Iterable[Note], gpus: int | None, gpu_memory: float | None
) -> EstimateResult:
    on_cpu = config.hardware.use_cpu and gpu_memory is None
    gpus = gpus or (1 if on_cpu else max(gpu_count(), 1))
    with own_console() as console:
        for note in notes:
            console(note)
        device, budget = _machine(config, on_cpu, gpu_memory, console)
        family, workload, plan, prepared = _rows(config, gpus, console)
        console(Working("tracing the model"))
        question = _Question(family, workload, device, budget)
        planner = question.planner(config, gpus, ignore if plan else console)
        kernel = f"{planner.kernel} attention" if family.decoder.packing == "kernels" else "its own attention"
        console(Note(f"The estimate is for {planner.precision} and {kernel}."))
        choice = planner.fastest_within(budget)
        if not planner.traceable:
            console(Note("This model cannot run without weights, so its activations are left out.", warning=True))
        fits = choice.needs.total <= budget
        if prepared and not fits:
            corpus = prepared.corpus
            if limit := RowLimits(corpus, config, budget, console).for_training(planner, sizes_of(prepared)):
                beyond = counted(int((corpus.lengths[np.unique(corpus.train)] > limit).sum()), "row")
                console(Note(f"train would fit by leaving out {beyond} of more than {limit:,} tokens."))
        alternatives = [] if fits else _alternatives(question, config, gpus)
    steps = (plan.total_steps, plan.total_steps, plan.steps_per_epoch) if plan else (1, 1, 1)
    disk, skeleton = disk_need(config, planner.model_spec, *steps), planner.model_spec.skeleton
    stored = skeleton.state_dict(keep_vars=True).values()
    return EstimateResult(
        parameters=sum(tensor.numel() for tensor in set(stored)),
        trainable_parameters=sum(planner.model_spec.trained_sizes().values()),
        fits=fits,
        bytes=asdict(choice.needs) | {"total": choice.needs.total},
        least_bytes=planner.leanest().needs.total,
        budget_bytes=round(budget),
        gpus=gpus,
        pack_tokens=choice.pack_tokens,
        recomputed_layers=len(choice.recomputed),
        checkpoint_bytes=disk.checkpoint,
        disk_bytes=disk.total if plan else None,
        alternatives=alternatives,
    )


def _machine(config: RunConfig, on_cpu: bool, gpu_memory: float | None, report: Reporter) -> tuple[DeviceSpec, float]:
    """The device that is asked about, and its budget in bytes."""
    given = (config.hardware.memory_budget or 0) * GB
    if gpu_memory:
        return MODERN_GPU, min(MODERN_GPU.usable_share * gpu_memory * GB, given or float("inf"))
    if on_cpu or gpu_count():
        device = CPU if on_cpu else open_device(use_cpu=False)
        return spec_of(device), given or usable_bytes(device)
    if not given:
        report(
            Note(f"torch has no GPU here, so one of {ASSUMED_GPU_MEMORY} GB is assumed. --gpu-memory names another.")
        )
    return MODERN_GPU, given or MODERN_GPU.usable_share * ASSUMED_GPU_MEMORY * GB


def _rows(config: RunConfig, gpus: int, report: Reporter) -> tuple[Family, Workload, Plan | None, Prepared | None]:
    family = load_family(config, ignore, geometry_only=True)
    if config.train_sets:
        try:
            load_family(config, ignore)
        except ConfigError as error:
            report(Note(f"The data cannot be measured. {str(error).splitlines()[0]}", warning=True))
        else:
            prepared = prepare(config, [], report)
            admit(prepared.corpus, list(prepared.corpus.problems()), config, report)
            plan = plot_course(config, prepared, sizes_of(prepared), gpus).plan
            return prepared.family, workload_of(plan, prepared.corpus), plan, prepared
    length, schedule = config.rows.cutoff_len or USUAL_ROW_TOKENS, config.schedule
    report(Note(f"Each row is assumed to have {length:,} tokens: a large photo, and an answer. cutoff_len sets that."))
    rows = partial(_assumed_example, family, length, config.stage.sequences_per_row)
    length *= len(rows(0).sequences)
    per_rank = length * schedule.per_device_train_batch_size * schedule.gradient_accumulation_steps

    def heaviest(pack_tokens: int) -> list[list[Example]]:
        return [[rows(n) for n in range(max(min(pack_tokens, per_rank) // length, 1))]]

    return family, Workload(length, per_rank, heaviest), None, None


def _assumed_row(family: Family, length: int, number: int) -> TokenSequence:
    sizes = (family.vision.measure(Visual("image", (str(number),), *PHOTO), 0.8**shrunk)[0] for shrunk in range(30))
    media = [item for item in sizes if item.tokens + 2 <= length][:1]
    slots = sum(item.tokens for item in media)
    input_ids = np.random.default_rng(number).choice(sorted({*range(64)} - family.vision.media_ids), length)
    input_ids[1 : 1 + slots] = min(family.vision.slot_ids)
    return TokenSequence(Origin("", "an assumed row", number + 1), input_ids, np.arange(length) > slots, tuple(media))


def _assumed_example(family: Family, length: int, sequences: int, number: int) -> Example:
    own = _assumed_row(family, length, number)
    variant = replace(own, input_ids=np.where(own.learned, own.input_ids[0], own.input_ids))
    return replace(Example.of(own), sequences=(own, *[variant] * (sequences - 1)))


def _changes(config: RunConfig, device: DeviceSpec, gpus: int) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each with a rough factor on the time of a step, which only orders them."""
    hardware, tuning = config.hardware, config.tuning
    in_float32 = training_precision(hardware, device, ignore).compute.itemsize == 4
    half = {"bf16" if device.has_bf16 else "fp16": True} if in_float32 and device.is_gpu else {}
    sharded = [(1 + 0.05 * stage, {"zero_stage": stage}) for stage in range(hardware.zero_stage + 1, 4) if gpus > 1]
    holding: list[tuple[float, dict[str, Any]]] = [
        (1.0, {}),
        *sharded,
        (1.1, {"optim": "adamw_8bit"}),
        (3.0, {"zero_stage": 3, "offload": "cpu"}),
    ]
    lora = {f"train_{part}": "lora" for part, mode in tuning.modes.items() if mode == "full"}
    # Training less is no longer the run that was asked for, so it comes after all that leave the run as it is.
    training: list[tuple[float, dict[str, Any]]] = [(1.0, {}), (10.0, lora), (13.0, lora | {"quantization_bit": 4})]
    for (slower, held), (further, trained) in product(holding, training):
        yield slower * further, half | held | trained


def _alternatives(question: _Question, config: RunConfig, gpus: int) -> list[Alternative]:
    found: list[Alternative] = []

    def try_out(changes: dict[str, Any], count: int) -> bool:
        try:
            changed, _ = resolve(config.flat() | {"dataset": None, "eval_dataset": None} | changes, needs_data=False)
            planner = question.planner(changed, count)
        except ConfigError:
            return False
        fits = planner.fixed.total <= question.budget and planner.leanest().needs.total <= question.budget
        if fits:
            found.append(Alternative(changes, count, planner.fastest_within(question.budget).needs.total))
        return fits

    flat = config.flat()
    candidates = [
        {k: v for k, v in c.items() if flat[k] != v}
        for _, c in sorted(_changes(config, question.device, gpus), key=lambda c: c[0])
    ]
    for changes in filter(None, candidates):
        if len(found) < MOST_ALTERNATIVES and not any(one.settings.items() <= changes.items() for one in found):
            try_out(changes, gpus)
    if not found:
        more = (gpus << doubled for doubled in range(1, MOST_GPUS.bit_length()) if gpus << doubled <= MOST_GPUS)
        any(try_out(candidates[0] | {"zero_stage": 3}, count) for count in more)
    return found
