"""Caption pairs: a.txt beside a.jpg."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from seetune.config.datasets import LabelSet
from seetune.config.label_files import PICTURE_SUFFIXES, files_in
from seetune.data.labels.labelled import LabelFile, Labelled, by_picture, small_text


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    for picture in sorted(files_in(part, PICTURE_SUFFIXES), key=by_picture):
        file, place = picture.with_suffix(".txt"), str(picture.absolute())
        yield LabelFile(str(file), partial(_read, file, place, encoding), (place,))


def _read(file: Path, place: str, encoding: str) -> Iterator[Labelled]:
    yield Labelled([place], answer=small_text(file, encoding).strip() if file.exists() else None)
