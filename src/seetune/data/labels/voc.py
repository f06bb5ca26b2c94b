"""Pascal VOC: an XML file for each picture, and lists of the splits in ImageSets/Main."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import ElementTree, EntitiesForbidden

from seetune.config.datasets import LabelSet
from seetune.config.label_files import files_in, is_picture
from seetune.core.digests import file_stamp
from seetune.core.errors import BadRow
from seetune.data.labels.labelled import (
    INVALID_LABEL,
    Checked,
    Coordinate,
    LabelFile,
    Labelled,
    Name,
    Shape,
    by_picture,
    listed_in,
    require_small,
    small_text,
    stated_size,
)
from seetune.data.labels.pictures import Pictures, likeliest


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
    files = _of_split(part, encoding) if part.suffix == ".txt" else files_in(part, (".xml",))
    pictures = Pictures()
    for file in sorted(files, key=by_picture):
        named = pictures.named_like(file)
        yield LabelFile(str(file), partial(_read, file, named, encoding), named)


def _of_split(listing: Path, encoding: str) -> list[Path]:
    root = listing.parent.parent.parent
    folder = next((root / name for name in ("Annotations", "annotations") if (root / name).is_dir()), root)
    files = []
    for line in listed_in(listing, encoding):
        file = folder / f"{line.rpartition('.')[0] if is_picture(line) else line}.xml"
        # The list of one class has 1, 0 or -1 after each name.
        marked = re.fullmatch(r"(.*\S)\s+(-1|0|1)", line)
        files.append(folder / f"{marked[1]}.xml" if marked and not file_stamp(file) else file)
    return files


def _read(file: Path, named: tuple[str, ...], encoding: str) -> Iterator[Labelled]:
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
