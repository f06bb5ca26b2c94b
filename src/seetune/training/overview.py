"""What a run shows of itself before its first step."""

from collections.abc import Iterator

import torch

from seetune.config.schema import RunConfig
from seetune.core.events import Note, PartSummary, Reporter
from seetune.core.findings import counted, gigabytes
from seetune.core.parts import PARTS
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.model.adapters import adapted_layer, is_adapter_weight
from seetune.model.loading import ModelSpec
from seetune.model.selection import Selection
from seetune.training.memory.planner import MemoryPlan, Planner
from seetune.training.stages import REGISTRY
from seetune.training.stages.base import Stage


def part_summaries(
    config: RunConfig, family: Family, model_spec: ModelSpec, trained: dict[str, torch.Size], report: Reporter
) -> tuple[PartSummary, ...]:
    """Counted from the parameters that the optimizer really holds, not from the settings."""
    stock = {name: parameter.numel() for name, parameter in model_spec.skeleton.named_parameters()}
    if config.tuning.print_param_status:
        report(Note("\n".join(f"{name}: {'trains' if name in trained else 'frozen'}" for name in stock | trained)))
    summaries = []
    for part in PARTS:
        total = sum(size for name, size in stock.items() if family.part_of(name) == part)
        own = {name: shape.numel() for name, shape in trained.items() if family.part_of(name) == part}
        layers = {adapted_layer(name) for name in own if is_adapter_weight(name)}
        whole = [name for name in own if not is_adapter_weight(name)]
        ways = [f"LoRA on {counted(len(layers), 'layer')}"] * bool(layers)
        if whole:
            everything = sum(own[name] for name in whole) == total
            ways.append("full" if everything else f"{counted(len(whole), 'tensor')} in full")
        rate = config.optimizer.rate_of(part) if own else None
        summaries.append(PartSummary(part, ", ".join(ways) or "frozen", total, sum(own.values()), rate))
    return tuple(summaries)


def facts(planner: Planner, plan: Plan, memory: MemoryPlan, budget: float, kernel: str, ranks: Ranks) -> dict[str, str]:
    config, device = planner.config, planner.device
    step = counted(plan.step_size, "pack" if config.data.packing else REGISTRY[config.stage.name].row_name)
    epochs = plan.total_steps / plan.steps_per_epoch
    chunk = memory.chunk_logits // planner.model_spec.skeleton.get_output_embeddings().out_features
    recomputed = f"{len(memory.recomputed)} of {counted(len(planner.in_backward), 'layer')} recomputed"
    if memory.offload_activations:
        recomputed += f", their inputs {'in host memory' if device.is_gpu else 'on disk'}, MLPs in pieces"
    needs = f"about {gigabytes(memory.needs.total)} of" if memory.traced else "well within"
    return {
        "Model": f"{config.model.model_name_or_path} ({planner.family.name})",
        "Runs on": f"{counted(ranks.count, 'rank')}, {device.name}, in {planner.precision}",
        "Engine": planner.sharding.describe(ranks.count),
        "Steps": f"{plan.total_steps:,} of {step} each, {epochs:.3g} epoch{'s' * (epochs != 1)}",
        "Packs": f"up to {counted(memory.pack_tokens, 'token')}, {kernel} attention, logits for {chunk:,} at a time",
        "Memory": f"{needs} {gigabytes(budget)} per device, {recomputed}",
    }


def differences_that_apply(config: RunConfig, stage: Stage, corpus: Corpus, selection: Selection) -> Iterator[Note]:
    """Where this run differs from LLaMA-Factory's on purpose. Differences in single rows show in the data accounts."""
    tuning, has_media = config.tuning, corpus.patches[corpus.train].any()
    generates = config.output.do_predict or config.output.predict_with_generate
    cases = [
        (generates and config.generation.do_sample is None and not config.generation.samples, "answers are greedy"),
        (tuning.uses_lora and tuning.train_projector != "frozen", "the projector really trains beside LoRA"),
        (
            tuning.finetuning_type == "freeze" and tuning.train_vision == "full",
            "the whole tower trains, not only the blocks numbered like the language layers",
        ),
        (has_media, "images are set upright and on white, and resized once"),
        (has_media and config.rows.train_on_prompt, "media tokens are not learned"),
        (config.data.packing, "packed rows never see each other"),
    ]
    if applying := stage.differences(tuning) + [text for applies, text in cases if applies]:
        yield Note(f"Unlike in LLaMA-Factory, {'; '.join(applying)}.")
    for part in ("vision", "projector"):
        if part not in selection.parts and config.optimizer.changed(f"{part}_learning_rate"):
            yield Note(f"{part}_learning_rate: no effect, because that part is frozen.")
    if tuning.finetuning_type == "full" and has_media and selection.parts == {"language"}:
        yield Note(
            "finetuning_type: full leaves the tower and projector frozen; train_vision and train_projector open them."
        )
    if tuning.uses_lora and selection.parts - {"language"}:
        yield Note(
            "Serving engines may ignore an adapter's tower and projector layers. Serve a `seetune export` of it."
        )
    if (
        corpus.evaluation
        and not (config.output.do_eval or config.output.do_predict)
        and config.output.eval_strategy == "no"
    ):
        yield Note("The evaluation rows are not used, because do_eval is false.")
