"""What an output folder or a checkpoint says of its run, for the report and the local page."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from seetune.config.model_record import read_record
from seetune.core import files
from seetune.core.lineage import is_on, line_of
from seetune.reporting.log_file import THEIR_NAMES

_OUR_NAMES = {theirs: ours for ours, theirs in THEIR_NAMES.items()}


def run_record(folder: Path) -> dict[str, Any]:
    """Returns the contents of run.json: for an output folder those of its last start, for a checkpoint its own."""
    run = files.read_versioned(folder / files.RUN_FILE)
    if run:
        return run
    record = read_record(folder)
    return record.run if record and "run_id" in record.run else {}


def records_of(folder: Path) -> Path:
    """Returns the folder with the run's accounts. A checkpoint's are in the output folder while that is its run's."""
    home = folder.resolve().parent
    if not (folder / files.STATE_FILE).exists():
        return folder
    return home if files.read_json(home / files.RUN_FILE).get("run_id") == run_record(folder).get("run_id") else folder


def holds_its_result(folder: Path) -> bool:
    """Returns whether the folder's model is from the run that `run_record` describes, and not from an earlier one."""
    record, line = read_record(folder), line_of(run_record(folder))
    if record is None or not files.matching(folder, files.WEIGHT_FILES):
        return False
    return is_on(line, line_of(record.run), record.run.get("step", sys.maxsize))


def run_settings(folder: Path) -> dict[str, Any]:
    run = files.read_versioned(folder / files.RUN_FILE)
    if "settings" in run:
        return run["settings"]
    record = read_record(folder)
    return record.settings if record else {}


def history_of(folder: Path) -> list[dict[str, Any]]:
    """Returns the logged entries. A checkpoint has no log file, but has the history up to its own step."""
    if not (folder / files.LOG_FILE).is_file():
        return files.read_json(folder / files.TRAINER_STATE).get("log_history", [])
    return entries_in((folder / files.LOG_FILE).read_bytes())


def entries_in(log: bytes) -> list[dict[str, Any]]:
    entries = []
    for line in log.splitlines():
        # The last line may be half written, and the first may be cut.
        with suppress(ValueError, AttributeError, RecursionError):
            entries.append({_OUR_NAMES.get(name, name): value for name, value in json.loads(line).items()})
    return entries


def data_sets_of(settings: dict[str, Any]) -> list[str]:
    return [*(settings.get("dataset") or ()), *(settings.get("eval_dataset") or ())]
