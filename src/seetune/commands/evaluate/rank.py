"""One rank's part of `eval`: the tuned model and the base model on the same rows."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from seetune.commands.evaluate.models import Models
from seetune.commands.evaluate.rows import chosen_rows, pictures_seen_in_training, rows_that_fit, trained_rows
from seetune.config.runs import OpenedRun
from seetune.core.device import heap_kept
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError, DataError, system_failures_explained
from seetune.core.events import Note, Reporter, Working, broadcast
from seetune.core.files import EVALUATION_FILE, WEIGHT_FILES, matching
from seetune.core.findings import counted
from seetune.core.output import OutputFolder
from seetune.core.results import Answer
from seetune.core.source import ModelSource
from seetune.data.bad_rows import admit
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.inference.answering_check import for_answers
from seetune.inference.evaluation import Evaluator, evaluation_pack_tokens
from seetune.inference.loading import precision_of, read_family
from seetune.inference.records import Evaluated, answering_settings, write_evaluation
from seetune.inference.runner import Runner
from seetune.inference.scoring import Scored, Scoring
from seetune.inference.self_check import checked_family, checked_for_video
from seetune.inference.tasks import trained_task
from seetune.metrics.custom import own_metrics
from seetune.model.pinning import check_base, checked_source, pinned_run
from seetune.model.source import digest_ahead
from seetune.reporting.console import own_console
from seetune.reporting.page import write_report
from seetune.training.planning import sizes_of
from seetune.training.stages import make_stage
from seetune.training.stages.base import open_feed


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
        scoring = Scoring(
            trained_task(run.record), own_metrics(config.output.custom_metric, config.output.is_best_largest)
        )
        models = {"tuned": (config.model, read_family(config.model, config, report))}
        if with_base and run.base:
            with _base_is_optional():
                models["base"] = run.base, read_family(run.base, config, report)
        for name, (model, own) in models.items():
            quietly = name != "tuned"
            models[name] = (
                model,
                checked_family(own, ranks, report, quietly) if with_loss else for_answers(own, ranks, report),
            )
        family = models["tuned"][1]
        report(Working("reading the data", slow=True))
        corpus = Corpus(config, family, report, language_trains=True)
        admit(corpus, report)
        ids, drawn = ranks.leader_only(lambda: chosen_rows(run, corpus, rows, report))
        report(Working("checking the model's weights", slow=True))
        await_digests()
        source = checked_source(run, ranks, report)
        if "base" in models:
            with _base_is_optional():
                check_base(run, ranks, report)
        if len(set(ranks.gather(corpus.digest(corpus.kept())))) > 1:
            raise DataError("The ranks have different rows to evaluate on. Use the same files on every node.")
        precision = precision_of(run, family, ranks.device, report)
        ids = rows_that_fit(ids, corpus, family, precision, ranks, report)
        shared = pictures_seen_in_training(run, corpus, ids)
        shared.announce(report, EVALUATION_FILE)
        stage = make_stage(config.stage, config.optimizer).without_setup()
        sizes = sizes_of(corpus, family, trained=None)
        scored = {name: Scored({}) for name in models}  # the results are stored in this order
        shuffled: dict[int, Answer] = {}
        broken_rows: list[str] = []
        for name, (model, own) in models.items():
            if with_loss or own.decoder.packs:
                models[name] = model, checked_for_video(own, corpus.has_video(), ranks, report)

        def evaluate(name: str, runner: Runner, is_followed: bool) -> None:
            report(Note(f"Evaluating the {name} model on {counted(len(ids), 'row')}."))
            pack_tokens = evaluation_pack_tokens(
                config, corpus.lengths[ids], None if runner.family.decoder.packs else 1
            )
            with open_feed(stage, corpus, runner.family, ranks, report, broken_rows, runner.cache) as feed:
                evaluator = Evaluator(
                    runner, feed, stage.batch_loss, config, scoring, sizes, pack_tokens, is_followed, name == "tuned"
                )
                with heap_kept(ranks.device):
                    scored[name] = evaluator.evaluate_once(ids, with_loss)
                    if evaluator.has_control:
                        shuffled.update(evaluator.shuffled(scored[name]))

        Models(models, config, precision, ranks, report, run.record.settings if run.record else {}).run_each(evaluate)
        report(Working("writing the results", slow=True))
        conditions = digest_of([_scoring_settings(run), str(precision), corpus.digest(ids)])
        evaluated = Evaluated(config, source, trained_rows(run), _changed_keys(run, source), conditions)
        judgement = ranks.leader_only(lambda: scoring.judged(scored, shuffled))
        ranks.leader_only(lambda: write_evaluation(output, evaluated, scored, judgement, corpus, drawn, shared))
        page = ranks.leader_only(lambda: write_report(folder))
        if run.folder:
            report(Note(f"The answers, worst first, are in {page}."))


@contextmanager
def _base_is_optional() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{error}\nOr leave the base model out, with --no-base.") from None


def _claim(output: OutputFolder, run: OpenedRun) -> None:
    """Locks the folder, which must not hold another model."""
    model = run.config.model
    own = Path((model.model_name_or_path, *model.adapter_name_or_path)[-1]).expanduser()
    if matching(output.path, WEIGHT_FILES) and output.path.resolve() != own.resolve():
        raise ConfigError(
            f"output_dir: {output.path} holds another model, whose evaluation this would seem to be. Choose another "
            "output_dir."
        )
    output.lock()
    output.require_free([EVALUATION_FILE])


def _scoring_settings(run: OpenedRun) -> list[object]:
    """Returns the settings that a score of either model depends on, less `max_new_tokens`."""
    config, flat = run.config, run.config.flat()
    own = {key: flat[key] for key in ("seed", "loss_average", "task", "stage", *config.stage.evaluation_keys())}
    sections = [one.model_dump(mode="json") for one in (config.prompt, config.rows, run.base) if one]
    return [answering_settings(config), own, sections]


def _changed_keys(run: OpenedRun, source: ModelSource) -> list[str]:
    """Returns the keys in which the evaluated model is not the one that its run saved."""
    if run.record is None:
        return []
    stored, now = run.record.settings, answering_settings(run.config)
    now["quantization_bit"] = run.config.model.quantization_bit
    changed = [key for key, value in now.items() if stored.get(key, value) != value]
    if source.adapters and run.record.rests_on:
        changed += [difference.key for difference in run.record.rests_on.differences(source.with_first(-1))]
    return changed
