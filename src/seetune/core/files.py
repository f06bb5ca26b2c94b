"""The files of a run: folders that are whole or absent, from which only our own files are ever deleted."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from seetune.core.errors import ConfigError, ResourceError

FORMAT_VERSION = 1
RUN_FILE = "run.json"
CONFIG_FILE = "seetune_config.yaml"
ACCOUNTS_FILE = "data_accounts.json"
LOG_FILE = "trainer_log.jsonl"
TRAINER_STATE = "trainer_state.json"
STATE_FILE = "seetune_state.json"
EVALUATION_FILE = "evaluation.json"
EXPORT_FILE = "seetune_export.json"
MANIFEST = "seetune_files.json"
"""Written last, with the size of every file that we put in its folder."""
STAGING = ".seetune-partial"
WEIGHT_FILES = ("*model*.safetensors", "*model*.bin")


def check_writable(folder: Path, key: str = "output_dir") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"{key}: cannot write to {folder}: {error.strerror}. Choose another folder.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ResourceError(
            f"Cannot write {path}: {error}. Earlier checkpoints are intact. Free some disk space, or lower "
            "save_total_limit, and start the same command again."
        ) from None


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or torn."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def read_versioned(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if stored.get("format_version", 0) > FORMAT_VERSION:
        raise ConfigError(f"{path.parent} was written by a later release of seetune. Upgrade to open it.")
    return stored


def records_of(folder: Path) -> Path:
    """The folder that says how a model was trained: for a checkpoint, its run's."""
    return folder.resolve().parent if (folder / STATE_FILE).exists() else folder


def weights_stamp(folder: Path) -> list[Any]:
    """Changes when the folder is trained into again."""
    return [
        read_json(records_of(folder) / RUN_FILE).get("run_id"),
        read_json(folder / TRAINER_STATE).get("global_step"),
    ]


def seal(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    write_json(folder / MANIFEST, {path.relative_to(folder).as_posix(): path.stat().st_size for path in files})
    # Without this, a power cut could keep the rename that follows and lose the contents.
    for path in (*files, folder / MANIFEST):
        with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
            os.fsync(file.fileno())


def is_whole(folder: Path) -> bool:
    sizes = read_json(folder / MANIFEST)
    return bool(sizes) and all(
        (folder / n).is_file() and (folder / n).stat().st_size == size for n, size in sizes.items()
    )


def remove_own_files(folder: Path) -> None:
    """The manifest goes first, so that an interrupted removal leaves nothing that looks whole."""
    names = [
        name for name in read_json(folder / MANIFEST) if (folder / name).resolve().is_relative_to(folder.resolve())
    ]
    for name in (MANIFEST, *names):
        (folder / name).unlink(missing_ok=True)
    for inner in sorted({parent for name in names for parent in Path(name).parents}, reverse=True):
        with suppress(OSError):  # it holds files of someone else's
            (folder / inner).rmdir()


def move_in(staging: Path, folder: Path) -> list[str]:
    """The staged files take the place of those that we wrote there before. Returns their names."""
    seal(staging)
    remove_own_files(folder)
    names = [*read_json(staging / MANIFEST), MANIFEST]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    shutil.rmtree(staging)
    return names


def make_room(folder: Path) -> Path | None:
    """Frees the name. Whatever we did not write is moved aside, and its new place returned."""
    remove_own_files(folder)
    if not folder.exists():
        return None
    aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.old-{n}")).exists())
    return folder.rename(aside)
