"""One rank's whole run: prepare, agree, load, rehearse, loop, save."""

import uuid
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seetune.config.schema import RunConfig
from seetune.core.cache import cache_folder
from seetune.core.device import heap_kept, spec_of
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.events import Finished, Note, Planned, Reporter, Working, broadcast
from seetune.core.files import SCORE_RECORDS, TRAINER_STATE
from seetune.core.manifest import damage
from seetune.core.memory import out_of_memory_explained
from seetune.core.output import OutputFolder
from seetune.core.source import ModelSource
from seetune.data.bad_rows import admit
from seetune.data.batching.feature_cache import FeatureCache
from seetune.data.batching.loader import Loader
from seetune.data.batching.plan import Plan
from seetune.data.batching.step_loader import StepLoader
from seetune.data.duplicates import twins
from seetune.distributed.ranks import Ranks
from seetune.inference.evaluation import Evaluator, evaluation_pack_tokens
from seetune.inference.loading import load_model, load_source
from seetune.inference.runner import Runner
from seetune.inference.self_check import packs_exactly
from seetune.inference.serving import traits_of
from seetune.model.checkpointing import checkpointing_verified
from seetune.model.head import CHUNK_LOGITS
from seetune.model.loading import TrainableModel
from seetune.model.packed import PackedModel
from seetune.model.pinning import TrainingSources
from seetune.model.precision import training_precision
from seetune.reporting.log_file import LogFile
from seetune.reporting.page import write_report
from seetune.reporting.plots import draw_plots
from seetune.reporting.trackers import Trackers
from seetune.training import records
from seetune.training.checkpoints import format1
from seetune.training.checkpoints.folder import Checkpoint
from seetune.training.checkpoints.resume import (
    NAME_WEIGHTS,
    Resume,
    choice_of_best,
    command_digest,
    differences,
    evaluation_digest,
    identity,
)
from seetune.training.checkpoints.save import Saver
from seetune.training.checkpoints.state import StateStore
from seetune.training.engines import start_engine
from seetune.training.engines.base import Engine
from seetune.training.engines.optimizer import OptimizerRecipe
from seetune.training.engines.sharding import choose_sharding
from seetune.training.held_out import evaluate_held_out, predict
from seetune.training.history import History
from seetune.training.loop import Loop, stopped
from seetune.training.machine import check_machine
from seetune.training.memory.disk import check_disk, disk_need
from seetune.training.memory.fitter import MemoryFitter, budget_of, workload_of
from seetune.training.memory.planner import GB, MemoryPlan, Planner, Workload
from seetune.training.memory.row_limits import RowLimits, lowest, single_rows
from seetune.training.overview import differences_that_apply, facts, part_summaries
from seetune.training.passes import Passes
from seetune.training.planning import best_metric, plot_course, sizes_of
from seetune.training.preparation import Prepared, own_console, prepare_data, prepare_model
from seetune.training.progress import Progress
from seetune.training.referencing import Referencing, reference_model
from seetune.training.rehearsal import rehearse
from seetune.training.schedule import Course
from seetune.training.signals import StopRequest
from seetune.training.stages import choose_objective
from seetune.training.start import Start, find_start, protect_files
from seetune.training.step import FiniteStep

PER_NODE = {
    *("dataset", "eval_dataset", "dataset_dir", "media_dir", "cache_dir", "output_dir"),
    *("dataloader_num_workers", "preprocessing_num_workers"),
}
"""Nodes may keep their files in different places. The data itself is compared by its digest."""


def run_rank(config: RunConfig, notes: list[Note], folder: Path, ranks: Ranks, watchdog: Reporter) -> None:
    with (
        system_failures_explained(),
        own_console() as console,
        closing(Trackers(config.trackers, folder, broadcast([watchdog, console]))) as trackers,
        closing(OutputFolder(folder, console)) as output,
    ):
        report = broadcast([watchdog, trackers, console, LogFile(output, console)] if ranks.rank == 0 else [watchdog])
        ranks.leader_only(output.lock)
        try:
            start = find_start(config, notes, output, ranks, report)
        except ConfigError:
            prepare_model(config, notes, report)  # a mistake in the settings is named before what is in the folder
            raise
        config = start.config
        model = prepare_model(config, start.notes, report)
        ranks.leader_only(lambda: protect_files(config, model.family, output))
        prepared = prepare_data(config, model, report)
        corpus = prepared.corpus
        corpus.found_later += twins(corpus, report, shared_only=True)
        admit(corpus, list(corpus.problems()), config, report)
        loader = Loader(corpus, prepared.family, config, ranks.device, report)
        with closing(loader), heap_kept(ranks.device):
            run = _Run(start, prepared, loader, output, ranks, report)
            if config.output.do_train:
                run.train()
            else:
                run.evaluate()


class _Run:
    def __init__(
        self, start: Start, prepared: Prepared, loader: Loader, output: OutputFolder, ranks: Ranks, report: Reporter
    ) -> None:
        config = start.config
        self.start, self.config, self.output, self.ranks, self.report = start, config, output, ranks, report
        self.family, self.model_spec, self.corpus = prepared.family, prepared.model_spec, prepared.corpus
        self.prepared, self.sizes = prepared, sizes_of(prepared)
        self.precision = training_precision(config.hardware, spec_of(ranks.device), report)
        self.sharding = choose_sharding(config.hardware, ranks.count, report)
        check_machine(self.sharding.engine, ranks.count, ranks.device, report)
        self.objective = choose_objective(config)
        self.feed = StepLoader(self.corpus, loader, self.objective, ranks, config.data, report, [])

    def train(self) -> None:
        config, ranks, report, output = self.config, self.ranks, self.report, self.output
        course = plot_course(config, self.prepared, self.sizes, ranks.count)
        self._agree(self._identity(course.plan) | {"the steps": course.plan.total_steps})
        report(Working("planning the memory", slow=True))
        limits = RowLimits(self.corpus, config, budget_of(config.hardware, ranks), report)
        course, planner, training_limit = self._within_memory(course, limits)
        plan, run_identity = course.plan, self._identity(course.plan)
        checkpoint, start_id = self.start.checkpoint, ranks.leader_only(lambda: uuid.uuid4().hex)
        earlier_progress = checkpoint.progress if checkpoint else Progress("")
        disk = disk_need(
            config, self.model_spec, plan.total_steps - earlier_progress.step, plan.total_steps, plan.steps_per_epoch
        )
        ranks.leader_only(lambda: check_disk(disk, output.path, report))
        fitting = MemoryFitter(planner, limits.budget, ranks, report)
        held, chunk_logits = self.corpus.held_out(), fitting.choice.chunk_logits
        evaluation_limit = limits.for_evaluation(planner, held, chunk_logits, known_to_fit=planner.workload.longest)
        evaluation_limit = limits.apply(lowest(evaluation_limit, earlier_progress.evaluation_limit), held, ranks)
        resume = Resume(checkpoint, self.start.record, config, self.corpus, plan, ranks, report) if checkpoint else None
        if resume:
            progress = resume.continued(start_id, course.best_metric)
        else:
            measured_with, best_by = (
                evaluation_digest(config, self.corpus),
                choice_of_best(course.best_metric, config.output),
            )
            progress = Progress(start_id, [(start_id, 0)], measured_with=measured_with, best_by=best_by)
        progress.training_limit, progress.evaluation_limit = training_limit, evaluation_limit
        self.feed.broken_rows = progress.broken_rows
        sources = self.start.sources(ranks, report)
        if resume:
            resume.check(sources, self.start.asked.model)
            if resume.has_finished(output.path):
                return

        referencing = self._referencing(plan.used_rows(), sources, progress.run_id)
        tuned, model, passes = self._load(progress.safe_kernel)
        if not packs_exactly(passes.runner, self.family, self.precision.compute):
            fitting.forbid_packing()
        if cache := self._feature_cache(plan, progress, sources):
            self.feed.loader.cache, model.collect = cache, cache.collect
            passes = replace(passes, runner=replace(passes.runner, cache=cache))
        if referencing:
            referencing.after_loading(passes.runner, fitting.choice.pack_tokens)
            ranks.leader_only(lambda: referencing.keep(output))
        if checkpoint:
            self._restore(passes.engine, checkpoint)
            report(Note(f"Resuming from {checkpoint.folder}, after step {progress.step}."))
        fitting.settle(partial(self._rehearse, plan, model, passes), lambda: passes.engine.step(0, 1, allowed=False))

        # The weights are compared by their digests from now on.
        kept_identity = {key: value for key, value in run_identity.items() if key not in NAME_WEIGHTS}
        described, writers = self._announce(plan, fitting, progress, passes.engine, model.kernel, kept_identity)
        store = StateStore(passes.engine, ranks, writers, report)
        record, resumed = self.start.record_of_run(sources, described), checkpoint.folder if checkpoint else None
        rows = ranks.leader_only(
            lambda: records.known_rows(self.corpus, plan.used_rows(), self.start.earlier_folders(), resumed, report)
        )
        saver = Saver(output, config.output, tuned, store, kept_identity, record, rows, progress, plan, checkpoint)
        evaluator = self._evaluator(passes.runner, plan.pack_tokens)
        evaluate = partial(evaluate_held_out, evaluator, course.best_metric)
        history = History(progress, config.output, plan.steps_per_epoch, course.best_metric, evaluate, report)
        loop = Loop(course, self.feed, FiniteStep(passes, model, config, progress), history, saver)
        needs_best = config.output.load_best_model_at_end or config.output.early_stopping_steps
        if needs_best and checkpoint and checkpoint.progress.best_step is not None and progress.best_step is None:
            earlier = ranks.leader_only(
                lambda: [
                    one
                    for one in saver.earlier_checkpoints()
                    if one.pieces and loop.calendar.evaluates(one.progress.step) and not damage(one.folder)
                ]
            )
            history.choose_again(earlier, partial(self._restore, passes.engine))
            self._restore(passes.engine, checkpoint)
        self.feed.waited = 0
        with StopRequest() as stop:
            loop.run(stop)
            saver.final()
            self._write_results(saver)
            stopped_by = max(ranks.gather(stop.signal_number))
        if stopped_by and self.corpus.evaluation:
            raise stopped(stopped_by, f"before the last evaluation. The result is saved in {output.path}")
        self._score_result(saver, history, evaluator)
        ranks.leader_only(lambda: records.mark_finished(output, progress.step, command_digest(config, self.corpus)))
        ranks.leader_only(lambda: write_report(output.path))
        if cache and (config.output.save_strategy == "no" or config.output.save_only_model):
            cache.remove()
        report(Finished(output.path))

    def _identity(self, plan: Plan) -> dict[str, Any]:
        return identity(self.config, plan, self.corpus)

    def _within_memory(self, course: Course, limits: RowLimits) -> tuple[Course, Planner, int | None]:
        """The course without the rows that are beyond the memory, its planner, and the limit on their tokens."""
        config, checkpoint = self.config, self.start.checkpoint
        planner = self._planner(workload_of(course.plan, self.corpus))
        limit = checkpoint.progress.training_limit if checkpoint and not config.rows.cutoff_len else None
        if checkpoint is None or config.output.force_resume:
            limit = lowest(limit, limits.for_training(planner, self.sizes))
        if limit := limits.apply(limit, self.corpus.train, self.ranks):
            course = plot_course(config, self.prepared, self.sizes, self.ranks.count)
            planner = self._planner(workload_of(course.plan, self.corpus))
        return course, planner, limit

    def _score_result(self, saver: Saver, history: History, evaluator: Evaluator) -> None:
        settings, ranks = self.config.output, self.ranks
        evaluated = history.final_evaluation() if settings.do_eval and self.corpus.evaluation else {}
        if settings.do_predict and settings.load_best_model_at_end and saver.progress.best_step is not None:
            self._restore(saver.store.engine, ranks.leader_only(saver.best_checkpoint))
        self._write_results(saver, eval=evaluated, predict=predict(evaluator, self.output, saver.rows))
        if settings.plot_loss:
            ranks.leader_only(lambda: draw_plots(self.output, saver.progress.history))

    def _write_results(self, saver: Saver, **scores: dict[str, float]) -> None:
        ranks, output, progress = self.ranks, self.output, saver.progress
        self.report(Working("writing the results", slow=True))
        trained = records.train_results(progress, saver.plan.steps_per_epoch, max(ranks.gather(self.feed.waited)))
        ranks.leader_only(lambda: output.write_json(TRAINER_STATE, saver.trainer_state()))
        ranks.leader_only(lambda: records.write_results(output, train=trained, **scores))
        self._write_accounts(progress)

    def evaluate(self) -> None:
        """With `do_train: false`."""
        config = self.config
        best = best_metric(config, self.corpus)
        self._agree({})
        held = self.corpus.held_out()
        limits = RowLimits(self.corpus, config, budget_of(config.hardware, self.ranks), self.report)
        planner = self._planner(single_rows(self.corpus, held))
        limits.apply(limits.for_evaluation(planner, held, CHUNK_LOGITS), held, self.ranks)
        sources = self.start.sources(self.ranks, self.report)
        referencing = self._referencing(self.corpus.train[:0], sources, None) if config.output.do_eval else None
        _, _, passes = self._load(safe_kernel=False)
        packs = packs_exactly(passes.runner, self.family, self.precision.compute)
        evaluator = self._evaluator(passes.runner, config.hardware.pack_tokens if packs else 1)
        if referencing:
            referencing.after_loading(passes.runner, evaluator.pack_tokens)
        self.ranks.leader_only(lambda: self.output.remove(SCORE_RECORDS))
        evaluated = evaluate_held_out(evaluator, best, 0) if config.output.do_eval else {}
        predicted = predict(evaluator, self.output, None)
        self.ranks.leader_only(lambda: records.write_results(self.output, eval=evaluated, predict=predicted))
        self.report(Note(", ".join(f"{name} is {value:.4f}" for name, value in (evaluated | predicted).items())))

    def _referencing(self, trained: np.ndarray, sources: TrainingSources, run_id: str | None) -> Referencing | None:
        """Without a run, the scores are not kept."""
        if not self.config.stage.needs_reference:
            return None
        ids, checkpoint = np.concatenate([trained, np.unique(self.corpus.held_out())]), self.start.checkpoint
        folders = [self.output.path, *([checkpoint.folder.parent] if checkpoint else [])] if run_id else []
        other, asked = sources.reference, self.start.asked
        keys = {
            1: format1.reference_key(run_id, reference_model(asked.reference, asked.model) or asked.model),
            2: digest_of([run_id, (sources.reference or sources.start).fingerprint(), str(self.precision)]),
        }
        referencing = Referencing(self.config, other, self.feed, self.sizes, ids, keys, folders)
        referencing.before_loading(self._load_reference)
        return referencing

    def _load_reference(self, source: ModelSource) -> Runner:
        return load_source(source, "ref_model", self.family, self.config, self.precision, self.ranks, self.report)

    def _evaluator(self, runner: Runner, largest_pack: int | None) -> Evaluator:
        pack_tokens = evaluation_pack_tokens(self.config, self.sizes.tokens[self.corpus.held_out()], largest_pack)
        return Evaluator(runner, self.feed, self.config, self.prepared.custom_metrics, self.sizes, pack_tokens)

    def _planner(self, workload: Workload) -> Planner:
        machine = self.precision, self.sharding, self.ranks.count, spec_of(self.ranks.device)
        return Planner(self.config, self.family, self.model_spec, *machine, workload)

    def _rehearse(self, plan: Plan, model: PackedModel, passes: Passes, memory: MemoryPlan) -> None:
        plan.pack_tokens, model.chunk_logits = memory.pack_tokens, memory.chunk_logits
        model.recompute(memory.recomputed, cache_folder("activations") if memory.offload_activations else None)
        costliest = plan.heaviest_pack(self.sizes.cost, plan.pack_tokens)
        # In float16, small gradients would round to zero without the loss scale.
        loss_scale = Progress.loss_scale if self.precision.compute == torch.float16 else 1
        with checkpointing_verified(model.blocks(), memory.recomputed, memory.offload_activations):
            rehearse(passes, self.feed, self.family, costliest, self.model_spec.selection, loss_scale)

    def _feature_cache(self, plan: Plan, progress: Progress, sources: TrainingSources) -> FeatureCache | None:
        """Only for a frozen tower, and only if some image comes up again."""
        config, parts = self.config, self.model_spec.selection.parts
        if "vision" in parts or not self.family.known or not config.hardware.feature_cache_size:
            return None
        evaluates_media = any(self.corpus.patches[ids].any() for ids in self.corpus.evaluation.values())
        seen_twice = config.stage.needs_reference or (evaluates_media and config.output.evaluates_again)
        if not (seen_twice or plan.repeats_media()):
            return None
        key = (
            progress.run_id,
            sources.start.fingerprint(),
            self.family.fingerprint,
            str(self.precision),
            "projector" in parts,
        )
        limit = config.hardware.feature_cache_size * GB
        return FeatureCache(digest_of(key), limit, self.ranks, self.report)

    def _agree(self, planned: dict[str, Any]) -> None:
        """Ranks that differ in any of this would run different collectives, or silently train on different things."""
        own = {key: value for key, value in self.config.flat().items() if key not in PER_NODE} | planned
        own |= {"the tokenizer and processor": self.family.fingerprint[:16], "the precision": str(self.precision)}
        own |= {"the evaluation rows": [self.corpus.digest(ids) for ids in self.corpus.evaluation.values()]}
        self.report(Working("waiting for the other ranks to read the data"))
        everyone = self.ranks.gather(own)
        for rank, theirs in enumerate(everyone):
            if found := "\n".join(differences(everyone[0], theirs, "on rank 0", f"on rank {rank}")):
                raise ConfigError(f"rank {rank} differs from rank 0:\n{found}\nUse the same files on every node.")

    def _load(self, safe_kernel: bool) -> tuple[TrainableModel, PackedModel, Passes]:
        config, ranks, hardware = self.config, self.ranks, self.config.hardware
        self.report(Working("loading the model", slow=True))
        explained = partial(
            out_of_memory_explained, "loading the model", ranks.rank, "`seetune estimate` lists the settings that fit."
        )
        with explained():
            tuned, model = load_model(
                self.model_spec, self.family, config, self.precision, ranks, self.report, safe_kernel
            )
        if hardware.torch_compile:
            model.compile_layers()
        recipe = OptimizerRecipe(config.optimizer, self.family.part_of)
        with explained():
            engine = start_engine(self.sharding, model, recipe, ranks)
        runner = Runner(engine.module, self.family, ranks, self.report, engine.in_lockstep)
        return tuned, model, Passes(engine, self.objective, runner)

    def _restore(self, engine: Engine, checkpoint: Checkpoint) -> None:
        StateStore(engine, self.ranks, [0], self.report).load(checkpoint)
        engine.set_update_count(checkpoint.progress.updates)

    def _announce(
        self,
        plan: Plan,
        fitting: MemoryFitter,
        progress: Progress,
        engine: Engine,
        kernel: str,
        identity: dict[str, Any],
    ) -> tuple[dict[str, Any], list[int]]:
        """Shows and saves what really runs. Returns that, and the ranks that share the output folder."""
        config, ranks, report, sharding = self.config, self.ranks, self.report, self.sharding
        for note in differences_that_apply(config, self.corpus, self.model_spec.selection):
            report(note)
        self._write_accounts(progress)
        report(Working("starting to train"))
        memory = fitting.choice
        chosen: dict[str, Any] = {
            "engine": sharding.engine,
            "zero_stage": sharding.stage,
            "pack_tokens": memory.pack_tokens,
        }
        chosen |= {"recomputed_layers": len(memory.recomputed), "memory_budget_bytes": round(fitting.budget)}
        chosen["frugal"] = memory.offload_activations
        parts = part_summaries(config, self.family, self.model_spec, engine.shapes, report)
        shown = facts(fitting.planner, plan, memory, fitting.budget, kernel, ranks)
        chosen |= {"total_steps": plan.total_steps, "facts": shown, "parts": list(map(asdict, parts))}
        chosen["traits"] = ranks.leader_only(lambda: traits_of(self.corpus, self.family, self.start.earlier_folders()))
        checkpoint = self.start.checkpoint
        # An older release wrote the same run's identity with other keys.
        forced = config.output.force_resume
        chosen["identity"] = digest_of(checkpoint.identity if checkpoint and not forced else identity)
        if checkpoint and checkpoint.folder.resolve().parent != self.output.path.resolve():
            chosen["resumed_from"] = str(checkpoint.folder.resolve())
        described = records.describe_start(progress, chosen)
        writers = records.announce(self.output, config, described, ranks, report)
        report(Planned(progress.run_id, config.flat(), shown, parts, progress.step, plan.total_steps, progress.history))
        return described, writers

    def _write_accounts(self, progress: Progress) -> None:
        accounts, problems = self.corpus.accounts_without(progress.broken_rows), self.corpus.problems()
        self.ranks.leader_only(lambda: records.write_accounts(self.output, accounts, problems, progress.broken_rows))
