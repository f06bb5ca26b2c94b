"""A set of labelled pictures as a whole: its label files, its classes and the records of one split."""

import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from seetune.config.datasets import DatasetSpec, LabelFormat, LabelSet
from seetune.config.schema import RowSettings
from seetune.core.errors import BadRow
from seetune.core.events import Alive, Reporter, Working
from seetune.core.folders import require_readable
from seetune.core.remembering import remembered
from seetune.core.task import ClassList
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
from seetune.data.labels.pictures import one_for_each_picture
from seetune.data.labels.rows import Asking, LabelledRow
from seetune.data.labels.split_lists import only_listed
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
_FOR_ONE_PICTURE = {"Pascal VOC": (".xml", voc.read_file), "LabelMe": (".json", labelme.read_file)}
_DAMAGE = (*DAMAGE, RecursionError, LookupError, ParseError, tarfile.TarError)


def open_labels(spec: DatasetSpec, labels: LabelSet, settings: RowSettings, report: Reporter) -> list[Source]:
    """Returns a source for each label file of the split, so that a problem names the file to open."""
    classes = labels.classes or classes_in(labels, spec.encoding, report)
    asking = Asking(classes.for_boxes, classes.names, settings.prompt)
    roots_in = cache(lambda folder: roots_for(folder, spec))
    sources = []
    for file in _label_files(spec.files, labels, spec.encoding):
        path = Path(file.path)
        read = (str(path.absolute()),) if file.has_text else ()
        basis = file.pictures, file.basis
        sources.append(Source(file.path, read, partial(_records, file, asking), roots_in(path.parent), basis))
    return first_rows(sources, spec.first_rows)


def classes_in(labels: LabelSet, encoding: str, report: Reporter) -> ClassList:
    """Returns the classes that its labels use in any split.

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
    for_boxes, names = remembered("classes", [labels.model_dump(), encoding, seen], survey, ())
    return ClassList(for_boxes=for_boxes, names=names)


def _label_files(parts: Sequence[str], labels: LabelSet, encoding: str) -> list[LabelFile]:
    """Each once, since the lists of splits may overlap."""
    files = {(file.path, file.pictures): file for file in _listed(parts, labels, encoding)}
    for file in files.values():
        if file.has_text:
            require_readable(file.path)
    if labels.held_out and [Path(part).name for part in parts] == ["trainval.txt"]:
        held_out = {os.path.abspath(file.path) for file in _listed(labels.held_out, labels, encoding)}  # noqa: PTH100
        return [file for file in files.values() if os.path.abspath(file.path) not in held_out]  # noqa: PTH100
    return list(files.values())


def _listed(parts: Sequence[str], labels: LabelSet, encoding: str) -> Iterable[LabelFile]:
    for part in parts:
        require_readable(part)
    reader = READERS[labels.format]
    files: Iterable[LabelFile]
    suffix, read = _FOR_ONE_PICTURE.get(labels.format, ("", None))
    if read and all(part.lower().endswith(suffix) and not Path(part).is_dir() for part in parts):
        # The matches of a pattern go together, or each would have their folder listed again.
        files = one_for_each_picture(map(Path, parts), None, partial(read, encoding=encoding))
    elif labels.by_lists:
        whole = list(reader(Path(labels.folder), labels, encoding))
        files = (file for part in parts for file in only_listed(whole, Path(part), encoding))
    else:
        files = (file for part in parts for file in reader(Path(part), labels, encoding))
    return files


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
