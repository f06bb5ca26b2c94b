"""Rows that are the same to the model: duplicates, and rows that evaluation shares with training."""

from collections.abc import Iterator

import numpy as np

from seetune.core.findings import Problem
from seetune.data.corpus import Corpus


def twins(corpus: Corpus, shared_only: bool = False) -> Iterator[Problem]:
    digests, kept = corpus.column("digest"), corpus.kept()
    trains = np.zeros(len(digests), dtype=bool)
    trains[corpus.train] = True
    values, counts = np.unique(digests[kept], return_counts=True)
    suspect = np.intersect1d(digests[corpus.train], digests[kept[~trains[kept]]]) if shared_only else values[counts > 1]
    candidates = kept[np.isin(digests[kept], suspect)]
    first = None
    # By digest, and in each group the training rows first.
    for sample_id in candidates[np.lexsort((~trains[candidates], digests[candidates]))].tolist():
        if first is None or digests[sample_id] != digests[first]:
            first = sample_id
        origin = corpus.origin(sample_id)
        place = origin.file, origin.row
        if trains[first] and not trains[sample_id]:
            message = f"the row is also trained on, as {corpus.origin(first)}, so its loss flatters; remove one"
            yield Problem(*place, "warning", "shared_with_training", message)
        elif first != sample_id and not shared_only:
            message = f"the row repeats {corpus.origin(first)}; remove one unless it should weigh more"
            yield Problem(*place, "warning", "duplicate", message)
