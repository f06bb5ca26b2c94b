"""COCO: one JSON file for many pictures, with lists of the pictures, their annotations and the classes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from seetune.config.datasets import LabelSet
from seetune.config.label_files import entries_of
from seetune.config.split_names import split_of
from seetune.core.errors import BadRow
from seetune.core.folders import is_in_sight
from seetune.data.labels.labelled import (
    INVALID_LABEL,
    Checked,
    Coordinate,
    Corners,
    LabelFile,
    Labelled,
    Name,
    Shape,
    by_picture,
    stated_size,
)
from seetune.data.sources.json_values import JsonStream
from seetune.data.sources.text_file import TextFile


class _Image(Checked):
    id: str
    file_name: str
    width: Coordinate | None = None
    height: Coordinate | None = None


class _Category(Checked):
    id: str
    name: Name


class _Owned(Checked):
    image_id: str


class _Box(_Owned):
    category_id: str
    bbox: tuple[Coordinate, Coordinate, Coordinate, Coordinate]
    iscrowd: bool | None = None


class _Caption(_Owned):
    caption: str


class _Kept(NamedTuple):
    """What stays in memory of a box. Its outline, which is most of the file, does not."""

    category: str
    corners: Corners
    is_crowd: bool


def label_files(part: Path, labels: LabelSet, encoding: str) -> Iterator[LabelFile]:
    folders = _picture_folders(part.absolute())
    yield LabelFile(str(part), partial(_read, part, folders, encoding), basis=tuple(map(str, folders)))


def _picture_folders(file: Path) -> list[Path]:
    """annotations/instances_val2017.json has its pictures in val2017 or images/val2017. Other sets use the others."""
    split = split_of(file.name)
    tops = [file.parent, file.parent.parent] if file.parent.name.lower() == "annotations" else [file.parent]
    places = (top / name for top in tops for name in ("", "images", "data", "JPEGImages"))
    holders = [place for place in places if is_in_sight(place) and place.is_dir()]
    inner = [holder / name for holder in holders for name in entries_of(holder)[0]]
    own = [one for one in inner if file.stem.endswith(one.name)]
    own += [one for one in inner if split and split_of(one.name) == split]
    return list(dict.fromkeys([*own, *(one / "images" for one in own if (one / "images").is_dir()), *holders]))


def _read(file: Path, folders: list[Path], encoding: str) -> Iterator[Labelled | BadRow]:
    images, names, annotations = _lists(file, encoding)
    # Only a name that is unique may be looked for without its folder.
    plain = Counter(PureWindowsPath(image.file_name).name for image in images.values())
    for image in sorted(images.values(), key=lambda image: by_picture(image.file_name)):
        own, written = annotations.get(image.id, []), image.file_name
        boxes = [one for one in own if isinstance(one, _Kept)]
        if bad := next((one for one in own if isinstance(one, BadRow)), None):
            yield BadRow(bad.kind, f"for {written:.200}, {bad}")
        elif unknown := [box.category for box in boxes if box.category not in names]:
            fault = f"a box of {written:.200} has the category_id {unknown[0]:.40}, which categories lacks"
            yield BadRow(INVALID_LABEL, f"{fault}; add it there")
        else:
            name = PureWindowsPath(written).name
            spellings = dict.fromkeys([written.replace("\\", "/"), *([name] if plain[name] == 1 else [])])
            shapes = [Shape(names[box.category], box.corners, "crowd" if box.is_crowd else None) for box in boxes]
            yield Labelled(
                [*(str(folder / one) for one in spellings for folder in folders), written],
                shapes if annotations else None,  # a test split often comes without labels
                size=stated_size(image.width, image.height),
                answer=[one for one in own if isinstance(one, str)],
            )
    for stray in sorted(annotations.keys() - images.keys()):
        yield BadRow(INVALID_LABEL, f"annotations have the image_id {stray:.40}, which images lacks; add it there")


def _lists(file: Path, encoding: str) -> tuple[dict[str, _Image], dict[str, str], dict[str, list[object]]]:
    """Reads the file as a stream, in whichever order it has its lists."""
    images: dict[str, _Image] = {}
    names: dict[str, str] = {}
    annotations: dict[str, list[object]] = defaultdict(list)
    with closing(TextFile(file, "", encoding)) as text:
        stream = JsonStream(text)
        for key in stream.keys():  # noqa: SIM118 (no dict)
            if stream.peek() != "[" and key not in ("images", "categories", "annotations"):
                stream.value()
                continue
            for number, item in enumerate(stream.items(), start=1):
                where = f"entry {number} of {key:.40}"
                if key == "annotations":
                    owner, annotation = _annotation(item, where)
                    annotations[owner].append(annotation)
                elif key == "images":
                    image = _Image.read(item, where)
                    if images.setdefault(image.id, image) != image:
                        raise ValueError(f"two entries of images have the id {image.id:.40}")
                elif key == "categories":
                    category = _Category.read(item, where)
                    if names.setdefault(category.id, category.name) != category.name:
                        raise ValueError(f"two entries of categories have the id {category.id:.40}")
        if stream.peek():
            raise ValueError("more follows after its object; give each export a file of its own")
    if not images:
        raise ValueError("it lists no images")
    return images, names, annotations


def _annotation(item: object, where: str) -> tuple[str, _Kept | str | BadRow]:
    try:
        if isinstance(item, dict) and "caption" in item and "bbox" not in item:
            caption = _Caption.read(item, where)
            return caption.image_id, caption.caption.strip()
        box = _Box.read(item, where)
    except BadRow as bad:
        return _Owned.read(item, where).image_id, bad
    x, y, width, height = box.bbox
    return box.image_id, _Kept(box.category_id, (x, y, x + width, y + height), bool(box.iscrowd))
