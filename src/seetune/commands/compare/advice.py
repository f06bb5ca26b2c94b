"""How runs can get more rows in common: the `eval` commands that give them some, or why none would."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from seetune.commands.compare.common_rows import by_content
from seetune.commands.compare.runs import StoredRun
from seetune.config.runs import DATA_NAMES, row_settings
from seetune.config.stored_yaml import escaped
from seetune.data.known_rows import read_known_rows
from seetune.reporting.evaluations import Evaluation

OTHER_SPLITS = (
    "The runs have held out different rows, and only the rows that all of them have held out are a fair test. To "
    "compare on more, evaluate each run with a separate eval_dataset that none was trained on."
)
Rows = Set[tuple[Any, int]]
"""The keys of `by_content`."""


class Advice(NamedTuple):
    """What to run, and what no command can mend."""

    commands: list[str]
    notes: list[str]


def advice_for(runs: Sequence[StoredRun], reference: Evaluation | None) -> Advice:
    """Says how all runs get the rows of `reference`, or else the first held-out rows of a run."""
    if reference is None:
        wanted = next((own for own in map(_own_rows, runs) if own.keys() & DATA_NAMES), {})
        return Advice([_eval_command(run, wanted) for run in runs], [])
    wanted, rows = reference.get("row_settings", {}), by_content(reference).keys()
    owner = next(run for run in runs if any(one is reference for one in run.evaluations))
    keys, notes, has_changed = {}, [], False
    for run in (run for run in runs if not _has(run, rows)):
        own, tried = wanted, _with_keys(run, wanted)
        if "val_size" in wanted and (held_out := _own_part(run, wanted, rows)) is not None:
            notes += [OTHER_SPLITS] if held_out != rows else []
            if not held_out or _has(run, held_out):
                continue
            own = _own_rows(run)
            tried = _with_keys(run, own)
        elif "val_size" in wanted and tried:  # the data no longer gives the split that it gave in training
            notes.append(OTHER_SPLITS)
            continue
        elif tried and by_content(tried).keys() < rows and _model_of(run) != _model_of(owner):
            notes.append(
                f"The same keys gave {run.name} fewer rows than {owner.name}, whose model is another. `eval` leaves "
                "out the rows that are too long for a model. Evaluate both again only if the data has changed."
            )
            continue
        keys[run.name] = own
        # If the same keys have given other rows, the data has changed, and the reference may be the outdated one.
        has_changed |= tried is not None
    if has_changed:
        keys = {run.name: wanted for run in runs if _has(run, rows)} | keys
    return Advice([_eval_command(run, keys[run.name]) for run in runs if run.name in keys], list(dict.fromkeys(notes)))


def _has(run: StoredRun, rows: Rows) -> bool:
    return any(rows <= by_content(one).keys() for one in run.evaluations)


def _with_keys(run: StoredRun, keys: dict[str, Any]) -> Evaluation | None:
    """Returns the run's evaluation on all the rows that those keys have given it."""
    return next((one for one in run.evaluations if one.get("row_settings") == keys and not one["drawn"]), None)


def _own_part(run: StoredRun, wanted: dict[str, Any], rows: Rows) -> Rows | None:
    """Returns those of the rows that the run's val_size has held out, or None if it can fairly be given all.

    With its own keys, `eval` finds only the rows that the run has held out in training.
    """
    own, known = _own_rows(run), read_known_rows(run.folder)
    if known is None or "val_size" not in own:
        return None
    if own != wanted and {content for content, _ in rows}.isdisjoint(f"{one:x}" for one in known.trained.tolist()):
        return None
    held_out = Counter(f"{one:x}" for one in known.held_out.tolist())
    return {(content, before) for content, before in rows if before < held_out[content]}


def _model_of(run: StoredRun) -> str | None:
    return run.record.settings.get("model_name_or_path") if run.record else None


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
