"""The whole comparison, with what may make it unfair."""

import os
from collections.abc import Iterator, Sequence

from seetune.commands.compare.advice import advice_for
from seetune.commands.compare.common_rows import CommonRows, Row, common_rows, first_evaluation
from seetune.commands.compare.runs import StoredRun, read_run
from seetune.commands.compare.scores import Scores
from seetune.commands.compare.settings import differing_settings, unseen_differences
from seetune.config.paths import name_only
from seetune.core.findings import counted
from seetune.core.results import CompareResult
from seetune.reporting.evaluations import Evaluation

NO_ANSWERS = (
    "No answers can be compared, since the evaluation of {} is on texts, which ask nothing. `seetune eval` shows "
    "each run's perplexity. For answers, give it stage=sft and an eval_dataset of questions."
)


def run_compare(given: Sequence[str | os.PathLike[str]], data: str | None) -> CompareResult:
    runs = [read_run(one) for one in given]
    names, settings, notes = [run.name for run in runs], differing_settings(runs), list(unseen_differences(runs))
    if unfinished := [run.name for run in runs if run.is_unfinished]:
        why = f"No scores can be compared, since there is no result of {', '.join(unfinished)} yet."
        return CompareResult(names, settings, notes, [why], [])
    if on_texts := [run.name for run in runs if run.only_texts]:
        return CompareResult(names, settings, notes, [NO_ANSWERS.format(", ".join(on_texts))], [])
    choices = common_rows(runs, data)
    if not choices:
        advice = advice_for(runs, first_evaluation(runs, data))
        return CompareResult(names, settings, notes + advice.notes, [_why_no_scores(runs)], advice.commands)
    common = choices[0]
    others = dict.fromkeys(one.data for one in choices if one.data != common.data)
    notes += [f"The runs also have rows of '{other}' in common. --data chooses them." for other in others]
    reference, rows = common.evaluations[0], len(common.rows[0])
    if rows < len(reference["rows"]):
        notes.append(
            f"Only {rows:,} of the {len(reference['rows']):,} rows of {names[0]} are in every run's evaluation."
        )
    scores, advice = Scores(common), advice_for(runs, reference)
    return CompareResult(
        names,
        settings,
        notes + advice.notes,
        warnings=[*_unfairness(names, common), *scores.warnings()],
        commands=advice.commands,
        data=common.data,
        rows=rows,
        trained_on=list(map(_trained_on, common.evaluations, common.rows)),
        scores=scores.by_metric,
        verdicts=list(scores.verdicts(names)),
        disagreements=scores.disagreements(),
    )


def _why_no_scores(runs: Sequence[StoredRun]) -> str:
    if lacking := [run.name for run in runs if not run.evaluations]:
        return f"No scores can be compared, since there is no current evaluation of {', '.join(lacking)}."
    return "No scores can be compared, since no row is in an evaluation of every run."


def _trained_on(evaluation: Evaluation, rows: list[Row]) -> int | None:
    count = sum(row["trained_on"] for row in rows)
    return None if not count and evaluation["trained_on"] is None else count


def _unfairness(names: list[str], common: CommonRows) -> Iterator[str]:
    for name, evaluation, rows in zip(names, common.evaluations, common.rows, strict=True):
        trained = _trained_on(evaluation, rows)
        shared = set(evaluation["shared_pictures"]) & {
            name_only(file) for row in rows for file in row["tuned"]["media"]
        }
        if trained is None:
            yield f"It is not known whether {name} was trained on these rows."
        elif trained:
            yield f"{name} was trained on {trained:,} of these rows, so its scores are too good."
        if shared and not trained:
            yield f"{name} was trained on {counted(len(shared), 'picture')} of these rows, so its scores are too good."
        if changed := [key for key in evaluation["changed"] if key != "max_new_tokens"]:
            yield f"{name} was evaluated with other settings than its own: {', '.join(changed)}."
        if cut := sum(not row["tuned"]["scores"]["stop_rate"] for row in rows):
            limit = evaluation["max_new_tokens"]
            yield f"{name} had {counted(cut, 'answer')} cut off at max_new_tokens: {limit}."
    kinds = dict.fromkeys(one["task"]["kind"] for one in common.evaluations)
    if len(kinds) > 1:
        yield (
            f"The runs were evaluated on different tasks ({', '.join(kinds)}), so their answers are scored as text. "
            "Give `eval` the same task for each."
        )
