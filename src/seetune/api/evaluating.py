"""One rank's part of `eval`: the tuned model, and then the base model, on the same rows."""

from contextlib import closing
from pathlib import Path

import numpy as np

from seetune.api.planning import sizes_at
from seetune.api.preparation import own_console
from seetune.api.running import family_of, hold, precision_of
from seetune.api.scoring import answerer_of, write_evaluation
from seetune.core.errors import ConfigError, DataError
from seetune.core.events import Note, Reporter, Working, broadcast
from seetune.core.files import check_writable
from seetune.core.findings import counted
from seetune.core.protocols import Ranks
from seetune.data.corpus import Corpus
from seetune.data.loader import Loader
from seetune.data.verdict import admit
from seetune.dialects.runs import OpenedRun
from seetune.inference.metrics import custom_metrics, summary
from seetune.objectives.preference import Likelihood
from seetune.objectives.sft import Supervised
from seetune.reporting.page import write_report
from seetune.training.equality import packs_exactly
from seetune.training.evaluation import Evaluation
from seetune.training.feed import Feed
from seetune.training.passes import ForwardPasses


def evaluate_run(
    run: OpenedRun, rows: int | None, with_base: bool, with_loss: bool, output: Path, ranks: Ranks, watchdog: Reporter
) -> None:
    with own_console() as console:
        report = broadcast([watchdog, console] if ranks.rank == 0 else [watchdog])
        for note in run.notes:
            report(note)
        config = run.tuned
        ranks.leader_only(lambda: check_writable(output))
        custom = custom_metrics(config.output.custom_metric)
        models = {"tuned": (config, family_of(config, report))}
        if with_base and run.base:
            try:
                models["base"] = run.base, family_of(run.base, report)
            except ConfigError as error:
                raise ConfigError(f"{error}\nOr leave the base model out, with --no-base.") from None
        family = models["tuned"][1]
        report(Working("reading the data", slow=True))
        corpus = Corpus(config, family, report, language_trains=True)
        admit(corpus, list(corpus.problems()), config, report)
        ids = _chosen_rows(run, corpus, rows, report)
        if len(set(ranks.gather(corpus.digest(ids)))) > 1:
            raise DataError("The ranks have different rows to evaluate on. Use the same files on every node.")
        precision = precision_of(run, family, ranks.device, report)
        objective = Likelihood("sample") if config.preference.pairs else Supervised(config.optimizer.loss_average)
        sizes = sizes_at(corpus.lengths, corpus, family)
        pack_tokens = config.hardware.per_device_eval_batch_size * int(corpus.lengths[ids].max())
        metrics, answers, broken_rows = dict[str, dict[str, float]](), {}, list[str]()
        for name, (own_config, own_family) in models.items():
            report(Note(f"Evaluating the {name} model on {counted(len(ids), 'row')}."))
            with closing(Loader(corpus, own_family, config, ranks.device, report)) as loader:
                feed = Feed(corpus, loader, objective, ranks, config.data, report, broken_rows)
                passes = ForwardPasses(hold(own_config, own_family, precision, ranks, report), objective, ranks, report)
                if with_loss:
                    packs = packs_exactly(passes, own_family, precision.compute)
                    metrics[name] = Evaluation(passes, feed, sizes, pack_tokens if packs else 1).of(ids, 0)
                answers[name] = answerer_of(passes.engine, own_family, feed, config, custom)(ids)
                metrics[name] = metrics.get(name, {}) | summary(list(answers[name].values()))
                del passes
        report(Working("writing the results", slow=True))
        ranks.leader_only(lambda: write_evaluation(output, metrics, answers, feed, config.media.media_timeout))
        page = ranks.leader_only(lambda: write_report(output))
        if run.folder:
            report(Note(f"The answers, worst first, are in {page}."))


def _chosen_rows(run: OpenedRun, corpus: Corpus, rows: int | None, report: Reporter) -> np.ndarray:
    ids = corpus.held_out()
    if run.tuned.data.val_size and run.record.get("held_out_digest", corpus.digest(ids)) != corpus.digest(ids):
        changed = "The data or its settings have changed since training, so these rows may have been trained on."
        report(Note(changed, warning=True))
    if not len(ids):
        raise DataError("No held-out row is left to evaluate on. Name some, such as eval_dataset=test.jsonl.")
    return np.sort(np.random.default_rng(run.tuned.schedule.seed).permutation(ids)[:rows])
