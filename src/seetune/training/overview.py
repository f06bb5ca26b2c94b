"""What a run shows and stores of itself before its first step."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from seetune.core import VERSION
from seetune.core.digests import digest_of
from seetune.core.events import Note, PartSummary, Planned, Working
from seetune.core.findings import counted, gigabytes
from seetune.core.parts import PARTS
from seetune.data.batching.plan import Plan
from seetune.inference.traits import traits_of
from seetune.model.adapters import adapted_layer, is_adapter_weight
from seetune.training import records
from seetune.training.checkpoints.resume import stored_identity
from seetune.training.engines.base import Engine
from seetune.training.memory.fitter import MemoryFitter
from seetune.training.planning import Run
from seetune.training.progress import Progress


def announce(
    run: Run, plan: Plan, fitter: MemoryFitter, progress: Progress, engine: Engine
) -> tuple[dict[str, Any], list[int]]:
    """Shows what really runs, and writes it to run.json.

    Returns that description, which each saved model keeps too, and the ranks that share the output folder.
    """
    config, ranks, report, memory = run.config, run.ranks, run.report, fitter.choice
    if differences := _differences(run):
        report(Note(f"Unlike in LLaMA-Factory, {'; '.join(differences)}."))
    for text in _remarks(run):
        report(Note(text))
    ranks.leader_only(lambda: records.write_accounts(run.output, run.corpus, progress.broken_rows))
    report(Working("starting to train"))
    parts = _part_summaries(run, engine.shapes)
    facts = _facts(run, plan, fitter, engine.model.kernel)
    checkpoint = run.start.checkpoint
    if checkpoint and not config.output.force_resume:
        identity = checkpoint.identity  # an older release wrote the same run's identity with other keys
    else:
        identity = stored_identity(config, plan, run.corpus)
    description = {
        "run_id": progress.run_id,
        "line": progress.line,
        "engine": run.sharding.engine,
        "zero_stage": run.sharding.stage,
        "pack_tokens": memory.pack_tokens,
        "recomputed_layers": len(memory.recomputed),
        "memory_budget_bytes": round(fitter.budget),
        "frugal": memory.offload_activations,
        "total_steps": plan.total_steps,
        "facts": facts,
        "parts": [asdict(part) for part in parts],
        "traits": ranks.leader_only(lambda: traits_of(run.corpus, run.family, run.start.earlier_folders())),
        "identity": digest_of(identity),
        "first_step": progress.step,
        "versions": {"seetune": VERSION} | {package: version(package) for package in ("torch", "transformers", "peft")},
    }
    if checkpoint and checkpoint.folder.resolve().parent != run.output.path.resolve():
        description["resumed_from"] = str(checkpoint.folder.resolve())
    writers = records.write_run(run.output, config, description, ranks, report)
    report(Planned(progress.run_id, config.flat(), facts, parts, progress.step, plan.total_steps, progress.history))
    return description, writers


def _part_summaries(run: Run, trained: dict[str, torch.Size]) -> tuple[PartSummary, ...]:
    """Returns how each part trains. It counts the parameters that the optimizer really holds, not the settings."""
    config, family = run.config, run.family
    stock = {name: parameter.numel() for name, parameter in run.model_spec.skeleton.named_parameters()}
    if config.tuning.print_param_status:
        run.report(Note("\n".join(f"{name}: {'trains' if name in trained else 'frozen'}" for name in stock | trained)))
    summaries = []
    for part in PARTS:
        total = sum(size for name, size in stock.items() if family.part_of(name) == part)
        own = {name: shape.numel() for name, shape in trained.items() if family.part_of(name) == part}
        layers = {adapted_layer(name) for name in own if is_adapter_weight(name)}
        whole = [name for name in own if not is_adapter_weight(name)]
        ways = [f"LoRA on {counted(len(layers), 'layer')}"] if layers else []
        if whole:
            everything = sum(own[name] for name in whole) == total
            ways.append("full" if everything else f"{counted(len(whole), 'tensor')} in full")
        rate = config.optimizer.rate_of(part) if own else None
        summaries.append(PartSummary(part, ", ".join(ways) or "frozen", total, sum(own.values()), rate))
    return tuple(summaries)


def _facts(run: Run, plan: Plan, fitter: MemoryFitter, kernel: str) -> dict[str, str]:
    """Returns the lines of the table that a run starts with."""
    config, planner, memory = run.config, fitter.planner, fitter.choice
    step = counted(plan.step_size, "pack" if config.data.packing else run.stage.row_name)
    epochs = plan.total_steps / plan.steps_per_epoch
    chunk = memory.chunk_logits // run.model_spec.skeleton.get_output_embeddings().out_features
    recomputed = f"{len(memory.recomputed)} of {counted(len(planner.in_backward), 'layer')} recomputed"
    if memory.offload_activations:
        recomputed += f", their inputs {'in host memory' if planner.device.is_gpu else 'on disk'}, MLPs in pieces"
    needs = f"about {gigabytes(memory.needs.total)} of" if memory.traced else "well within"
    return {
        "Model": f"{config.model.model_name_or_path} ({run.family.name})",
        "Runs on": f"{counted(run.ranks.count, 'rank')}, {planner.device.name}, in {run.precision}",
        "Engine": run.sharding.describe(run.ranks.count),
        "Steps": f"{plan.total_steps:,} of {step} each, {epochs:.3g} {'epoch' if epochs == 1 else 'epochs'}",
        "Packs": f"up to {counted(memory.pack_tokens, 'token')}, {kernel} attention, logits for {chunk:,} at a time",
        "Memory": f"{needs} {gigabytes(fitter.budget)} per device, {recomputed}",
    }


def _differences(run: Run) -> list[str]:
    """Returns where this run differs from LLaMA-Factory's on purpose. Those of single rows show in the accounts."""
    config, tuning = run.config, run.config.tuning
    found = list(run.stage.differences(tuning))
    generates = config.output.do_predict or config.output.predict_with_generate
    if generates and config.generation.do_sample is None and not config.generation.samples:
        found.append("answers are greedy")
    if tuning.uses_lora and tuning.train_projector != "frozen":
        found.append("the projector really trains beside LoRA")
    if tuning.finetuning_type == "freeze" and tuning.train_vision == "full":
        found.append("the whole vision encoder trains, not only the blocks numbered like the language layers")
    if run.corpus.patches[run.corpus.train].any():
        found.append("images are set upright and on white, and resized once")
        if config.rows.train_on_prompt:
            found.append("media tokens are not learned")
    if config.data.packing:
        found.append("packed rows never see each other")
    return found


def _remarks(run: Run) -> Iterator[str]:
    """Yields a sentence for each setting that may not do what the user expects."""
    tuning, output, corpus, parts = run.config.tuning, run.config.output, run.corpus, run.model_spec.selection.parts
    for part in ("vision", "projector"):
        if part not in parts and run.config.optimizer.changed(f"{part}_learning_rate"):
            yield f"{part}_learning_rate: no effect, because that part is frozen."
    if tuning.finetuning_type == "full" and parts == {"language"} and corpus.patches[corpus.train].any():
        yield (
            "finetuning_type: full leaves the vision encoder and projector frozen; train_vision and train_projector "
            "open them."
        )
    if tuning.uses_lora and parts - {"language"}:
        yield (
            "Serving engines may ignore an adapter's vision encoder and projector layers. Serve a `seetune export` "
            "of it."
        )
    if corpus.evaluation and not (output.do_eval or output.do_predict) and output.eval_strategy == "no":
        yield "The evaluation rows are not used, because do_eval is false."
