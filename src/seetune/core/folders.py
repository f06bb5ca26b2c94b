"""The folders outside of which the local page, and all that it starts, neither read nor write."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from seetune.core.errors import ConfigError

VARIABLE = "SEETUNE_FOLDERS"
"""How the page hands its folders to the processes that it starts."""


class OutsideError(ConfigError):
    """A path leads out of the folders."""


@dataclass(frozen=True)
class Folders:
    """Whole paths without links."""

    home: Path
    """Relative paths start here."""
    others: tuple[Path, ...] = ()

    @property
    def all(self) -> tuple[Path, ...]:
        return (self.home, *self.others)

    def holds(self, path: str | os.PathLike[str]) -> bool:
        return self._found(path) is not None

    def inside(self, path: str | os.PathLike[str], key: str | None = None) -> Path:
        """Returns the whole path, with its links followed. It need not exist. `key` is the setting that names it."""
        if found := self._found(path):
            return found
        raise OutsideError(
            f"{os.fspath(path)!r:.300} is outside {self.home}. To use it, restart `seetune ui` with --allow FOLDER.",
            key,
        )

    def name_of(self, path: Path) -> str:
        """Returns the path as a command in the home folder would name it."""
        return path.relative_to(self.home).as_posix() if path.is_relative_to(self.home) else str(path)

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(list(map(str, self.all)))}

    def _found(self, path: str | os.PathLike[str]) -> Path | None:
        try:
            whole = (self.home / Path(path).expanduser()).resolve()
        except (OSError, RuntimeError, ValueError):  # a loop of links, an unknown user or a NUL
            return None
        return whole if any(map(whole.is_relative_to, self.all)) else None


def own_folders() -> Folders | None:
    """Returns the folders that this process must keep to, if the page has started it."""
    if VARIABLE not in os.environ:
        return None
    home, *others = map(Path, json.loads(os.environ[VARIABLE]))
    return Folders(home, tuple(others))
