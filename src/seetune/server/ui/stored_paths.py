"""The paths in the settings of a run that was started in another folder."""

from pathlib import Path
from typing import Any

from seetune.config.runs import absolute
from seetune.core.folders import Folders


def found_again(folders: Folders, value: Any, started_in: str) -> Any:
    """Returns a setting as a command in the home folder must name it. A path outside is not looked at, and stays."""
    if isinstance(value, list):
        return [found_again(folders, item, started_in) for item in value]
    if not isinstance(value, str) or not folders.holds(Path(started_in, value)):
        return value
    whole = Path(absolute(value, str(folders.home / started_in)))
    return folders.name_of(whole) if whole.is_absolute() else value
