"""The scores of several runs on their common rows, and whether those rows tell the runs apart."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from seetune.commands.compare.common_rows import CommonRows
from seetune.core.findings import counted
from seetune.core.results import Answer, ComparedScore
from seetune.core.task import Task
from seetune.metrics.attempts import attempt_of
from seetune.metrics.bootstrap import FEWEST_GROUPS, interval_of, resampled
from seetune.metrics.classes import distinct_classes
from seetune.metrics.table import (
    BY_NAME,
    METRICS,
    OF_BOXES,
    REWARD,
    goodness,
    main_metric,
    measured,
    measured_rewards,
    metrics_for,
    row_scores,
    summary,
)

SHOWN_ROWS = 5


class Scores:
    """The stored answers of all runs, scored again by one task's metrics."""

    def __init__(self, common: CommonRows) -> None:
        self._task = _common_task([Task.model_validate(one["task"]) for one in common.evaluations])
        self._answers = [[Answer(**row["tuned"]) for row in rows] for rows in common.rows]
        attempts = [list(map(attempt_of, own)) for own in self._answers]
        if self._task.kind != "boxes":  # only some of the runs may have had their boxes read
            attempts = [[one._replace(boxes=None) for one in own] for own in attempts]
        # `eval` adds the metric that has picked a run's best checkpoint.
        stored = [one for one in METRICS if all(one.name in own["metrics"]["tuned"] for own in common.evaluations)]
        metrics = list(dict.fromkeys([*metrics_for(self._task), *(one for one in stored if one not in OF_BOXES)]))
        self._rewards = {one.get("rewards") for one in common.evaluations}
        same_rewards = len(self._rewards) == 1 and None not in self._rewards
        metrics = [one for one in metrics if one is not REWARD or self._rewards == {None}]
        self._measures = [
            (measured_rewards(own) if same_rewards else {}) | measured(own, self._task, metrics) for own in attempts
        ]
        groups = [row.get("pictures_id") or int(row["content"], 16) for row in common.rows[0]]  # as in `eval`
        self._has_enough_rows = len(set(groups)) >= FEWEST_GROUPS
        values = list(map(summary, self._measures))
        names = [name for name in values[0] if all(name in own for own in values)]
        draws = resampled({(n, name): own[name] for n, own in enumerate(self._measures) for name in names}, groups)
        self.by_metric = {
            name: self._compared(name, [own[name] for own in values], [draws[n, name] for n in range(len(values))])
            for name in names
        }

    def _compared(self, name: str, values: list[float], draws: list[np.ndarray]) -> list[ComparedScore]:
        scores = [ComparedScore(values[0], interval_of(draws[0]))]
        for value, own in zip(values[1:], draws[1:], strict=True):
            lead = interval_of(own - draws[0])
            verdict: Literal["better", "worse", "not told apart"] = "not told apart"
            if lead and self._has_enough_rows and (lead[0] > 0 or lead[1] < 0):
                verdict = "better" if (lead[0] > 0) == BY_NAME.get(name, REWARD).larger_is_better else "worse"
            scores.append(ComparedScore(value, interval_of(own), value - values[0], lead, verdict))
        return scores

    def verdicts(self, names: Sequence[str]) -> Iterator[str]:
        """Yields a sentence for each run after the first. It rests on the task's main metric alone."""
        metric = BY_NAME[main_metric(self._task, self.by_metric)]
        if metric.name not in self.by_metric:
            return
        first, *others = self.by_metric[metric.name]
        for name, score in zip(names[1:], others, strict=True):
            opening = f"{name} is {score.verdict} than {names[0]}."
            if score.verdict == "not told apart":
                opening = f"These rows do not tell {name} from {names[0]}."
            own, theirs = (format(one.value, metric.number_format) for one in (score, first))
            yield f"{opening} {metric.label} is {own}, against {theirs}."

    def warnings(self) -> Iterator[str]:
        if len(self._rewards) > 1:
            yield (
                "The rewards are not compared, since the runs were not evaluated with the same. To compare them, give "
                "`seetune eval` the same stage, reward_funcs and max_completion_length for each run."
            )
        if not self._has_enough_rows:
            yield (
                f"With fewer than {FEWEST_GROUPS} different pictures or questions, any difference can be chance. These "
                f"runs have {counted(len(self._answers[0]), 'row')} in common."
            )

    def disagreements(self) -> list[list[Answer]]:
        """Returns each run's answer to the rows on which the best and the worst run lie furthest apart."""

        def spread(row: int) -> list[float]:
            keys = (goodness(row_scores(own, row)) for own in self._measures)
            return [max(part) - min(part) for part in zip(*keys, strict=False)]

        spreads = {row: own for row in range(len(self._answers[0])) if any(own := spread(row))}
        rows = sorted(spreads, key=spreads.__getitem__, reverse=True)[:SHOWN_ROWS]
        return [[own[row] for own in self._answers] for row in rows]


def _common_task(tasks: list[Task]) -> Task:
    """Returns the first task with the classes of all. If the kinds differ, the answers are scored as text."""
    if any(task.kind != tasks[0].kind for task in tasks):
        return Task(short_answers=any(task.short_answers or task.kind == "classes" for task in tasks))
    return tasks[0].model_copy(update={"classes": distinct_classes(name for task in tasks for name in task.classes)})
