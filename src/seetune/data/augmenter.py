"""A training row as one epoch has it: with a change on its pictures, and its boxes rendered again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from seetune.config.augment import described
from seetune.core.change import Change
from seetune.core.conversation import Conversation
from seetune.core.errors import BadRow
from seetune.core.example import Example, Media
from seetune.core.findings import counted
from seetune.data import encoding
from seetune.data.corpus import Corpus
from seetune.data.moved_boxes import LostBox, at_widest, followed
from seetune.data.prompts import encode_row, needed_length
from seetune.data.random_changes import changes
from seetune.families.base import Family


class Augmenter:
    """A pure function of the row, the epoch and the settings. No result is longer than the corpus' `lengths`."""

    def __init__(self, corpus: Corpus, family: Family) -> None:
        self._corpus, self._family = corpus, family
        self._strengths, self._seed = corpus.config.data.augment, corpus.config.order_seed
        self._settings, self._room = corpus.config.rows, corpus.config.stage.reserved_tokens
        self._limit = encoding.limit_of(family, self._settings)
        self._content, self._fixed, self._full_lengths = map(corpus.column, ("content", "fixed", "full_length"))

    def recurring(self, example_id: int, epoch: int) -> Change | None:
        """Returns the change that is drawn first for the row, if another epoch may draw the same."""
        change = next(self._changes(example_id, epoch))
        return change if change.may_recur else None

    def augmented(self, example_id: int, example: Example, epoch: int) -> Example:
        """Takes the row's example as the index has it. All pictures and frames of a row get the same change."""
        if not self._strengths or not example.media:
            return example
        versions = self._corpus.versions_with_boxes(example_id)
        for change in self._changes(example_id, epoch):
            if not (versions and change.moves):
                break
            with suppress(LostBox):
                if moved := self._rendered(example_id, example, [followed(one, change) for one in versions]):
                    example = moved
                    break
        return example if change == Change() else _with_change(example, change)

    def longest(self, example_id: int, example: Example) -> Example:
        """Returns the example with as many tokens as an epoch can give it, for planning and trying the memory."""
        if not self._strengths:
            return example
        versions = self._corpus.versions_with_boxes(example_id)
        widest = [at_widest(one, number) for number, one in enumerate(versions)]
        longest = self._rendered(example_id, example, widest) if versions else None
        # Rows with the same picture do not share it once each has changed it.
        return _with_change(longest or example, Change(shift=((example_id + 1) * 1e-12, 0)))

    def _changes(self, example_id: int, epoch: int) -> Iterator[Change]:
        drawn = changes(self._strengths, self._seed, int(self._content[example_id]), epoch)
        return map(Change.without_moves, drawn) if self._fixed[example_id] else drawn

    def _rendered(self, example_id: int, example: Example, versions: Sequence[Conversation]) -> Example | None:
        """Returns None if the new numbers would get a whole row cut, or would not fit into what was planned for it."""
        family = self._family
        try:
            renderings = list(map(family.renderer.render, versions))
            if self._full_lengths[example_id] <= self._limit < needed_length(renderings, self._room):
                return None
            moved = encode_row(versions, renderings, family, self._settings, self._room, lambda *_: None)
        except BadRow:
            return None
        tokens = sum(map(len, moved.sequences)) - encoding.tokens_in_common(moved, family)
        sizes, planned = ([media.size for media in one.media] for one in (moved, example))
        return moved if tokens <= self._corpus.lengths[example_id] and sizes == planned else None


def summary(corpus: Corpus) -> str:
    """Says what is augmented, or nothing without the key."""
    strengths = corpus.config.data.augment
    if not strengths:
        return ""
    ids = np.unique(corpus.train)
    ids = ids[corpus.patches[ids] > 0]
    text = f"{described(strengths)} in {counted(len(ids), 'training row')} with media"
    if fixed := int(corpus.column("fixed")[ids].sum()):
        text += f", but nothing moves in {fixed:,} whose coordinates cannot follow"
    return text


def _with_change(example: Example, change: Change) -> Example:
    def changed(media: Media) -> Media:
        return replace(media, source=replace(media.source, change=change))

    sequences = (replace(one, media=tuple(map(changed, one.media))) for one in example.sequences)
    return replace(example, sequences=tuple(sequences))
