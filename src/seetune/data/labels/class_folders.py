"""Class folders: each sub-folder is a class, and holds its pictures."""

import os
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

from seetune.config.datasets import LabelSet
from seetune.config.label_files import PICTURE_SUFFIXES, entries_of, files_in, is_picture
from seetune.data.labels.labelled import LabelFile, Labelled


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    """The classes take turns, so that `max_samples` keeps some of each. A split beside them is no class."""
    names, loose = entries_of(part)
    names = [name for name in names if os.path.abspath(part / name) not in labels.parts]  # noqa: PTH100
    by_class = [[(file, name) for file in files_in(part / name, PICTURE_SUFFIXES, with_splits=True)] for name in names]
    by_class.append([(part / name, "") for name in loose if is_picture(name)])
    for file, name in (one for turn in zip_longest(*by_class) for one in turn if one):
        place = str(file.absolute())
        label = labels.names.get(int(name), name) if name.isdecimal() else name
        yield LabelFile(str(file), partial(_read, place, label), (place,), has_text=False)


def _read(place: str, name: str) -> Iterator[Labelled]:
    # macOS stores an accent apart from its letter, and nobody types it so.
    yield Labelled([place], classes=[unicodedata.normalize("NFC", name.strip())] if name.strip() else [])
