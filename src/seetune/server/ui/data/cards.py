"""A page of rows, from the code behind `seetune show`. Only a worker imports it."""

import math
import re
from dataclasses import replace

import numpy as np

from seetune.commands.show import Viewer, fed_frames, fed_sequences, marked_text, source_of
from seetune.core.cache import cache_place
from seetune.core.errors import BadRow
from seetune.core.events import Alive, Reporter
from seetune.core.example import Media, TokenSequence
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.inference.thumbnails import SIDE_ALONE, SIDE_IN_COMPANY, as_jpeg, ends_and_middle
from seetune.reporting.gallery import MOST_BOXES, Outline
from seetune.reporting.places import path_in, place_of
from seetune.server.ui.data.problems import Problems
from seetune.server.ui.data.shown import PAGE_ROWS, Card, Fed, Medium, Page, Span, Wish, as_text

MOST_MEDIA = 6
POINT = 0.8
"""Half the side of a point's mark, in percent of its picture."""
_REPEATS = re.compile(r"(<[^<>]{1,40}>)\1+")


class Pages:
    """The kept rows of a corpus together with those that have a problem."""

    def __init__(self, corpus: Corpus, family: Family, is_whole: bool) -> None:
        self._viewer, self._is_whole = Viewer(corpus, family), is_whole
        self._pieces = corpus.column("piece")
        self._firsts = np.flatnonzero(self._pieces == 0)
        self._kept = np.zeros(len(self._pieces), dtype=bool)
        self._kept[corpus.kept()] = True
        self._sets = [account.dataset for account in corpus.accounts]

    def page(self, wish: Wish, problems: Problems, report: Reporter) -> Page:
        ids = self._listed(wish.only, problems)
        pages = max(math.ceil(len(ids) / PAGE_ROWS), 1)
        number = wish.page
        if wish.row and len(ids):
            number = int(np.searchsorted(ids, self._firsts[min(wish.row, len(self._firsts)) - 1])) // PAGE_ROWS + 1
        number, cards = min(number, pages), []
        for example_id in ids[(number - 1) * PAGE_ROWS : number * PAGE_ROWS].tolist():
            report(Alive())
            cards.append(self._card(example_id, problems))
        return Page(cards, number, pages, int((self._pieces[ids] == 0).sum()) if self._is_whole else None)

    def _listed(self, only: str, problems: Problems) -> np.ndarray:
        trains = self._viewer.trains
        if only in ("train", "held_out"):
            listed = self._kept & (trains == (only == "train"))
            listed[problems.ids("error:")] = False
        else:
            listed = np.zeros_like(trains) if only else self._kept.copy()
            listed[problems.ids(only)] = True
        return np.flatnonzero(listed)

    def _card(self, example_id: int, problems: Problems) -> Card:
        origin, family = self._viewer.corpus.origin(example_id), self._viewer.family
        remarks, fields = problems.of_row(example_id)
        use = "dropped"
        if any(remark.severity == "error" for remark in remarks):
            use = "bad"
        elif self._kept[example_id]:
            use = ("train" if self._viewer.trains[example_id] else "held_out") if self._is_whole else ""
        number = int(np.searchsorted(self._firsts, example_id, side="right"))
        place = place_of(origin.file, origin.row, self._sets)
        card = Card(number, place, int(self._pieces[example_id]), use, remarks, fields)
        if not self._kept[example_id]:
            return card
        example = self._viewer.example(example_id)
        fed, solution = fed_sequences(example, family), example.written and example.written.solution
        return replace(
            card,
            place=place_of(origin.file, origin.row, self._sets, list(map(source_of, example.media))),
            sequences=[self._fed(one, not n or one.media != fed[n - 1].media) for n, one in enumerate(fed)],
            is_good=example.good,
            is_prompt=example.written is not None,
            solution=None if solution is None else as_text(solution),
            augmented=next((str(media.source.change) for media in example.media if media.source.change), None),
        )

    def _fed(self, sequence: TokenSequence, with_media: bool) -> Fed:
        family, media = self._viewer.family, sequence.media if with_media else ()
        # 0 and 1 say whether a token is learned. From 2 on, the marks are the media, with all between their slots.
        marks, start = sequence.learned.astype(int), 0
        slots = np.flatnonzero(np.isin(sequence.input_ids, list(family.vision.slot_ids)))
        for number, one in enumerate(sequence.media):
            if len(own := slots[start : start + one.tokens]):
                marks[own[0] : own[-1] + 1] = number + 2
            start += one.tokens
        spans = [
            Span(_REPEATS.sub(r"\1… ", text), False, sequence.media[mark - 2].tokens)
            if mark > 1
            else Span(text, bool(mark), 0)
            for text, mark in marked_text(sequence, marks, family)
        ]
        shown = [self._medium(one, is_alone=len(media) == 1) for one in media[:MOST_MEDIA]]
        return Fed(spans, len(sequence), int(sequence.learned.sum()), len(slots), shown, len(media) - len(shown))

    def _medium(self, media: Media, is_alone: bool) -> Medium:
        source, name = media.source, source_of(media)
        # A picture from within the data has only a copy in the cache, whose name says nothing.
        name = "" if name.startswith(str(cache_place(""))) else name if any(source.urls) else path_in(name, self._sets)
        boxes = zip(media.boxes[:MOST_BOXES], media.box_names, strict=False)
        frames = source.frames if source.kind == "video" else None
        shown = Medium(name, media.size, source.file_size, frames, [], [_outline(*box) for box in boxes])
        few = replace(media, source=replace(source, times=source.times and tuple(ends_and_middle(source.times))))
        try:
            pictures = ends_and_middle(list(fed_frames(few, self._viewer.corpus.config.media.media_timeout)))
        except BadRow as bad:
            return replace(shown, fault=bad.message)
        side = SIDE_ALONE if is_alone and len(pictures) == 1 else SIDE_IN_COMPANY
        return replace(shown, pictures=[as_jpeg(picture, side) for picture in pictures])


def _outline(box: tuple[float, ...], name: str) -> Outline:
    corners = [100 * value for value in box]
    if len(corners) == 2:
        corners = [value + side for side in (-POINT, POINT) for value in corners]
    return Outline("true", name, *(round(value, 2) for value in corners))
