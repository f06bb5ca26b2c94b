"""All data sets of a run: which rows train, which evaluate, and an account of every other one."""

import hashlib
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from seetune.config.datasets import DatasetSpec
from seetune.config.schema import RunConfig
from seetune.core.conversation import Conversation, Origin
from seetune.core.errors import BadRow, DataError
from seetune.core.events import Note, Reporter
from seetune.core.example import Example
from seetune.core.files import CORRECTIONS_FILE
from seetune.core.findings import Account, Problem, counted
from seetune.core.task import Task
from seetune.data.content import content_of
from seetune.data.encoding import for_evaluation
from seetune.data.field_accounts import account_for_fields, report_media_free
from seetune.data.index import Index
from seetune.data.indexing import open_index, read_again
from seetune.data.labels.questions import with_classes
from seetune.data.mixing import mix
from seetune.data.splitting import groups_of, hold_out
from seetune.families.base import Family

TEXT_ONLY = "no media while the language model is frozen"
CORRECTED = "replaced by a correction"
_ORIGIN = re.compile(r"(.*? row (\d+)): ")


@dataclass
class _Set:
    """One data set within the corpus."""

    spec: DatasetSpec
    index: Index
    start: int
    """The id of its first entry. Ids run on from one set to the next."""
    account: Account
    ids: np.ndarray
    """The usable rows, repeats included."""
    chosen: np.ndarray
    """Per entry, whether `num_samples` and `max_samples` let it in."""


def _by_name(groups: list[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Joins the ids by the name of their data set, which may be named twice."""
    named = defaultdict(list)
    for name, ids in groups:
        if len(ids):
            named[name].append(ids)
    return {name: np.concatenate(parts) for name, parts in named.items()}


def _take_out(account: Account, reason: str, uses: int) -> None:
    """Counts a kept row as dropped. An epoch had it `uses` times, or never if it was held out."""
    account.drop(reason, 1)
    if uses:
        account.repeated -= uses - 1
    else:
        account.held_out -= 1


class Corpus:
    """The examples of all data sets of a run, each named by its id, and their split."""

    def __init__(
        self, config: RunConfig, family: Family, report: Reporter, language_trains: bool, trained: Task | None = None
    ) -> None:
        """`trained` is the task of a model that is only to answer these rows."""
        not_before = time.time() if config.data.overwrite_cache else 0
        self.config = config
        specs, count = with_classes(config, trained, report), len(config.train_sets)
        self.class_lists = tuple(spec.labels.classes for spec in specs[:count] if spec.labels and spec.labels.classes)
        """What the labelled training sets are asked for."""
        whole = for_evaluation(family, config.rows) if config.stage.has_answers else config.rows  # texts are only split
        uncut = config.model_copy(update={"rows": whole}).with_changes(augment={})
        indexes = [open_index(spec, family, config, report, not_before) for spec in specs[:count]]
        indexes += [open_index(spec, family, uncut, report, not_before) for spec in specs[count:]]
        starts = accumulate(map(len, indexes), initial=0)
        self._sets = [self._choose(*choice) for choice in zip(specs, indexes, starts, strict=False)]
        self._starts = [one.start for one in self._sets]
        self.lengths, self.patches = self.column("length"), self.column("patches")
        self._pieces = self.column("piece")
        training, evaluation = self._sets[:count], self._sets[count:]
        usable = [one.ids for one in training]
        for side in filter(None, (training, evaluation)):
            self._drop_corrected(side)
        self.sound_rows = sum(self.count_rows(one.ids) for one in self._sets)
        self.accounts = tuple(one.account for one in self._sets)
        account_for_fields(list(zip(specs, indexes, self.accounts, strict=True)), config.rows, report)

        held_out = self._hold_out(training, usable, report)
        for one in evaluation:
            one.account.held_out = one.account.kept
        if not language_trains:
            self._drop_text_only(training)
        self.train = self._mix(training)
        """The example ids of one epoch."""
        groups = _by_name([(one.index.name, one.ids) for one in evaluation] or held_out)
        if groups and not config.data.eval_on_each_dataset:
            groups = {"": np.concatenate(list(groups.values()))}
        self.evaluation = groups
        """Example ids by the name that their loss is reported under."""
        self._found_later: list[Problem] = []
        """The problems that no index holds, since they depend on other rows or on the machine."""
        self.discard({example_id: problem.kind for example_id, problem in self.keep_whole(self.held_out()).items()})
        self.set_aside = self.held_out()
        """The evaluation rows, before any is left out for this machine's memory."""
        if family.vision.kinds:
            report_media_free(self.accounts, report)
        bad = int(self.column("bad")[self.train].sum())
        if config.output.do_train and len(self.train) and (text := config.stage.imbalance(len(self.train) - bad, bad)):
            self.add_problems([Problem(self.origin(self.train[0]).file, 0, "warning", "imbalance", text)])

    def count_rows(self, ids: np.ndarray) -> int:
        """Counts each row once, however often it comes up and however many pieces it has."""
        return len(self.first_pieces(ids))

    def first_pieces(self, ids: np.ndarray) -> np.ndarray:
        """Returns the sorted ids that stand for the rows. That of a split text is its first piece's."""
        return np.unique(ids - self._pieces[ids])

    def without_bad(self, ids: np.ndarray) -> np.ndarray:
        """Returns those of the rows whose answer is not marked as bad."""
        return ids[~self.column("bad")[ids]]

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([one.index.column(name) for one in self._sets])

    def set_numbers(self, example_ids: Any) -> Any:
        return np.searchsorted(self._starts, example_ids, side="right") - 1

    def example(self, example_id: int) -> Example:
        one = self._sets[self.set_numbers(example_id)]
        return one.index.example(example_id - one.start)

    def versions_with_boxes(self, example_id: int) -> Sequence[Conversation]:
        """Returns the row's conversations if augmentation moves boxes in them, and else nothing."""
        one = self._sets[self.set_numbers(example_id)]
        return one.index.versions(example_id - one.start)

    def read_again(self, ids: Sequence[int], report: Reporter) -> Iterator[tuple[int, Conversation | BadRow]]:
        """Yields those rows from their files, in order, since the index has only their tokens."""
        content = self.column("content")
        changed = BadRow("changed", "its file has changed since it was first read")
        for one in self._sets:
            wanted = {example_id - one.start for example_id in ids if 0 <= example_id - one.start < len(one.index)}
            for position, row in read_again(one.spec, self.config, frozenset(wanted), report) if wanted else ():
                wanted.remove(position)
                is_other = isinstance(row, Conversation) and content_of(row) != int(content[one.start + position])
                yield one.start + position, changed if is_other else row
            yield from ((one.start + position, changed) for position in sorted(wanted))

    def counts(self, name: str, ids: np.ndarray) -> Counter[Any]:
        """Counts the values that those rows have in a column of the index."""
        numbers = self.set_numbers(ids)
        return sum(
            (one.index.counts(name, ids[numbers == n] - one.start) for n, one in enumerate(self._sets)), Counter()
        )

    def origin(self, example_id: int) -> Origin:
        one = self._sets[self.set_numbers(example_id)]
        return one.index.origin(example_id - one.start)

    def ids_of(self, problems: Sequence[Problem]) -> np.ndarray:
        """Returns the id of each problem's row, or else -1. A file that two sets read counts as the first one's."""
        places, ids = [(problem.file, problem.row) for problem in problems], np.full(len(problems), -1)
        for one in reversed(self._sets):
            positions = one.index.positions_of(places)
            ids[positions >= 0] = one.start + positions[positions >= 0]
        return ids

    def kept(self) -> np.ndarray:
        return np.unique(np.concatenate([self.train, *self.evaluation.values()]))

    def full_lengths(self, with_evaluation: bool = True, without: Sequence[int] = ()) -> np.ndarray:
        """Returns the length of every sound row before any cut, also of those that were left out as too long."""
        chosen = np.concatenate([one.chosen for one in self._sets])
        chosen[list(without)] = False
        if not with_evaluation:
            chosen[self.set_aside] = False
            chosen[sum(len(one.index) for one in self._sets[: len(self.config.train_sets)]) :] = False
        lengths = self.column("full_length")[chosen]
        return lengths[lengths > 0]

    def pictures(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns one example id and one `picture_id` for each media file of those rows."""
        return self._items("pictures", ids)

    def _items(self, name: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = [(one.start, *one.index.items(name)) for one in self._sets]
        rows = np.concatenate([start + positions for start, positions, _ in found])
        wanted = np.isin(rows, ids)
        return rows[wanted], np.concatenate([values for _, _, values in found])[wanted]

    def keep_whole(self, ids: np.ndarray) -> dict[int, Problem]:
        """Undoes any cut in those rows. Returns the ones that cannot be used whole, each with the reason."""
        numbers = self.set_numbers(ids)
        lost: dict[int, Problem] = {}
        for number, one in enumerate(self._sets):
            one.index.keep_whole(ids[numbers == number] - one.start)
        self.lengths, self.patches = self.column("length"), self.column("patches")
        # A training row is planned at the most tokens that augmentation can give it.
        self.lengths[self.train] += self.column("growth")[self.train]
        if unusable := set(ids[self.lengths[ids] == 0].tolist()):
            for one in self._sets:
                lost |= {one.start + n: found[-1] for n, found in one.index.problems() if one.start + n in unusable}
        return lost

    def add_problems(self, problems: Iterable[Problem]) -> None:
        self._found_later += problems

    def discard(self, reasons: dict[int, str]) -> None:
        ids = np.array(list(reasons), dtype=np.int64)
        for example_id, uses in zip(reasons, self._uses(ids), strict=True):
            _take_out(self.accounts[self.set_numbers(example_id)], reasons[example_id], uses)
        self.sound_rows -= len(ids)
        self.train = self.train[~np.isin(self.train, ids)]
        remaining = {name: group[~np.isin(group, ids)] for name, group in self.evaluation.items()}
        self.evaluation = {name: group for name, group in remaining.items() if len(group)}
        self._count_changes()

    def accounts_without(self, failures: list[str]) -> tuple[Account, ...]:
        """Returns the accounts less the rows whose media failed to decode. A failure starts with its row's origin."""
        accounts, kept = deepcopy(self.accounts), self.kept()
        places = {match[1]: int(match[2]) for failure in failures if (match := _ORIGIN.match(failure))}
        suspects = kept[np.isin(self.column("row")[kept], list(places.values()))]
        for example_id, uses in zip(suspects.tolist(), self._uses(suspects), strict=True):
            if str(self.origin(example_id)) in places:
                _take_out(accounts[self.set_numbers(example_id)], "failed_to_decode", uses)
        return accounts

    def _uses(self, ids: np.ndarray) -> list[int]:
        return np.bincount(self.train, minlength=len(self.lengths))[ids].tolist()

    def held_out(self) -> np.ndarray:
        return np.concatenate([self.train[:0], *self.evaluation.values()])

    def has_video(self) -> bool:
        return bool(self.column("videos").any())

    def digest(self, ids: np.ndarray) -> str:
        return hashlib.sha256(self.column("digest")[ids].tobytes()).hexdigest()[:16]

    def problems(self) -> Iterator[Problem]:
        for one in self._sets:
            for position, found in one.index.problems():
                if one.chosen[position]:
                    yield from found
        yield from self._found_later

    def _choose(self, spec: DatasetSpec, index: Index, start: int) -> _Set:
        account = Account(spec.name, read=index.rows_in_files, kept=index.rows_in_files)
        count = len(index.firsts)
        rows = np.arange(count)
        if spec.num_samples and count:
            random = np.random.default_rng(self.config.order_seed)
            repeats = random.choice(count, max(spec.num_samples - count, 0))
            rows = np.concatenate([random.permutation(count)[: spec.num_samples], repeats])
            account.drop("num_samples", count - len(np.unique(rows)))
        if spec.share < 1:
            drawn = np.random.default_rng(self.config.order_seed).permutation(rows)
            rows = np.sort(drawn[: math.floor(round(len(drawn) * spec.share, 6))])
            account.drop(f"only {spec.share:.0%} asked for", account.kept - len(np.unique(rows)))
        positions = index.with_pieces(rows[: self.config.data.max_samples])
        chosen = np.zeros(len(index), dtype=bool)
        chosen[positions] = True
        account.drop("max_samples", account.kept - int(chosen[index.firsts].sum()))
        usable = index.column("length") > 0
        for position, found in index.problems():
            if chosen[position] and not usable[position]:
                account.drop(found[-1].kind, 1)
        return _Set(spec, index, start, account, start + positions[usable[positions]], chosen)

    def _drop_corrected(self, side: list[_Set]) -> None:
        """Only a correction that is used takes its original's place."""
        corrections, replaced = self._items("replaces", np.concatenate([one.ids for one in side]))
        content = self.column("content")
        gives_way = np.isin(content, replaced)
        gives_way[corrections[content[corrections] == replaced]] = False  # it confirms the label that it replaces
        for one in side:
            one.account.drop(CORRECTED, self.count_rows(one.ids[gives_way[one.ids]]))
            one.ids = one.ids[~gives_way[one.ids]]

    def _hold_out(
        self, training: list[_Set], usable: list[np.ndarray], report: Reporter
    ) -> list[tuple[str, np.ndarray]]:
        """`usable` still has the rows that corrections replace, so that the draw is the same as without those."""
        size, split_by = self.config.data.val_size, self.config.data.split_by
        if not size or not any(len(one.ids) for one in training):
            return []
        ids = self.first_pieces(np.concatenate(usable))
        is_correction = self._are_corrections(ids)
        corrections, ids = ids[is_correction], ids[~is_correction]
        if not len(ids):
            raise DataError("val_size cannot hold out corrections, which always train. Add other data, or set it to 0.")
        count = int(size) if size >= 1 else math.ceil(size * len(ids))
        if count >= len(ids):
            raise DataError(f"val_size: {size:g} holds out all {len(ids):,} usable rows. Lower it.")
        together = self._groups(ids, report)
        why = f"have the same {split_by}" if self.config.data.split_field else "are equal or share a picture or video"
        if not together.any():
            raise DataError(
                f"val_size cannot hold out any row: rows that {why} stay on one side, and that joins all "
                f"{len(ids):,}. Name other rows as eval_dataset, or set split_by: row to split them all the same."
            )
        held = np.zeros(len(self.lengths), dtype=bool)
        held[ids] = hold_out(together, count, self.config.schedule.seed)
        if (taken := int(held.sum())) != count:
            text = f"val_size holds out {counted(taken, 'row')}, not {count:,}, since rows that {why} stay on one side."
            report(Note(text, warning=not count / 2 <= taken <= 2 * count))
        if len(corrections):
            taught = np.isin(together, together[self._taught_by(corrections, ids)])
            if freed := int(held[ids[taught]].sum()):
                if freed == taken:
                    raise DataError("The corrections are about all the rows that val_size holds out. Raise val_size.")
                text = f"val_size holds out {counted(taken - freed, 'row')}, not {taken:,}"
                report(Note(f"{text}, since corrections always train, and with them the rows that they are about."))
            held[ids[taught]] = False
        held = held[np.arange(len(held)) - self._pieces]  # a text's pieces follow its first
        groups = []
        for one in training:
            own = np.unique(one.ids[held[one.ids]])
            groups.append((one.index.name, own))
            one.account.held_out = self.count_rows(own)
            one.ids = one.ids[~held[one.ids]]
        return groups

    def _are_corrections(self, ids: np.ndarray) -> np.ndarray:
        """The answer to a new question replaces no row, so only its file's name tells."""
        of_sets = np.array([{Path(file).name for file in one.spec.files} == {CORRECTIONS_FILE} for one in self._sets])
        return of_sets[self.set_numbers(ids)] | np.isin(ids, self._items("replaces", ids)[0])

    def _taught_by(self, corrections: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Returns, for each of the ids, whether a correction replaces it, equals it or shows one of its pictures."""
        content, (rows, pictures) = self.column("content"), self.pictures(ids)
        contents = np.concatenate([content[corrections], self._items("replaces", corrections)[1]])
        return np.isin(content[ids], contents) | np.isin(ids, rows[np.isin(pictures, self.pictures(corrections)[1])])

    def _groups(self, ids: np.ndarray, report: Reporter) -> np.ndarray:
        """Returns, for each of the sorted ids, the place of the first one that it must stay with."""
        field, places = self.config.data.split_field, np.arange(len(ids))
        if self.config.data.split_by == "row":
            return places
        rows, pictures = self.pictures(ids)
        marks = [(np.searchsorted(ids, rows), pictures)]
        marks += [(places, self.column(name)[ids]) for name in ("content", "uncut_digest")]
        if field is None:
            return groups_of(len(ids), marks)
        named = self.column("group")[ids]
        lacking = named == 0
        if lacking.all():
            raise DataError(f"split_by: no row has the field '{field}'. Name a field of the rows, or media or row.")
        if lacking.any():
            text = f"split_by: '{field}' is missing in {counted(int(lacking.sum()), 'row')}, such as"
            first = self.origin(int(ids[lacking][0]))
            report(Note(f"{text} {first}. Each stays with the rows that equal it or share its media.", warning=True))
        needed = [np.isin(values, values[lacking[marked]]) for marked, values in marks]
        marks = [(marked[own], values[own]) for (marked, values), own in zip(marks, needed, strict=True)]
        return groups_of(len(ids), [*marks, (places[~lacking], named[~lacking])])

    def _drop_text_only(self, training: list[_Set]) -> None:
        for one in training:
            has_media = self.patches[one.ids] > 0
            one.account.drop(TEXT_ONLY, self.count_rows(one.ids[~has_media]))
            one.ids = one.ids[has_media]

    def _mix(self, training: list[_Set]) -> np.ndarray:
        data = self.config.data
        filled = [number for number, one in enumerate(training) if len(one.ids)]
        if not filled:
            return np.empty(0, dtype=np.int64)
        shares = [data.interleave_probs[number] for number in filled] if data.interleave_probs else []
        epoch = mix([training[number].ids for number in filled], data.mix_strategy, shares, self.config.order_seed)
        all_uses = np.bincount(epoch, minlength=len(self.lengths))
        for one in training:
            uses = all_uses[one.start + one.index.firsts]
            used = int(np.count_nonzero(uses))
            one.account.drop(data.mix_strategy, self.count_rows(one.ids) - used)
            one.account.repeated = int(uses.sum()) - used
        return epoch

    def _count_changes(self) -> None:
        kept = np.zeros(len(self.lengths), dtype=bool)
        kept[self.kept()] = True
        for one in self._sets:
            own = slice(one.start, one.start + len(one.index))
            one.account.with_media = int(np.count_nonzero(self.patches[own][kept[own]]))
            of_kept_rows = (found for position, found in one.index.problems() if kept[one.start + position])
            one.account.changed = dict(Counter(kind for found in of_kept_rows for kind in {p.kind for p in found}))
