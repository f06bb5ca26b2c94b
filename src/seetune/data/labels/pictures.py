"""Where the picture of a label file may lie."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path, PureWindowsPath

from seetune.config.label_files import entries_of, is_picture
from seetune.core.folders import is_in_sight
from seetune.data.labels.labelled import LabelFile, Labelled, by_picture

_PICTURE_FOLDERS = ("JPEGImages", "images", "Images", "imgs", "img")


def one_for_each_picture(
    files: Iterable[Path], part: Path | None, read: Callable[[Path, tuple[str, ...]], Iterable[Labelled]]
) -> Iterator[LabelFile]:
    """Yields the label files, each with the pictures of its name, and then the part's pictures that have none."""
    near = cache(_by_stem)
    named = {file: tuple(near(file.parent).get(file.stem, ())) for file in sorted(files, key=by_picture)}
    for file, pictures in named.items():
        yield LabelFile(str(file), partial(read, file, pictures), pictures)
    if part and part.is_dir() and all(named.values()):  # otherwise only their content tells which picture they label
        labelled = {picture for pictures in named.values() for picture in pictures}
        for folder in sorted({Path(picture).parent for picture in labelled}):
            names = filter(is_picture, entries_of(folder)[1]) if folder.is_relative_to(part.absolute()) else ()
            for place in (str(folder / name) for name in names if str(folder / name) not in labelled):
                yield LabelFile(place, partial(_unlabelled, place), (place,), has_text=False)


def _unlabelled(place: str) -> Iterator[Labelled]:
    yield Labelled([place])


def _by_stem(labels: Path) -> dict[str, list[str]]:
    """Returns the pictures near a folder of label files, by their names without the suffix. The nearest win."""
    found: dict[str, list[str]] = {}
    for folder in reversed(_folders_near(labels.absolute())):
        own = defaultdict(list)
        for name in filter(is_picture, entries_of(folder)[1]):
            own[name.rpartition(".")[0]].append(str(folder / name))
        found |= own
    return found


def _folders_near(folder: Path) -> list[Path]:
    """Returns the folder, and its twins for pictures, as JPEGImages/train is of Annotations/train."""
    twins = [
        one.parent / name / folder.relative_to(one)
        for one in (folder, *folder.parents[:2])
        for name in _PICTURE_FOLDERS
    ]
    near = (folder, *twins, *(folder / name for name in _PICTURE_FOLDERS))
    return [one for one in near if is_in_sight(one) and one.is_dir()]


def likeliest(named_like: Iterable[str], written: str | None, file: Path) -> list[str]:
    """The name within a label file is often from before its picture was renamed, so the file's own name wins."""
    name = PureWindowsPath(written or "").name
    if found := sorted(named_like, key=lambda path: Path(path).name != name):
        return found
    if not (written and is_picture(written)):
        return [f"{file.stem}.jpg"]
    return [written, *(str(folder / name) for folder in _folders_near(file.parent.absolute())), name]
