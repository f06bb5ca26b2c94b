"""Keeps the settings of a command that the local page has started to the page's folders.

A file whose text becomes a value, such as that of `json_schema`, is checked where it is read.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from seetune.config.own_code import CODE_KEYS
from seetune.config.paths import PATH_KEYS
from seetune.config.schema import RunConfig
from seetune.config.values import Names, as_type
from seetune.core.folders import may_read, own_folders, require_readable
from seetune.metrics.functions import FUNCTION_KEYS, listed

_WRITTEN_TO = ("output_dir", "logging_dir", "export_dir")
_DATA_KEYS = ("dataset", "eval_dataset")
_LISTS = (*_DATA_KEYS, *CODE_KEYS, "adapter_name_or_path", "ref_model_adapters", "teacher_adapters")
_SPLIT_COUNT_AND_SHARE = re.compile(r"(@[^/@]*)?([#%][0-9]+)*$")


def keep_inside(config: RunConfig) -> None:
    """Raises an `OutsideError` for the first setting that names a file or folder outside."""
    if own_folders():
        flat = config.flat()
        keep_values_inside({key: flat[key] for key in (*config.changed(*PATH_KEYS & flat.keys()), "adapter_folder")})


def keep_values_inside(settings: Mapping[str, Any]) -> None:
    """The same for settings that the schema has not checked yet."""
    if folders := own_folders():
        for key in sorted(key for key in PATH_KEYS if settings.get(key)):
            for path in _paths(key, settings):
                (folders.inside if key in _WRITTEN_TO else require_readable)(path, key)


def _paths(key: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """A name on a hub or in dataset_info.json passes for a relative path."""
    for name in as_type(key, Names, settings[key]) if key in _LISTS else [str(settings[key])]:
        if key in FUNCTION_KEYS:
            yield from (place or function for place, function in listed(name))
        else:
            yield _SPLIT_COUNT_AND_SHARE.sub("", name) if key in _DATA_KEYS and not may_read(name) else name
        if key == "adapter_name_or_path":
            yield str(Path(name, str(settings.get("adapter_folder") or "")))
