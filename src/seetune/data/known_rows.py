"""Which rows a model was trained on and which were held out, by their content. It is kept beside the weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from seetune.config.model_record import read_record
from seetune.core.files import FORMAT_VERSION, ROWS_FILE

if TYPE_CHECKING:  # `compare` reads these rows without torch
    from seetune.data.corpus import Corpus


@dataclass(frozen=True)
class KnownRows:
    """The hashes of the rows that a model was trained on, and of those that its run held out."""

    trained: np.ndarray
    """The run's training rows, with those of the runs that it went on from."""
    places: np.ndarray
    """The same rows, known by their text and the paths of their media."""
    pictures: np.ndarray
    """The `picture_id`s of those rows. Early runs of format 2 have none."""
    held_out: np.ndarray
    complete: bool
    """False if one of those runs has left no rows, as an export and format 1 do."""

    def write(self, folder: Path) -> None:
        np.savez(folder / ROWS_FILE, format_version=FORMAT_VERSION, **vars(self))

    def count_trained(self, corpus: "Corpus", ids: np.ndarray) -> int | None:
        """Counts the trained rows among `ids`. Returns None if it finds none, but may have missed some."""
        known = self.each_trained(corpus, ids)
        return known.count(True) or (0 if self.complete and None not in known else None)

    def each_trained(self, corpus: "Corpus", ids: np.ndarray) -> list[bool | None]:
        """Returns for each of `ids` whether it is a trained row, or None if that is not known."""
        found = np.isin(corpus.column("content")[ids], self.trained).tolist()
        saved_anew = np.isin(corpus.column("place")[ids], self.places).tolist()
        return [
            one or (False if self.complete and not anew else None) for one, anew in zip(found, saved_anew, strict=True)
        ]


def read_known_rows(folder: Path) -> KnownRows | None:
    with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(folder / ROWS_FILE) as file:
        trained, places, held_out = (file[name].astype(np.uint64) for name in ("trained", "places", "held_out"))
        pictures = file.get("pictures", trained[:0]).astype(np.uint64)
        return KnownRows(trained, places, pictures, held_out, bool(file["complete"]))
    return None


def trained_in(folders: Sequence[Path]) -> KnownRows:
    """Returns the rows that seetune trained the models in those folders on."""
    nothing = np.empty(0, dtype=np.uint64)
    found = {folder: read_known_rows(folder) for folder in folders}
    trained = np.unique(np.concatenate([nothing, *(rows.trained for rows in found.values() if rows)]))
    places = np.unique(np.concatenate([nothing, *(rows.places for rows in found.values() if rows)]))
    pictures = np.unique(np.concatenate([nothing, *(rows.pictures for rows in found.values() if rows)]))
    complete = all(rows.complete if rows else read_record(folder) is None for folder, rows in found.items())
    return KnownRows(trained, places, pictures, nothing, complete)
