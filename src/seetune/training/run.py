"""One rank's whole run: prepare, agree, load, rehearse, loop, save."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache, partial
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
from seetune.data.bad_rows import admit
from seetune.data.batching.feature_cache import FeatureCache
from seetune.data.batching.plan import Plan
from seetune.data.duplicates import duplicate_problems
from seetune.distributed.ranks import Ranks
from seetune.inference.evaluation import Evaluator, evaluation_pack_tokens
from seetune.inference.loading import load_model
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
from seetune.training.rehearsal import rehearse
from seetune.training.schedule import Course
from seetune.training.signals import StopRequest
from seetune.training.stages import make_stage
from seetune.training.stages.base import Setup
from seetune.training.stages.feed import open_feed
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
        corpus.add_problems(duplicate_problems(corpus, report, shared_only=True))
        admit(corpus, list(corpus.problems()), config, report)
        with ExitStack() as cleanup, heap_kept(ranks.device):
            run = _Run(start, prepared, cleanup, output, ranks, report)
            if config.output.do_train:
                run.train()
            else:
                run.evaluate()


class _Run:
    def __init__(
        self, start: Start, prepared: Prepared, cleanup: ExitStack, output: OutputFolder, ranks: Ranks, report: Reporter
    ) -> None:
        config = start.config
        self.start, self.config, self.output, self.ranks, self.report = start, config, output, ranks, report
        self.family, self.model_spec, self.corpus = prepared.family, prepared.model_spec, prepared.corpus
        self.prepared, self.sizes = prepared, sizes_of(prepared)
        self.precision = training_precision(config.hardware, spec_of(ranks.device), report)
        self.sharding = choose_sharding(config.hardware, ranks.count, report)
        check_machine(self.sharding.engine, ranks.count, ranks.device, report)
        self.stage, self._cleanup = make_stage(config.stage, config.optimizer), cleanup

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
        sources = self.start.sources(ranks, report)
        if resume:
            resume.check(sources, self.start.asked.model)
            if resume.has_finished(output.path):
                return

        features = self._feature_cache(plan, progress, sources)
        self._open_feed(progress.broken_rows, features)

        @cache
        def load() -> tuple[TrainableModel, PackedModel, Passes]:
            tuned, model, passes = self._load(progress.safe_kernel, features)
            if not packs_exactly(passes.runner, self.family, self.precision.compute):
                fitting.forbid_packing()
            return tuned, model, passes

        self._set_up(plan.used_rows(), sources, progress.run_id, lambda: (load()[2].runner, fitting.choice.pack_tokens))
        tuned, model, passes = load()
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
        evaluator = self._evaluator(passes.runner, fitting.choice.pack_tokens)
        evaluate = partial(evaluate_held_out, evaluator, course.best_metric)
        history = History(progress, config.output, plan.steps_per_epoch, course.best_metric, evaluate, report)
        loop = Loop(
            course, self.feed, FiniteStep(passes, model, config, progress), history, saver, fitting.choice.pack_tokens
        )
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
        self._waited_before_training = self.feed.waited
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
        if features and (config.output.save_strategy == "no" or config.output.save_only_model):
            features.remove()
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
        waited = self.feed.waited - self._waited_before_training
        trained = records.train_results(progress, saver.plan.steps_per_epoch, max(ranks.gather(waited)))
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
        self._open_feed([], None)

        @cache
        def load() -> Evaluator:
            runner = self._load(safe_kernel=False, features=None)[2].runner
            packs = packs_exactly(runner, self.family, self.precision.compute)
            return self._evaluator(runner, config.hardware.pack_tokens if packs else 1)

        if config.output.do_eval:
            self._set_up(self.corpus.train[:0], sources, None, lambda: (load().runner, load().pack_tokens))
        evaluator = load()
        self.ranks.leader_only(lambda: self.output.remove(SCORE_RECORDS))
        evaluated = evaluate_held_out(evaluator, best, 0) if config.output.do_eval else {}
        predicted = predict(evaluator, self.output, None)
        self.ranks.leader_only(lambda: records.write_results(self.output, eval=evaluated, predict=predicted))
        self.report(Note(", ".join(f"{name} is {value:.4f}" for name, value in (evaluated | predicted).items())))

    def _open_feed(self, broken_rows: list[str], features: FeatureCache | None) -> None:
        media, data = self.config.media, self.config.data
        self.feed = self._cleanup.enter_context(
            open_feed(self.stage, self.corpus, self.family, media, data, self.ranks, self.report, broken_rows, features)
        )

    def _set_up(
        self, trained: np.ndarray, sources: TrainingSources, run_id: str | None, load: Callable[[], tuple[Runner, int]]
    ) -> None:
        ids = np.concatenate([trained, np.unique(self.corpus.held_out())])
        self.stage.setup(
            Setup(
                self.start, sources, self.family, self.precision, self.feed, self.sizes, ids, self.output, run_id, load
            )
        )

    def _evaluator(self, runner: Runner, largest_pack: int | None) -> Evaluator:
        pack_tokens = evaluation_pack_tokens(self.config, self.sizes.tokens[self.corpus.held_out()], largest_pack)
        return Evaluator(
            runner, self.feed, self.stage.batch_loss, self.config, self.prepared.metrics, self.sizes, pack_tokens
        )

    def _planner(self, workload: Workload) -> Planner:
        machine = self.precision, self.sharding, self.ranks.count, spec_of(self.ranks.device)
        return Planner(self.config, self.family, self.model_spec, *machine, workload)

    def _rehearse(self, plan: Plan, model: PackedModel, passes: Passes, memory: MemoryPlan) -> None:
        model.chunk_logits = memory.chunk_logits
        model.recompute(memory.recomputed, cache_folder("activations") if memory.offload_activations else None)
        costliest = plan.heaviest_pack(self.sizes.cost, memory.pack_tokens)
        # In float16, small gradients would round to zero without the loss scale.
        loss_scale = Progress.loss_scale if self.precision.compute == torch.float16 else 1
        with checkpointing_verified(model.blocks(), memory.recomputed, memory.offload_activations):
            rehearse(passes, self.feed, self.family, costliest, self.model_spec.selection, loss_scale)

    def _feature_cache(self, plan: Plan, progress: Progress, sources: TrainingSources) -> FeatureCache | None:
        """Only for a frozen tower, and only if some image comes up again."""
        config, parts = self.config, self.model_spec.selection.parts
        if "vision" in parts or not self.family.vision.separable or not config.hardware.feature_cache_size:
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

    def _load(self, safe_kernel: bool, features: FeatureCache | None) -> tuple[TrainableModel, PackedModel, Passes]:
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
        runner = Runner(engine.module, self.family, ranks, self.report, engine.in_lockstep, features)
        if features:
            model.collect = features.collect
        return tuned, model, Passes(engine, self.stage, runner)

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
        for note in differences_that_apply(config, self.stage, self.corpus, self.model_spec.selection):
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
