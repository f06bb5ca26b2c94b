"""The runs under the page's folders, found by a search that stays quick beside a million pictures."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from seetune.core import files
from seetune.core.digests import file_stamp
from seetune.core.folders import Folders
from seetune.core.status import read_status
from seetune.server.ui.detached import RECORDS

DEEPEST = 6
"""The levels of folders that are searched, below each of the page's own."""
MOST_FOLDERS = 5000
MOST_ENTRIES = 10_000
"""The names that are read of one folder."""
MOST_FILES = 100
"""Below the page's own folders, one with more files holds data, and is not searched."""
LARGEST_RECORD = 2**26
USUAL_PLACES = ("saves", "output", "outputs", "runs")
"""These are searched first, and also in a folder that is too large to read."""
_NEVER_A_PLACE = re.compile(rf"\..*|checkpoint-\d+|{RECORDS}|__pycache__|node_modules|site-packages", re.DOTALL)
_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_CLOCK_TICK = 2.0
"""Some file systems keep a folder's time no finer than this many seconds."""


def find_runs(folders: Folders) -> list[Path]:
    """Returns the output folders of `train`, live ones first and then the newest. Some may have been refused."""

    def place(run: Path) -> tuple[bool, float, Path]:
        if status := read_status(run):  # a live run counts by its start, so that such runs keep their order
            return (False, -status.started, run) if status.is_live(run) else (True, -status.updated, run)
        return True, -last_active(run), run

    return sorted(filter(is_run, _searched(folders)), key=place)


def is_run(folder: Path) -> bool:
    """Other tools have a run.json too."""
    with suppress(OSError):
        if (folder / files.STATUS_FILE).is_file() or (folder / RECORDS).is_dir():
            return True
        stamp = file_stamp(folder / files.RUN_FILE)
        return bool(stamp) and _is_ours(folder / files.RUN_FILE, stamp)
    return False


@lru_cache(MOST_FOLDERS)
def _is_ours(record: Path, stamp: str) -> bool:
    return record.stat().st_size <= LARGEST_RECORD and files.read_json(record).keys() >= {"format_version", "run_id"}


def has_result(run: Path) -> bool:
    """Returns whether the folder holds a trained model, which `eval`, `chat` and `export` can open."""
    return bool(files.matching(run, files.WEIGHT_FILES))


def last_active(run: Path) -> float:
    """Returns when training last started or finished there, for a run without a status."""
    times = []
    for path in (run / files.ACCOUNTS_FILE, run / files.RUN_FILE):
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    with suppress(OSError):
        times += [path.stat().st_mtime for path in run.glob(f"{RECORDS}/*-train/command.json")]
        return max(times or [run.stat().st_mtime])
    return 0.0


def _searched(folders: Folders) -> Iterator[Path]:
    """Yields folders level by level, so that the limit cuts off the deepest."""
    waiting, seen = deque((root, 0) for root in folders.all), set(folders.all)
    for _ in range(MOST_FOLDERS):
        if not waiting:
            return
        folder, depth = waiting.popleft()
        yield folder
        for inner, is_link in _inner_folders(folder, is_root=depth == 0) if depth < DEEPEST else ():
            if is_link and not folders.holds(inner):
                continue
            if (place := folders.inside(inner) if is_link else inner) not in seen:
                seen.add(place)
                is_usual = place.name in USUAL_PLACES or folder.name in USUAL_PLACES
                (waiting.appendleft if is_usual else waiting.append)((place, depth + 1))


def _inner_folders(folder: Path, is_root: bool) -> list[tuple[Path, bool]]:
    """Returns each with whether it is a link. A folder is read again only when its names have changed."""
    try:
        changed = folder.stat().st_mtime
        read = _read if time.time() - changed > _CLOCK_TICK else _read.__wrapped__
        return read(folder, changed, is_root)
    except OSError:
        return []


@lru_cache(2 * MOST_FOLDERS)
def _read(folder: Path, changed: float, is_root: bool) -> list[tuple[Path, bool]]:
    names = [name for name in USUAL_PLACES if (folder / name).is_dir()]
    found, file_count = [], 0
    with os.scandir(folder) as entries:
        for entry in islice(entries, MOST_ENTRIES):
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 (it never raises)
            file_count += not is_folder
            if not is_root and (file_count > MOST_FILES or entry.name in _OF_AN_ENVIRONMENT):
                break
            if is_folder and not _NEVER_A_PLACE.fullmatch(entry.name):
                found.append(entry.name)
        else:
            names += found
    return [(folder / name, (folder / name).is_symlink()) for name in sorted(set(names))]
