"""What a run shows and stores of itself: an overview before its first step, and its results after the last."""

import os
import socket
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seetune.config.model_record import model_in, run_of_format_1
from seetune.config.stored_yaml import to_yaml
from seetune.core import VERSION, files
from seetune.core.digests import digest_of
from seetune.core.events import Note, PartSummary, Planned, Working
from seetune.core.findings import counted, gigabytes
from seetune.core.output import OutputFolder
from seetune.core.parts import PARTS
from seetune.data.augmenter import summary
from seetune.data.batching.plan import Plan
from seetune.data.known_rows import KnownRows, read_known_rows, trained_in
from seetune.inference.evaluation import Evaluator
from seetune.inference.records import Evaluated, evaluation_of, write_predictions
from seetune.inference.scoring import Scored
from seetune.inference.traits import traits_of
from seetune.metrics import table
from seetune.model.adapters import adapted_layer, is_adapter_weight
from seetune.model.source import identify
from seetune.reporting.evaluations import add_evaluation
from seetune.reporting.measures import trend_of
from seetune.reporting.scores import task_described
from seetune.training.checkpoints.resume import stored_identity
from seetune.training.checkpoints.save import Saver
from seetune.training.engines.base import Engine
from seetune.training.memory.fitter import MemoryFitter
from seetune.training.memory.waves import Waves
from seetune.training.planning import Run
from seetune.training.progress import Progress


def announce(
    run: Run, plan: Plan, fitter: MemoryFitter, progress: Progress, engine: Engine
) -> tuple[dict[str, Any], list[int]]:
    """Shows what really runs. Returns that as run.json has it, and the ranks that share the output folder."""
    config, ranks, report, memory = run.config, run.ranks, run.report, fitter.choice
    if differences := _differences(run):
        report(Note(f"Unlike in LLaMA-Factory, {'; '.join(differences)}."))
    for text in _remarks(run):
        report(Note(text))
    ranks.leader_only(lambda: _write_accounts(run, progress.broken_rows))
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
        "method": config.stage.method,
        "facts": facts,
        "parts": [asdict(part) for part in parts],
        "traits": ranks.leader_only(lambda: traits_of(run.corpus, run.family, run.start.earlier_folders())),
        "task": run.scoring.trained.model_dump(mode="json") if run.scoring.trained else None,
        "identity": digest_of(identity),
        "first_step": progress.step,
        "versions": {"seetune": VERSION} | {package: version(package) for package in ("torch", "transformers", "peft")},
    }
    if checkpoint and checkpoint.folder.resolve().parent != run.output.path.resolve():
        description["resumed_from"] = str(checkpoint.folder.resolve())
    writers = _write_run_file(run, description)
    report(Planned(progress.run_id, config.flat(), facts, parts, progress.step, plan.total_steps, progress.history))
    return description, writers


def _part_summaries(run: Run, trained: dict[str, torch.Size]) -> tuple[PartSummary, ...]:
    """Returns how each part trains. It counts the parameters that the optimizer really holds, not the settings."""
    config, family = run.config, run.family
    stock = {name: parameter.numel() for name, parameter in run.model_spec.skeleton.named_parameters()}
    stock = {name: size for name, size in stock.items() if not name.startswith(family.audio_paths)}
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
    return tuple(summary for summary in summaries if summary.parameters)


def _facts(run: Run, plan: Plan, fitter: MemoryFitter, kernel: str) -> dict[str, str]:
    config, planner, memory = run.config, fitter.planner, fitter.choice
    step = counted(plan.step_size, "pack" if config.data.packing else run.stage.row_name)
    epochs = plan.total_steps / plan.steps_per_epoch
    epochs_text = f"{epochs:.3g}" if epochs < 100 else f"{epochs:,.0f}"
    chunk = memory.chunk_logits // run.model_spec.skeleton.get_output_embeddings().out_features
    recomputed = f"{len(memory.recomputed)} of {counted(len(planner.in_backward), 'layer')} recomputed"
    if memory.offload_activations:
        recomputed += f", their inputs {'in host memory' if planner.device.is_gpu else 'on disk'}, MLPs in pieces"
    packs = f"up to {counted(memory.pack_tokens, 'token')}, {kernel} attention, logits for {chunk:,} at a time"
    needs = f"about {gigabytes(memory.needs.total)} of" if memory.traced else "well within"
    return {
        "Model": f"{config.model.model_name_or_path} ({run.family.name})",
        **({"Task": task_described(run.scoring.trained)} if run.scoring.trained else {}),
        "Runs on": f"{counted(run.ranks.count, 'rank')}, {planner.device.name}, in {run.precision}",
        "Engine": run.sharding.describe(run.ranks.count),
        "Steps": f"{plan.total_steps:,} of {step} each, {epochs_text} {'epoch' if epochs == 1 else 'epochs'}",
        **run.stage.facts(plan.step_size),
        **({"Sampling": _sampling(memory.waves, run.sharding.gathers_layers)} if memory.waves else {}),
        **({"Augment": summary(run.corpus)} if config.data.augment else {}),
        "Packs": packs if run.family.decoder.packs else "one row at a time, with the model's own attention and head",
        "Memory": f"{needs} {gigabytes(fitter.budget)} per device, {recomputed}",
    }


def _sampling(waves: Waves, sharded: bool) -> str:
    text = f"up to {counted(waves.slots, 'completion')} at once on each rank"
    text += f", with at most {gigabytes(waves.store_bytes)} of keys and values"
    if sharded:
        text += ", weights gathered once" if waves.gathered else ", in lockstep on sharded weights, which is slow"
    return text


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
    tuning, output, corpus, parts = run.config.tuning, run.config.output, run.corpus, run.model_spec.selection.parts
    for part in ("vision", "projector"):
        if part not in parts and run.config.optimizer.changed(f"{part}_learning_rate"):
            yield f"{part}_learning_rate: no effect, because that part is frozen."
    if tuning.finetuning_type == "full" and parts == {"language"} and corpus.patches[corpus.train].any():
        yield (
            "finetuning_type: full leaves the vision encoder and projector frozen; train_vision and train_projector "
            "open them."
        )
    if run.config.data.augment and not corpus.patches[corpus.train].any():
        yield "augment: no effect, because no training row has media."
    if tuning.uses_lora and parts - {"language"}:
        yield (
            "Serving engines may ignore an adapter's vision encoder and projector layers. Serve a `seetune export` "
            "of it."
        )
    if corpus.evaluation and not (output.do_eval or output.do_predict) and output.eval_strategy == "no":
        yield "The evaluation rows are not used, because do_eval is false."


def _write_run_file(run: Run, description: dict[str, Any]) -> list[int]:
    """Writes run.json and the settings. Returns the ranks that can see them, and so share rank 0's disk."""
    output, ranks, settings = run.output, run.ranks, run.config.flat()
    content = {"format_version": files.FORMAT_VERSION, **description, "working_directory": str(Path.cwd())}
    content["settings"] = settings
    content["ranks"] = ranks.gather({"rank": ranks.rank, "host": socket.gethostname(), "pid": os.getpid()})

    def write() -> None:
        if record := run_of_format_1(output.path):  # its models have no record of their own, and run.json is replaced
            output.write_json(files.FORMAT_1_RUN, record.model_dump(mode="json"))
        if output.is_foreign(files.CONFIG_FILE):  # people edit it and run it
            run.report(Note(f"{output.path / files.CONFIG_FILE} has been edited, so it is left as it is."))
        else:
            output.write(files.CONFIG_FILE, files.encoded(to_yaml(settings)))
        output.write_json(files.RUN_FILE, content)

    ranks.leader_only(write)
    sees = ranks.gather(files.read_json(output.path / files.RUN_FILE).get("ranks") == content["ranks"])
    return [rank for rank in range(ranks.count) if sees[rank]]


def known_rows(run: Run, used: np.ndarray) -> KnownRows:
    """Returns the rows of this run and of the models that it goes on from. Warns of evaluation rows among them."""
    corpus, checkpoint = run.corpus, run.start.checkpoint
    content = corpus.column("content")
    own = np.unique(content[used])
    held_out = content[corpus.set_aside]
    before = trained_in(run.start.earlier_folders())
    if seen := int(np.isin(held_out, np.setdiff1d(before.trained, own)).sum()):
        text = f"The model was trained on {counted(seen, 'evaluation row')} before, so its scores are too good."
        run.report(Note(text, warning=True))
    then = read_known_rows(checkpoint.folder) if checkpoint else None
    moved = int(np.isin(then.held_out, np.setdiff1d(own, then.trained)).sum()) if then else 0
    if moved:
        text = f"Training now takes {moved:,} of the rows that were held out, since the split has changed."
        run.report(Note(text, warning=True))
    places = np.union1d(corpus.column("place")[used], before.places)
    pictures = np.union1d(corpus.pictures(used)[1], before.pictures)
    return KnownRows(np.union1d(own, before.trained), places, pictures, held_out, before.complete)


def judge(evaluator: Evaluator, output: OutputFolder, rows: KnownRows | None, known: Scored | None) -> dict[str, float]:
    """Sets the model's answers against the controls. Returns their metrics if `do_predict` asks for them.

    With `rows`, the model is the result in that folder, and this is stored as its evaluation. `known` are its answers,
    if an evaluation has given them already.
    """
    config, feed = evaluator.config, evaluator.feed
    if not (config.output.do_predict or known or rows):
        return {}
    scored = known or evaluator.evaluate(feed.corpus.held_out(), with_loss=False, with_answers=True)
    shuffled = evaluator.shuffled(scored)

    def write() -> None:
        judgement = evaluator.scoring.judged({"tuned": scored}, shuffled, feed.corpus, rows)
        if config.output.do_predict:
            write_predictions(output, scored.answers)
        if rows:
            model = Evaluated(config, identify(model_in(output.path, config.model)), rows)
            add_evaluation(output, evaluation_of(model, {"tuned": scored}, judgement, feed.corpus))
        for warning in judgement.get("warnings", ()):
            feed.report(Note(warning, warning=True))
        if judgement:
            feed.report(Note(judgement["verdict"]))

    feed.report(Working("writing the results", slow=True))
    feed.ranks.leader_only(write)
    of_answers = feed.ranks.leader_only(lambda: table.summary(scored.measures)) if config.output.do_predict else {}
    return {f"predict_{name}": value for name, value in of_answers.items()}


def _write_accounts(run: Run, broken_rows: list[str]) -> None:
    """Writes what became of each data set's rows. `broken_rows` failed to decode during the run."""
    accounts = {
        "datasets": [asdict(account) for account in run.corpus.accounts_without(broken_rows)],
        "problems": [asdict(problem) for problem in run.corpus.problems()],
        "failed_to_decode": broken_rows,
    }
    run.output.write_json(files.ACCOUNTS_FILE, accounts)


def train_results(run: Run, progress: Progress, steps_per_epoch: int, waited: float) -> dict[str, Any]:
    """Returns the content of train_results.json. `waited` is the longest that a rank has waited for data."""
    seconds = max(progress.seconds, 1e-9)
    results = {
        "epoch": progress.step / steps_per_epoch,
        "train_loss": progress.loss_sum / max(progress.sound_steps, 1),
        "train_runtime": round(seconds, 3),
        "train_samples_per_second": round(progress.rows / seconds, 3),
        "train_steps_per_second": round(progress.step / seconds, 3),
        "train_tokens_per_second": round(progress.tokens / seconds, 3),
        "num_input_tokens_seen": progress.tokens,
        "data_wait_seconds": round(waited, 3),
        "skipped_steps": progress.step - progress.sound_steps,
    }
    if trend := trend_of(type(run.config.stage), progress.history):
        name = f"train_{trend.name}"
        results |= {name: trend.mean, f"{name}_start": trend.start, f"{name}_end": trend.end}
    return results


def write_results(output: OutputFolder, **phases: dict[str, Any]) -> None:
    union = {name: value for results in phases.values() for name, value in results.items()}
    for phase, results in (*phases.items(), ("all", union)):
        if results:
            output.write_json(f"{phase}_results.json", results)


def write_training_results(run: Run, saver: Saver, **phases: dict[str, Any]) -> None:
    def write() -> None:
        run.output.write_json(files.TRAINER_STATE, saver.trainer_state())
        write_results(run.output, **phases)
        _write_accounts(run, saver.progress.broken_rows)

    run.report(Working("writing the results", slow=True))
    run.ranks.leader_only(write)
