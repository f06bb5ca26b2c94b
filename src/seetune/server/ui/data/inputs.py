"""What of the draft decides the rows. Jobs are known by it, so that another learning rate starts no new check."""

import json
import os
import re
import shlex
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from seetune.config.dialects.data_files import REGISTRY
from seetune.config.dialects.swift_flags import SIGN
from seetune.config.schema import SECTION_OF, DataSettings
from seetune.config.stored_yaml import escaped
from seetune.config.values import Names
from seetune.core.digests import digest_of, file_stamp
from seetune.core.files import CONFIG_FILE, read_json
from seetune.core.folders import Folders
from seetune.server.ui.draft import settings_of

MOST_STAMPS = 1000
"""For each data set. A larger folder's other files are known only by the times of the folders above them."""
_OTHER_SECTIONS = {"optimizer", "schedule", "hardware", "output", "trackers", "generation", "export", "hub"}
_OF_ROWS = {"seed", "do_train", "do_eval", "do_predict"}
_OTHER_KEYS = re.compile(r"lora_.*|use_(rslora|dora)|quantization_.*|deepspeed|dataloader_drop_last")
_DATA_KEYS = ("dataset", "eval_dataset", "val_dataset")
_NAMES: TypeAdapter[tuple[str, ...]] = TypeAdapter(Names)


@dataclass(frozen=True)
class Inputs:
    settings: dict[str, Any]
    stamp: str
    """It changes with the data files."""

    @property
    def has_data(self) -> bool:
        return not self.settings.keys().isdisjoint(_DATA_KEYS)

    @property
    def has_model(self) -> bool:
        return not self.settings.keys().isdisjoint(("model_name_or_path", SIGN))

    def names(self, key: str) -> tuple[str, ...]:
        return names_in(self.settings, key)

    def command(self, name: str) -> str:
        shown = escaped({key: value for key, value in self.settings.items() if not key.endswith("hub_token")})
        typed = {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in shown.items()}
        return shlex.join(["seetune", name, *(f"{key}={value}" for key, value in typed.items())])


def inputs_of(draft: str, folders: Folders) -> Inputs:
    settings = {key: value for key, value in settings_of(draft).items() if value is not None and _decides_rows(key)}
    registry = folders.home / str(settings.get("dataset_dir", DataSettings().dataset_dir)) / REGISTRY
    entries = read_json(registry) if folders.holds(registry) else {}
    stamps: list[object] = []
    for name in (name for key in _DATA_KEYS for name in names_in(settings, key)):
        # It may end in a split, a count and a share, or hold those signs itself.
        for place in dict.fromkeys((name, re.sub(r"(@[^@/]*|[#%][0-9]+)+$", "", name))):
            entry = entries.get(place)
            path = registry.parent / str(entry.get("file_name")) if isinstance(entry, dict) else Path(place)
            stamps += [entry, *islice(_stamps(path, folders), MOST_STAMPS)]
    return Inputs(settings, digest_of(stamps))


def names_in(settings: dict[str, Any], key: str) -> tuple[str, ...]:
    """A value that is refused has none, and the check says why."""
    with suppress(ValidationError):
        return _NAMES.validate_python(settings.get(key) or ())
    return ()


def _decides_rows(key: str) -> bool:
    return key in _OF_ROWS or not (SECTION_OF.get(key) in _OTHER_SECTIONS or _OTHER_KEYS.fullmatch(key))


def _stamps(path: Path, folders: Folders) -> Iterator[str]:
    """Yields those of a file, or of what a folder holds, from the top down. A pattern ends at its first wild part."""
    if not folders.holds(path):
        return
    path, pattern = folders.inside(path), "*"
    while not os.path.exists(path) and re.search(r"[*?\[]", folders.name_of(path)):  # noqa: PTH110 (long text)
        path, pattern = path.parent, path.name
    yield file_stamp(path)
    pending = deque([path])
    while pending:
        with suppress(OSError, ValueError), os.scandir(pending.popleft()) as found:
            for entry in islice(found, MOST_STAMPS):
                own = Path(entry.path)
                if entry.name.startswith(".") or (own.parent == path and not fnmatch(entry.name, pattern)):
                    continue
                if entry.is_symlink() and not folders.holds(own):
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    yield entry.name + file_stamp(own)
                elif not file_stamp(own / CONFIG_FILE):  # a run may lie within its own data
                    yield f"{entry.name} {entry.stat().st_mtime_ns}"
                    pending.append(own)
