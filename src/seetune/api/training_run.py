"""One rank's whole run: prepare, agree, load, rehearse, loop, save."""

import hashlib
import uuid
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seetune.api.fitting import Fitting, workload_of
from seetune.api.held_out import HeldOut
from seetune.api.overview import differences_that_apply, facts, part_summaries
from seetune.api.planning import best_metric, plot_course, sizes_of
from seetune.api.preparation import Prepared, own_console, prepare
from seetune.api.referencing import Referencing
from seetune.api.running import checked_kernels
from seetune.config.schema import RunConfig
from seetune.core.cache import cache_folder
from seetune.core.device import heap_kept, spec_of
from seetune.core.errors import ConfigError
from seetune.core.events import Alive, Finished, Note, Planned, Reporter, Working, broadcast
from seetune.core.files import TRAINER_STATE, check_writable, write_json
from seetune.core.memory import out_of_memory_explained
from seetune.core.protocols import Engine, Ranks
from seetune.data.features import FeatureCache
from seetune.data.loader import Loader
from seetune.data.plan import Plan
from seetune.data.verdict import admit
from seetune.engines import choose_sharding, start_engine
from seetune.engines.optimizer import OptimizerRecipe
from seetune.model.checkpointing import checkpointing_verified
from seetune.model.loading import Tuned
from seetune.model.packed import PackedModel
from seetune.model.precision import precision_keys, training_precision
from seetune.objectives import choose_objective
from seetune.preflight.disk import check_disk, disk_need
from seetune.preflight.machine import check_machine
from seetune.preflight.memory import GB, MemoryPlan, Planner
from seetune.preflight.twins import twins
from seetune.reporting.log_file import LogFile
from seetune.reporting.page import write_report
from seetune.reporting.plots import draw_plots
from seetune.reporting.trackers import Trackers
from seetune.training import records
from seetune.training.equality import packs_exactly
from seetune.training.feed import Feed
from seetune.training.guard import Guard
from seetune.training.loop import Loop
from seetune.training.passes import Passes
from seetune.training.progress import Progress
from seetune.training.rehearsal import rehearse
from seetune.training.resume import Checkpoint, check_resumable, differences, find_checkpoint, identity, read_checkpoint
from seetune.training.saving import STATE_FOLDER, Saver
from seetune.training.state_store import StateStore

PER_NODE = {
    *("dataset", "eval_dataset", "dataset_dir", "media_dir", "cache_dir", "output_dir"),
    *("dataloader_num_workers", "preprocessing_num_workers"),
}
"""Nodes may keep their files in different places. The data itself is compared by its digest."""


def run_rank(config: RunConfig, notes: Iterable[Note], output: Path, ranks: Ranks, watchdog: Reporter) -> None:
    with (
        own_console() as console,
        closing(Trackers(config.trackers, output, broadcast([watchdog, console]))) as trackers,
    ):
        shown: list[Reporter] = [trackers, console, LogFile(output), *[draw_plots] * config.output.plot_loss]
        report = broadcast([watchdog, *shown] if ranks.rank == 0 else [watchdog])
        ranks.leader_only(lambda: check_writable(output))
        prepared = prepare(config, notes, report)
        corpus = prepared.corpus
        admit(corpus, [*corpus.problems(), *twins(corpus, shared_only=True)], config, report)
        checkpoint = ranks.leader_only(lambda: find_checkpoint(config, output, report))
        config = _with_precision(config, checkpoint, ranks)
        loader = Loader(corpus, prepared.family, config, ranks.device, report)
        with closing(loader), heap_kept(ranks.device):
            run = _Run(config, prepared, loader, output, ranks, report)
            if config.output.do_train:
                run.train(checkpoint)
            else:
                run.evaluate()


def _with_precision(config: RunConfig, checkpoint: Checkpoint | None, ranks: Ranks) -> RunConfig:
    """The run stores what was chosen, so that it resumes, answers and is exported alike on any machine."""
    oldest = min(ranks.gather(spec_of(ranks.device)), key=lambda device: device.has_bf16)
    keys = precision_keys(config.hardware, oldest, checkpoint.identity if checkpoint else None)
    if checkpoint and checkpoint.identity["bf16"] and keys["bf16"] and oldest.is_gpu and not oldest.has_bf16:
        raise ConfigError(
            f"{checkpoint.folder} is from a run in bfloat16, which the {oldest.name} lacks. To go on in float16, set "
            "fp16: true and force_resume: true, without bf16."
        )
    return config.with_changes(**keys)


class _Run:
    def __init__(
        self, config: RunConfig, prepared: Prepared, loader: Loader, output: Path, ranks: Ranks, report: Reporter
    ) -> None:
        self.config, self.output, self.ranks, self.report = config, output, ranks, report
        self.family, self.blueprint, self.corpus = prepared.family, prepared.blueprint, prepared.corpus
        self.prepared, self.sizes = prepared, sizes_of(prepared)
        self.precision = training_precision(config.hardware, spec_of(ranks.device), report)
        self.sharding = choose_sharding(config.hardware, ranks.count, report)
        check_machine(self.sharding.engine, ranks.count, ranks.device, report)
        self.objective = choose_objective(config)
        self.feed = Feed(self.corpus, loader, self.objective, ranks, config.data, report, [])

    def train(self, checkpoint: Checkpoint | None) -> None:
        config, ranks, report, output = self.config, self.ranks, self.report, self.output
        course = plot_course(config, self.prepared, self.sizes, ranks.count)
        plan = course.plan
        run_identity = identity(config, plan.step_size, self.corpus.digest(self.corpus.train))
        self._agree(run_identity | {"the steps": plan.total_steps})
        if checkpoint:
            check_resumable(checkpoint, config, run_identity, report)
        progress = checkpoint.progress if checkpoint else Progress(ranks.leader_only(lambda: uuid.uuid4().hex))
        self.feed.broken_rows = progress.broken_rows
        disk = disk_need(
            config, self.blueprint, plan.total_steps - progress.step, plan.total_steps, plan.steps_per_epoch
        )
        ranks.leader_only(lambda: check_disk(disk, output, report))
        report(Working("planning the memory", slow=True))
        fitting = Fitting(self._planner(plan), ranks, report)

        kept_in = [output, *([checkpoint.folder.parent] if checkpoint else [])]
        referencing = self._referencing(plan.used_rows(), progress.run_id, kept_in)
        tuned, model, passes = self._load(progress.safe_kernel)
        if not packs_exactly(passes, self.family, self.precision.compute):
            fitting.forbid_packing()
        if cache := self._feature_cache(plan, progress):
            self.feed.loader.cache, model.collect, passes = cache, cache.collect, replace(passes, cache=cache)
        if referencing:
            referencing.after_loading(passes, fitting.choice.pack_tokens)
        if checkpoint:
            self._restore(checkpoint, passes.engine)
            passes.engine.set_update_count(progress.updates)
            report(Note(f"Resuming from {checkpoint.folder}, after step {progress.step}."))
        fitting.settle(partial(self._rehearse, plan, model, passes), lambda: passes.engine.step(0, 1, allowed=False))
        writers = self._announce(plan, fitting, progress, passes.engine, model.kernel)

        store = StateStore(passes.engine, ranks, writers, report)
        saver = Saver(output, config.output, tuned, store, run_identity, progress, plan)
        guard = Guard(passes, model, config, progress)
        held_out = HeldOut(config, self.prepared, self.feed, passes)
        evaluation = held_out.evaluation(self.sizes, plan.pack_tokens, course.best_metric)
        loop = Loop(course, self.feed, guard, evaluation, saver)
        self.feed.waited = 0
        loop.run()
        saver.final()
        evaluated = loop.final_evaluation() if config.output.do_eval and self.corpus.evaluation else {}

        report(Working("writing the results", slow=True))
        trained = records.train_results(progress, plan.steps_per_epoch, max(ranks.gather(self.feed.waited)))
        ranks.leader_only(lambda: write_json(output / TRAINER_STATE, saver.trainer_state()))
        if config.output.do_predict and config.output.load_best_model_at_end and progress.best_step is not None:
            best = ranks.leader_only(partial(read_checkpoint, saver.checkpoint_folder(progress.best_step)))
            assert best is not None  # its files have just become the result
            self._restore(best, passes.engine)
        predicted = held_out.predict(output)
        ranks.leader_only(lambda: records.write_results(output, train=trained, eval=evaluated, predict=predicted))
        self._write_accounts(progress)
        ranks.leader_only(lambda: write_report(output))
        if cache and (config.output.save_strategy == "no" or config.output.save_only_model):
            cache.remove()
        report(Finished(output, progress.history))

    def evaluate(self) -> None:
        """With `do_train: false`. It leaves the files of any run in the folder alone."""
        config = self.config
        best = best_metric(config, self.corpus)
        self._agree({})
        referencing = self._referencing(self.corpus.train[:0], "", []) if config.output.do_eval else None
        _, _, passes = self._load(safe_kernel=False)
        held_out = HeldOut(config, self.prepared, self.feed, passes)
        packs = packs_exactly(passes, self.family, self.precision.compute)
        evaluation = held_out.evaluation(self.sizes, config.hardware.pack_tokens if packs else 1, best)
        if referencing:
            referencing.after_loading(passes, evaluation.pack_tokens)
        evaluated, predicted = evaluation.run(0) if config.output.do_eval else {}, held_out.predict(self.output)
        self.ranks.leader_only(lambda: records.write_results(self.output, eval=evaluated, predict=predicted))
        self.report(Note(", ".join(f"{name} is {value:.4f}" for name, value in (evaluated | predicted).items())))

    def _referencing(self, trained: np.ndarray, run_id: str, kept_in: list[Path]) -> Referencing | None:
        if not self.config.preference.needs_reference:
            return None
        ids = np.concatenate([trained, np.unique(self.corpus.held_out())])
        referencing = Referencing(self.config, self.feed, self.sizes, ids, run_id, kept_in)
        referencing.before_loading(self.family, self.precision)
        return referencing

    def _planner(self, plan: Plan) -> Planner:
        machine = self.precision, self.sharding, self.ranks.count, spec_of(self.ranks.device)
        return Planner(self.config, self.family, self.blueprint, *machine, workload_of(plan, self.corpus))

    def _rehearse(self, plan: Plan, model: PackedModel, passes: Passes, memory: MemoryPlan) -> None:
        plan.pack_tokens, model.chunk_logits = memory.pack_tokens, memory.chunk_logits
        model.recompute(memory.recomputed, cache_folder("activations") if memory.frugal else None)
        costliest = plan.heaviest_pack(self.sizes.cost, plan.pack_tokens)
        # In float16, small gradients would round to zero without the loss scale.
        loss_scale = Progress.loss_scale if self.precision.compute == torch.float16 else 1
        with checkpointing_verified(model.blocks(), memory.recomputed, memory.frugal):
            rehearse(passes, self.feed, self.family, costliest, self.blueprint.selection.parts, loss_scale)

    def _feature_cache(self, plan: Plan, progress: Progress) -> FeatureCache | None:
        """Only for a frozen tower, and only if some image comes up again."""
        config, parts = self.config, self.blueprint.selection.parts
        if "vision" in parts or not self.family.known or not config.hardware.feature_cache_size:
            return None
        evaluates_media = any(self.corpus.patches[ids].any() for ids in self.corpus.evaluation.values())
        seen_twice = config.preference.needs_reference or (evaluates_media and config.output.evaluates_again)
        if not (seen_twice or plan.repeats_media()):
            return None
        weights = config.model.model_dump(include={"model_name_or_path", "model_revision", "adapter_name_or_path"})
        key = progress.run_id, weights, self.family.fingerprint, str(self.precision), "projector" in parts
        limit = config.hardware.feature_cache_size * GB
        return FeatureCache(hashlib.sha256(repr(key).encode()).hexdigest()[:32], limit, self.ranks, self.report)

    def _agree(self, planned: dict[str, Any]) -> None:
        """Ranks that differ in any of this would run different collectives, or silently train on different things."""
        own = {key: value for key, value in self.config.flat().items() if key not in PER_NODE} | planned
        own |= {"the tokenizer and processor": self.family.fingerprint[:16], "the precision": str(self.precision)}
        own |= {"the evaluation rows": [len(ids) for ids in self.corpus.evaluation.values()]}
        self.report(Working("waiting for the other ranks to read the data"))
        everyone = self.ranks.gather(own)
        for rank, theirs in enumerate(everyone):
            if found := differences(everyone[0], theirs, "on rank 0", f"on rank {rank}"):
                raise ConfigError(f"rank {rank} differs from rank 0:\n{found}\nUse the same files on every node.")

    def _load(self, safe_kernel: bool) -> tuple[Tuned, PackedModel, Passes]:
        config, ranks, hardware = self.config, self.ranks, self.config.hardware
        self.report(Working("loading the model", slow=True))
        explained = partial(
            out_of_memory_explained, "loading the model", ranks.rank, "`seetune estimate` lists the settings that fit."
        )
        with explained():
            tuned = Tuned(config, self.family, self.blueprint, ranks.device, self.precision.compute, report=self.report)
        safe, dtype = safe_kernel or hardware.safe_attention, self.precision.compute
        kernels = checked_kernels(tuned.stock, self.family, self.blueprint.skeleton, dtype, safe, ranks, self.report)
        model = PackedModel(tuned.stock, self.family, self.precision, kernels, config.optimizer.moe_aux_loss_coef)
        if hardware.torch_compile:
            model.compile_layers()
        model.after_each_layer(lambda: self.report(Alive()))
        recipe = OptimizerRecipe(config.optimizer, self.family.part_of)
        with explained():
            engine = start_engine(self.sharding, model, recipe, ranks)
        return tuned, model, Passes(engine, self.objective, ranks, self.report)

    def _restore(self, checkpoint: Checkpoint, engine: Engine) -> None:
        StateStore(engine, self.ranks, [0], self.report).load(checkpoint.folder / STATE_FOLDER, checkpoint.pieces)

    def _announce(self, plan: Plan, fitting: Fitting, progress: Progress, engine: Engine, kernel: str) -> list[int]:
        """Shows and saves what really runs. Returns the ranks that share the output folder."""
        config, ranks, report, sharding = self.config, self.ranks, self.report, self.sharding
        for note in differences_that_apply(config, self.corpus, self.blueprint.selection):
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
        chosen["frugal"] = memory.frugal
        parts = part_summaries(config, self.family, self.blueprint, engine.shapes, report)
        shown = facts(fitting.planner, plan, memory, fitting.budget, kernel, ranks)
        chosen |= {"total_steps": plan.total_steps, "facts": shown, "parts": list(map(asdict, parts))}
        chosen["held_out_digest"] = self.corpus.digest(self.corpus.held_out())
        writers = records.announce(self.output, config, progress, chosen, ranks)
        report(Planned(progress.run_id, config.flat(), shown, parts, progress.step, plan.total_steps, progress.history))
        return writers

    def _write_accounts(self, progress: Progress) -> None:
        accounts, problems = self.corpus.accounts, self.corpus.problems()
        self.ranks.leader_only(lambda: records.write_accounts(self.output, accounts, problems, progress.broken_rows))
