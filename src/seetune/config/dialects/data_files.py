"""The files that a path stands for: one file, those that a pattern matches, or one split of a folder."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seetune.config.datasets import COMPRESSIONS, DATA_SUFFIXES, file_type
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.files import read_json

REGISTRY = "dataset_info.json"
NOT_DATA = (REGISTRY, "dataset_infos.json", "state.json", "dataset_dict.json")
"""The `datasets` package writes these files beside the data."""
SPLIT_WORDS = {
    "train": "train|training|训练",
    "validation": "validation|valid|val|dev|验证",
    "test": "test|testing|eval|evaluation|测试",
}
NAMED_IN_A_NOTE = 4
_UNPACK = "Unpack it, and name the data file or the folder."
_CONVERT = "Convert them to rows of an image, a question and an answer, such as a JSONL file."
_ADVICE = {
    **dict.fromkeys((".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".et"), "Save it as .xlsx or as CSV."),
    **dict.fromkeys((".zip", ".7z", ".rar", *COMPRESSIONS), _UNPACK),
    **dict.fromkeys((".tar", ".tgz"), f"{_UNPACK} WebDataset shards need converting to rows."),
    **dict.fromkeys((".pkl", ".pickle"), "A pickle can run code. Load it in Python, and give its rows as dataset."),
    ".xml": f"Pascal VOC and other XML annotations are not read. {_CONVERT}",
    **dict.fromkeys((".yaml", ".yml"), f"YOLO annotations are not read. {_CONVERT}"),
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


def is_there(path: Path) -> bool:
    """Returns whether the path exists, or is a pattern that matches something."""
    return os.path.exists(path) or bool(_matches(path))  # noqa: PTH110 (Path raises on long text)


def find_files(path: Path, split: str | None, to_evaluate: bool, folder_splits: bool) -> Found:
    """Finds the data files of a path.

    `split` names a folder's split or a workbook's sheet. Without it, a folder gives its training or evaluation split.
    """
    if os.path.isdir(path):  # noqa: PTH112
        if not (folder_splits or split):
            return _whole_folder(path)
        return _from_folder(path, split, to_evaluate)
    if not os.path.exists(path):  # noqa: PTH110
        return _from_pattern(path, split)
    suffix = file_type(path.name)[0]
    if not suffix:
        last = ".tar" if ".tar." in path.name.lower() else path.suffix.lower()
        raise ConfigError(f"{path} is not a data file. {_ADVICE.get(last, _TYPES)}")
    if suffix == ".xlsx":
        return Found((str(path),), sheet=split)
    if split and not _is_named(path.name, split):
        raise ConfigError(f"{path} is one file, so it has no split '{split}'. Name the file of that split.")
    return Found((str(path),))


def has_training_split(path: Path) -> bool:
    return path.is_dir() and "train" in map(split_of, _parts(path, None)[0])


def split_of(name: str) -> str:
    """Returns the split that a name tells. It is empty if the name tells none, or several, as train_val does."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    named = [s for s, known in SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({known})(set|data)?(?![a-z])", words)]
    if named == ["validation", "test"]:
        return "test"
    return named[0] if len(named) == 1 else ""


def _is_named(name: str, split: str) -> bool:
    for usual, words in SPLIT_WORDS.items():
        if re.fullmatch(words, split.lower()):
            return split_of(name) == usual
    return bool(re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z0-9])", name.lower()))


def _matches(pattern: Path) -> list[Path]:
    """Returns the pattern's matches. Existing folders are no part of the pattern, so their names may hold brackets."""
    root = next((parent for parent in pattern.parents if os.path.isdir(parent)), None)  # noqa: PTH112
    rest = str(pattern.relative_to(root)) if root else ""
    if root is None or not re.search(r"[*?\[]", rest):
        return []
    return [root / name for name in sorted(glob.glob(rest, root_dir=root, recursive=True))]  # noqa: PTH207


def _from_pattern(pattern: Path, split: str | None) -> Found:
    matches = _matches(pattern)
    with_txt = ".txt" in pattern.name.lower()
    files = [file for file in matches if _is_data(file, with_txt) and (not split or _is_named(file.name, split))]
    if not files:
        of_split = f" of the split '{split}'" if split else ""
        raise ConfigError(f"{pattern} matches no data file{of_split}, only {_listed(matches)}. {_TYPES}")
    left = sorted({*matches} - {*files})
    return Found(tuple(map(str, files)), notes=(Note(f"{pattern}: {_told(files, left)}"),))


def _is_data(file: Path, with_txt: bool = False) -> bool:
    """Returns whether it holds rows. A .txt file is far more often a README, a caption or a list of classes."""
    if file_type(file.name)[0] == ".txt" and not with_txt:
        return False
    # `map` leaves cache files beside a saved set, and Excel a lock file beside an open workbook.
    stray = file.name in NOT_DATA or re.fullmatch(r"(\.|~\$).*|cache-.*\.arrow", file.name)
    return bool(file_type(file.name)[0]) and not stray and not file.is_dir()


def _own_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the data files that lie directly in the folder, and the files of a data type that do not count."""
    typed = sorted(file for file in folder.iterdir() if file_type(file.name)[0] and not file.name.startswith("."))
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


def _parts(folder: Path, split: str | None) -> tuple[dict[str, list[Path]], list[Path]]:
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
        if split_of(one.name) and split_of(one.name) in (split_of(file.name) for file in files):
            strays += own
        elif own:
            parts[f"{one.name}/"] = own
            strays += own_strays
    if not any(map(split_of, parts)) and (folder / "data").is_dir() and folder.name != "data":  # as on the hub
        below, strays_below = _parts(folder / "data", split)
        if not parts or any(map(split_of, below)):
            return parts | {f"data/{name}": own for name, own in below.items()}, [*strays, *strays_below]
    if [file.stem for file in files] == ["metadata"] and len(parts) == 1 and len(inner) > 1:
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
        named = [one for one in entries if split_of(one.name) or (split and _is_named(one.name, split))]
    return [one for one in named if one.is_dir()]


def _metadata_below(folder: Path) -> list[Path]:
    """Returns the metadata files of an image folder, which may have one in each of its sub-folders."""
    return sorted(file for suffix in ("jsonl", "csv", "parquet") for file in folder.glob(f"*/metadata.{suffix}"))


def _from_folder(folder: Path, split: str | None, to_evaluate: bool) -> Found:
    parts, strays = _parts(folder, split)
    if not parts and (metadata := _metadata_below(folder)):
        parts = {"metadata": metadata}
    if not parts:
        raise ConfigError(f"{folder} is not a data file or a folder of them. {_advice_on(folder, strays)}")
    everything = [file for files in parts.values() for file in files]
    by_split = {s: [file for name in parts if split_of(name) == s for file in parts[name]] for s in (*SPLIT_WORDS, "")}
    if split:
        taken = [file for name in parts if _is_named(name, split) for file in parts[name]]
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
        raise ConfigError(
            f"{folder} has no {wanted}, only {_listed(everything, folder)}. To use files whatever their names, give "
            f"their path or a pattern, such as {everything[0].with_name('*' + everything[0].suffix)}."
        )
    left = sorted({*everything, *strays} - {*taken})
    has_validation = bool(by_split["validation"]) and not split and not to_evaluate
    unplaced = not split and bool({*by_split[""]} - {*taken})
    place = f"{folder}@{split}" if split else folder
    note = Note(f"{place}: {_told(taken, left, folder)}", warning=unplaced)
    notes = (note,) if len(taken) + len(left) > 1 else ()
    return Found(tuple(map(str, taken)), has_validation=has_validation, notes=notes)


def _whole_folder(folder: Path) -> Found:
    files, strays = _own_files(folder)
    if not files:
        raise ConfigError(f"No data file lies directly in {folder}. For its sub-folders, set folder_splits: true.")
    note = Note(f"{folder}: folder_splits is off, so {_told(files, strays, folder)}")
    return Found(tuple(map(str, files)), notes=(note,) if len(files) + len(strays) > 1 else ())


def _advice_on(folder: Path, strays: list[Path]) -> str:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    inner = [entry for entry in entries if entry.is_dir()]
    if (folder / "Annotations").is_dir() and any((folder / "Annotations").glob("*.xml")):
        return _ADVICE[".xml"]
    if (folder / "data.yaml").exists() or any((folder / "labels").glob("*.txt")):
        return _ADVICE[".yaml"]
    if holding := [one for one in inner[:100] if _own_files(one)[0]]:
        return f"Name one of its sub-folders: {_listed(holding)}."
    for entry in entries:
        if entry.suffix.lower() in _ADVICE:
            return _ADVICE[entry.suffix.lower()]
    if any(file_type(file.name)[0] == ".txt" for file in strays):
        return "A table in a .txt file is read only by its own path. Captions and YOLO labels need converting to rows."
    return f"{_TYPES} Pictures in a folder per class need a metadata.csv with file_name and label."


def _told(taken: Sequence[Path], left: Sequence[Path], folder: Path | None = None) -> str:
    return f"reading {_listed(taken, folder)}" + (f", and not {_listed(left, folder)}." if left else ".")


def _listed(files: Sequence[Path], folder: Path | None = None) -> str:
    names = [str(file.relative_to(folder)) if folder else file.name for file in files[:NAMED_IN_A_NOTE]]
    more = f" and {len(files) - len(names):,} more" if len(files) > len(names) else ""
    return ", ".join(names) + more
