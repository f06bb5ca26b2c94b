"""The reference model's log-probability of each sequence. They are computed once, and kept with the run."""

import gc
import io
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from seetune.core.digests import digest_of
from seetune.core.errors import NonFiniteError
from seetune.core.events import Note, Working, name_rows
from seetune.core.files import FORMAT_VERSION, REFERENCE_FILE
from seetune.core.findings import counted
from seetune.core.source import ModelSource
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.loader import Alteration, Loader
from seetune.data.batching.step_loader import StepLoader
from seetune.data.corpus import Corpus
from seetune.inference.evaluation import in_rounds
from seetune.inference.runner import Runner
from seetune.training.checkpoints import format1
from seetune.training.stages.base import Setup
from seetune.training.start import reference_model

PHASE = "running the reference model"


@dataclass(frozen=True)
class Sequences:
    """The sequences that are scored for each row. The arrays are by example id."""

    per_row: int
    sizes: Sizes
    digests: np.ndarray
    alter: Alteration | None = None
    """Adds those that the index does not hold."""

    def scores(
        self, runner: Runner, feed: StepLoader, ids: np.ndarray, pack_tokens: int, policy: CachePolicy, phase: str
    ) -> Iterator[dict[int, list[float]]]:
        """Runs the model on those rows. After each round, every rank gets their log-probabilities by example id."""
        # A batch names its rows by their origin, and a data set that is named twice has each origin twice.
        sets = feed.corpus.set_numbers(ids)
        for of_set in (ids[sets == number] for number in np.unique(sets)):
            id_of = {feed.corpus.origin(one): one for one in of_set.tolist()}
            for step in in_rounds(feed, of_set, self.sizes, pack_tokens, policy, self.alter):
                own: dict[int, list[float]] = {}
                for prediction, batch in runner.score(step.batches, phase, policy.step):
                    by_row = batch.per_sequence(prediction.log_probs).view(-1, self.per_row)
                    own.update(zip((id_of[origin] for origin in batch.rows), by_row.tolist(), strict=True))
                yield {one: row for rank in runner.ranks.gather(own) for one, row in rank.items()}


def reference_scores(run: Setup, row_name: str, sequences: Sequences | None = None) -> np.ndarray:
    """Returns the scores by example id and sequence, from an earlier start of the same run if it has left them.

    They are NaN for a row that the run does not use, or whose media fail to decode.
    """
    start, feed, keys = run.start, run.feed, _keys(run)
    folders = [run.output.path] if run.run_id else []
    if run.run_id and start.checkpoint:
        folders.append(start.checkpoint.folder.parent)
    sequences = sequences or Sequences(start.config.stage.sequences_per_row, run.sizes, feed.corpus.column("digest"))
    scores = feed.ranks.leader_only(lambda: _read(folders, feed.corpus, keys, sequences))
    missing = run.ids[np.isnan(scores[run.ids, 0])]
    if not len(missing):
        feed.report(Note(f"The reference log-probabilities of {counted(len(run.ids), row_name)} are ready."))
    elif run.sources.reference:
        scores[missing] = _score_with_other_model(run, run.sources.reference, sequences, missing)
        gc.collect()  # that model has reference cycles, and the one that trains needs its memory
    else:
        runner, pack_tokens = run.load_policy()
        scores[missing] = _score(sequences, runner, feed, missing, pack_tokens)

    def write() -> None:
        file, digests = io.BytesIO(), sequences.digests
        np.savez(file, format_version=FORMAT_VERSION, key=keys[FORMAT_VERSION], log_probs=scores, digests=digests)
        run.output.write(REFERENCE_FILE, file.getvalue())

    if run.run_id:
        feed.ranks.leader_only(write)
    return scores


def _keys(run: Setup) -> dict[int, str]:
    """Returns what stands for the run and the reference model in the stored file, by its format."""
    asked, source = run.start.asked, run.sources.reference or run.sources.start
    return {
        1: format1.reference_key(run.run_id, reference_model(asked, asked.model) or asked.model),
        2: digest_of([run.run_id, source.fingerprint(), str(run.precision)]),
    }


def _score_with_other_model(run: Setup, source: ModelSource, sequences: Sequences, ids: np.ndarray) -> np.ndarray:
    config, feed = run.start.config, run.feed
    if not config.reference.changed("ref_model", "ref_model_adapters"):
        feed.report(Note("As in LLaMA-Factory, the reference lacks the adapter that trains. See ref_model_adapters."))
    runner = run.load(source, "ref_model")
    # Its family may prepare pixels in another way, and it must not use the features of the model that trains.
    loader = Loader(feed.corpus.example, runner.family, config.media, config.data, feed.ranks.device, feed.report)
    with closing(loader):
        return _score(sequences, runner, replace(feed, loader=loader), ids, int(sequences.sizes.tokens[ids].max()))


def _score(sequences: Sequences, runner: Runner, feed: StepLoader, ids: np.ndarray, pack_tokens: int) -> np.ndarray:
    """Runs the model on those rows. Every rank gets all scores."""
    trains = set(feed.corpus.train.tolist())
    policy = CachePolicy(0, "training", trains.__contains__)
    scores: dict[int, list[float]] = {}
    for found in sequences.scores(runner, feed, ids, pack_tokens, policy, PHASE):
        if broken := [feed.corpus.origin(one) for one, row in found.items() if not np.isfinite(row).all()]:
            raise NonFiniteError(
                f"The reference model's log-probabilities are not finite for {name_rows(broken)}. Look at those "
                "rows with `seetune show`. If the run is in float16, try bf16: true, or bf16: false for float32."
            )
        scores |= found
        runner.report(Working(PHASE, done=len(scores), total=len(ids)))
    unscored = [np.nan] * sequences.per_row
    return np.array([scores.get(one, unscored) for one in ids.tolist()], dtype=np.float32)


def _read(folders: Iterable[Path], corpus: Corpus, keys: dict[int, str], sequences: Sequences) -> np.ndarray:
    """Returns the first stored scores with the right key. They are NaN for a row that is not the scored one."""
    digests = sequences.digests
    scores = np.full((len(digests), sequences.per_row), np.nan, dtype=np.float32)
    for folder in folders:
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(folder / REFERENCE_FILE) as file:
            if str(file["key"]) == keys[int(file["format_version"])]:
                if int(file["format_version"]) == 1:
                    digests = digests.copy()
                    digests[corpus.kept()] = format1.row_digests(corpus, corpus.kept())
                stored = file["digests"][: len(digests)]
                same = np.flatnonzero(stored == digests[: len(stored)])
                scores[same] = file["log_probs"][same]
                break
    return scores
