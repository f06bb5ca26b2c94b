"""What the folders that are compared have stored. Neither their base models nor their data need to be there."""

import os
from dataclasses import dataclass
from pathlib import Path

from seetune.config.dialects.arguments import merge
from seetune.config.model_record import ModelRecord, read_record
from seetune.config.runs import require_weights, results_folder
from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.reporting.evaluations import Evaluation, current_evaluations
from seetune.reporting.stored_run import run_settings


@dataclass(frozen=True)
class StoredRun:
    """A run, a checkpoint, an export, or a folder to which `eval` has written."""

    name: str
    """As the user gave it."""
    folder: Path
    record: ModelRecord | None
    evaluations: list[Evaluation]
    """Those of its present weights whose rows are known by their content, newest first."""
    only_texts: bool
    """Whether it has been evaluated, but only on texts, which have a loss and no answers."""
    is_unfinished: bool = False
    """Whether it is a run without a result, which has only its settings."""

    @property
    def has_model(self) -> bool:
        return bool(files.matching(self.folder, files.WEIGHT_FILES))


def read_run(given: str | os.PathLike[str]) -> StoredRun:
    name = os.fspath(given)
    folder = Path(name).expanduser()
    if folder.is_file():
        if not (output := merge(folder, {}).get("output_dir")):
            raise ConfigError(f"{name} has no output_dir. Name the folder of a run, a checkpoint or an export.")
        folder = Path(str(output)).expanduser()
    if not folder.is_dir():
        raise ConfigError(
            f"{folder} does not exist. Name the folder of a run, a checkpoint or an export. compare takes no settings."
        )
    results = results_folder(folder)
    stored = results / files.EVALUATION_FILE
    if not stored.exists():
        run, settings = files.read_versioned(folder / files.RUN_FILE), run_settings(folder)
        if run and settings and not files.matching(folder, files.WEIGHT_FILES):
            record = ModelRecord(settings=settings, working_directory=run.get("working_directory", "."))
            return StoredRun(name, folder, record, [], only_texts=False, is_unfinished=True)
        require_weights(folder)
    # The folder beside an export outlives it, and so may be about an earlier export of that name.
    outdated = stored.exists() and results != folder and _is_older(stored, folder / files.EXPORT_FILE)
    evaluations = [] if outdated else current_evaluations(results)
    usable = [one for one in evaluations if one.get("task") and all("content" in row for row in one["rows"])]
    only_texts = not usable and any(one.get("texts") for one in evaluations)
    return StoredRun(name, folder, read_record(folder), usable, only_texts)


def _is_older(one: Path, other: Path) -> bool:
    return one.stat().st_mtime < other.stat().st_mtime
