"""Which rows `eval` scores, and what is known of their part in training."""

from collections import Counter
from dataclasses import replace

import numpy as np

from seetune.config.runs import OpenedRun
from seetune.core.device import spec_of
from seetune.core.errors import DataError
from seetune.core.events import Note, Reporter
from seetune.core.findings import counted, describe
from seetune.data.corpus import Corpus
from seetune.data.duplicates import SharedPictures, shared_pictures
from seetune.data.known_rows import KnownRows, read_known_rows, trained_in
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.model.head import CHUNK_LOGITS
from seetune.model.loading import inference_spec
from seetune.model.pinning import folders_of
from seetune.model.precision import Precision
from seetune.training.checkpoints import format1
from seetune.training.engines.sharding import Sharding
from seetune.training.memory.fitter import RowLimits, budget_of, single_rows
from seetune.training.memory.planner import Planner


def chosen_rows(run: OpenedRun, corpus: Corpus, rows: int | None, report: Reporter) -> tuple[np.ndarray, bool]:
    """Returns their ids, and whether they are only some of all."""
    ids = _held_out_in_training(run, corpus, report) if run.uses_own_split else corpus.held_out()
    ids = good_rows(corpus, ids, report)
    if not len(ids):
        raise DataError("No held-out row is left to evaluate on. Name some, such as eval_dataset=test.jsonl.")
    pieces = corpus.column("piece")[ids]  # a split text is drawn whole
    firsts = ids[pieces == 0]
    drawn = rows is not None and rows < len(firsts)
    firsts = np.random.default_rng(run.config.schedule.seed).permutation(firsts)[:rows]
    ids = np.sort(np.concatenate([firsts, ids[(pieces > 0) & np.isin(ids - pieces, firsts)]]))
    seen = trained_rows(run).count_trained(corpus, corpus.first_pieces(ids))
    if seen is None and run.record:
        report(Note("It is not known whether the model was trained on these rows."))
    elif seen:
        report(Note(f"The model was trained on {seen:,} of these rows, so its scores are too good.", warning=True))
    return ids, drawn


def good_rows(corpus: Corpus, ids: np.ndarray, report: Reporter) -> np.ndarray:
    """Returns the rows without those whose answer is marked as bad, which is nothing to score a model against."""
    good = corpus.without_bad(ids)
    if len(good) < len(ids):
        report(Note(f"Leaving out {counted(len(ids) - len(good), 'row')} whose answer is marked as bad."))
    return good


def rows_that_fit(
    ids: np.ndarray, corpus: Corpus, family: Family, precision: Precision, ranks: Ranks, report: Reporter
) -> np.ndarray:
    """Returns the rows that the model's context and the memory hold whole."""
    if lost := corpus.keep_whole(ids):  # only rows that the corpus takes for training rows
        report(Note(describe(lost.values()), warning=True))
        ids = np.setdiff1d(ids, list(lost))
    if len(ids):
        machine = precision, Sharding("torch", 0, False), 1, spec_of(ranks.device)
        config = corpus.config
        model_spec = inference_spec(config.model, config.prompt, family)
        planner = Planner(config, family, model_spec, *machine, single_rows(corpus, ids))
        limits = RowLimits(corpus, config, budget_of(config.hardware, ranks), report)
        limits.apply(limits.for_evaluation(planner, ids, CHUNK_LOGITS), ids, ranks)
        ids = ids[np.isin(ids, corpus.kept())]
    if not len(ids):
        raise DataError("Every row is too long to evaluate on. Name others, such as eval_dataset=test.jsonl.")
    return ids


def pictures_seen_in_training(run: OpenedRun, corpus: Corpus, ids: np.ndarray) -> SharedPictures:
    trained = trained_rows(run).pictures
    if not len(trained) and run.uses_own_split:  # an older run did not store them
        trained = corpus.pictures(np.setdiff1d(corpus.train, ids))[1]
    return shared_pictures(corpus, ids, trained)


def _held_out_in_training(run: OpenedRun, corpus: Corpus, report: Reporter) -> np.ndarray:
    """Finds the run's held-out rows by their content, since `val_size` would draw others from a changed file."""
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
    wanted = Counter(known.held_out.tolist())
    found = []
    for example_id in np.flatnonzero(np.isin(content, known.held_out) & (corpus.lengths > 0)).tolist():
        if wanted[int(content[example_id])]:
            wanted[int(content[example_id])] -= 1
            found.append(example_id)
    text = f"The data has changed since training. {len(found):,} of the run's {len(known.held_out):,} held-out rows are"
    report(Note(f"{text} still in it.", warning=len(found) < len(known.held_out)))
    return np.array(found, dtype=np.int64)


def trained_rows(run: OpenedRun) -> KnownRows:
    """Returns the rows that the model was trained on. If another tool trained it last, they are not all known."""
    folders = folders_of(run.config.model)
    known = trained_in(folders)
    return known if read_known_rows(folders[-1]) else replace(known, complete=False)
