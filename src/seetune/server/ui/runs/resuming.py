"""Starts a run that has not finished again, with the settings that it has stored."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from seetune.config.dialects.dataset_info import names_files
from seetune.config.own_code import CODE_KEYS, is_own_code, names_code
from seetune.config.paths import PATH_KEYS
from seetune.config.runs import absolute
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
from seetune.training.checkpoints.folder import checkpoint_folders, read_checkpoint

_AS_A_RESUME = {"overwrite_output_dir": False, "resume_from_checkpoint": None, "force_resume": False}
"""The first start's values would begin again from step 1, or go back to an older checkpoint."""
_NEED_TRUST = ("custom_metric", "allow_media_hosts", "report_to", "use_swanlab")


@dataclass(frozen=True)
class Resumption:
    """The command that goes on with a run."""

    step: int
    """That of its checkpoint, or 0 if it has none."""
    directory: Path
    settings: dict[str, Any]
    untrusted: dict[str, Any]
    """The settings that run code or contact hosts. The folder may be somebody else's, so the user must agree."""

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
        settings |= {key: _found(there, key, settings[key], started_in) for key in PATH_KEYS & settings.keys()}
    asking = [*_NEED_TRUST, *(CODE_KEYS if names_code(settings) and not is_own_code(settings, directory) else ())]
    own = settings | _AS_A_RESUME | {"output_dir": detached.as_argument(Folders(directory), run.folder)}
    return Resumption(step, directory, own, {key: settings[key] for key in asking if settings.get(key)})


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


def _found(folders: Folders, key: str, value: Any, started_in: Path) -> Any:
    """Returns a path as the new working directory finds it. It stays if the file has come along."""
    if isinstance(value, list):
        return [_found(folders, key, item, started_in) for item in value]
    if not isinstance(value, str) or (folders.holds(value) and names_files(str(folders.home / value))):
        return value
    whole = absolute(value, str(folders.home / started_in))
    # dataset_dir has a default, which most runs do not use, and which must not get them refused.
    return value if key == "dataset_dir" and not folders.holds(whole) else whole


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
