"""A set of labelled pictures as a whole: its label files, its classes and the records of one split."""

import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from seetune.config.datasets import DatasetSpec, LabelFormat, LabelSet
from seetune.config.schema import RowSettings
from seetune.core.errors import BadRow, DataError, did_you_mean
from seetune.core.events import Alive, Note, Reporter, Working
from seetune.core.remembering import remembered
from seetune.data.labels import (
    captions,
    class_folders,
    coco,
    image_folders,
    label_studio,
    labelme,
    voc,
    webdataset,
    yolo,
)
from seetune.data.labels.labelled import INVALID_LABEL, LabelFile, Labelled
from seetune.data.labels.rows import Asking, LabelledRow
from seetune.data.media.finder import look_at
from seetune.data.sources.files import DAMAGE
from seetune.data.sources.limits import UNREADABLE
from seetune.data.sources.records import Source, first_rows, roots_for

READERS: dict[LabelFormat, Callable[[Path, LabelSet, str], Iterable[LabelFile]]] = {
    "Pascal VOC": voc.label_files,
    "COCO": coco.label_files,
    "YOLO": yolo.label_files,
    "LabelMe": labelme.label_files,
    "Label Studio": label_studio.label_files,
    "class folders": class_folders.label_files,
    "imagefolder": image_folders.label_files,
    "caption pairs": captions.label_files,
    "WebDataset": webdataset.label_files,
}
"""Each lists the label files of one part of a set, given their encoding."""
_DAMAGE = (*DAMAGE, RecursionError, LookupError, ParseError, tarfile.TarError)


def open_labels(spec: DatasetSpec, labels: LabelSet, settings: RowSettings, report: Reporter) -> list[Source]:
    """Returns a source for each label file of the split, so that a problem names the file to open."""
    for_boxes, classes = _classes(labels, spec.encoding, report)
    asking = Asking(for_boxes, tuple(sorted({*settings.classes})) or classes, settings.prompt)
    roots_in = cache(lambda folder: roots_for(folder, spec))
    sources = []
    for number, file in enumerate(_label_files(spec.files, labels, spec.encoding)):
        path = Path(file.path)
        read = (str(path.absolute()),) if file.has_text else ()
        basis = file.pictures, file.basis, None if number else astuple(asking)
        sources.append(Source(file.path, read, partial(_records, file, asking), roots_in(path.parent), basis))
    return first_rows(sources, spec.first_rows)


def check_classes(specs: Sequence[DatasetSpec], settings: RowSettings, report: Reporter) -> None:
    """Refuses a name in `classes` that no set has, and warns of sets that ask different questions."""
    found = {spec.name: _classes(spec.labels, spec.encoding, report) for spec in specs if spec.labels}
    real = sorted({name for _, names in found.values() for name in names})
    if settings.classes and specs and not real:
        report(Note("classes: no effect, because no data set is made of pictures with classes or boxes.", True))
    elif unknown := [name for name in settings.classes if name not in real] if real else []:
        listed = ", ".join(real[:100]) + (f" and {len(real) - 100:,} more" if len(real) > 100 else "")
        hint = did_you_mean(unknown[0], real)
        raise DataError(f"classes: no label has the class '{unknown[0]}'.{hint} The classes are {listed}.")
    questions = {Asking(*one, None).question(): name for name, one in found.items() if one[1]}
    if len(questions) > 1 and not (settings.classes or settings.prompt):
        text = f"{' and '.join(list(questions.values())[:2])} have different labels, so their questions differ."
        report(Note(f"{text} For one question, set classes or prompt.", warning=True))


def _classes(labels: LabelSet, encoding: str, report: Reporter) -> tuple[bool, tuple[str, ...]]:
    """Returns whether the set has boxes, and the classes that its labels use in any split.

    Classes that are only declared do not count, since VOC and LabelMe declare none, and Roboflow one too many.
    """
    report(Working(f"finding the classes of {Path(labels.folder).name}", slow=True))
    files = _label_files(labels.parts, labels, encoding)

    def survey() -> tuple[bool, tuple[str, ...]]:
        of_boxes, of_pictures = set[str](), set[str]()
        for file in files:
            report(Alive())
            for labelled in _read(file):
                if isinstance(labelled, Labelled):
                    of_boxes.update(shape.name for shape in labelled.shapes or ())
                    of_pictures.update(labelled.classes)
        return bool(of_boxes), tuple(sorted(of_boxes or of_pictures))

    seen = [(file.path, file.has_text and look_at(file.path).digest) for file in files]
    return remembered("classes", [labels.model_dump(), encoding, seen], survey, ())


def _label_files(parts: Iterable[str], labels: LabelSet, encoding: str) -> list[LabelFile]:
    """Each once, since the lists of splits may overlap."""
    files = (file for part in parts for file in READERS[labels.format](Path(part), labels, encoding))
    return list({(file.path, file.pictures): file for file in files}.values())


def _read(file: LabelFile) -> Iterator[Labelled | BadRow | dict[str, Any]]:
    """A fault in one picture's file makes one bad row, which may be skipped. In a file of many it loses them all."""
    try:
        yield from file.read()
    except (BadRow, *_DAMAGE) as error:
        fault = f"{' '.join(str(error).split()):.400}"
        if file.pictures is None:
            yield BadRow(UNREADABLE, f"the labels cannot be read to their end: {fault}")
        elif isinstance(error, BadRow):
            yield error
        else:
            yield BadRow(INVALID_LABEL, f"the labels cannot be read ({fault}); correct them, or export them again")


def _records(file: LabelFile, asking: Asking) -> Iterator[tuple[Any, float]]:
    share = 0 if file.pictures is None else 1
    for record in _read(file):
        yield LabelledRow(record, asking) if isinstance(record, Labelled) else record, share
