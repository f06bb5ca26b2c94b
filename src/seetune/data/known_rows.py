"""Which rows a model was trained on and which were held out, by their content. It is kept beside the weights."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from seetune.core.files import FORMAT_VERSION, ROWS_FILE


@dataclass(frozen=True)
class KnownRows:
    trained: np.ndarray
    """The run's training rows, with those of the runs that it went on from."""
    held_out: np.ndarray

    def write(self, folder: Path) -> None:
        np.savez(folder / ROWS_FILE, format_version=FORMAT_VERSION, trained=self.trained, held_out=self.held_out)


def read_known_rows(folder: Path) -> KnownRows | None:
    with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(folder / ROWS_FILE) as file:
        return KnownRows(file["trained"].astype(np.uint64), file["held_out"].astype(np.uint64))
    return None


def trained_in(folders: Iterable[Path]) -> np.ndarray:
    """The rows that any of the models in those folders is known to have been trained on."""
    found = [rows.trained for rows in map(read_known_rows, folders) if rows]
    return np.unique(np.concatenate([np.empty(0, dtype=np.uint64), *found]))
