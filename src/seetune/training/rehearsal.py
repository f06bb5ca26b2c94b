"""Before step 1: proof that the heaviest batch fits, and that exactly the chosen parameters get a gradient."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import replace

import torch

from seetune.config.stages.base import RolloutKeys, StageSettings
from seetune.core.batch import Batch
from seetune.core.cache import cache_folder
from seetune.core.device import is_gpu
from seetune.core.errors import ConfigError, NonFiniteError
from seetune.core.example import Example
from seetune.core.memory import has_memory_limit
from seetune.data.batching.load_balancing import Pack
from seetune.data.batching.loader import Alteration
from seetune.data.batching.plan import Plan
from seetune.data.batching.step_loader import StepLoader
from seetune.families.base import Family
from seetune.model.adapters import adapted_layer, is_adapter_weight
from seetune.model.checkpointing import checkpointing_verified
from seetune.model.selection import Selection
from seetune.training.memory.planner import MemoryPlan, Planner
from seetune.training.planning import Run
from seetune.training.progress import Progress
from seetune.training.rollouts import drawing_of
from seetune.training.sampling_rehearsal import rehearse_sampling
from seetune.training.stages.sft import Supervised
from seetune.training.step import Passes

MEDIA_ROWS_TRIED = 20


def rehearse(run: Run, plan: Plan, planner: Planner, passes: Passes, feed: StepLoader, memory: MemoryPlan) -> None:
    """Switches to the memory plan, runs a row with media and the costliest pack, and checks their gradients.

    For a stage that samples, the answers are made up, and the sampler is tried as well. It leaves no trace: the
    gradients are cleared, and each real step seeds its own dropout.
    """
    # Another stage may have no gradient on sound rows, such as a hinge that they satisfy.
    passes = replace(passes, stage=Supervised(StageSettings(), "token"))
    corpus, engine = run.corpus, passes.engine
    offload_to = cache_folder("activations") if memory.offload_activations else None
    engine.model.follow_plan(memory.recomputed, memory.chunk_logits, offload_to)
    with_media = corpus.train[corpus.patches[corpus.train] > 0]

    prompts, settings = planner.workload.prompts, run.config.stage
    drawing = None
    if prompts and isinstance(settings, RolloutKeys):
        drawing = drawing_of(run.family, settings.rollout_temperature)

    def answered(example_id: int, example: Example) -> Example:
        example = run.augmenter.longest(example_id, example)
        return prompts.completed(example_id, example) if prompts else example

    def load(pack: Pack, alter: Alteration = answered) -> list[Batch]:
        step = next(feed.load_steps([([[pack]] * feed.ranks.count, None)], [alter]))
        return [replace(batch, drawing=drawing) for batch in step.batches]

    def costliest(pack_tokens: int) -> list[Batch]:
        if not prompts:
            return load(plan.heaviest_pack(run.sizes.cost, pack_tokens))
        if pack_tokens < memory.pack_tokens:
            return load([prompts.shortest])
        made_up = planner.heaviest_made_up(memory)
        batches = load(list(made_up), lambda example_id, _: made_up[example_id])
        if settings.row_kind != "prompt":  # some steps learn the rows' own answers
            batches += load(plan.heaviest_pack(run.sizes.cost, pack_tokens), run.augmenter.longest)
        return batches

    # The costliest comes last, when the gradients already take their memory.
    batches = []
    shortest_first = with_media[corpus.lengths[with_media].argsort(kind="stable")]
    for example_id in shortest_first[:MEDIA_ROWS_TRIED].tolist():
        batches = load([example_id])
        if any(feed.ranks.gather(batches[0].fresh)):
            break
    # In float16, small gradients would round to zero without the loss scale.
    loss_scale = Progress.loss_scale if run.precision.compute == torch.float16 else 1

    def fault_with(pack_tokens: int) -> str:
        both = batches + costliest(pack_tokens)
        targets = sum(len(batch.targets) for batch in both)
        with checkpointing_verified(engine.model.blocks(), memory.recomputed, memory.offload_activations):
            passes.accumulate("rehearsing", None, both, max(targets, 1), loss_scale)
            sizes = engine.gradient_sizes()
            engine.clear_gradients()
        return _gradient_fault(sizes, engine.shapes.keys(), run.model_spec.selection, run.family)

    # On a CPU with ample memory the pack would take seconds and measure nothing, so one row is tried in its place.
    memory_in_doubt = any(run.ranks.gather(memory.traced or is_gpu(run.ranks.device) or has_memory_limit()))
    in_doubt = memory_in_doubt or any(run.ranks.gather(fault_with(pack_tokens=1)))
    if in_doubt and (fault := fault_with(memory.pack_tokens)):
        raise ConfigError(f"The rehearsal found {fault}")
    if prompts:
        with suppress(NonFiniteError):  # it is left to the step, which can try the safe kernel
            rehearse_sampling(run, prompts, passes.runner, feed, memory, memory_in_doubt)


def _gradient_fault(sizes: dict[str, float], trained: Set[str], selection: Selection, family: Family) -> str:
    lora, full = set(selection.lora), set(selection.full)
    for name in sorted(sizes):
        chosen = adapted_layer(name) in lora if is_adapter_weight(name) else name in full
        if not chosen:
            return f"a gradient on {name}, which should be frozen."
    if idle := sorted(trained - sizes.keys()):
        return f"that the loss does not reach {idle[0]}. Do not ask to train it."
    for part in sorted(selection.parts):
        # A fresh adapter's A matrix has a zero gradient, so parts are judged whole. NaN is left to the step.
        if all(size == 0 for name, size in sizes.items() if family.part_of(name) == part):
            return (
                f"a gradient of zero throughout the {part} part, so it would not train. "
                f"Set train_{part}: frozen, or check that the model's weights are sound."
            )
    return ""
