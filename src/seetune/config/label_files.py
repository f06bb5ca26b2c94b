"""The files of labelled pictures: how they are listed, and the format that a glance at one tells."""

import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path, PureWindowsPath

from seetune.config.datasets import LabelFormat
from seetune.config.split_names import split_of
from seetune.core.digests import file_stamp
from seetune.core.errors import ConfigError
from seetune.core.files import CONFIG_FILE, EXPORT_FILE, MODEL_FILE
from seetune.core.folders import require_readable
from seetune.core.text import decoded

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm"),
    *(".pbm", ".tga", ".mpo", ".heic", ".heif"),
)
MAX_DEPTH = 6
"""Of the sub-folders that are searched. It also ends a circle of links."""
GLANCE_BYTES = 2**16
FILES_TO_GLANCE_AT = 20
_OURS = (CONFIG_FILE, MODEL_FILE, EXPORT_FILE)
_OF_A_CONVERSATION = "messages|conversations?|instruction|question"
_OF_AN_ANSWER = "answers?|output|response|completion|solution|suffix|captions?|label|chosen"
_OF_A_ROW = re.compile(rf"(?<![a-z_])({_OF_A_CONVERSATION}|texts|query|prompt|prefix|{_OF_AN_ANSWER})(?![a-z_])")
_COCO_NAME = re.compile(r"(instances_.+|.+\.coco)\.json")
_YOLO_LINE = re.compile(r"\s*[^\s,;]+([ \t,;]+[-+]?\.?[0-9][-+0-9.eE]*+){4,}+[ \t]*([\r\n]|$)")


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def spellings_of(line: str) -> list[PureWindowsPath]:
    """Returns the paths, without their suffix, that a line in the list of a split may stand for.

    It names a picture by its stem or its path. Some lists add the label file, or a number for the class.
    """
    word = line.split()[-1] if line.endswith(".xml") else line.rsplit(maxsplit=1)[0]
    paths = map(PureWindowsPath, (line, word))
    return [one.with_suffix("") if is_picture(one.name) or one.suffix == ".xml" else one for one in paths]


def entries_of(folder: Path) -> tuple[list[str], list[str]]:
    """Returns the names of the sub-folders and of the files, less what macOS, Jupyter and git leave there."""
    require_readable(folder)
    try:
        with os.scandir(folder) as found:
            shown = sorted((one.name, one.is_dir()) for one in found if not one.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise ConfigError(f"Cannot list {folder}: {error.strerror}.") from None
    # A run or an export may lie within its own data set.
    folders = [name for name, is_dir in shown if is_dir and not any(file_stamp(folder / name / own) for own in _OURS)]
    return folders, [name for name, is_dir in shown if not is_dir]


def folders_below(folder: Path, with_splits: bool, depth: int = MAX_DEPTH) -> Iterator[tuple[Path, list[str]]]:
    """Yields the folder and those in it, each with the names of its files."""
    inner, files = entries_of(folder)
    yield folder, files
    for name in inner if depth else ():
        one = folder / name
        leads_back = one.is_symlink() and folder.resolve().is_relative_to(one.resolve())
        if not leads_back and (with_splits or not split_of(name)):
            yield from folders_below(one, with_splits, depth - 1)


def files_in(part: Path, suffixes: tuple[str, ...], with_splits: bool = False) -> list[Path]:
    """Returns the files of one part of a set. A sub-folder that is named like a split is a part of its own."""
    if not part.is_dir():
        return [part]
    below = folders_below(part, with_splits)
    return [folder / name for folder, names in below for name in names if name.lower().endswith(suffixes)]


def glance(file: Path, encoding: str) -> str:
    """Returns the text at the start of the file and at its end. It is empty if the file cannot be read."""
    require_readable(file)
    if not file_stamp(file):
        return ""
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(GLANCE_BYTES)
        stream.seek(max(stream.tell(), file.stat().st_size - GLANCE_BYTES))
        return "".join(decoded([start, stream.read()], encoding))
    return ""


def format_of(file: Path, encoding: str) -> LabelFormat | None:
    """Returns the format of a label file. A caption has none that its text could tell."""
    suffix = file.suffix.lower()
    if suffix == ".tar":
        return "WebDataset" if _is_shard(file) else None
    text = glance(file, encoding) if suffix in (".xml", ".txt", ".json") else ""
    if suffix == ".xml":
        return "Pascal VOC" if re.search(r"<annotation[\s>]", text) else None
    if suffix == ".txt":
        return "YOLO" if _YOLO_LINE.match(text) else None
    is_named_coco = _COCO_NAME.fullmatch(file.name) and not _OF_A_ROW.search(text)  # however damaged it is
    return _format_of_json(text.lstrip()) or ("COCO" if is_named_coco else None)


def _format_of_json(text: str) -> LabelFormat | None:
    def has(pattern: str) -> bool:
        return re.search(pattern.replace(":", r"\s*:\s*"), text) is not None

    if text.startswith("{") and has(r'"shapes":\[') and has('"(imagePath|shape_type)":'):
        return "LabelMe"
    if has(r'"(annotations|completions)":\[') and has(r'"result":\[|"inner_id":') and has(r'"data":\{'):
        return "Label Studio"
    if has('"annotation_id":') and has(r'"(rectangle|polygon|ellipse)labels":\['):  # its export JSON-MIN
        return "Label Studio"
    if not text.startswith("{") or has(f'"({_OF_A_CONVERSATION})":'):
        return None
    has_labels = has(r'"category_id":|"categories":\[') or (has('"image_id":') and has('"caption":'))
    has_pictures = has('"file_name":') and has(r'"(images|annotations)":\[')
    return "COCO" if has_labels and (has_pictures or (has(r'"annotations":\[') and has('"bbox":'))) else None


def split_member(name: str) -> tuple[str, str]:
    """Returns the key of a WebDataset sample and the suffix. The key ends at the first dot of the file's name."""
    folder, slash, own = name.rpartition("/")
    stem, _, suffix = own.partition(".")
    return (folder + slash + stem if stem else ""), suffix.lower()


def _is_shard(file: Path) -> bool:
    """Returns whether one of the first pictures lies beside another member of its key."""
    require_readable(file)
    names: list[str] = []
    with suppress(OSError, ValueError, EOFError, tarfile.TarError), tarfile.open(file, "r:") as archive:
        names += (member.name for member in islice(archive, 100) if member.isfile())
    names = [name for name in names if split_member(name)[0]]
    pairs = pairwise(names)
    return any(split_member(a)[0] == split_member(b)[0] and is_picture(a) != is_picture(b) for a, b in pairs)
