"""Decodes every medium once. A header can be sound while the rest of its file is not."""

from collections.abc import Iterator
from functools import lru_cache

from seetune.config.schema import RunConfig
from seetune.core.errors import BadRow
from seetune.core.events import Reporter, Working
from seetune.core.findings import Problem
from seetune.core.memory import host_memory_explained
from seetune.core.sample import Media
from seetune.data.collation import decode
from seetune.data.corpus import Corpus
from seetune.data.loader import decoder_pool

ROWS_AT_ONCE = 256
REMEMBERED_MEDIA = 200_000


def undecodable(corpus: Corpus, config: RunConfig, report: Reporter) -> Iterator[tuple[int, Problem]]:
    """Sample ids, each with its problem."""

    @lru_cache(maxsize=REMEMBERED_MEDIA)
    def fault_of(media: Media) -> tuple[str, str] | None:
        try:
            decode(media, config.media.media_timeout)
        except BadRow as bad:
            return bad.kind, bad.message
        return None

    def problem_of(sample_id: int) -> Problem | None:
        sample = corpus.sample(sample_id)
        with host_memory_explained("decoding its media", [sample.origin]):
            fault = next(filter(None, map(fault_of, sample.all_media)), None)
        return Problem(sample.origin.file, sample.origin.row, "error", *fault) if fault else None

    kept = corpus.kept()
    with_media = kept[corpus.patches[kept] > 0].tolist()
    with decoder_pool(config) as pool:
        for start in range(0, len(with_media), ROWS_AT_ONCE):
            report(Working("decoding media", done=start, total=len(with_media)))
            ids = with_media[start : start + ROWS_AT_ONCE]
            yield from ((i, problem) for i, problem in zip(ids, pool.map(problem_of, ids), strict=True) if problem)
