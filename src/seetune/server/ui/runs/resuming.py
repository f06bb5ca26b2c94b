"""Starts a run that has not finished again, with the settings that it has stored."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from seetune.config.own_code import CODE_KEYS, is_own_code, names_code
from seetune.config.paths import PATH_KEYS
from seetune.config.schema import SECTION_OF, SECTIONS
from seetune.config.stored_yaml import to_yaml
from seetune.core import files
from seetune.core.digests import digest_of, file_stamp
from seetune.core.errors import ConfigError
from seetune.core.folders import Folders
from seetune.core.lineage import line_of
from seetune.reporting.stored_run import run_record, run_settings
from seetune.reporting.words import _
from seetune.server.ui import detached
from seetune.server.ui.runs.standing import Standing
from seetune.server.ui.stored_paths import found_again
from seetune.training.checkpoints.folder import checkpoint_folders, read_checkpoint

_AS_A_RESUME = {"overwrite_output_dir": False, "resume_from_checkpoint": None}
"""The first start's values would begin again from step 1, or go back to an older checkpoint."""
_NEED_TRUST = ("custom_metric", "allow_media_hosts", "use_swanlab")
_LOCAL_TRACKERS = {"none", "false", "tensorboard"}
_STORED = {key for key, section in SECTION_OF.items() if not SECTIONS[section].model_fields[key].exclude}
"""Any other key needs trust too. Somebody has added it, and it may push the model or set variables."""


@dataclass(frozen=True)
class Resumption:
    """The command that goes on with a run."""

    step: int
    """That of its checkpoint, or 0 if it has none."""
    directory: Path
    settings: dict[str, Any]
    untrusted: dict[str, Any]
    """The settings that run code or contact hosts. The folder may be somebody else's, so the user must agree."""
    started_outside: Path | None
    """Where the run was started, if the page may not look there."""

    @property
    def consent(self) -> str:
        """What the form sends, so that the user agrees only to what was shown."""
        return digest_of(self.untrusted)


def resumption_of(folders: Folders, run: Standing) -> Resumption | None:
    """Returns None if the run cannot go on."""
    if run.state not in ("stopped", "failed", "killed", "unfinished") or not run.record.has_begun:
        return None
    stored, settings = run_record(run.folder), run_settings(run.folder)
    step = _saved_step(folders, run.folder, stored)
    if not settings or (run.record.has_result and not step):
        return None
    started_in = Path(stored.get("working_directory", "."))
    directory = _directory(folders, run.folder, started_in, Path(settings.get("output_dir") or "."))
    if directory != started_in:
        there = Folders(directory, folders.all)
        settings |= {key: found_again(there, settings[key], str(started_in)) for key in PATH_KEYS & settings.keys()}
    asking = [*_NEED_TRUST, *(key for key in settings if key not in _STORED)]
    asking += CODE_KEYS if names_code(settings) and not is_own_code(settings, directory) else ()
    own = settings | _AS_A_RESUME | {"output_dir": detached.as_argument(Folders(directory), run.folder)}
    if {name.lower() for name in settings.get("report_to") or ()} - _LOCAL_TRACKERS:
        asking.append("report_to")
    untrusted = {key: settings[key] for key in asking if settings.get(key)}
    return Resumption(step, directory, own, untrusted, None if folders.holds(started_in) else started_in)


def resume(folders: Folders, run: Standing, consent: str) -> None:
    resumption = resumption_of(folders, run)
    if resumption is None:
        raise ConfigError(_("This run cannot be resumed now."))
    if resumption.untrusted and consent != resumption.consent:
        raise ConfigError(_("This run names code or hosts. Agree to them, or use Train again with changes."))
    detached.start(Folders(resumption.directory, folders.all), run.folder, ["train"], to_yaml(resumption.settings))


def _directory(folders: Folders, run: Path, started_in: Path, output: Path) -> Path:
    """Returns where the run was started, or where that folder has moved with it. Rows may name pictures from there."""
    moved = [parent for parent in run.parents if not output.is_absolute() and parent / output == run]
    places = [started_in, *moved] if started_in.is_absolute() else moved
    return next((folders.inside(place) for place in places if folders.holds(place) and place.is_dir()), folders.home)


def _saved_step(folders: Folders, run: Path, stored: dict[str, Any]) -> int:
    earlier = [Path(stored["resumed_from"])] if "resumed_from" in stored else []
    for folder in reversed([*earlier, *checkpoint_folders(run)]):
        state = folder / files.STATE_FILE
        stamp = folders.holds(state) and file_stamp(state)
        if step := stamp and _step_at(folder, stamp, tuple(line_of(stored))):
            return step
    return 0


@lru_cache(256)
def _step_at(folder: Path, stamp: str, line: tuple[tuple[str, int], ...]) -> int:
    checkpoint = read_checkpoint(folder)
    return checkpoint.progress.step if checkpoint and checkpoint.pieces and checkpoint.is_on(line) else 0
