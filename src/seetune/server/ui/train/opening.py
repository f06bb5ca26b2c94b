"""A YAML file or an earlier run's settings, as a new draft. Nothing is ever written back."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from seetune.config.dialects.arguments import config_text, merge
from seetune.config.own_code import CODE_KEYS, is_own_code, names_code
from seetune.config.paths import INPUT_KEYS
from seetune.config.schema import SECTION_OF, SECTIONS, STAGES
from seetune.config.stages.base import StageSettings
from seetune.config.stored_yaml import escaped
from seetune.config.values import Names, as_type
from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.core.folders import Folders
from seetune.reporting.words import _
from seetune.server.ui import detached
from seetune.server.ui.draft import with_key
from seetune.server.ui.runs.finding import is_run
from seetune.server.ui.stored_paths import found_again
from seetune.server.ui.train.destination import is_taken
from seetune.server.ui.yaml_text import line_of, written_in

SUFFIXES = (".yaml", ".yml")
DEEPEST, MOST_FOLDERS, MOST_ENTRIES, MOST_LISTED = 3, 300, 500, 200
"""The limits of the search for YAML files. Any other file can be named by its path."""
_OF_THAT_START = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "force_resume", "add_version")
_OF_A_RESUME = "\nresume_from_checkpoint: null\n"
"""The Runs view resumes with every key written out, which nobody wants to edit."""
_REACH_OUT = ("custom_metric", "allow_media_hosts", "push_to_hub", "env")
_RESOLVER = re.compile(r"(?<!\\)(\\\\)*\$\{.*:", re.DOTALL)
_ALWAYS_KEPT = ("train_vision", "train_projector", "train_language", "learning_rate")
"""Their defaults follow other keys."""
_NAMES_A_MODEL = re.compile(r"^model(_name_or_path)? *:", re.MULTILINE)


def opened(folders: Folders, name: str) -> str:
    path = folders.inside(name)
    if path.name == files.CONFIG_FILE:
        path = path.parent
    elif path.parent.parent.name == detached.RECORDS:
        path = path.parents[2]
    if path.is_dir():
        return _of_run(folders, folders.inside(path))
    if not (path.is_file() and path.suffix.lower() in (*SUFFIXES, ".json")):
        raise ConfigError(_("{name} is neither a YAML file nor the folder of a run.", name=name))
    return _text_of(path)


def last_start(folders: Folders, run: Path) -> tuple[detached.Command, str] | None:
    """Returns the last `train` that this view has started there, with its YAML."""
    for command in reversed(detached.commands_in(run)):
        file = command.folder / "settings.yaml"
        if command.name == "train" and folders.holds(file) and file.is_file():
            with suppress(ConfigError):
                if _OF_A_RESUME not in (text := _text_of(file)):
                    return command, text
    return None


def _text_of(file: Path) -> str:
    return re.sub(r"\r\n?", "\n", config_text(file))  # as the editor has it


def _of_run(folders: Folders, run: Path) -> str:
    stored, started = folders.inside(run / files.CONFIG_FILE), last_start(folders, run)
    if started and not (stored.is_file() and stored.stat().st_mtime > _last_write(started[0].folder)):
        draft = started[1]  # it has the user's comments, and no later command has replaced the run
    elif stored.is_file():
        draft = _changed_settings(folders, run, merge(stored, {}))
    else:
        raise ConfigError(_("{name} is neither a YAML file nor the folder of a run.", name=folders.name_of(run)))
    for key in written_in(draft).keys() & (_OF_THAT_START if is_taken(run) else ()):
        draft = with_key(draft, key, None)
    return trusted(folders, draft)


def _last_write(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in folder.iterdir())


def trusted(folders: Folders, draft: str) -> str:
    """Turns into comments what a run's folder is not trusted with, since it may be somebody else's."""
    written = {key: value for key, value in written_in(draft).items() if value}
    keys = [key for key in written if key in _REACH_OUT or _RESOLVER.search(str(written[key]))]
    code = {key: as_type(key, Names, written[key]) for key in CODE_KEYS if key in written}
    if (names_code(code) or "${" in str(code)) and not is_own_code(code, folders.home):
        keys += [key for key in code if key not in keys]
    if not keys:
        return draft
    for key in keys:
        draft = with_key(draft, key, None)
    lines = [
        "These would run code, read variables or contact hosts. If the run is yours, remove the # before each key."
    ]
    lines += [line_of(key, written[key]) for key in keys]
    return draft + "\n" + "".join(f"# {line}\n" for line in lines)


def _changed_settings(folders: Folders, run: Path, stored: dict[str, Any]) -> str:
    """A run stores every key. The draft gets those that say something."""
    kept = {*_ALWAYS_KEPT}
    own_splits = [f"{name}@validation" for name in as_type("dataset", Names, stored.get("dataset") or ())]
    if own_splits and stored.get("eval_dataset") == own_splits:
        del stored["eval_dataset"]  # it is found again, also for other data
    elif not stored.get("eval_dataset"):
        kept.add("val_size")
    if STAGES.get(str(stored.get("stage")), StageSettings).packs_by_default:
        kept.add("packing")
    if stored.get("template"):
        kept.add("enable_thinking")
    settings = {key: value for key, value in stored.items() if key in kept or value != _default(key)}
    record = files.read_json(folders.inside(run / files.MODEL_FILE))
    if isinstance(started_in := record.get("working_directory"), str):
        for key in settings.keys() & INPUT_KEYS:
            settings[key] = found_again(folders, settings[key], started_in)
    lines = [line_of(key, _single(value)) for key, value in escaped(settings).items() if key not in _OF_THAT_START]
    note = "# Remove the revision for another model.\n"
    return "".join(f"{note * line.startswith('model_revision:')}{line}\n" for line in lines)


def _single(value: Any) -> Any:
    """A list of one name reads the same as that name."""
    is_one = isinstance(value, list) and len(value) == 1 and re.fullmatch(r"[\w./@-]+", str(value[0]))
    return value[0] if is_one and isinstance(value[0], str) else value


def _default(key: str) -> Any:
    default = SECTIONS[SECTION_OF[key]].model_fields[key].default if key in SECTION_OF else None
    return list(default) if isinstance(default, tuple) else default


def config_files(folders: Folders) -> list[str]:
    """Returns the YAML files near the top of the folders that name a model. Others, such as YOLO's, are no configs."""
    found = (path for path in _files(folders) if folders.holds(path) and _names_a_model(path))
    return sorted(map(folders.name_of, islice(found, MOST_LISTED)))


def _files(folders: Folders) -> Iterator[Path]:
    waiting = [(root, 1) for root in folders.all]
    for folder, depth in islice(waiting, MOST_FOLDERS):  # the list grows meanwhile
        with suppress(OSError), os.scandir(folder) as names:
            for entry in islice(names, MOST_ENTRIES):
                path = Path(entry)
                if path.suffix.lower() in SUFFIXES and entry.name != files.CONFIG_FILE and entry.is_file():
                    yield path
                elif depth < DEEPEST and entry.is_dir(follow_symlinks=False) and entry.name[0] != ".":
                    waiting += [] if is_run(path) else [(path, depth + 1)]


def _names_a_model(path: Path) -> bool:
    with suppress(ConfigError):
        return bool(_NAMES_A_MODEL.search(config_text(path)))
    return False
