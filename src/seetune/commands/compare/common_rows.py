"""The rows on which all runs were evaluated, and the `eval` commands that give them some."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seetune.commands.compare.runs import StoredRun
from seetune.config.runs import DATA_NAMES, row_settings
from seetune.config.stored_yaml import escaped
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
        shared, chosen = set(_by_content(evaluation)), [evaluation]
        for run in runs[1:]:
            fitting = [one for one in run.evaluations if shared & _by_content(one).keys()]
            if not fitting:
                break
            chosen.append(max(fitting, key=lambda one: (not one["changed"], len(shared & _by_content(one).keys()))))
            shared &= _by_content(chosen[-1]).keys()
        else:
            order = sorted(shared)  # so that the intervals depend on the rows alone
            found.append(CommonRows(chosen, [[own[key] for key in order] for own in map(_by_content, chosen)]))
    return sorted(found, key=_merit, reverse=True)


def _named(run: StoredRun, data: str | None) -> list[Evaluation]:
    named = [one for one in run.evaluations if data in (None, one["data"])]
    if run.evaluations and not named:
        known = ", ".join(dict.fromkeys(f"'{one['data']}'" for one in run.evaluations))
        raise ConfigError(f"--data: {run.name} has no evaluation on '{data}'. It has them on {known}.")
    return named


def _by_content(evaluation: Evaluation) -> dict[tuple[Any, int], Row]:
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


def eval_commands(runs: Sequence[StoredRun], reference: Evaluation | None) -> list[str]:
    """Returns the commands that give all runs the rows of `reference`, or else the first held-out rows of a run."""
    if reference is None:
        wanted = next((own for own in map(_own_rows, runs) if own.keys() & DATA_NAMES), {})
        return [_eval_command(run, wanted) for run in runs]
    wanted, rows = reference.get("row_settings", {}), _by_content(reference).keys()
    lacking = [run for run in runs if not any(rows <= _by_content(one).keys() for one in run.evaluations)]
    # If the same keys have given other rows, the data has changed, and the reference may be the outdated one.
    has_changed = any(
        one.get("row_settings") == wanted and not one["drawn"] for run in lacking for one in run.evaluations
    )
    return [_eval_command(run, wanted) for run in (runs if has_changed else lacking)]


def _own_rows(run: StoredRun) -> dict[str, Any]:
    return row_settings(run.record.settings, run.record.working_directory) if run.record else {}


def _eval_command(run: StoredRun, wanted: dict[str, Any]) -> str:
    own = _own_rows(run)
    if not wanted.keys() & DATA_NAMES:
        keys: dict[str, Any] = {"eval_dataset": "FILE"}
    elif wanted == own:
        keys = {}
    else:
        # A run's own eval_dataset would win over val_size. Its own dataset and val_size give way by themselves.
        unset = (
            own.keys()
            - wanted.keys()
            - ({"dataset", "val_size", "split_by", "seed"} if "eval_dataset" in wanted else set())
        )
        keys = dict.fromkeys(sorted(unset)) | wanted
    model = [run.name] if run.has_model else ["MODEL", f"output_dir={run.name}"]
    return shlex.join(
        ["seetune", "eval", *model, *(f"{key}={_typed(value)}" for key, value in escaped(keys).items()), "--no-base"]
    )


def _typed(value: Any) -> str:
    """Returns the value as a command line has it."""
    if isinstance(value, list) and not any("," in str(item) for item in value):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
