"""A first call of each reward, on some rows' own solutions and on an empty answer."""

from collections.abc import Iterator, Sized
from itertools import chain, islice

import numpy as np

from seetune.config.datasets import CSV_SUFFIXES, file_type
from seetune.core.errors import ConfigError
from seetune.core.events import Alive, Reporter
from seetune.core.results import TriedReward
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.inference.generation import Completion
from seetune.inference.tasks import label_of
from seetune.training.rewards.built_in import END_THINK, THINK, Row
from seetune.training.rewards.scoring import Rewards

ROWS_OF_CHECK, ROWS_OF_TRAINING = 8, 2
"""Of each data set. A reward may cost money for each call."""
ODD_ROWS = 32
"""`check` adds up to so many rows whose columns are missing, empty or of another type than in the rows before."""


def try_rewards(
    rewards: Rewards, corpus: Corpus, plan: Plan, group: int, thorough: bool, report: Reporter
) -> list[TriedReward]:
    """Raises the fault of a reward. Each row has a whole `group` of completions, as a function may count on that."""

    def row_of(example_id: int) -> Row:
        report(Alive())
        return Row(corpus.example(example_id), rewards.judge)

    ids = list(_first_of_each_set(corpus, plan, ROWS_OF_CHECK if thorough else ROWS_OF_TRAINING))
    if thorough and len(rewards.built_in) < len(rewards.entries):
        ids += islice(_with_other_types(corpus, ids, report), ODD_ROWS)
    for name, reward in rewards.built_in.items():
        fitting = (one for one in chain(ids, map(int, corpus.train)) if reward.applies(row_of(one)))
        if (found := next(fitting, None)) is None:
            raise ConfigError(
                f"reward_funcs: {name} needs a row that has {reward.needs}, and no training row has. If the solution "
                "is in another column, name that under columns as response. Otherwise choose another reward."
            )
        ids += [found] * (found not in ids)

    rows = list(map(row_of, ids))
    stop = rewards.judge.family.stop_id
    empty = Completion([stop], "", "stop")
    completions = [one for row in rows for one in (_solution(row) or empty, *[empty] * (group - 1))]
    try:
        values = rewards.score([row.example for row in rows for _ in range(group)], completions, step=0).values
    except ConfigError as error:
        tried_on = "It was tried on a row's own solution and on empty answers, which the model may give too."
        if any(file_type(row.example.origin.file)[0] in CSV_SUFFIXES for row in rows):
            tried_on += " Every cell of a CSV file is text, even if it holds a number."
        raise ConfigError(f"{error.reason}\n{tried_on}", error.key) from None
    by_row = values.reshape(len(rows), group, -1)
    solved = np.array([bool(row.solutions) for row in rows])
    tried = []
    for number, (entry, name) in enumerate(zip(rewards.entries, rewards.names, strict=True)):
        own, nothing = _mean(by_row[solved, 0, number]), _mean(by_row[:, 1, number])
        compares = entry not in rewards.built_in or rewards.built_in[entry].compares
        warning = _closed_thought(rows) if entry == "format" and entry in rewards.built_in else ""
        if compares and own is not None and rewards.weights[number] > 0:
            beside = _mean(by_row[solved, 1, number])
            warning = _not_higher(name, own, beside, rows[solved.argmax()]) if beside is not None else ""
        if np.isnan(by_row[..., number]).all() and entry not in rewards.built_in:
            warning = f"The reward {name} returned None for every row that it was tried on, so it may never apply."
        tried.append(TriedReward(name, rewards.styles[number], len(rows), own, nothing, warning))
    return tried


def _first_of_each_set(corpus: Corpus, plan: Plan, count: int) -> Iterator[int]:
    """The rows of step 1 come first, so that a run meets no fault here that it would meet only later."""
    ids = np.concatenate([plan.rows(1), corpus.train])
    sets = corpus.set_numbers(ids)
    for number in np.unique(sets):
        yield from list(dict.fromkeys(ids[sets == number][: 2 * count].tolist()))[:count]


def _with_other_types(corpus: Corpus, tried: list[int], report: Reporter) -> Iterator[int]:
    """Those are the rows on which a function that works for the first ones is likely to fail."""

    def types(example_id: int) -> frozenset[tuple[str, type, bool]]:
        report(Alive())
        written = corpus.example(example_id).written
        fields = written.fields.items() if written else ()
        return frozenset((name, type(one), isinstance(one, Sized) and not len(one)) for name, one in fields)

    known = set(map(types, tried))
    for example_id in corpus.kept().tolist():
        if (own := types(example_id)) not in known:
            known.add(own)
            yield example_id


def _solution(row: Row) -> Completion | None:
    if not row.solutions:
        return None
    family = row.judge.family
    marks, begun = family.renderer.marks, row.judge.with_usual_marks(row.begun)
    text = label_of(row.example, family).removeprefix(marks.empty.strip()).strip()
    if THINK in begun and END_THINK not in begun + row.judge.with_usual_marks(text):
        text = marks.end + text
    return Completion(row.example.label.tolist(), text, "stop")


def _mean(values: np.ndarray) -> float | None:
    return float(np.nanmean(values)) if np.isfinite(values).any() else None


def _not_higher(name: str, own: float, empty: float, row: Row) -> str:
    if own > empty:
        return ""
    written = row.example.written
    solution = row.solutions[0] if written is None or written.solution is None else written.solution
    return (
        f"The reward {name} gives the rows' own solutions {own:.3g} on average, and an empty answer {empty:.3g}. One "
        f"of them is {solution!r:.100}, in {row.example.origin}. That is as it should be if the reward judges "
        "only form or length, or wants a form that the solutions lack. Otherwise it does not know a right answer."
    )


def _closed_thought(rows: list[Row]) -> str:
    if not all(row.has_empty_thought for row in rows):
        return ""
    return (
        "The reward format wants a thought, but each prompt ends with an empty one, so the model will answer at once. "
        "Set enable_thinking: true."
    )
