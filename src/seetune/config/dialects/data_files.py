"""The files that a path stands for: one file, those that a pattern matches, or one split of a folder."""

import glob
import os
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from seetune.config.datasets import COMPRESSIONS, DATA_SUFFIXES, LabelSet, file_type
from seetune.config.dialects.label_layouts import Layout, layout_of_files, layout_of_folder, layout_of_yaml
from seetune.config.label_files import format_of
from seetune.config.side_files import holds_rows, is_side_file
from seetune.config.split_names import SPLIT_WORDS, is_named, split_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.files import read_json
from seetune.core.folders import all_readable, require_readable

REGISTRY = "dataset_info.json"
NOT_DATA = (REGISTRY, "dataset_infos.json", "state.json", "dataset_dict.json")
"""The `datasets` package writes these files beside the data."""
NAMED_IN_A_NOTE = 4
_UNPACK = "Unpack it, and name the data file or the folder."
_ADVICE = {
    **dict.fromkeys((".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".et"), "Save it as .xlsx or as CSV."),
    **dict.fromkeys((".zip", ".7z", ".rar", *COMPRESSIONS), _UNPACK),
    **dict.fromkeys((".tar", ".tgz"), f"{_UNPACK} Only a WebDataset shard is read as it is, under the suffix .tar."),
    **dict.fromkeys((".pkl", ".pickle"), "A pickle can run code. Load it in Python, and give its rows as dataset."),
    ".xml": "Of XML annotations, only Pascal VOC is read. Export them as VOC, COCO or YOLO.",
    **dict.fromkeys((".yaml", ".yml"), "A YAML file is read as data only if it is YOLO's, with names and train."),
}
_TYPES = f"Use one of {', '.join(DATA_SUFFIXES)}."


@dataclass(frozen=True)
class Found:
    """The data files that a path stands for, with the notes about that choice."""

    files: tuple[str, ...]
    sheet: str | None = None
    has_validation: bool = False
    """Whether these are a folder's training files, and it has a validation split too."""
    notes: tuple[Note, ...] = ()
    labels: LabelSet | None = None


def is_there(path: Path) -> bool:
    """Returns whether the path exists, or is a pattern that matches something."""
    return os.path.exists(path) or bool(matches_of(path))  # noqa: PTH110 (Path raises on long text)


def find_files(
    path: Path,
    split: str | None,
    to_evaluate: bool,
    folder_splits: bool,
    encoding: str = "utf-8",
    mapped: bool = False,
) -> Found:
    """Finds the data files of a path.

    `split` names a folder's split or a workbook's sheet. Without it, a folder gives its training or evaluation split.
    With `mapped` columns, a file that may hold rows is never taken for labels.
    """
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if layout := _layout_with_splits(path, split, encoding, mapped):
        return _from_layout(path, layout, split, to_evaluate, folder_splits)
    aside = _beside_metadata(path, split, encoding) if is_folder and not mapped else set()
    if is_folder:
        found = _from_folder(path, split, to_evaluate, aside) if folder_splits or split else _whole_folder(path, aside)
    elif os.path.exists(path):  # noqa: PTH110
        found = _from_file(path, split, encoding)
    else:
        found = _from_pattern(path, split, encoding)
    files = list(map(Path, found.files))
    if found.labels or _is_mapped(files, encoding, mapped) or not (layout := layout_of_files(files, encoding)):
        return found
    whole = [file for files in _parts(path, split, aside)[0].values() for file in files] if is_folder else []
    metadata = [file for file in whole if file.stem == "metadata" and file not in aside]
    return replace(found, labels=layout.label_set(metadata))


def has_training_split(path: Path, encoding: str = "utf-8") -> bool:
    if layout := _layout_with_splits(path, None, encoding, mapped=False):
        return "train" in map(split_of, layout.parts)
    return path.is_dir() and "train" in map(split_of, _parts(path, None)[0])


def _layout_with_splits(path: Path, split: str | None, encoding: str, mapped: bool) -> Layout | None:
    """Rows win over labels beside them, since the rows may have been made from those."""
    if not os.path.isdir(path):  # noqa: PTH112
        return layout_of_yaml(path, encoding)
    files = [file for files in _parts(path, split)[0].values() for file in files] or _metadata_below(path)
    files = [file for file in files if not file.with_suffix(".tar").exists()]  # img2dataset's table of each shard
    if files and (_is_mapped(files, encoding, mapped) or holds_rows(files, encoding)):
        return None
    if files and holds_rows(_metadata_below(path), encoding):
        return None
    layout = layout_of_folder(path, split, encoding)
    if layout and files and layout.format in ("class folders", "caption pairs"):
        text = f"{path}: {_listed(files, path)} is not read. If it holds rows, name their fields with columns."
        return replace(layout, notes=(*layout.notes, Note(text, warning=True)))
    return layout


def _beside_metadata(folder: Path, split: str | None, encoding: str) -> set[Path]:
    """Returns the files of an image folder that hold no rows. Other folders have none."""
    files = [file for files in _parts(folder, split)[0].values() for file in files]
    metadata = [file for file in files if file.stem == "metadata"]
    if not holds_rows(metadata, encoding) and (holds_rows(files, encoding) or not _metadata_below(folder)):
        return set()
    return {file for file in files if is_side_file(file, encoding)}


def _is_mapped(files: Sequence[Path], encoding: str, mapped: bool) -> bool:
    """COCO and LabelMe cannot be read as rows, so the columns are meant for another set."""
    return mapped and format_of(files[0], encoding) not in ("COCO", "LabelMe")


def _from_layout(path: Path, layout: Layout, split: str | None, to_evaluate: bool, folder_splits: bool) -> Found:
    if folder_splits or split:
        taken, has_validation, unplaced = _choose(path, layout.parts, split, to_evaluate)
    else:
        taken, has_validation, unplaced = layout.everything, False, False
    left = sorted({*layout.everything} - {*taken})
    text = f"{f'{path}@{split}' if split else path} holds {layout.format}: {_told(taken, left, layout.folder)}"
    notes = (Note(text, warning=unplaced and not layout.overlaps), *layout.notes)
    return Found(tuple(map(str, taken)), has_validation=has_validation, notes=notes, labels=layout.label_set())


def _from_file(path: Path, split: str | None, encoding: str) -> Found:
    suffix = file_type(path.name)[0]
    layout = None if suffix else layout_of_files([path], encoding)
    if not (suffix or layout):
        last = ".tar" if ".tar." in path.name.lower() else path.suffix.lower()
        raise ConfigError(f"{path} is not a data file. {_ADVICE.get(last, _TYPES)}")
    if suffix == ".xlsx":
        return Found((str(path),), sheet=split)
    if split and not is_named(path.name, split):
        raise ConfigError(f"{path} is one file, so it has no split '{split}'. Name the file of that split.")
    return Found((str(path),), labels=layout.label_set() if layout else None)


def matches_of(pattern: Path) -> list[Path]:
    """Returns the pattern's matches. Existing folders are no part of the pattern, so their names may hold brackets."""
    root = next((parent for parent in pattern.parents if os.path.isdir(parent)), None)  # noqa: PTH112
    rest = str(pattern.relative_to(root)) if root else ""
    if root and (numbers := re.search(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}", rest)):  # as WebDataset names its shards
        before, after = rest[: numbers.start()], rest[numbers.end() :]
        names = (f"{before}{n:0{len(numbers[1])}}{after}" for n in range(int(numbers[1]), int(numbers[2]) + 1))
        return [_existing(root / name, pattern) for name in names]
    if root is None or not re.search(r"[*?\[]", rest):
        return []
    require_readable(root / re.sub(r"(?<![^/])\*\*(?![^/])", ".", rest))  # `**` may stand for no folder before a `..`
    return all_readable(root / name for name in sorted(glob.glob(rest, root_dir=root, recursive=True)))  # noqa: PTH207


def _existing(file: Path, pattern: Path) -> Path:
    require_readable(file)
    if not os.path.exists(file):  # noqa: PTH110
        raise ConfigError(f"{pattern} includes {file.name}, which does not exist. Correct the range.")
    return file


def _from_pattern(pattern: Path, split: str | None, encoding: str) -> Found:
    matches = matches_of(pattern)
    wanted = [file for file in matches if not split or is_named(file.name, split)]
    files = [file for file in wanted if _is_data(file, with_txt=".txt" in pattern.name.lower())]
    others = [file for file in wanted if file.suffix.lower() in (".tar", ".xml")]
    if layout := layout_of_files(others, encoding) if others and not files else None:
        files = others
    if not files:
        of_split = f" of the split '{split}'" if split else ""
        raise ConfigError(f"{pattern} matches no data file{of_split}, only {_listed(matches)}. {_TYPES}")
    left = sorted({*matches} - {*files})
    note = Note(f"{pattern}: {_told(files, left)}")
    return Found(tuple(map(str, files)), notes=(note,), labels=layout.label_set() if layout else None)


def _is_data(file: Path, with_txt: bool = False) -> bool:
    """Returns whether it holds rows. A .txt file is far more often a README, a caption or a list of classes."""
    if file_type(file.name)[0] == ".txt" and not with_txt:
        return False
    # `map` leaves cache files beside a saved set, and Excel a lock file beside an open workbook.
    stray = file.name in NOT_DATA or re.fullmatch(r"(\.|~\$).*|cache-.*\.arrow", file.name)
    return bool(file_type(file.name)[0]) and not stray and not file.is_dir()


def _own_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the data files that lie directly in the folder, and the files of a data type that do not count."""
    require_readable(folder)
    typed = sorted(file for file in folder.iterdir() if file_type(file.name)[0] and not file.name.startswith("."))
    all_readable(typed)
    files = _saved_files(folder)
    if files is None:
        files = [file for file in typed if _is_data(file)]
        stems = {file.stem for file in files if file_type(file.name)[0] != ".xlsx"}
        files = [file for file in files if not _is_a_copy(file, stems)]
    return files, sorted({file for file in typed if file.name not in NOT_DATA} - {*files})


def _is_a_copy(file: Path, stems: set[str]) -> bool:
    """Returns whether it is an archive beside what it unpacks to, or a workbook beside its export."""
    suffix, compression = file_type(file.name)
    return file.with_suffix("").exists() if compression else suffix == ".xlsx" and file.stem in stems


def _saved_files(folder: Path) -> list[Path] | None:
    """Returns the files that `save_to_disk` has listed, or None if it did not write the folder."""
    listed = read_json(folder / "state.json").get("_data_files")
    if not isinstance(listed, list):
        return None
    files = [folder / Path(str(entry.get("filename") if isinstance(entry, dict) else entry)).name for entry in listed]
    if missing := [file for file in files if not (file.is_file() and file_type(file.name)[0])]:
        raise ConfigError(f"{folder / 'state.json'} lists {_listed(missing)}, which is missing. Save the set again.")
    return files


def _parts(folder: Path, split: str | None, aside: Set[Path] = frozenset()) -> tuple[dict[str, list[Path]], list[Path]]:
    """Returns a folder's data by the name of the file or sub-folder that holds it, and the files that do not count."""
    files, strays = _own_files(folder)
    parts = {file.name: [file] for file in files}
    if _saved_files(folder) is not None:
        return parts, strays
    inner = _split_folders(folder, split)
    for one in inner:
        own, own_strays = _own_files(one)
        own = own or _metadata_below(one)
        # The folder train_data may hold both train.json and test.json.
        others = [file for file in own if split_of(file.name) not in ("", split_of(one.name))]
        if split_of(one.name) and others != own:
            own, own_strays = [file for file in own if file not in others], own_strays + others
        # Beside train.json, the folder train holds its pictures, and perhaps a file about each.
        if split_of(one.name) and split_of(one.name) in (split_of(file.name) for file in files if file not in aside):
            strays += own
        elif own:
            parts[f"{one.name}/"] = own
            strays += own_strays
    if not any(map(split_of, parts)) and (folder / "data").is_dir() and folder.name != "data":  # as on the hub
        below, strays_below = _parts(folder / "data", split)
        if not parts or any(map(split_of, below)):
            return parts | {f"data/{name}": own for name, own in below.items()}, [*strays, *strays_below]
    is_one_table = [file.stem for file in files] == ["metadata"] and len(parts) == 1 and len(inner) > 1
    if is_one_table and not is_side_file(files[0], "utf-8"):
        raise ConfigError(
            f"{files[0]} is one table for {_listed(inner)}. Give each of those folders its own, or name that file to "
            "use all its rows."
        )
    return parts, strays


def _split_folders(folder: Path, split: str | None) -> list[Path]:
    """Returns the sub-folders that hold a split: those of a saved DatasetDict, or else those named like a split."""
    saved = read_json(folder / "dataset_dict.json").get("splits")
    entries = [one for one in sorted(folder.iterdir()) if not one.name.startswith(".")]
    if isinstance(saved, list):
        named = [one for one in entries if one.name in saved]
    else:
        named = [one for one in entries if split_of(one.name) or (split and is_named(one.name, split))]
    return [one for one in named if one.is_dir()]


def _metadata_below(folder: Path) -> list[Path]:
    """Returns the metadata files of an image folder, which may have one in each of its sub-folders."""
    files = (file for suffix in ("jsonl", "csv", "parquet") for file in folder.glob(f"*/metadata.{suffix}"))
    return all_readable(sorted(files))


def _from_folder(folder: Path, split: str | None, to_evaluate: bool, aside: set[Path]) -> Found:
    parts, strays = _parts(folder, split, aside)
    parts = {name: own for name, files in parts.items() if (own := [file for file in files if file not in aside])}
    strays += aside
    if not parts and (metadata := _metadata_below(folder)):
        parts = {"metadata": metadata}
    if not parts:
        raise ConfigError(f"{folder} is not a data file or a folder of them. {_advice_on(folder, strays)}")
    taken, has_validation, unplaced = _choose(folder, parts, split, to_evaluate)
    left = sorted({*(file for files in parts.values() for file in files), *strays} - {*taken})
    place = f"{folder}@{split}" if split else folder
    note = Note(f"{place}: {_told(taken, left, folder)}", warning=unplaced)
    notes = (note,) if len(taken) + len(left) > 1 else ()
    return Found(tuple(map(str, taken)), has_validation=has_validation, notes=notes)


def _choose(
    folder: Path, parts: dict[str, list[Path]], split: str | None, to_evaluate: bool
) -> tuple[list[Path], bool, bool]:
    """Returns a split's files, whether a validation split goes with them, and whether files of no split are left."""
    everything = [file for files in parts.values() for file in files]
    by_split = {s: [file for name in parts if split_of(name) == s for file in parts[name]] for s in (*SPLIT_WORDS, "")}
    if split:
        taken = [file for name in parts if is_named(name, split) for file in parts[name]]
    elif by_split[""] == everything:
        taken = everything
    elif to_evaluate:
        taken = by_split["test"] or by_split["validation"]
    else:
        taken = by_split["train"] or by_split[""]
    if not taken:
        wanted = "test or validation split" if to_evaluate else "training split"
        if split:
            wanted = f"split '{split}'"
        raise ConfigError(f"{folder} has no {wanted}, only {_listed(everything, folder)}. {_other_way(folder, parts)}")
    has_validation = bool(by_split["validation"]) and not split and not to_evaluate
    return taken, has_validation, not split and bool({*by_split[""]} - {*taken})


def _other_way(folder: Path, parts: dict[str, list[Path]]) -> str:
    first = next(iter(parts.values()))[0]
    if not (first.is_dir() or first.suffix == ".txt"):
        pattern = first.with_name(f"*{first.suffix}")
        return f"To use files whatever their names, give their path or a pattern, such as {pattern}."
    if split := next(filter(None, map(split_of, parts)), None):
        return f"To use another split, name it, as in {folder}@{split}."
    return "Name the folder without a split, and hold out rows with val_size."


def _whole_folder(folder: Path, aside: set[Path]) -> Found:
    files, strays = _own_files(folder)
    files, strays = [file for file in files if file not in aside], sorted({*strays, *aside.intersection(files)})
    if not files:
        raise ConfigError(f"No data file lies directly in {folder}. For its sub-folders, set folder_splits: true.")
    note = Note(f"{folder}: folder_splits is off, so {_told(files, strays, folder)}")
    return Found(tuple(map(str, files)), notes=(note,) if len(files) + len(strays) > 1 else ())


def _advice_on(folder: Path, strays: list[Path]) -> str:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    inner = [entry for entry in entries if entry.is_dir()]
    if holding := [one for one in inner[:100] if _own_files(one)[0]]:
        return f"Name one of its sub-folders: {_listed(holding)}."
    for entry in entries:
        if entry.suffix.lower() in _ADVICE:
            return _ADVICE[entry.suffix.lower()]
    if any(file_type(file.name)[0] == ".txt" for file in strays):
        return "A table in a .txt file is read only by its own path. A caption needs a picture of the same name."
    return f"{_TYPES} Pictures need label files, or a folder per class with at least two classes."


def _told(taken: Sequence[Path], left: Sequence[Path], folder: Path | None = None) -> str:
    return f"reading {_listed(taken, folder)}" + (f", and not {_listed(left, folder)}." if left else ".")


def _listed(files: Sequence[Path], folder: Path | None = None) -> str:
    names = [_name_within(file, folder) for file in files[:NAMED_IN_A_NOTE]]
    more = f" and {len(files) - len(names):,} more" if len(files) > len(names) else ""
    return ", ".join(names) + more


def _name_within(file: Path, folder: Path | None) -> str:
    if file == folder:
        return "the folder itself"
    return os.path.relpath(file, folder) if folder else file.name
