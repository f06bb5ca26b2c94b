"""What the files of a run say, read again only when they have changed. They may be damaged, or somebody else's."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError
from pydantic import BaseModel, FiniteFloat

from seetune.core import files
from seetune.core.digests import digest_of, file_stamp
from seetune.core.errors import ConfigError, SeetuneError
from seetune.core.folders import Folders
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.reporting.evaluations import Evaluation
from seetune.reporting.measures import stage_of
from seetune.reporting.stored_run import entries_in, holds_its_result, run_record, run_settings
from seetune.reporting.verdict import Verdict, verdict_of
from seetune.reporting.words import LANGUAGE, _
from seetune.server.ui.detached import RECORDS
from seetune.server.ui.runs.finding import has_result

DAMAGE = (SeetuneError, OSError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, UndefinedError)
"""What a file raises that is not as we write it."""
DESCRIBING = (
    *(files.RUN_FILE, files.ACCOUNTS_FILE, files.CONFIG_FILE, files.FORMAT_1_RUN, files.MODEL_FILE, files.EXPORT_FILE),
    *(MANIFEST, files.EVALUATION_FILE, files.TRAINER_STATE, files.STATE_FILE, files.ROWS_FILE),
)
"""They change when a run starts, ends or is evaluated."""
TAIL_BYTES = 2**16
KEPT_RUNS = 512


class Record(BaseModel):
    """What changes seldom. It is empty until the run is ready for its first step."""

    model: str = ""
    dataset: list[str] = []
    measure: str = "loss"
    total_steps: int | None = None
    has_begun: bool = False
    is_finished: bool = False
    has_result: bool = False
    verdict: Verdict | None = None
    learned: bool | None = None


class Latest(BaseModel):
    """The end of the log."""

    step: int = 0
    total_steps: int | None = None
    seconds: FiniteFloat | None = None
    value: float | None = None
    """Of the stage's main measure."""


def require_own_files(folders: Folders, run: Path) -> None:
    """Refuses a run with a record that leads outside, or that would never end, as a pipe would."""
    for path in (run / name for name in (*DESCRIBING, files.LOG_FILE, files.GROUPS_FILE, RECORDS)):
        if path.is_symlink():
            folders.inside(path)
        if path.name != RECORDS and path.exists() and not path.is_file():
            raise ConfigError(_("{file} is not a plain file.", file=folders.name_of(path)))


def stamps_of(run: Path) -> tuple[str, ...]:
    return tuple(file_stamp(run / name) for name in DESCRIBING)


def record_of(run: Path) -> Record:
    return _record_at(run, stamps_of(run), LANGUAGE.get())


@lru_cache(KEPT_RUNS)
def _record_at(run: Path, stamps: tuple[str, ...], language: str) -> Record:
    stored, settings = run_record(run), run_settings(run)
    if not stored and (run / files.RUN_FILE).exists():
        raise ConfigError(_("{file} is damaged, or is not seetune's.", file=files.RUN_FILE))
    is_own = bool(stored) and holds_its_result(run)
    evaluation = _evaluation(run) if is_own else {}
    return Record(
        model=settings.get("model_name_or_path", ""),
        dataset=settings.get("dataset") or [],
        measure=stage_of(settings).main_measure,
        total_steps=stored.get("total_steps"),
        has_begun=bool(stored),
        # Earlier releases have left neither a mark of the end nor a status.
        is_finished="finished" in stored or (is_own and not (run / files.STATUS_FILE).exists()),
        has_result=has_result(run),
        verdict=verdict_of(evaluation),
        learned=evaluation.get("learned"),
    )


def _evaluation(run: Path) -> Evaluation:
    """Returns the newest, if it is of these weights. The manifest has their digests, which take long to compute."""
    stored, listed = files.read_json(run / files.EVALUATION_FILE), read_manifest(run)
    digests = [listed[path.name].xxh128 for path in files.matching(run, files.WEIGHT_FILES) if path.name in listed]
    return stored if stored.get("folder_weights") == digest_of(sorted(map(str, digests))) else {}


def latest_of(run: Path, measure: str) -> Latest:
    return _latest_at(run, file_stamp(run / files.LOG_FILE), measure)


@lru_cache(KEPT_RUNS)
def _latest_at(run: Path, stamp: str, measure: str) -> Latest:
    if not stamp:
        return Latest()
    with (run / files.LOG_FILE).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        entries = entries_in(file.read(TAIL_BYTES))
    values = [entry[measure] for entry in entries if measure in entry and not entry.get("skipped")]
    last: dict[str, Any] = max(entries, key=lambda entry: entry["step"], default={})
    return Latest(**last | {"value": values[-1] if values else None})
