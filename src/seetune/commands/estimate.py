"""The planner of `train`, asked about a machine that may not be this one."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import USUAL_ROW_TOKENS, HardwareSettings, RunConfig
from seetune.core.conversation import Origin, Visual
from seetune.core.device import CPU, MODERN_GPU, DeviceSpec, gpu_count, open_device, spec_of, usable_bytes
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working, broadcast, ignore
from seetune.core.example import Example, TokenSequence
from seetune.core.findings import counted
from seetune.core.results import Alternative, EstimateResult
from seetune.data.bad_rows import admit
from seetune.distributed.ranks import Ranks
from seetune.families import load_family
from seetune.families.base import Family
from seetune.inference.self_check import checked_family
from seetune.model.loading import training_spec
from seetune.model.precision import training_precision
from seetune.reporting.console import own_console
from seetune.training.engines.sharding import choose_sharding
from seetune.training.memory.disk import disk_need
from seetune.training.memory.fitter import UNTRACED, RowLimits, beside_the_model, workload_of
from seetune.training.memory.planner import GB, Planner, Workload
from seetune.training.memory.prompts import Prompts, plain_tokens
from seetune.training.planning import find_best_metric, make_plan, other_models, sizes_of
from seetune.training.stages import make_stage

ASSUMED_GPU_MEMORY = 80
PHOTO = (1920, 1080)
MOST_ALTERNATIVES = 4
MOST_GPUS = 256
LENGTH_KEYS = ("max_completion_length", "cutoff_len")
OF_SOME_STAGES = ("other_models", "sampling")


def run_estimate(
    config: RunConfig, notes: Iterable[Note], gpus: int | None, gpu_memory: float | None, report: Reporter = ignore
) -> EstimateResult:
    """Returns the memory and disk that the run needs and, if it does not fit, settings that would."""
    on_cpu = config.hardware.use_cpu and gpu_memory is None
    if not gpus:
        gpus = 1 if on_cpu else max(gpu_count(), 1)
    with own_console() as screen:
        console = broadcast([screen, report])
        for note in notes:
            console(note)
        device, budget = _machine(config.hardware, on_cpu, gpu_memory, console)
        family = load_family(config, ignore, geometry_only=True)
        plan = None
        if _can_measure_data(config, console):
            family, model_spec, corpus = read_inputs(config, [], console)
            admit(corpus, console)
            sizes = sizes_of(corpus, family, model_spec)
            plan = make_plan(config, model_spec, corpus, sizes, gpus)
            find_best_metric(config.output, config.stage, corpus, family)  # for its refusals
            workload = workload_of(plan, corpus, family)
        else:
            family = checked_family(family, Ranks(CPU), console)
            workload = _assumed_workload(config, family, console)
        console(Working("tracing the model"))
        # With data, the notes on the model have been shown already.
        planner = _planner(config, family, gpus, device, workload, ignore if plan else console)
        kernel = f"{planner.kernel} attention" if family.decoder.packs else "its own attention"
        console(Note(f"The estimate is for {planner.precision} and {kernel}."))
        choice = planner.fastest_within(budget)
        if not planner.traceable:
            console(Note(UNTRACED, warning=True))
        fits = choice.needs.total <= budget
        if plan and not fits:
            limit = RowLimits(corpus, config, budget, console).for_training(planner, sizes)
            if limit:
                beyond = counted(int((corpus.lengths[np.unique(corpus.train)] > limit).sum()), "row")
                console(Note(f"train would fit by leaving out {beyond} of more than {limit:,} tokens."))
        if not fits and (further := beside_the_model(planner)):
            console(Note(further.strip()))
        alternatives = [] if fits else _alternatives(planner, budget)
    disk = disk_need(config, planner.model_spec, plan)
    stored = planner.model_spec.skeleton.state_dict(keep_vars=True).values()
    needs = {name: size for name, size in asdict(choice.needs).items() if size or name not in OF_SOME_STAGES}
    return EstimateResult(
        parameters=sum(tensor.numel() for tensor in set(stored)),
        trainable_parameters=sum(planner.model_spec.trained_sizes().values()),
        fits=fits,
        bytes=needs | {"total": choice.needs.total},
        least_bytes=planner.leanest().needs.total,
        budget_bytes=round(budget),
        gpus=gpus,
        pack_tokens=choice.pack_tokens,
        recomputed_layers=len(choice.recomputed),
        checkpoint_bytes=disk.checkpoint,
        disk_bytes=disk.total if plan else None,
        alternatives=alternatives,
        completions_at_once=choice.waves.slots if choice.waves else 0,
        key_value_bytes=choice.waves.store_bytes if choice.waves else 0,
        steps=plan.total_steps if plan else None,
    )


def _planner(
    config: RunConfig, family: Family, gpus: int, device: DeviceSpec, workload: Workload, report: Reporter
) -> Planner:
    precision = training_precision(config.hardware, device, report)
    model_spec = training_spec(config, family, report)
    sharding = choose_sharding(config.hardware, gpus, report)
    others = other_models(make_stage(config.stage, config.optimizer), config, family, model_spec, Ranks(CPU))
    return Planner(config, family, model_spec, precision, sharding, gpus, device, workload, others)


def _machine(
    hardware: HardwareSettings, on_cpu: bool, gpu_memory: float | None, report: Reporter
) -> tuple[DeviceSpec, float]:
    """Returns the device that is asked about, and its budget in bytes."""
    given = (hardware.memory_budget or 0) * GB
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


def _can_measure_data(config: RunConfig, report: Reporter) -> bool:
    """Returns whether there are training rows, and a tokenizer to count their tokens."""
    if not config.train_sets:
        return False
    try:
        load_family(config, ignore)
    except ConfigError as error:
        report(Note(f"The data cannot be measured. {str(error).splitlines()[0]}", warning=True))
        return False
    return True


def _assumed_workload(config: RunConfig, family: Family, report: Reporter) -> Workload:
    schedule = config.schedule
    length = config.rows.cutoff_len or USUAL_ROW_TOKENS
    if config.stage.completion_tokens:
        return _assumed_prompts(config, family, report)
    report(Note(f"Each row is assumed to have {length:,} tokens: a large photo, and an answer. cutoff_len sets that."))
    rows = partial(_assumed_example, family, length, config.stage.sequences_per_row)
    length *= len(rows(0).sequences)
    per_rank = length * schedule.per_device_train_batch_size * schedule.gradient_accumulation_steps

    def heaviest(pack_tokens: int) -> list[list[Example]]:
        return [[rows(n) for n in range(max(min(pack_tokens, per_rank) // length, 1))]]

    return Workload(length, per_rank, heaviest)


def _assumed_prompts(config: RunConfig, family: Family, report: Reporter) -> Workload:
    cutoff, schedule = config.rows.cutoff_len, config.schedule
    length = max(cutoff - config.stage.completion_tokens, 1) if cutoff else USUAL_ROW_TOKENS
    report(Note(f"Each prompt is assumed to have {length:,} tokens, with a large photo. cutoff_len sets that."))

    def row(number: int) -> Example:
        return Example.of(replace(_assumed_example(family, length, 1, number).sequences[0], answer_start=length))

    ids = np.arange(schedule.per_device_train_batch_size * schedule.gradient_accumulation_steps)
    # The prompts are alike, so their lengths alone tell the heaviest.
    return Workload.sampled(Prompts(config, family, row, ids, np.full_like(ids, length), 0 * ids, 0 * ids), None)


def _assumed_example(family: Family, length: int, sequences: int, number: int) -> Example:
    """Returns a row of random tokens, with the largest photo that it has room for."""
    sizes = (family.vision.measure(Visual("image", (str(number),), *PHOTO), 0.8**shrunk)[0] for shrunk in range(30))
    media = [item for item in sizes if item.tokens + 2 <= length][:1] if family.vision.kinds else []
    slots = sum(item.tokens for item in media)
    input_ids = plain_tokens(family, (length,), number)
    input_ids[1 : 1 + slots] = getattr(family.config, "image_token_id", None) or min(family.vision.slot_ids, default=0)
    own = TokenSequence(Origin("", "an assumed row", number + 1), input_ids, np.arange(length) > slots, tuple(media))
    variant = replace(own, input_ids=np.where(own.learned, own.input_ids[0], own.input_ids))
    return replace(Example.of(own), sequences=(own, *[variant] * (sequences - 1)))


def _changes(asked: Planner) -> Iterator[tuple[float, dict[str, Any]]]:
    """Yields changes that save memory, each with a rough factor on the time of a step, which only orders them."""
    device, gpus, stage = asked.device, asked.ranks, asked.config.stage
    hardware, tuning = asked.config.hardware, asked.config.tuning
    in_float32 = training_precision(hardware, device, ignore).compute.itemsize == 4
    half = {"bf16" if device.has_bf16 else "fp16": True} if in_float32 and device.is_gpu else {}
    sharded = [(1 + 0.05 * stage, {"zero_stage": stage}) for stage in range(hardware.zero_stage + 1, 4) if gpus > 1]
    holding: list[tuple[float, dict[str, Any]]] = [
        (1.0, {}),
        *sharded,
        (1.1, {"optim": "adamw_8bit"}),
    ]
    if device.is_gpu:  # on a CPU, the host's memory is the one that is short
        holding.append((3.0, {"zero_stage": 3, "offload": "cpu"}))
    lora = {f"train_{part}": "lora" for part, mode in tuning.modes.items() if mode == "full"}
    # Training less is no longer the run that was asked for, so it comes after all that leave the run as it is.
    training: list[tuple[float, dict[str, Any]]] = [(1.0, {}), (10.0, lora), (13.0, lora | {"quantization_bit": 4})]
    beside: list[tuple[float, dict[str, Any]]] = [(1.0, {})]
    if asked.others:
        beside.append((5.0, {stage.reference_role.bits: 4}))
    if stage.completion_tokens >= 4:
        beside += [(10.0 * part, _shorter_completions(asked.config, part)) for part in (2, 4)]
    for (slower, held), (further, trained), (still, sampled) in product(holding, training, beside):
        yield slower * further * still, half | held | trained | sampled


def _shorter_completions(config: RunConfig, part: int) -> dict[str, int]:
    """Lowers `cutoff_len` by as much, or the prompts could take the room that is saved."""
    tokens, cutoff = config.stage.completion_tokens, config.rows.cutoff_len
    shorter = {"max_completion_length": tokens // part}
    return shorter | {"cutoff_len": cutoff - tokens + tokens // part} if cutoff else shorter


def _alternatives(asked: Planner, budget: float) -> list[Alternative]:
    """Returns the fastest changes with which the run fits or, if there are none, the number of GPUs that it needs."""
    gpus, settings = asked.ranks, asked.config.flat()
    fastest_first = sorted(_changes(asked), key=lambda found: found[0])
    candidates = [
        {key: value for key, value in changes.items() if settings[key] != value} for _, changes in fastest_first
    ]
    found: list[Alternative] = []
    for changes in filter(None, candidates):
        if len(found) == MOST_ALTERNATIVES:
            break
        if any(_includes(changes, one.settings) for one in found):
            continue  # fewer or smaller changes are enough
        if alternative := _if_it_fits(asked, changes, gpus, budget):
            found.append(alternative)
    while not found and gpus * 2 <= MOST_GPUS:
        gpus *= 2
        if alternative := _if_it_fits(asked, candidates[0] | {"zero_stage": 3}, gpus, budget):
            found.append(alternative)
    return found


def _includes(changes: dict[str, Any], others: dict[str, Any]) -> bool:
    """Takes changes in their order, in which shorter completions come later."""
    return all(key in changes and (key in LENGTH_KEYS or changes[key] == others[key]) for key in others)


def _if_it_fits(asked: Planner, changes: dict[str, Any], gpus: int, budget: float) -> Alternative | None:
    settings = asked.config.flat() | {"dataset": None, "eval_dataset": None} | changes
    try:
        config, _ = resolve(settings, needs_data=False)
        workload = asked.workload
        if workload.prompts:
            workload = Workload.sampled(replace(workload.prompts, config=config), workload.answered)
        planner = _planner(config, asked.family, gpus, asked.device, workload, ignore)
    except ConfigError:
        return None
    if planner.fixed.total > budget or planner.leanest().needs.total > budget:
        return None
    return Alternative(changes, gpus, planner.fastest_within(budget).needs.total)
