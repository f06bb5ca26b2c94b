"""Rows that repeat or contradict each other, and the rows and pictures that evaluation shares with training."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seetune.core.events import Note, Reporter
from seetune.core.findings import EXAMPLES_PER_KIND, Problem, counted
from seetune.data.corpus import Corpus
from seetune.data.index import picture_id


def duplicate_problems(corpus: Corpus, report: Reporter, shared_only: bool = False) -> Iterator[Problem]:
    """Yields the rows that repeat another, and the evaluation rows that training has, or has a picture of.

    `shared_only` leaves out the mere repeats. A row that is trained on has no second problem for its pictures.
    """
    equal = dict(_equal_rows(corpus, shared_only))
    yield from equal.values()
    shared = shared_pictures(corpus, corpus.held_out(), corpus.pictures(corpus.train)[1])
    shared.announce(report, "`seetune check --json`")
    for example_id, names in shared.by_row.items():
        if example_id not in equal or equal[example_id].kind == "duplicate":
            origin = corpus.origin(example_id)
            message = f"training has {', '.join(names)} too, so the row may score too well; keep a picture on one side"
            yield Problem(origin.file, origin.row, "warning", "picture_in_training", message)


def _equal_rows(corpus: Corpus, shared_only: bool) -> Iterator[tuple[int, Problem]]:
    digests, kept = corpus.column("uncut_digest"), corpus.kept()
    trains = np.zeros(len(digests), dtype=bool)
    trains[corpus.train] = True
    values, counts = np.unique(digests[kept], return_counts=True)
    suspect = np.intersect1d(digests[corpus.train], digests[kept[~trains[kept]]]) if shared_only else values[counts > 1]
    candidates = kept[np.isin(digests[kept], suspect)]
    first = None
    # By digest, and in each group the training rows first.
    for example_id in candidates[np.lexsort((~trains[candidates], digests[candidates]))].tolist():
        if first is None or digests[example_id] != digests[first]:
            first = example_id
        origin = corpus.origin(example_id)
        place = origin.file, origin.row
        if trains[first] and not trains[example_id]:
            message = f"the row is also trained on, as {corpus.origin(first)}, so its loss is too low; remove one"
            yield example_id, Problem(*place, "warning", "shared_with_training", message)
        elif first != example_id and not shared_only:
            message = f"the row repeats {corpus.origin(first)}; remove one unless it should weigh more"
            yield example_id, Problem(*place, "warning", "duplicate", message)


def conflict_problems(corpus: Corpus, report: Reporter) -> Iterator[Problem]:
    """Yields the rows that answer an earlier row's question about the same pictures differently.

    A set in which most rows have such a twin, as in a set of captions, is made so on purpose. It gets one note.
    """
    kept, asked, content = corpus.kept(), corpus.column("asked"), corpus.column("content")
    ids = kept[(asked[kept] != 0) & (corpus.patches[kept] > 0)]
    # An evaluation row whose twin trains already has the warning picture_in_training.
    _, places, groups = np.unique(asked[ids] ^ np.isin(ids, corpus.train), return_index=True, return_inverse=True)
    firsts = ids[places][groups]
    differs = content[ids] != content[firsts]
    has_twin, sets = np.isin(groups, groups[differs]), corpus.set_numbers(ids)
    for number in np.unique(sets[differs]).tolist():
        own = sets == number
        pairs = zip(ids[own & differs].tolist(), firsts[own & differs].tolist(), strict=True)
        origins = ((corpus.origin(example_id), corpus.origin(first)) for example_id, first in pairs)
        if has_twin[own].mean() > 0.5:
            origin, first = next(origins)
            text = f"Most rows of {origin.dataset} share their pictures and question with a row that has another answer"
            report(Note(f"{text}, as {origin} does with {first}. That suits captions, but not classes."))
            continue
        for origin, first in origins:
            message = (
                f"{first} has the same pictures and question, but another answer; correct one unless both are right"
            )
            yield Problem(origin.file, origin.row, "warning", "conflicting_answers", message)


@dataclass(frozen=True)
class SharedPictures:
    """The pictures that evaluation rows share with training. A video counts as one picture."""

    names: list[str]
    """The name of each, as the evaluation rows call it."""
    by_row: dict[int, list[str]]

    def announce(self, report: Reporter, all_in: str) -> None:
        if self.names:
            lines = self.names[:EXAMPLES_PER_KIND]
            if len(lines) < len(self.names):
                lines.append(f"and {len(self.names) - len(lines):,} more, which {all_in} names")
            pictures, rows = counted(len(self.names), "picture"), counted(len(self.by_row), "row")
            heading = f"Evaluation shares {pictures} with training, so the scores of {rows} are too good:"
            report(Note("\n  ".join([heading, *lines]), warning=True))


def shared_pictures(corpus: Corpus, ids: np.ndarray, trained: np.ndarray) -> SharedPictures:
    """Finds the pictures of the rows `ids` whose `picture_id` is among the trained ones."""
    rows, pictures = corpus.pictures(ids)
    are_shared = np.isin(pictures, trained)
    shared = set(pictures[are_shared].tolist())
    names: dict[str, str] = {}
    by_row = {}
    for example_id in np.unique(rows[are_shared]).tolist():
        own = {}
        for source in (media.source for media in corpus.example(example_id).media):
            for digest, file, url in zip(source.digests, source.files, source.urls or source.files, strict=True):
                if picture_id(digest) in shared:
                    own[digest] = names.setdefault(digest, url or file)
        by_row[example_id] = list(own.values())
    return SharedPictures(list(names.values()), by_row)
