"""Decodes every medium once. A header can be sound while the rest of its file is not."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from PIL.Image import Image

from seetune.core.errors import BadRow
from seetune.core.events import Reporter, Working
from seetune.core.example import Media
from seetune.core.findings import Problem, Severity
from seetune.core.memory import host_memory_explained
from seetune.data.batching.collation import decode
from seetune.data.batching.loader import decoder_pool
from seetune.data.corpus import Corpus
from seetune.data.media.images import why_flat
from seetune.data.media.pixel_range import FLAT

ROWS_AT_ONCE = 256
REMEMBERED_MEDIA = 200_000


def decoding_problems(corpus: Corpus, report: Reporter) -> Iterator[tuple[int, Problem]]:
    """Yields the ids of the rows with faulty media, each with its first error, or else with a warning."""

    @lru_cache(maxsize=REMEMBERED_MEDIA)
    def fault_of(media: Media) -> tuple[Severity, str, str] | None:
        try:
            flattened = _flattened(media, decode(media, corpus.config.media.media_timeout)[0])
        except BadRow as bad:
            return "error", bad.kind, bad.message
        return ("warning", "flat_picture", flattened) if flattened else None

    def problem_of(example_id: int) -> Problem | None:
        example = corpus.example(example_id)
        with host_memory_explained("decoding its media", [example.origin]):
            faults = list(filter(None, map(fault_of, example.media)))
        fault = min(faults, key=lambda one: one[0] != "error", default=None)
        return Problem(example.origin.file, example.origin.row, *fault) if fault else None

    kept = corpus.kept()
    with_media = kept[corpus.patches[kept] > 0].tolist()
    with decoder_pool(corpus.config.data) as pool:
        for start in range(0, len(with_media), ROWS_AT_ONCE):
            report(Working("decoding media", done=start, total=len(with_media)))
            ids = with_media[start : start + ROWS_AT_ONCE]
            yield from ((i, problem) for i, problem in zip(ids, pool.map(problem_of, ids), strict=True) if problem)


def _flattened(media: Media, picture: Image) -> str:
    """Returns a warning if conversion has wiped the picture out. Indexing has checked those of more than 8 bits."""
    source = media.source
    if source.kind == "video" or source.rendered or np.ptp(picture.getextrema(), axis=1).max() >= FLAT * 255:
        return ""
    reason = why_flat(source.files[0], source.pages[0] if source.pages else 0)
    return f"{(source.urls or source.files)[0]} is fed nearly flat: {reason}" if reason else ""
