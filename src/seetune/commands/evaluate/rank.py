"""One rank's part of `eval`: the tuned model, and then the base model, on the same rows."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from seetune.config.runs import OpenedRun
from seetune.config.schema import RunConfig
from seetune.core.device import spec_of
from seetune.core.errors import ConfigError, DataError, system_failures_explained
from seetune.core.events import Note, Reporter, Working, broadcast
from seetune.core.files import EVALUATION_FILE, WEIGHT_FILES, matching
from seetune.core.findings import counted, describe
from seetune.core.output import OutputFolder
from seetune.core.source import ModelSource
from seetune.data.bad_rows import admit
from seetune.data.corpus import Corpus
from seetune.data.duplicates import SharedPictures, shared_pictures
from seetune.data.known_rows import KnownRows, read_known_rows, trained_in
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.evaluation import Evaluator, evaluation_pack_tokens
from seetune.inference.loading import load_runner, precision_of, read_family
from seetune.inference.scoring import Evaluated, answering_settings, write_evaluation
from seetune.inference.self_check import packs_exactly
from seetune.metrics.custom import with_custom
from seetune.model.head import CHUNK_LOGITS
from seetune.model.loading import inference_spec
from seetune.model.pinning import check_base, checked_source, folders_of, pinned_run
from seetune.model.precision import Precision
from seetune.model.source import digest_ahead
from seetune.reporting.own_console import own_console
from seetune.reporting.page import write_report
from seetune.training.checkpoints import format1
from seetune.training.engines.sharding import Sharding
from seetune.training.memory.fitter import budget_of
from seetune.training.memory.planner import Planner
from seetune.training.memory.row_limits import RowLimits, single_rows
from seetune.training.planning import sizes_at
from seetune.training.stages import make_stage
from seetune.training.stages.feed import open_feed


def evaluate_run(
    run: OpenedRun, rows: int | None, with_base: bool, with_loss: bool, folder: Path, ranks: Ranks, watchdog: Reporter
) -> None:
    with system_failures_explained(), own_console() as console, closing(OutputFolder(folder, console)) as output:
        report = broadcast([watchdog, console] if ranks.rank == 0 else [watchdog])
        for note in run.notes:
            report(note)
        ranks.leader_only(lambda: _claim(output, run))
        run = pinned_run(run, ranks)
        config = run.config
        await_digests = digest_ahead(config.model)
        answer_metrics = with_custom(config.output.custom_metric, config.output.is_best_largest)
        models = {"tuned": (config.model, read_family(config.model, config, report))}
        if with_base and run.base:
            try:
                models["base"] = run.base, read_family(run.base, config, report)
            except ConfigError as error:
                raise ConfigError(f"{error}\nOr leave the base model out, with --no-base.") from None
        family = models["tuned"][1]
        report(Working("reading the data", slow=True))
        corpus = Corpus(config, family, report, language_trains=True)
        admit(corpus, list(corpus.problems()), config, report)
        ids, drawn = ranks.leader_only(lambda: _chosen_rows(run, corpus, rows, report))
        report(Working("checking the model's weights", slow=True))
        await_digests()
        source = checked_source(run, ranks, report)
        if "base" in models:
            try:
                check_base(run, ranks, report)
            except ConfigError as error:
                raise ConfigError(f"{error}\nOr leave the base model out, with --no-base.") from None
        if len(set(ranks.gather(corpus.digest(corpus.kept())))) > 1:
            raise DataError("The ranks have different rows to evaluate on. Use the same files on every node.")
        precision = precision_of(run, family, ranks.device, report)
        ids = _that_fit(ids, corpus, config, family, precision, ranks, report)
        shared = _shared_pictures(run, corpus, ids)
        shared.announce(report, EVALUATION_FILE)
        stage = make_stage(config.stage, config.optimizer).without_setup()
        sizes = sizes_at(corpus.lengths, corpus, family)
        metrics, answers, broken_rows = dict[str, dict[str, float]](), {}, list[str]()
        for name, (model, own_family) in models.items():
            report(Note(f"Evaluating the {name} model on {counted(len(ids), 'row')}."))
            with open_feed(stage, corpus, own_family, config.media, config.data, ranks, report, broken_rows) as feed:
                runner = load_runner(model, own_family, config, precision, ranks, report)
                packs = with_loss and packs_exactly(runner, own_family, precision.compute)
                pack_tokens = evaluation_pack_tokens(config, corpus.lengths[ids], None if packs else 1)
                evaluator = Evaluator(runner, feed, stage.batch_loss, config, answer_metrics, sizes, pack_tokens)
                metrics[name], answers[name] = evaluator.evaluate(ids, with_loss=with_loss, with_answers=True)
                del runner, evaluator
        report(Working("writing the results", slow=True))
        evaluated = Evaluated(config, source, _trained_rows(run), _changed_keys(run, source))
        ranks.leader_only(lambda: write_evaluation(output, evaluated, metrics, answers, corpus, drawn, shared))
        page = ranks.leader_only(lambda: write_report(folder))
        if run.folder:
            report(Note(f"The answers, worst first, are in {page}."))


def _claim(output: OutputFolder, run: OpenedRun) -> None:
    model = run.config.model
    own = Path((model.model_name_or_path, *model.adapter_name_or_path)[-1]).expanduser()
    if matching(output.path, WEIGHT_FILES) and output.path.resolve() != own.resolve():
        raise ConfigError(
            f"output_dir: {output.path} holds another model, whose evaluation this would seem to be. Choose another "
            "output_dir."
        )
    output.lock()
    output.require_free([EVALUATION_FILE])


def _chosen_rows(run: OpenedRun, corpus: Corpus, rows: int | None, report: Reporter) -> tuple[np.ndarray, bool]:
    """Their ids, and whether they are only some of all."""
    ids = _held_out_in_training(run, corpus, report) if run.uses_own_split else corpus.held_out()
    if not len(ids):
        raise DataError("No held-out row is left to evaluate on. Name some, such as eval_dataset=test.jsonl.")
    drawn = rows is not None and rows < len(ids)
    ids = np.sort(np.random.default_rng(run.config.schedule.seed).permutation(ids)[:rows])
    seen = _trained_rows(run).count_trained(corpus, ids)
    if seen is None and run.record:
        report(Note("It is not known whether the model was trained on these rows."))
    elif seen:
        report(Note(f"The model was trained on {seen:,} of these rows, so its scores are too good.", warning=True))
    return ids, drawn


def _that_fit(
    ids: np.ndarray,
    corpus: Corpus,
    config: RunConfig,
    family: Family,
    precision: Precision,
    ranks: Ranks,
    report: Reporter,
) -> np.ndarray:
    """Those that the model's context and the memory hold whole."""
    if lost := corpus.keep_whole(ids):  # only rows that the split of a changed file no longer holds out
        report(Note(describe(lost.values()), warning=True))
        ids = np.setdiff1d(ids, list(lost))
    if len(ids):
        machine = precision, Sharding("torch", 0, False), 1, spec_of(ranks.device)
        planner = Planner(
            config, family, inference_spec(config.model, config.prompt, family), *machine, single_rows(corpus, ids)
        )
        limits = RowLimits(corpus, config, budget_of(config.hardware, ranks), report)
        limits.apply(limits.for_evaluation(planner, ids, CHUNK_LOGITS), ids, ranks)
        ids = ids[np.isin(ids, corpus.kept())]
    if not len(ids):
        raise DataError("Every held-out row is too long to evaluate on. Name others, such as eval_dataset=test.jsonl.")
    return ids


def _shared_pictures(run: OpenedRun, corpus: Corpus, ids: np.ndarray) -> SharedPictures:
    trained = _trained_rows(run).pictures
    if not len(trained) and run.uses_own_split:  # an older run did not store them
        trained = corpus.pictures(np.setdiff1d(corpus.train, ids))[1]
    return shared_pictures(corpus, ids, trained)


def _held_out_in_training(run: OpenedRun, corpus: Corpus, report: Reporter) -> np.ndarray:
    """`val_size` would draw other rows from a file that has changed, so they are looked up by their content."""
    ids, content = corpus.held_out(), corpus.column("content")
    known = read_known_rows(run.folder) if run.folder else None
    if known is None:
        then = run.record.run.get("held_out_digest") if run.record else None
        if then and then != format1.data_digest(corpus, ids):
            changed = "The data or its settings have changed since training, so these rows may have been trained on."
            report(Note(changed, warning=True))
        return ids
    if np.array_equal(content[ids], known.held_out):
        return ids
    wanted, found = Counter(known.held_out.tolist()), []
    for sample_id in np.flatnonzero(np.isin(content, known.held_out) & (corpus.lengths > 0)).tolist():
        if wanted[int(content[sample_id])]:
            wanted[int(content[sample_id])] -= 1
            found.append(sample_id)
    text = f"The data has changed since training. {len(found):,} of the run's {len(known.held_out):,} held-out rows are"
    report(Note(f"{text} still in it.", warning=len(found) < len(known.held_out)))
    return np.array(found, dtype=np.int64)


def _trained_rows(run: OpenedRun) -> KnownRows:
    """If another tool has trained the model last, it may have been on anything."""
    folders = folders_of(run.config.model)
    known = trained_in(folders)
    return known if read_known_rows(folders[-1]) else replace(known, complete=False)


def _changed_keys(run: OpenedRun, source: ModelSource) -> list[str]:
    if run.record is None:
        return []
    stored, now = run.record.settings, answering_settings(run.config)
    now["quantization_bit"] = run.config.model.quantization_bit
    changed = [key for key, value in now.items() if stored.get(key, value) != value]
    if source.adapters and run.record.rests_on:
        changed += [difference.key for difference in run.record.rests_on.differences(source.with_first(-1))]
    return changed
