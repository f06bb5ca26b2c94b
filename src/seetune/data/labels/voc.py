"""Pascal VOC: an XML file for each picture, and lists of the splits in ImageSets/Main."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import ElementTree, EntitiesForbidden

from seetune.config.datasets import LabelSet
from seetune.config.label_files import files_in
from seetune.core.errors import BadRow, DataError
from seetune.data.labels.labelled import (
    INVALID_LABEL,
    Checked,
    Coordinate,
    LabelFile,
    Labelled,
    Name,
    Shape,
    require_small,
    small_text,
    stated_size,
)
from seetune.data.labels.pictures import likeliest, one_for_each_picture
from seetune.data.labels.split_lists import listed_in, path_in


class _Size(Checked):
    width: Coordinate = 0
    height: Coordinate = 0


class _Object(Checked):
    name: Name
    difficult: bool = False
    xmin: Coordinate
    ymin: Coordinate
    xmax: Coordinate
    ymax: Coordinate

    def shape(self) -> Shape:
        """VOC counts pixels from 1 and includes the last, so a box starts one before xmin and ends at xmax.

        A click without a drag leaves equal corners, which are no box of one pixel. Tools that count from 0 write 0.
        """
        x1, y1 = (low - 1 if 1 <= low < high else low for low, high in ((self.xmin, self.xmax), (self.ymin, self.ymax)))
        return Shape(self.name, (x1, y1, self.xmax, self.ymax), "difficult" if self.difficult else None)


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    if part.suffix == ".txt":
        files = _of_split(part, Path(labels.folder), encoding)
    else:  # a copy of the labels may lie beside them
        files = files_in(part / "Annotations" if (part / "Annotations").is_dir() else part, (".xml",))
    return one_for_each_picture(files, part, partial(read_file, encoding=encoding))


def _of_split(listing: Path, root: Path, encoding: str) -> list[Path]:
    root = root if listing.is_absolute() else Path(os.path.relpath(root))
    by_stem = defaultdict(list)
    for file in files_in(root, (".xml",), with_splits=True):
        by_stem[file.stem].append(file)
    found = []
    for line in listed_in(listing, encoding):
        path = path_in(line, by_stem)
        own = by_stem.get(path.name) or [root / "Annotations" / f"{path.name}.xml"]
        # Sub-folders may use the same names.
        own = [one for one in own if len(own) == 1 or one.parent.name == (path.parent.name or "Annotations")]
        if len(own) != 1:
            raise DataError(f"{listing} lists {line:.200}, and several label files have that name. Rename them.")
        found += own
    return found


def read_file(file: Path, named: tuple[str, ...], encoding: str) -> Iterator[Labelled]:
    require_small(file)
    try:
        root = ElementTree.fromstring(_content(file, encoding))
    except EntitiesForbidden:
        raise BadRow(INVALID_LABEL, "the XML declares entities, which are never expanded; write them out") from None
    if root.tag != "annotation":
        raise BadRow(INVALID_LABEL, f"the XML starts with <{root.tag:.40}>, not with VOC's <annotation>; move it away")
    size = _Size.read(_texts(root.find("size")), "size")
    # Only an object's own children count, since each of its parts has a name and a bndbox too.
    objects = (_texts(one) | _texts(one.find("bndbox")) for one in root.findall("object"))
    shapes = [_Object.read(one, f"object {number}").shape() for number, one in enumerate(objects, start=1)]
    places = likeliest(named, _texts(root).get("filename"), file)
    yield Labelled(places, shapes, size=stated_size(size.width, size.height))


def _content(file: Path, encoding: str) -> str:
    """A file's own declaration names its encoding."""
    with file.open("rb") as stream:
        declared = re.match(rb"<\?xml[^>]*encoding=[\"']([\w-]+)", stream.read(200))
    own = declared[1].decode().lower() if declared else "utf-8"
    return small_text(file, encoding if own.startswith("utf") else own).lstrip()


def _texts(element: Element | None) -> dict[str, Any]:
    children = () if element is None else element
    return {child.tag: text for child in children if (text := (child.text or "").strip()) and text != "Unspecified"}
