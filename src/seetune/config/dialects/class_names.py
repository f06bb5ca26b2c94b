"""The files that give numbered classes their names: YOLO's data.yaml, and lists with one name on each line."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from seetune.config.label_files import entries_of, glance
from seetune.config.split_names import split_of
from seetune.core.errors import ConfigError
from seetune.core.folders import is_in_sight, require_readable
from seetune.core.text import read_text

LISTS = ("classes.txt", "classnames.txt", "obj.names", "classes.names", "_darknet.labels")
_USUAL_YAML = ("data", "dataset")


class YoloFile(BaseModel):
    """What seetune reads of a data.yaml. The script under its key `download` is never run."""

    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    valid: str | list[str] = ""
    validation: str | list[str] = ""
    test: str | list[str] = ""
    names: list[str] | dict[int, str]
    kpt_shape: Any = None

    @property
    def numbered(self) -> dict[int, str]:
        return self.names if isinstance(self.names, dict) else dict(enumerate(self.names))

    def places(self, split: str) -> list[str]:
        written = getattr(self, split)
        return [one for one in ([written] if isinstance(written, str) else written) if one not in ("", "null", "~")]


def is_yolo_file(file: Path, encoding: str) -> bool:
    if file.suffix.lower() not in (".yaml", ".yml"):
        return False
    return any(line.startswith(("names:", "names :", '"names":')) for line in glance(file, encoding).splitlines())


def yolo_file_in(folder: Path, encoding: str) -> Path | None:
    if not is_in_sight(folder):
        return None
    files = [folder / name for name in entries_of(folder)[1] if name.lower().endswith((".yaml", ".yml"))]
    found = [file for file in files if file.stem == "data" or is_yolo_file(file, encoding)]
    usual = [file for file in found if file.stem in _USUAL_YAML]
    if len(usual or found) > 1:
        raise ConfigError(f"{folder} has several files for YOLO. Name one, such as {found[0]}.")
    return next(iter(usual or found), None)


def read_yolo_file(file: Path, encoding: str) -> YoloFile:
    require_readable(file)
    try:
        # With this loader all values are text, so that the classes no and 007 keep their names.
        return YoloFile.model_validate(yaml.load(read_text(file, encoding), yaml.BaseLoader))
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        fault = f"{error['loc'][0]}: {error['msg']}" if error["loc"] else "it has no keys"
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        fault = " ".join(str(error).split())
    raise ConfigError(f"Cannot read {file} as YOLO's data.yaml ({fault:.300}). Correct it, or export it again.")


def listed_names(folders: Iterable[Path], encoding: str) -> dict[int, str]:
    """Returns the names of the first list in those folders. Lists that disagree are refused."""
    lists = {}
    folders = filter(is_in_sight, dict.fromkeys(folders))
    for file in (folder / name for folder in folders for name in LISTS if (folder / name).is_file()):
        require_readable(file)
        try:
            lists[file] = [line.strip() for line in read_text(file, encoding).rstrip().split("\n")]
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read the classes: {error}.") from None
    longest = max(lists, key=lambda file: len(lists[file]), default=None)
    if longest is None:
        return {}
    if other := next((file for file, names in lists.items() if names != lists[longest][: len(names)]), None):
        raise ConfigError(f"{longest} and {other} number the classes differently. Make them and their labels agree.")
    return {number: name for number, name in enumerate(lists[longest]) if name}


def found_from(bases: Iterable[Path], written: str) -> Path | None:
    """Finds a path that may have been written on another machine, by the longest end of it that exists.

    Roboflow writes ../train/images for what lies beside its file, so that is tried without the dots first.
    """
    path, bases = PurePosixPath(written.strip().replace("\\", "/")), list(bases)
    steps = [step for step in path.parts if step not in ("/", "..")]
    whole = [Path(path)] if path.is_absolute() else [base / one for one in (Path(*steps), path) for base in bases]
    # Without its split's own folder, train/images would be found as the images of all splits.
    last = next((n for n in range(len(steps))[-3:][::-1] if split_of(steps[n])), len(steps) - 1)
    ends = [base.joinpath(*steps[start:]) for start in range(last + 1) for base in bases]
    tried = filter(is_in_sight, (*whole, *ends))
    found = next((one for one in tried if os.path.exists(one)), None)  # noqa: PTH110 (Path raises on long text)
    require_readable(found or bases[0] / path)
    return found
