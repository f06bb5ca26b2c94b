"""Each row's prompt with another row's answer, from which KTO estimates how far the model has moved."""

from dataclasses import replace

import numpy as np

from seetune.core.example import Example, TokenSequence
from seetune.data.corpus import Corpus
from seetune.data.encoding import for_evaluation, limit_of
from seetune.families.base import Family
from seetune.inference.generation import prompt_of

_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class Mismatched:
    """The training rows stand in a ring that the seed shuffles, and each takes the answer of the one before it.

    Each evaluation set has a ring of its own. A row that is alone in its ring keeps its answer.
    """

    def __init__(self, corpus: Corpus, family: Family) -> None:
        self._corpus, self._family = corpus, family
        rows, starts = corpus.config.rows, corpus.column("answer_start")
        self.partners = np.arange(len(starts))
        for ids in (corpus.train, *corpus.evaluation.values()):
            ring = np.random.default_rng(corpus.config.order_seed).permutation(np.unique(ids))
            self.partners[ring] = np.roll(ring, 1)
        limits = np.full(len(starts), limit_of(family, for_evaluation(family, rows)))
        limits[corpus.train] = limit_of(family, rows)
        self._room = np.minimum((corpus.lengths - starts)[self.partners], limits - starts)
        self.added = self._room + (0 if family.decoder.packs else starts)
        """By example id, about the tokens that the second sequence adds to a pass over the first."""
        digests = corpus.column("digest")
        self.digests = digests + digests[self.partners] * _SCRAMBLE + self._room.astype(np.uint64)
        """By example id, a value that changes with either sequence."""

    def sequence(self, example_id: int) -> TokenSequence:
        """Returns the row's prompt, and as much of the other answer's text as fits. That answer's media stay behind."""
        prompt = prompt_of(self._corpus.example(example_id).sequences[0], self._family)
        other = self._corpus.example(int(self.partners[example_id])).sequences[0]
        is_text = ~np.isin(other.input_ids[other.answer_start :], list(self._family.vision.media_ids))
        taken = other.answer_start + np.flatnonzero(is_text)[: self._room[example_id]]
        return replace(
            prompt,
            input_ids=np.concatenate([prompt.input_ids, other.input_ids[taken]]),
            learned=np.concatenate([prompt.learned, other.learned[taken]]),
            answer_start=len(prompt),
        )

    def with_second(self, example_id: int, example: Example) -> Example:
        """Returns the row with that sequence after its own."""
        return replace(example, sequences=(*example.sequences, self.sequence(example_id)))
