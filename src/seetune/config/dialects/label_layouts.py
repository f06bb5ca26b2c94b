"""Tells the format of a folder of labelled pictures, and where its splits lie."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from seetune.config.datasets import LabelFormat, LabelSet
from seetune.config.dialects.class_names import (
    LISTS,
    found_from,
    is_yolo_file,
    listed_names,
    read_yolo_file,
    yolo_file_in,
)
from seetune.config.label_files import (
    FILES_TO_GLANCE_AT,
    folders_below,
    format_of,
    glance,
    is_picture,
    spellings_of,
)
from seetune.config.side_files import holds_rows
from seetune.config.split_names import in_other_splits, is_named, split_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.folders import OutsideError

_NO_CLASSES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations"}
_ONLY_SPLITS = {"test", "val", "validation"}
"""Unlike train and valid, these hardly name a class."""
_NAMED = 10
_LIST_FOLDERS = ("ImageSets/Main", "ImageSets", "", "splits")
_WHOLE_FILES: tuple[LabelFormat, ...] = ("COCO", "Label Studio", "WebDataset")
"""In these formats one file holds the labels of many pictures."""


@dataclass(frozen=True)
class Layout:
    """The format of a set, and its files and folders by the names that tell their splits."""

    format: LabelFormat
    folder: Path
    parts: dict[str, list[Path]]
    names: dict[int, str] = field(default_factory=dict)
    has_poses: bool = False
    overlaps: bool = False
    """Whether the parts of no split only repeat others, as VOC's trainval does."""
    notes: tuple[Note, ...] = ()
    by_lists: bool = False
    held_out: tuple[Path, ...] = ()

    @property
    def has_splits(self) -> bool:
        return any(map(split_of, self.parts))

    @property
    def everything(self) -> list[Path]:
        return list(dict.fromkeys(part for parts in self.parts.values() for part in parts))

    def label_set(self, more: Iterable[Path] = ()) -> LabelSet:
        own = [*self.everything, *more]
        # A split that is named by its own path must ask the same question as the others.
        named = own if self.format in (*_WHOLE_FILES, "imagefolder") or len(own) == 1 else []
        twins = [twin for part in named[:FILES_TO_GLANCE_AT] for twin in in_other_splits(part)]
        parts = tuple(sorted({os.path.abspath(part) for part in (*own, *twins)}))  # noqa: PTH100
        folder = os.path.abspath(self.folder)  # noqa: PTH100
        return LabelSet(
            format=self.format,
            folder=folder,
            parts=parts,
            names=self.names,
            has_poses=self.has_poses,
            by_lists=self.by_lists,
            held_out=tuple(map(os.path.abspath, self.held_out)),
        )


def layout_of_files(files: Sequence[Path], encoding: str) -> Layout | None:
    """Returns the layout of files that were named themselves."""
    folder, parts = files[0].parent, {str(file): [file] for file in files}
    if all(file.stem == "metadata" and file.suffix.lower() != ".xlsx" for file in files):  # a workbook has sheets
        return Layout("imagefolder", folder, parts)
    if folder.parent.name == "ImageSets" and files[0].suffix == ".txt":
        return Layout("Pascal VOC", folder.parent.parent, parts)
    found = [format_of(file, encoding) for file in files[:FILES_TO_GLANCE_AT] if file.suffix.lower() != ".txt"]
    if (format_ := next(filter(None, found), None)) is None:
        return None
    if format_ not in ("WebDataset", "Pascal VOC") and holds_rows(files, encoding):  # only JSON may be either
        return None
    names = listed_names([folder, folder.parent], encoding) if format_ == "WebDataset" else {}
    return Layout(format_, folder, parts, names)


def layout_of_yaml(file: Path, encoding: str) -> Layout | None:
    if not is_yolo_file(file, encoding):
        return None
    return _from_yaml(file, encoding) or _Folder(file.parent, None, encoding, file).yolo()


def layout_of_folder(folder: Path, split: str | None, encoding: str) -> Layout | None:
    yaml_file = yolo_file_in(folder, encoding)
    if yaml_file and (layout := _from_yaml(yaml_file, encoding)):
        return layout
    survey = _Folder(folder, split, encoding, yaml_file)
    found = survey.voc()
    # A set that has been converted is there twice, and perhaps only one of the two has its splits.
    if not (found and found.has_splits) and (whole := survey.whole_files()) and (whole.has_splits or not found):
        return survey.checked_for_splits(whole)
    if found:
        return found
    found = survey.beside_pictures("LabelMe", ".json") or survey.yolo() or survey.captions(0.5)
    if not found and (found := survey.class_folders()):
        found = survey.with_class_names(survey.with_empty_classes(found))
    found = found or survey.captions(0)
    return found and survey.with_lists(found)


def _from_yaml(file: Path, encoding: str) -> Layout | None:
    """Returns None if the file names only the classes."""
    read = read_yolo_file(file, encoding)
    try:
        bases = [found_from([file.parent], read.path) or file.parent, file.parent]
    except OutsideError:  # it is often another machine's, and a split that is not found without it is refused
        bases = [file.parent / read.path, file.parent]
    parts: dict[str, list[Path]] = defaultdict(list)
    notes = []
    for split in ("train", "val", "valid", "validation", "test"):
        for written in read.places(split):
            place = found_from(bases, written)
            if place:
                parts[split].append(place)
            elif split == "train" or len(read.places(split)) > 1:
                raise ConfigError(f"{file} has {split}: {written:.200}, which does not exist. Correct that path.")
            elif split != "test":  # Roboflow names a test split even if it exports none
                notes.append(Note(f"{file} has {split}: {written:.200}, which does not exist.", warning=True))
    if not parts:
        return None
    return Layout("YOLO", file.parent, dict(parts), read.numbered, bool(read.kpt_shape), notes=tuple(notes))


class _Folder:
    """The files below a folder, and each format's way to find its parts among them."""

    def __init__(self, folder: Path, split: str | None, encoding: str, yaml_file: Path | None) -> None:
        self._folder, self._split, self._encoding, self._yaml_file = folder, split, encoding, yaml_file
        self._files = dict(folders_below(folder, with_splits=True))
        # Read as one set, they would lose their splits.
        inner = [one.parent for one in self._files if one.name == "ImageSets"]
        inner += [one for one, names in self._files.items() if "data.yaml" in names]
        if (inner := [one for one in inner if one != folder]) and not (yaml_file or (folder / "ImageSets").is_dir()):
            raise ConfigError(f"{folder} holds a data set in a sub-folder. Name that, such as {inner[0]}.")

    def voc(self) -> Layout | None:
        layout = self.beside_pictures("Pascal VOC", ".xml")
        return layout and (self._by_lists(layout) or layout)

    def with_lists(self, layout: Layout) -> Layout:
        """Gives a set without splits those of its lists, if they name its pictures."""
        if layout.has_splits or not (listed := self._by_lists(layout)) or not listed.has_splits:
            return layout
        stems = {name.rpartition(".")[0] for names in self._files.values() for name in names if is_picture(name)}
        lines = (glance(file, self._encoding).strip().partition("\n")[0].strip() for file in listed.everything)
        if any(path.name in stems for line in lines for path in spellings_of(line)):
            return replace(listed, by_lists=True)
        return layout

    def checked_for_splits(self, layout: Layout) -> Layout:
        """Refuses labels without splits for pictures that have them."""
        holders = {self._part_of(one) for one, names in self._files.items() if any(map(is_picture, names))}
        splits = sorted({split_of(one.name) for one in holders if one != self._folder})
        if layout.format != "WebDataset" and not layout.has_splits and len(splits) > 1:
            raise ConfigError(
                f"{layout.everything[0]} is one file for the pictures of {', '.join(splits)}. Give each split its own, "
                "or name that file to use all its pictures."
            )
        return layout

    def _by_lists(self, layout: Layout) -> Layout | None:
        lists: dict[str, list[Path]] = {}
        for place in _LIST_FOLDERS:
            folder = self._folder / place
            names = self._named(folder, ".txt") if folder in self._files else []
            names = [name for name in names if place or split_of(name) or name == "trainval.txt"]
            # Beside test.jpg, test.txt is its label.
            stems = {name.rpartition(".")[0] for name in self._files.get(folder, ()) if is_picture(name)}
            lists = lists or {name: [folder / name] for name in names if name[:-4] not in stems}
        # Beside train.txt, cat_train.txt says which of its pictures show a cat.
        lists = {name: files for name, files in lists.items() if "_" not in name or name.split("_")[-1] not in lists}
        lists = {name: files for name, files in lists.items() if glance(files[0], self._encoding).strip()}
        if not lists:
            return None
        overlaps = all(split_of(name) or name == "trainval.txt" for name in lists)
        held_out = tuple(files[0] for name, files in lists.items() if split_of(name) == "validation")
        is_whole = self._split and is_named("trainval.txt", self._split)
        if held_out and "trainval.txt" in lists and "train" not in map(split_of, lists) and not is_whole:
            lists["train"] = lists.pop("trainval.txt")
            note = Note(f"{self._folder} has no train.txt, so training takes trainval.txt less {held_out[0].name}.")
            layout = replace(layout, held_out=held_out, notes=(*layout.notes, *(() if self._split else (note,))))
        return replace(layout, parts=lists, overlaps=overlaps)

    def beside_pictures(self, format_: LabelFormat, suffix: str) -> Layout | None:
        """For formats with one label file for each picture."""
        folders = [one for one in self._files if self._has(one, suffix, format_)]
        # A split whose few files are all damaged is still a split.
        damaged = [one for one in self._files if self._named(one, suffix) and self._part_of(one) != self._folder]
        return Layout(format_, self._folder, self._by_split([*folders, *damaged])) if folders else None

    def whole_files(self) -> Layout | None:
        near = [one for one in self._files if len(one.relative_to(self._folder).parts) <= 2]
        files = [one / name for one in near for name in self._named(one, (".json", ".tar"))]
        first = [one / name for one in near for name in self._named(one, (".json", ".tar"))[:FILES_TO_GLANCE_AT]]
        formats = {file: format_of(file, self._encoding) for file in first}
        if (format_ := next((one for one in _WHOLE_FILES if one in formats.values()), None)) is None:
            return None
        known = [file for file in first if formats[file] == format_]
        if format_ == "WebDataset":
            files = [file for file in files if file.suffix.lower() == ".tar"]
        else:
            # A damaged file has no format, and must not be passed over.
            alike = {*known, *(twin for file in known for twin in in_other_splits(file))}
            alike = {file.absolute() for file in alike}
            files = [f for f in files if f.absolute() in alike or format_of(f, self._encoding) == format_]
            # COCO itself has key points and captions of the same pictures beside its boxes.
            files = [file for file in files if file.name.startswith("instances")] or files
        names = listed_names([self._folder], self._encoding) if format_ == "WebDataset" else {}
        return Layout(format_, self._folder, {self._name_of(file): [file] for file in files}, names)

    def yolo(self) -> Layout | None:
        holders = [one for one, names in self._files.items() if not {*LISTS}.isdisjoint(names)]
        # Beside a list of classes, text files are no captions, however damaged they are.
        is_sure = self._yaml_file or (holders and self._pairs())
        if not (is_sure or any(self._has(one, ".txt", "YOLO") for one in self._files)):
            return None
        lists = {name: [self._folder / name] for name in self._named(self._folder, ".txt") if self._lists(name)}
        parts = lists or self._by_split(one for one, names in self._files.items() if any(map(is_picture, names)))
        if not parts:
            raise ConfigError(f"{self._folder} has YOLO labels but no pictures. Name the folder that holds both.")
        above = [self._folder.absolute().parent] if split_of(self._folder.absolute().name) else []
        if yaml_file := self._yaml_file or next(filter(None, (yolo_file_in(a, self._encoding) for a in above)), None):
            read = read_yolo_file(yaml_file, self._encoding)
            return Layout("YOLO", self._folder, parts, read.numbered, bool(read.kpt_shape))
        names = listed_names([*holders, *above], self._encoding)
        return Layout("YOLO", self._folder, parts, names)

    def captions(self, least_share: float) -> Layout | None:
        """Takes the folder if at least that share of its pictures has a caption."""
        pairs = self._pairs()
        pictures = sum(is_picture(name) for names in self._files.values() for name in names)
        if not pairs or sum(pairs.values()) < least_share * pictures:
            return None
        return Layout("caption pairs", self._folder, self._by_split(pairs))

    def _pairs(self) -> dict[Path, int]:
        """Counts, for each folder that has any, the pictures with a text file of their name."""
        pairs = {}
        for folder, names in self._files.items():
            texts = {name.removesuffix(".txt") for name in names if name.endswith(".txt")}
            if count := sum(is_picture(name) and name.rpartition(".")[0] in texts for name in names):
                pairs[folder] = count
        return pairs

    def class_folders(self) -> Layout | None:
        classes: dict[Path, list[str]] = defaultdict(list)
        for one, names in self._files.items():
            if one != self._folder and any(map(is_picture, names)):
                classes[one.parent].append(one.name)
        # Without train beside it, valid is a class, as is the train among CIFAR-100's hundred.
        usable = [
            holder
            for holder, names in classes.items()
            if _NO_CLASSES.isdisjoint(map(str.lower, names)) and 2 * sum(map(bool, map(split_of, names))) <= len(names)
        ]
        splits = [one for one in usable if one != self._folder and self._part_of(one) == one]
        splits = [one for one in splits if one.parent in (self._folder, self._folder / "data")]
        beside = [one for one in self._files if one.parent == self._folder and one.name.lower() in _ONLY_SPLITS]
        own = [name for name in classes[self._folder] if name.lower() not in _ONLY_SPLITS]
        if beside and len(own) > 1 and self._folder in usable and {*splits} <= {*beside}:
            return Layout("class folders", self._folder, self._by_split([self._folder, *beside]))
        if splits and (self._folder not in usable or any(len(classes[one]) > 1 for one in splits)):
            return Layout("class folders", self._folder, self._by_split(splits))
        if self._folder in usable and (len(classes[self._folder]) > 1 or split_of(self._folder.absolute().name)):
            return Layout("class folders", self._folder, {".": [self._folder]})
        if inner := [one for one in usable if len(classes[one]) > 1]:
            raise ConfigError(f"{self._folder} has a folder per class further down. Name that, such as {inner[0]}.")
        return None

    def with_empty_classes(self, layout: Layout) -> Layout:
        """Points out the folders that look like classes, but have no picture."""
        classes = self._classes(layout)
        if not (empty := [self._name_of(one) for one, is_filled in classes.items() if not is_filled]):
            return layout
        more = f" and {len(empty) - _NAMED} more" if len(empty) > _NAMED else ""
        text = f"{self._folder} has no picture in {', '.join(empty[:_NAMED])}{more}, so nothing is learned from there."
        return replace(layout, notes=(*layout.notes, Note(text, warning=True)))

    def with_class_names(self, layout: Layout) -> Layout:
        """Names numbered class folders by a list of classes, if the numbers tell whether it counts from 0 or 1."""
        classes = self._classes(layout)
        if not all(one.name.isdecimal() for one, is_filled in classes.items() if is_filled):
            return layout
        above = [self._folder.absolute().parent] if split_of(self._folder.absolute().name) else []
        if not (listed := listed_names([self._folder, *layout.everything, *above], self._encoding)):
            return layout
        numbers = {int(one.name) for one in classes if one.name.isdecimal()}
        names = listed if 0 in numbers else {number + 1: name for number, name in listed.items()}
        if numbers == names.keys() or (0 in numbers and numbers <= names.keys()):
            text = f"{self._folder}: the list of classes names the folders, so {min(names)} is {names[min(names)]}."
            return replace(layout, names=names, notes=(*layout.notes, Note(text)))
        text = (
            f"{self._folder}: the list of classes is not used, since its {len(listed)} names do not fit the folders' "
            "numbers. List one name for each folder, or rename the folders."
        )
        return replace(layout, notes=(*layout.notes, Note(text, warning=True)))

    def _classes(self, layout: Layout) -> dict[Path, bool]:
        """Returns the folder of each class in each split, with whether it has a picture at any depth."""
        holders = [one for one, names in self._files.items() if any(map(is_picture, names))]
        filled, parts = {above for one in holders for above in (one, *one.parents)}, set(layout.everything)
        return {one: one in filled for one in self._files if one.parent in parts and one not in parts}

    def _named(self, folder: Path, suffix: str | tuple[str, ...]) -> list[str]:
        return [name for name in self._files[folder] if name.lower().endswith(suffix)]

    def _has(self, folder: Path, suffix: str, format_: LabelFormat) -> bool:
        filled = (folder / name for name in self._named(folder, suffix) if glance(folder / name, self._encoding))
        return any(format_of(file, self._encoding) == format_ for file in islice(filled, FILES_TO_GLANCE_AT))

    def _lists(self, name: str) -> bool:
        """Returns whether it is one of Darknet's lists of a split's pictures."""
        if not split_of(name):
            return False
        return is_picture(glance(self._folder / name, self._encoding).strip().partition("\n")[0].strip())

    def _part_of(self, folder: Path) -> Path:
        """Returns the innermost folder around it that is named like a split, or else the whole."""
        for one in (folder, *folder.parents):
            if one == self._folder or split_of(one.name) or (self._split and is_named(one.name, self._split)):
                return one
        return self._folder

    def _by_split(self, folders: Iterable[Path]) -> dict[str, list[Path]]:
        return {self._name_of(part): [part] for part in sorted(set(map(self._part_of, folders)))}

    def _name_of(self, part: Path) -> str:
        return part.relative_to(self._folder).as_posix()
