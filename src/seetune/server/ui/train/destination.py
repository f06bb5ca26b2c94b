"""The folder of a new run. The page never starts one where another lies."""

import re
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from seetune.core import files
from seetune.core.folders import Folders
from seetune.core.status import read_status
from seetune.server.ui import detached
from seetune.server.ui.draft import as_typed

_OF_A_RUN = (files.RUN_FILE, files.LOG_FILE, files.TRAINER_STATE, *files.OF_A_MODEL, "checkpoint-[0-9]*")
_SAY_NOTHING = {"train", "data", "dataset", "rows", "images", "annotations", ""}
"""A set of such a name is named after its folder."""
LONGEST_NAME = 40


def is_taken(run: Path) -> bool:
    """A start that was refused leaves its folder free."""
    return bool(files.matching(run, _OF_A_RUN)) or is_training(run)


def is_training(run: Path) -> bool:
    """A command that the page has just started has no status yet."""
    status, commands = read_status(run), detached.commands_in(run)
    return bool(status and status.is_live(run)) or any(one.is_running and one.name == "train" for one in commands)


def usual_name(folders: Folders, settings: dict[str, Any]) -> str:
    """Returns a free name under saves, after the first data set."""
    first = re.split("[,@#%]", as_typed(settings.get("dataset")))[0]
    words = (re.sub(r"\W+", "-", part.partition(".")[0]).strip("-") for part in reversed(PurePath(first).parts))
    name = next((word for word in words if word.lower() not in _SAY_NOTHING), "run")
    return free_name(folders, f"saves/{name[:LONGEST_NAME]}")


def free_name(folders: Folders, name: str) -> str:
    """Returns the name, or else the same with the next number that nothing has."""
    stem = re.sub(r"-[1-9][0-9]?$", "", name)
    names = (f"{stem}-{number}" if number > 1 else name for number in count(1))
    return next(one for one in names if not (folders.home / one).exists() and not (folders.home / one).is_symlink())
