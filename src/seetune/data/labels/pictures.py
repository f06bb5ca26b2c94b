"""Where the picture of a label file may lie."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from seetune.config.label_files import entries_of, is_picture

_PICTURE_FOLDERS = ("JPEGImages", "images", "Images", "imgs", "img")


class Pictures:
    """The pictures near label files, by their names without the suffix. Each folder is listed once."""

    def __init__(self) -> None:
        self._listed: dict[Path, dict[str, list[str]]] = {}

    def named_like(self, file: Path) -> tuple[str, ...]:
        """Returns those of the nearest folder that has any."""
        if file.parent not in self._listed:
            by_stem = self._listed[file.parent] = {}
            for folder in reversed(_folders_near(file.parent.absolute())):
                own = defaultdict(list)
                for name in filter(is_picture, entries_of(folder)[1]):
                    own[name.rpartition(".")[0]].append(str(folder / name))
                by_stem |= own
        return tuple(self._listed[file.parent].get(file.stem, ()))


def _folders_near(folder: Path) -> list[Path]:
    """Returns the folder, and its twins for pictures, as JPEGImages/train is of Annotations/train."""
    twins = [
        one.parent / name / folder.relative_to(one)
        for one in (folder, *folder.parents[:2])
        for name in _PICTURE_FOLDERS
    ]
    return [one for one in (folder, *twins, *(folder / name for name in _PICTURE_FOLDERS)) if one.is_dir()]


def likeliest(named_like: Iterable[str], written: str | None, file: Path) -> list[str]:
    """The name within a label file is often from before its picture was renamed, so the file's own name wins."""
    name = PureWindowsPath(written or "").name
    if found := sorted(named_like, key=lambda path: Path(path).name != name):
        return found
    if not written:
        return [f"{file.stem}.jpg"]
    return [written, *(str(folder / name) for folder in _folders_near(file.parent.absolute())), name]
