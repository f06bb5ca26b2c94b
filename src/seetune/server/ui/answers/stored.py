"""A run's stored results, which may be large. A helper process parses each once, and keeps it while it is unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError
from PIL import UnidentifiedImageError

from seetune.core import files
from seetune.core.digests import digest_of, file_stamp
from seetune.core.errors import ConfigError
from seetune.core.folders import Folders
from seetune.reporting.evaluations import Evaluation, current_evaluations, served_evaluations, weights_in

WORKER = "pictures"


@dataclass(frozen=True)
class Stored:
    """One file of a run, as it is now."""

    path: Path
    stamp: str
    """It changes with the file and with the run's weights. It is empty if there is no such file."""

    @classmethod
    def of(cls, folders: Folders, run: Path, name: str) -> "Stored":
        """Refuses a run that has a link to a file outside the folders."""
        for path in run.iterdir():
            if path.is_symlink() and not path.is_dir():
                folders.inside(path)
        stamps = [file_stamp(path) for path in (run / name, *files.matching(run, files.WEIGHT_FILES))]
        return cls(run / name, stamps[0] and digest_of(stamps))

    @property
    def run(self) -> Path:
        return self.path.parent

    @property
    def written(self) -> float:
        return self.path.stat().st_mtime if self.stamp else 0

    @contextmanager
    def damage_explained(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, UndefinedError, UnidentifiedImageError):
            raise ConfigError(f"{self.path} is damaged. Move it away, and start its command again.") from None


@lru_cache(1)
def evaluations_in(stored: Stored) -> tuple[list[Evaluation], list[Evaluation]]:
    """Returns those of the run's model, and those of servers."""
    own = current_evaluations(stored.run)
    if not own:
        _whole(stored)
    return own, served_evaluations(stored.run)


@lru_cache(1)
def audit_in(stored: Stored) -> dict[str, Any]:
    """It is empty if the audit was of earlier weights."""
    audit = _whole(stored)
    return audit if audit["folder_weights"] == weights_in(stored.run) else {}


def _whole(stored: Stored) -> dict[str, Any]:
    if content := files.read_versioned(stored.path):
        return content
    raise ValueError(stored.path)
