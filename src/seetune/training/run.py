"""One rank's whole run. `train` lists its phases in their order, and `loop.py` has the steps."""

import shlex
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.model_record import read_record
from seetune.config.own_code import remember_as_own
from seetune.config.schema import RunConfig
from seetune.core.device import heap_kept, spec_of
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError, system_failures_explained
from seetune.core.events import Finished, Note, Reporter, Working, broadcast
from seetune.core.files import RUN_FILE, SCORE_RECORDS, read_json
from seetune.core.memory import out_of_memory_explained
from seetune.core.output import OutputFolder
from seetune.core.task import Task
from seetune.data.augmenter import Augmenter
from seetune.data.bad_rows import admit
from seetune.data.batching.feature_cache import FeatureCache
from seetune.data.batching.plan import Plan
from seetune.data.batching.step_loader import StepLoader
from seetune.data.corpus import Corpus
from seetune.data.duplicates import duplicate_problems
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.evaluation import Evaluator, evaluation_pack_tokens
from seetune.inference.loading import load_model, read_model, with_video
from seetune.inference.lockstep import for_lockstep
from seetune.inference.runner import Runner
from seetune.inference.scoring import Scoring
from seetune.inference.tasks import task_of, trained_task
from seetune.metrics.custom import OwnMetric, own_metrics
from seetune.model.loading import ModelSpec, TrainableModel
from seetune.model.pinning import TrainingSources
from seetune.model.precision import training_precision
from seetune.reporting.charts import draw_plots
from seetune.reporting.console import own_console
from seetune.reporting.log_file import LogFile
from seetune.reporting.page import write_report
from seetune.reporting.status_file import StatusFile
from seetune.reporting.trackers import Trackers
from seetune.training import records
from seetune.training.checkpoints.resume import command_digest, stored_identity
from seetune.training.checkpoints.save import Saver
from seetune.training.checkpoints.state import StateStore
from seetune.training.completion_log import CompletionLog
from seetune.training.engines import start_engine
from seetune.training.engines.optimizer import OptimizerRecipe
from seetune.training.engines.sharding import choose_sharding
from seetune.training.history import History, evaluate_held_out, generates_answers
from seetune.training.loop import Loop
from seetune.training.machine import check_machine
from seetune.training.memory.planner import GB
from seetune.training.planning import Run, find_best_metric, plan_evaluation, plan_training, sizes_of
from seetune.training.progress import Progress
from seetune.training.rehearsal import rehearse
from seetune.training.schedule import Intervals
from seetune.training.signals import StopRequest, stopped
from seetune.training.stages import make_stage
from seetune.training.stages.base import Setup, Trial, open_feed
from seetune.training.start import Start, find_start, protect_files
from seetune.training.step import FiniteStep, Passes
from seetune.training.step_source import StepSource


def run_rank(
    config: RunConfig, notes: list[Note], folder: Path, ranks: Ranks, watchdog: Reporter, status: StatusFile
) -> None:
    stop = StopRequest(watchdog)
    with (
        system_failures_explained(),
        own_console() as console,
        closing(Trackers(config.trackers, folder, broadcast([watchdog, console, status]))) as trackers,
        closing(OutputFolder(folder, broadcast([console, status]))) as output,
    ):
        shown = broadcast([console, status])
        report = broadcast([watchdog, trackers, shown, LogFile(output, shown)] if ranks.rank == 0 else [watchdog])
        ranks.leader_only(output.lock)
        if ranks.rank == 0:
            status.begin(stop.ask)
        run = read_run(config, notes, output, ranks, report)
        with heap_kept(ranks.device):
            if config.output.do_train:
                train(run, stop)
            else:
                evaluate_only(run)


def read_run(asked: RunConfig, notes: list[Note], output: OutputFolder, ranks: Ranks, report: Reporter) -> Run:
    """Finds the checkpoint to go on from, and reads the model's config and the data."""
    try:
        start = find_start(asked, notes, output, ranks, report)
    except ConfigError:
        # A mistake in the settings is named before what is in the folder.
        _read_model(asked, notes, Ranks(ranks.device), report)
        raise
    config = start.config
    family, model_spec, metrics = _read_model(config, start.notes, ranks, report)
    ranks.leader_only(lambda: protect_files(config, family, output))

    report(Working("reading the data", slow=True))
    trained = _task_before(start)
    corpus = Corpus(config, family, report, "language" in model_spec.selection.parts, trained)
    corpus.add_problems(duplicate_problems(corpus, report, shared_only=True))
    admit(corpus, report)
    family, model_spec = with_video(family, model_spec, corpus, ranks, report)

    stage = make_stage(config.stage, config.optimizer)
    if start.reference:
        stage.check_reference(start.reference, family, corpus, ranks, report)

    precision = training_precision(config.hardware, spec_of(ranks.device), report)
    sharding = choose_sharding(config.hardware, ranks.count, report)
    check_machine(sharding.engine, ranks.count, ranks.device, report)
    if sharding.gathers_layers and ranks.count > 1:
        family = for_lockstep(family, sharding.engine != "deepspeed", ranks, report)
    trains = config.output.do_train and len(corpus.train) and config.stage.has_answers
    best_metric, metric = find_best_metric(config.output, config.stage, corpus, family)
    return Run(
        start=start,
        output=output,
        ranks=ranks,
        report=report,
        family=family,
        model_spec=model_spec,
        corpus=corpus,
        augmenter=Augmenter(corpus, family),
        sizes=sizes_of(corpus, family, model_spec),
        stage=stage,
        scoring=Scoring(task_of(corpus, corpus.train, family) if trains else trained, metrics, metric),
        best_metric=best_metric,
        precision=precision,
        sharding=sharding,
    )


def _task_before(start: Start) -> Task | None:
    """Returns the task of the model that a run only evaluates."""
    if start.config.output.do_train:
        return None
    return trained_task(next(map(read_record, reversed(start.earlier_folders())), None))


def train(run: Run, stop: StopRequest) -> None:
    """Plans, loads, rehearses, trains, saves and scores."""
    config, ranks, report, checkpoint = run.config, run.ranks, run.report, run.start.checkpoint

    # Plan. Whatever can be refused without the weights is refused here.
    plan, fitter, progress = plan_training(run)
    sources = run.start.sources(ranks, report)
    if resume := run.resume(plan):
        resume.check(sources, run.start.asked.model)
        if resume.has_finished(run.output.path):
            return

    features = _feature_cache(run, plan, progress.run_id, sources)
    completions = CompletionLog(run, plan)
    with ExitStack() as held:
        trial = Trial(run.corpus, run.family, plan, report, held, thorough=False)
        for tried in ranks.together(lambda: run.stage.try_out(trial))[0]:
            if tried.warning:
                report(Note(tried.warning, warning=True))
        logged = broadcast([report, completions])
        feed = held.enter_context(
            open_feed(run.stage, run.corpus, run.family, ranks, logged, progress.broken_rows, features)
        )

        # Load. The stage sees the weights of the start, and only then are the checkpoint's put in.
        used = plan.used_rows()
        weights, passes = _set_up_and_load(run, sources, feed, fitter.choice.pack_tokens, used, progress, held)
        if checkpoint:
            StateStore(passes.engine, ranks, [0], report).load(checkpoint)
            report(Note(f"Resuming from {checkpoint.folder}, after step {progress.step}."))

        # Rehearse the heaviest pack until a memory plan fits, and then show what will run.
        memory = fitter.settle(
            partial(rehearse, run, plan, fitter.planner, passes, feed), passes.engine.clear_gradients
        )
        ranks.leader_only(lambda: completions.begin(progress))
        description, writers = records.announce(run, plan, fitter, progress, passes.engine)

        # Gather what every checkpoint keeps.
        store = StateStore(passes.engine, ranks, writers, report)
        identity = stored_identity(config, plan, run.corpus)
        record = run.start.record_of_run(sources, description)
        rows = ranks.leader_only(lambda: records.known_rows(run, used))
        saver = Saver(run.output, config.output, weights, store, identity, record, rows, progress, plan, checkpoint)

        # Train.
        pack_tokens = evaluation_pack_tokens(config, run.sizes.tokens[run.corpus.held_out()], memory.pack_tokens)
        evaluator = _evaluator(run, passes.runner, feed, pack_tokens, held)
        intervals = Intervals(config.output, plan.steps_per_epoch, plan.total_steps)
        history = History(progress, config.output, intervals, run.best_metric, evaluator, report)
        history.choose_again(saver)
        step = FiniteStep(passes, config.schedule.seed, progress)
        source = StepSource(plan, memory, feed, run.augmenter, passes.runner, run.keeps_features, progress.of_stage)
        results = _train_and_save(run, Loop(config, source, step, history, saver), stop)

        # Score the saved model.
        _score_result(run, saver, history, results)
    _finish(run, progress, features)


def evaluate_only(run: Run) -> None:
    """Scores the model on the held-out rows, for `do_train: false`."""
    config, output = run.config, run.output
    plan_evaluation(run)
    sources = run.start.sources(run.ranks, run.report)
    largest_pack = config.hardware.pack_tokens if run.family.decoder.packs else 1
    pack_tokens = evaluation_pack_tokens(config, run.sizes.tokens[run.corpus.held_out()], largest_pack)
    with ExitStack() as held:
        feed = held.enter_context(open_feed(run.stage, run.corpus, run.family, run.ranks, run.report, broken_rows=[]))
        _, passes = _set_up_and_load(run, sources, feed, pack_tokens, run.corpus.train[:0], None, held)
        evaluator = _evaluator(run, passes.runner, feed, pack_tokens, held)
        run.ranks.leader_only(lambda: output.remove(SCORE_RECORDS))
        evaluated, scored = evaluate_held_out(evaluator, run.best_metric, 0) if config.output.do_eval else ({}, None)
        predicted = records.judge(evaluator, output, None, scored)
    run.ranks.leader_only(lambda: records.write_results(output, eval=evaluated, predict=predicted))
    run.report(Note(", ".join(f"{name} is {value:.4f}" for name, value in (evaluated | predicted).items())))


def _evaluator(run: Run, runner: Runner, feed: StepLoader, pack_tokens: int, held: ExitStack) -> Evaluator:
    scoring = replace(run.scoring, rewarder=run.stage.rewarder(run.corpus, run.family, run.report, held))
    if scoring.rewarder:
        remember_as_own(run.config.flat())
        if scoring.best_metric.startswith("rewards/") and scoring.best_metric not in scoring.rewarder.names:
            names = ", ".join(scoring.rewarder.names)
            raise ConfigError(f"metric_for_best_model: this run has no '{run.best_metric}'. Its rewards are: {names}.")
    stage = run.stage.in_evaluation()
    feed = feed if stage is run.stage else replace(feed, weight=stage.weight)
    evaluator = Evaluator(runner, feed, stage.batch_loss, run.config, scoring, run.sizes, pack_tokens)
    return replace(evaluator, derived=stage.derived, set_loss=run.stage.set_loss)


def _read_model(
    config: RunConfig, notes: list[Note], ranks: Ranks, report: Reporter
) -> tuple[Family, ModelSpec, tuple[OwnMetric, ...]]:
    """Shows the notes on the settings, and loads all that they name except the data and the weights."""
    for note in notes:
        report(note)
    metrics = own_metrics(config.output.custom_metric, config.output.is_best_largest)
    family, model_spec = read_model(config, ranks, report)
    return family, model_spec, metrics


def _feature_cache(run: Run, plan: Plan, run_id: str, sources: TrainingSources) -> FeatureCache | None:
    """Returns a cache of image features, if the vision encoder is frozen and some image comes up again."""
    config, corpus, parts = run.config, run.corpus, run.model_spec.selection.parts
    if not (run.keeps_features and config.hardware.feature_cache_size):
        return None
    evaluates_media_again = config.output.evaluates_again and corpus.patches[corpus.held_out()].any()
    if not (config.stage.needs_reference or evaluates_media_again or plan.repeats_media()):
        return None
    key = (run_id, sources.start.fingerprint(), run.family.fingerprint, str(run.precision), "projector" in parts)
    return FeatureCache(digest_of(key), config.hardware.feature_cache_size * GB, run.ranks, run.report)


def _set_up_and_load(
    run: Run,
    sources: TrainingSources,
    feed: StepLoader,
    pack_tokens: int,
    used: np.ndarray,
    progress: Progress | None,
    held: ExitStack,
) -> tuple[TrainableModel, Passes]:
    """Sets the stage up, and loads the model as late as the stage allows, so that another can use the memory first."""
    load = cache(partial(_load, run, progress is not None and progress.safe_kernel, feed.loader.cache))

    def load_policy() -> tuple[Runner, int]:
        _, passes = load()
        return passes.runner, pack_tokens

    if run.config.output.do_train or run.config.output.do_eval:  # answers alone need no loss
        ids = np.concatenate([used, np.unique(run.corpus.held_out())])
        run_id = progress.run_id if progress else None
        model = run.family, run.model_spec, run.precision
        run.stage.setup(Setup(run.start, sources, *model, feed, run.sizes, ids, run.output, run_id, load_policy, held))
    return load()


def _load(run: Run, safe_kernel: bool, features: FeatureCache | None) -> tuple[TrainableModel, Passes]:
    config, family, ranks, report = run.config, run.family, run.ranks, run.report
    always_encode = run.sharding.gathers_layers
    collect = features.collect if features else None
    report(Working("loading the model", slow=True))
    with out_of_memory_explained("loading the model", ranks.rank, "`seetune estimate` lists the settings that fit."):
        weights, model = load_model(
            run.model_spec, family, config, run.precision, ranks, report, safe_kernel, always_encode, collect
        )
        engine = start_engine(run.sharding, model, OptimizerRecipe(config.optimizer, family.part_of), ranks)
    runner = Runner(engine.module, family, ranks, report, run.sharding.gathers_layers, features, engine.gathered)
    return weights, Passes(engine, run.stage, runner)


def _train_and_save(run: Run, loop: Loop, stop: StopRequest) -> dict[str, Any]:
    """Runs the steps, saves the result, and returns the training's figures. A stop signal waits for a save."""
    waited_before = loop.feed.waited
    with stop:
        loop.run(stop)
        loop.saver.final()
        waited = max(run.ranks.gather(loop.feed.waited - waited_before))
        results = records.train_results(run, loop.progress, loop.plan.steps_per_epoch, waited)
        records.write_training_results(run, loop.saver, train=results)
        stopped_by = max(run.ranks.gather(stop.signal_number))
    if stopped_by and run.corpus.evaluation:
        raise stopped(stopped_by, f"before the last evaluation. The result is saved in {run.output.path}")
    return results


def _score_result(run: Run, saver: Saver, history: History, trained: dict[str, Any]) -> None:
    settings = run.config.output
    evaluates = settings.do_eval and bool(run.corpus.evaluation)
    evaluated = history.final_evaluation() if evaluates else {}
    predicted = {}
    if settings.do_predict or (evaluates and generates_answers(run.config, run.scoring)):
        if settings.load_best_model_at_end and saver.progress.best_step is not None:
            saver.store.load(run.ranks.leader_only(saver.best_checkpoint))
        predicted = records.judge(history.evaluator, run.output, saver.rows, history.answers.get(history.final_step))
    elif run.corpus.evaluation and run.config.stage.has_answers:
        command = shlex.join(["seetune", "eval", str(run.output.path)])
        measure = run.config.stage.main_measure
        sign = "A falling loss" if measure == "loss" else f"A rising {measure} on the training rows"
        run.report(Note(f"{sign} does not show that the model has learned. To find out, run: {command}"))
    records.write_training_results(run, saver, train=trained, eval=evaluated, predict=predicted)


def _finish(run: Run, progress: Progress, features: FeatureCache | None) -> None:
    """Marks the run as finished and writes its report. Cached features stay only if the run can be resumed."""
    settings = run.config.output

    def write() -> None:
        if settings.plot_loss:
            draw_plots(run.output, progress.history, type(run.config.stage))
        finished = {"step": progress.step, "asked": command_digest(run.config, run.corpus)}
        run.output.write_json(RUN_FILE, read_json(run.output.path / RUN_FILE) | {"finished": finished})
        write_report(run.output.path)

    run.ranks.leader_only(write)
    if features and (settings.save_strategy == "no" or settings.save_only_model):
        features.remove()
    run.report(Finished(run.output.path))
