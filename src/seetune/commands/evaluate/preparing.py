"""What `eval` and `audit` do on each rank before a model answers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seetune.commands.evaluate.models import Models
from seetune.commands.evaluate.rows import rows_that_fit
from seetune.config.runs import OpenedRun
from seetune.core.device import heap_kept
from seetune.core.errors import ConfigError, DataError, system_failures_explained
from seetune.core.events import Reporter, Working, broadcast
from seetune.core.files import OF_A_MODEL, matching
from seetune.core.output import OutputFolder
from seetune.core.source import ModelSource
from seetune.data.bad_rows import admit
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.inference.answering_check import for_answers
from seetune.inference.evaluation import Evaluator, evaluation_pack_tokens
from seetune.inference.loading import precision_of, read_family
from seetune.inference.runner import Runner
from seetune.inference.scoring import Scoring
from seetune.inference.self_check import checked_family, checked_for_video
from seetune.inference.tasks import trained_task
from seetune.metrics.custom import own_metrics
from seetune.model.pinning import check_base, checked_source, pinned_run
from seetune.model.source import digest_ahead
from seetune.reporting.console import own_console
from seetune.training.planning import sizes_of
from seetune.training.stages import make_stage
from seetune.training.stages.base import open_feed

NO_ANSWERS = "This stage's rows are texts that ask nothing. To read them as questions, add stage=sft."
RowChoice = Callable[[OpenedRun, Corpus], tuple[np.ndarray, bool]]
"""Returns the ids of the rows to answer, and whether they are only some of all."""


@dataclass(frozen=True)
class Prepared:
    """The checked models, which are not loaded yet, and the rows that they are to answer."""

    run: OpenedRun
    """With its models pinned."""
    source: ModelSource
    models: Models
    scoring: Scoring
    corpus: Corpus
    ids: np.ndarray
    drawn: bool

    def with_each_model(self, work: Callable[[str, Evaluator], None], with_control: bool) -> None:
        """Loads one model after the other, and gives `work` its name and its evaluator."""
        config, corpus, ranks, report = self.run.config, self.corpus, self.models.ranks, self.models.report
        stage = make_stage(config.stage, config.optimizer).without_setup()
        sizes = sizes_of(corpus, self.models.named["tuned"][1], trained=None)
        broken_rows: list[str] = []

        def with_runner(name: str, runner: Runner, is_followed: bool) -> None:
            limit, has_control = None if runner.family.decoder.packs else 1, with_control and name == "tuned"
            pack_tokens = evaluation_pack_tokens(config, corpus.lengths[self.ids], limit)
            with open_feed(stage, corpus, runner.family, ranks, report, broken_rows, runner.cache) as feed:
                evaluator = Evaluator(
                    runner, feed, stage.batch_loss, config, self.scoring, sizes, pack_tokens, is_followed, has_control
                )
                with heap_kept(ranks.device):
                    work(name, replace(evaluator, derived=stage.derived))

        self.models.run_each(with_runner)


@contextmanager
def claimed(
    folder: Path, name: str, run: OpenedRun, ranks: Ranks, watchdog: Reporter
) -> Iterator[tuple[OutputFolder, Reporter]]:
    """Yields the folder, locked for writing the file `name`, and the reporter of this rank."""
    with system_failures_explained(), own_console() as console, closing(OutputFolder(folder, console)) as output:
        report = broadcast([watchdog, console] if ranks.rank == 0 else [watchdog])
        for note in run.notes:
            report(note)
        ranks.leader_only(lambda: _claim(output, name, run))
        yield output, report


def prepare(
    run: OpenedRun, choose: RowChoice, with_base: bool, with_loss: bool, ranks: Ranks, report: Reporter
) -> Prepared:
    run = pinned_run(run, ranks)
    config = run.config
    await_digests = digest_ahead(config.model)
    scoring = Scoring(trained_task(run.record), own_metrics(config.output.custom_metric, config.output.is_best_largest))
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
    corpus = Corpus(config, family, report, language_trains=True, trained=scoring.trained)
    admit(corpus, report)
    ids, drawn = ranks.leader_only(lambda: choose(run, corpus))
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
    for name, (model, own) in models.items():
        if with_loss or own.decoder.packs:
            models[name] = model, checked_for_video(own, corpus.has_video(), ranks, report)
    loadable = Models(models, config, precision, ranks, report, run.record.settings if run.record else {})
    return Prepared(run, source, loadable, scoring, corpus, ids, drawn)


@contextmanager
def _base_is_optional() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{error}\nOr leave the base model out, with --no-base.") from None


def with_rewards(prepared: Prepared, until_the_end: ExitStack) -> Prepared:
    """Loads the functions with which the run's stage scores answers, if it has any."""
    config, family = prepared.run.config, prepared.models.named["tuned"][1]
    stage = make_stage(config.stage, config.optimizer)
    try:
        rewarder = stage.rewarder(prepared.corpus, family, prepared.models.report, until_the_end)
    except ConfigError as error:
        raise ConfigError(
            f"{error}\nTo evaluate, name the rewards where they are now, as in reward_funcs=rewards.py:my_reward, or "
            "go without them with reward_funcs=null."
        ) from None
    return replace(prepared, scoring=replace(prepared.scoring, rewarder=rewarder))


def _claim(output: OutputFolder, name: str, run: OpenedRun) -> None:
    """Locks the folder, which must not hold another model."""
    model = run.config.model
    own = Path((model.model_name_or_path, *model.adapter_name_or_path)[-1]).expanduser()
    if matching(output.path, OF_A_MODEL) and output.path.resolve() != own.resolve():
        raise ConfigError(
            f"output_dir: {output.path} holds another model, whose results these would seem to be. Choose another "
            "output_dir."
        )
    output.lock()
    output.require_free([name])
