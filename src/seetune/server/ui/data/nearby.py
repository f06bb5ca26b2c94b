"""The data and the models that lie near the top of the home folder, and what one folder holds. Both looks are short."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import islice
from pathlib import Path

from seetune.config.datasets import file_type
from seetune.config.dialects.data_files import NOT_DATA
from seetune.config.label_files import is_picture
from seetune.config.side_files import is_side_file
from seetune.config.split_names import split_of
from seetune.core.files import CONFIG_FILE
from seetune.core.folders import Folders

MOST_ENTRIES, MOST_LISTED = 100_000, 200
"""Of one folder: how many names are looked at, and how many of its folders and of its files are shown."""
GLANCED_ENTRIES, GLANCED_FOLDERS, DEPTH = 300, 100, 3
MOST_FOUND = 12
_OF_LABELS = {"annotations", "imagesets", "labels", "data.yaml", "metadata.csv", "metadata.jsonl", "dataset_dict.json"}
_OF_PROGRAMS = {"pyvenv.cfg", "conda-meta", "__init__.py"}
_NEVER_DATA = ("__pycache__", "__MACOSX", "node_modules")


@dataclass
class Listing:
    """The names in one folder. Pictures are only counted."""

    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    pictures: int = 0
    is_whole: bool = True
    links_out: list[str] = field(default_factory=list)
    """Nothing is known of what they lead to."""


@dataclass
class Nearby:
    data: list[Path] = field(default_factory=list)
    models: list[Path] = field(default_factory=list)


def listing_of(folders: Folders, folder: Path, wanted: str = "") -> Listing:
    """Returns the names that hold the text `wanted`, with data files before other files."""
    found = _listed(folders, folder, MOST_ENTRIES, wanted.casefold())
    if not found.is_whole and wanted not in (*found.folders, *found.files) and _is_entry(folders, folder, wanted):
        (found.folders if (folder / wanted).is_dir() else found.files).append(wanted)
    return Listing(
        nsmallest(MOST_LISTED, found.folders, str.casefold),
        nsmallest(MOST_LISTED, found.files, lambda name: (not file_type(name)[0], name.casefold())),
        found.pictures,
        found.is_whole and max(len(found.folders), len(found.files), len(found.links_out)) <= MOST_LISTED,
        nsmallest(MOST_LISTED, found.links_out, str.casefold),
    )


def _is_entry(folders: Folders, folder: Path, name: str) -> bool:
    is_name = name and name == Path(name).name and not name.startswith(".")
    return bool(is_name) and folders.holds(folder / name) and os.path.exists(folder / name)  # noqa: PTH110 (long text)


def _listed(folders: Folders, folder: Path, most: int, wanted: str = "") -> Listing:
    found = Listing()
    with os.scandir(folder) as entries:
        for entry in islice(entries, most):
            name = entry.name
            if name.startswith(".") or wanted not in name.casefold():
                continue
            if is_picture(name) and not entry.is_dir(follow_symlinks=False):
                found.pictures += 1
            elif entry.is_symlink() and not folders.holds(entry.path):
                found.links_out.append(name)
            elif entry.is_dir():
                found.folders.append(name)
            elif entry.is_file():
                found.files.append(name)
        found.is_whole = next(entries, None) is None
    return found


def _glance(folders: Folders, folder: Path) -> Listing:
    with suppress(OSError):
        return _listed(folders, folder, GLANCED_ENTRIES)
    return Listing()


def nearby(folders: Folders) -> Nearby:
    """It only guesses by names, since `resolve` would list every picture."""
    found, pending = Nearby(), deque((root, 0) for root in folders.all)
    for _ in range(GLANCED_FOLDERS):
        if not pending:
            break
        folder, depth = pending.popleft()
        own = _glance(folders, folder)
        if "config.json" in own.files and any(name.endswith((".safetensors", ".bin")) for name in own.files):
            found.models.append(folder)
        elif not depth or {CONFIG_FILE, *_OF_PROGRAMS}.isdisjoint([*own.files, *own.folders]):
            rows = list(islice(_files_of_rows(folder, own), MOST_FOUND))
            is_set = _is_labelled(folders, folder, own, has_rows=bool(rows))
            found.data += [folder] * is_set + (rows if not (is_set and depth) else [])
            if not depth or (depth < DEPTH and not is_set):
                pending += ((folder / name, depth + 1) for name in sorted(own.folders) if name not in _NEVER_DATA)
    return Nearby(list(dict.fromkeys(found.data))[:MOST_FOUND], list(dict.fromkeys(found.models))[:MOST_FOUND])


def _files_of_rows(folder: Path, own: Listing) -> Iterator[Path]:
    """A table with unknown fields is offered too, since they can be mapped. Most JSON files are no data."""
    names = sorted(name for name in own.files if file_type(name)[0] not in ("", ".txt") and name not in NOT_DATA)
    for name in names[: 2 * MOST_FOUND]:
        if not (name.lower().endswith(".json") and is_side_file(folder / name, "utf-8")):
            yield folder / name


def _is_labelled(folders: Folders, folder: Path, own: Listing, has_rows: bool) -> bool:
    if not _OF_LABELS.isdisjoint(name.lower() for name in (*own.folders, *own.files)):
        return True
    if has_rows:
        return False
    if "train" in map(split_of, own.folders):
        return True
    if own.pictures:
        return 2 * sum(name.lower().endswith((".txt", ".xml", ".json")) for name in own.files) > own.pictures
    inner = [_glance(folders, folder / name) for name in sorted(own.folders)[:4]]
    return len(inner) > 1 and all(one.pictures and not one.folders for one in inner)
