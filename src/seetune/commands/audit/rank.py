"""One rank's part of `audit`: the tuned model answers every labelled row, as in `eval`."""

from functools import partial
from pathlib import Path

import numpy as np

from seetune.commands.audit.conflicts import conflicting
from seetune.commands.audit.record import write_audit
from seetune.commands.audit.suspects import cautions, suspect_of
from seetune.commands.evaluate.preparing import NO_ANSWERS, Prepared, claimed, prepare
from seetune.commands.evaluate.rows import good_rows, trained_rows
from seetune.config.runs import OpenedRun
from seetune.core.errors import ConfigError, DataError
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import AUDIT_FILE
from seetune.core.findings import counted
from seetune.core.output import OutputFolder
from seetune.core.results import Answer
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.inference.evaluation import Evaluator


def audit_run(run: OpenedRun, folder: Path, ranks: Ranks, watchdog: Reporter) -> None:
    with claimed(folder, AUDIT_FILE, run, ranks, watchdog) as (output, report):
        if not run.config.stage.has_answers:
            raise ConfigError(NO_ANSWERS)
        prepared = prepare(
            run, partial(_all_rows, report=report), with_base=False, with_loss=True, ranks=ranks, report=report
        )
        answers: dict[int, Answer] = {}

        def answer(_: str, evaluator: Evaluator) -> None:
            report(Note(f"Auditing {counted(len(prepared.ids), 'row')}."))
            answers.update(evaluator.evaluate_once(prepared.ids, with_loss=True).answers)

        prepared.with_each_model(answer, with_control=False)
        report(Working("ranking the rows", slow=True))
        ranks.leader_only(lambda: _rank_and_store(prepared, answers, output))


def _all_rows(_: OpenedRun, corpus: Corpus, report: Reporter) -> tuple[np.ndarray, bool]:
    if not len(ids := good_rows(corpus, corpus.kept(), report)):
        raise DataError("No labelled row is left to audit. Name some, such as dataset=rows.jsonl.")
    return ids, False


def _rank_and_store(prepared: Prepared, answers: dict[int, Answer], output: OutputFolder) -> None:
    trained = trained_rows(prepared.run).each_trained(prepared.corpus, np.array(list(answers), dtype=np.int64))
    conflicts = conflicting(answers, prepared.corpus)
    contradicted = {example_id for ids in conflicts for example_id in ids}
    suspects = {
        example_id: suspect_of(answer, trained_on, has_conflict=example_id in contradicted)
        for (example_id, answer), trained_on in zip(answers.items(), trained, strict=True)
    }
    cut_off = sum(not answer.scores["stop_rate"] for answer in answers.values())
    warnings = list(cautions(list(suspects.values()), cut_off))
    contents = dict(zip(suspects, prepared.corpus.column("content")[list(suspects)].tolist(), strict=True))
    write_audit(output, suspects, contents, conflicts, warnings, prepared.source.fingerprint())
