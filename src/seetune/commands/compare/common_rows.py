"""The rows on which all runs were evaluated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seetune.commands.compare.runs import StoredRun
from seetune.core.errors import ConfigError
from seetune.reporting.evaluations import Evaluation

Row = dict[str, Any]


@dataclass(frozen=True)
class CommonRows:
    """One evaluation of each run, and the rows that all of them have."""

    evaluations: list[Evaluation]
    rows: list[list[Row]]
    """For each run, in the same order."""

    @property
    def data(self) -> str:
        return self.evaluations[0]["data"]


def common_rows(runs: Sequence[StoredRun], data: str | None) -> list[CommonRows]:
    """Returns the common rows of each of the first run's evaluations that has any, the fairest first."""
    found = []
    for evaluation in _named(runs[0], data):
        shared, chosen = set(by_content(evaluation)), [evaluation]
        for run in runs[1:]:
            fitting = [one for one in run.evaluations if shared & by_content(one).keys()]
            if not fitting:
                break
            chosen.append(max(fitting, key=lambda one: (not one["changed"], len(shared & by_content(one).keys()))))
            shared &= by_content(chosen[-1]).keys()
        else:
            order = sorted(shared)
            found.append(CommonRows(chosen, [[own[key] for key in order] for own in map(by_content, chosen)]))
    return sorted(found, key=_merit, reverse=True)


def _named(run: StoredRun, data: str | None) -> list[Evaluation]:
    named = [one for one in run.evaluations if data in (None, one["data"])]
    if run.evaluations and not named:
        known = ", ".join(dict.fromkeys(f"'{one['data']}'" for one in run.evaluations))
        raise ConfigError(f"--data: {run.name} has no evaluation on '{data}'. It has them on {known}.")
    return named


def by_content(evaluation: Evaluation) -> dict[tuple[Any, int], Row]:
    """Returns the rows by their content, and by how many equal rows come before them in the files."""
    seen: Counter[Any] = Counter()
    rows = {}
    for row in sorted(evaluation["rows"], key=lambda row: (row["tuned"]["file"], row["tuned"]["row"])):
        rows[row["content"], seen[row["content"]]] = row
        seen[row["content"]] += 1
    return rows


def _merit(common: CommonRows) -> tuple[bool, bool, int]:
    is_trained_on = any(row["trained_on"] for rows in common.rows for row in rows)
    return not is_trained_on, not any(one["changed"] for one in common.evaluations), len(common.rows[0])


def first_evaluation(runs: Sequence[StoredRun], data: str | None) -> Evaluation | None:
    """Returns the evaluation whose rows all runs should get. Held-out rows are preferred."""
    stored = [*_named(runs[0], data), *(one for run in runs[1:] for one in run.evaluations)]
    return min(stored, key=lambda one: bool(one["trained_on"]), default=None)
