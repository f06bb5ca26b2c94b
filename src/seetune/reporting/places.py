"""How a report names a file: by its path within its data set, and never by a folder above that."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import PurePath

from PIL import Image

from seetune.config.paths import name_only
from seetune.reporting.words import _


def path_in(file: str, data_sets: Iterable[str]) -> str:
    """Returns the path from the nearest of those data sets, or only the name of a file that lies in none."""
    path = PurePath(os.path.normpath(file))
    inner = [path.relative_to(root) for name in data_sets for root in _roots(name) if path.is_relative_to(root)]
    nearest = min((one for one in inner if not (one.anchor or ".." in one.parts)), key=_depth, default=None)
    return nearest.as_posix() if nearest and nearest.parts else name_only(file)


def place_of(file: str, row: int, data_sets: Iterable[str], media: Sequence[str] = ()) -> str:
    """Leaves the row's number out if the file is the row: a picture, or the labels of one of `media`."""
    path = PurePath(file)
    is_picture = path.suffix.lower() in Image.registered_extensions()
    is_the_row = row <= 1 and (is_picture or any(PurePath(one).stem == path.stem for one in media))
    name = path_in(file, data_sets)
    return name if is_the_row else _("{file} row {row}", file=name, row=row)


def _roots(name: str) -> Iterator[PurePath]:
    """Yields what may be the set's folder. The data need not be there any more, so only the name can tell."""
    for written in {name, name.rpartition("@")[0] or name}:
        path = PurePath(os.path.normpath(written))
        fixed = PurePath(*takewhile(lambda part: not set("*?") & set(part), path.parts))
        roots = [fixed, fixed.parent] if fixed == path and path.suffix else [fixed]
        yield from (root for root in roots if root != PurePath(root.anchor) or not root.anchor)


def _depth(path: PurePath) -> int:
    return len(path.parts)
