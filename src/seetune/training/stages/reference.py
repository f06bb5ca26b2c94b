"""The reference model's log-probabilities of each pair. They are computed once, and kept with the run."""

import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from seetune.core.conversation import Origin
from seetune.core.errors import NonFiniteError
from seetune.core.events import Working, name_rows
from seetune.core.files import FORMAT_VERSION, REFERENCE_FILE
from seetune.core.output import OutputFolder
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes
from seetune.data.batching.step_loader import StepLoader
from seetune.data.corpus import Corpus
from seetune.inference.evaluation import in_rounds
from seetune.inference.runner import Runner
from seetune.training.checkpoints import format1


def score_rows(
    runner: Runner, feed: StepLoader, ids: np.ndarray, sizes: Sizes, pack_tokens: int, use: CachePolicy
) -> np.ndarray:
    """[rows, 2], on every rank. A row whose media fail to decode gets NaN."""
    scores: dict[Origin, list[float]] = {}
    for share in in_rounds(feed, ids, sizes, pack_tokens, use):
        own: dict[Origin, list[float]] = {}
        for prediction, batch in runner.score(share.batches, "running the reference model", use.step):
            own |= dict(zip(batch.rows, batch.per_sequence(prediction.log_probs).view(-1, 2).tolist(), strict=True))
        found = {origin: pair for rank in runner.ranks.gather(own) for origin, pair in rank.items()}
        if broken := [origin for origin, pair in found.items() if not np.isfinite(pair).all()]:
            raise NonFiniteError(
                f"The reference model's log-probabilities are not finite for {name_rows(broken)}. Look at those "
                "rows with `seetune show`. If the run is in float16, try bf16: true, or bf16: false for float32."
            )
        scores |= found
        runner.report(Working("running the reference model", done=len(scores), total=len(ids)))
    return np.array([scores.get(feed.corpus.origin(i), (np.nan, np.nan)) for i in ids.tolist()], dtype=np.float32)


def read_scores(folders: Iterable[Path], corpus: Corpus, keys: dict[int, str]) -> np.ndarray:
    """By example id, and NaN for a row that is not the one which was scored.

    A key stands for the run and the model. There is one for each format.
    """
    digests = corpus.column("digest")
    scores = np.full((len(digests), 2), np.nan, dtype=np.float32)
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


def write_scores(output: OutputFolder, scores: np.ndarray, corpus: Corpus, key: str) -> None:
    file = io.BytesIO()
    np.savez(file, format_version=FORMAT_VERSION, key=key, log_probs=scores, digests=corpus.column("digest"))
    output.write(REFERENCE_FILE, file.getvalue())
