"""The settings that name files, and how files that are meant to be shared leave this machine's folders out."""

import re
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from seetune.metrics.functions import listed

INPUT_KEYS = ("model_name_or_path", "adapter_name_or_path", "dataset", "eval_dataset", "dataset_dir", "media_dir")
"""The keys that name what a finished run needs again."""
_MODEL_KEYS = {
    *("model_name_or_path", "adapter_name_or_path", "ref_model", "ref_model_adapters"),
    *("teacher_model", "teacher_adapters"),
}
PATH_KEYS = {
    *INPUT_KEYS,
    *_MODEL_KEYS,
    *("cache_dir", "output_dir", "resume_from_checkpoint", "custom_metric", "logging_dir", "export_dir"),
    *("reward_funcs", "external_plugins"),
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w+|@[0-9a-f]{40}/.+)?(//.+)?")
# A folder's name may hold single spaces. The last part of the path is kept.
_FOLDERS = re.compile(r"""(?<![\w:/.~-])(?:~|\.\.|[A-Za-z]:)?(?:[/\\]+(?:[^\s/\\'",;]| (?![\s/\\]))+)+[/\\]+""")


def name_only(path: str) -> str:
    return PurePath(path).name or path


def model_name_only(name: str) -> str:
    """Returns a folder's last name, or the whole name of a model on a hub."""
    return name if _HUB_NAME.fullmatch(name) and not Path(name).exists() else name_only(name)


def with_subfolder(adapter: str, subfolder: str | None) -> str:
    """Returns one name for both. Two slashes set the sub-folder apart from a hub's repository and revision."""
    if not subfolder:
        return adapter
    return f"{adapter}/{subfolder}" if Path(adapter).expanduser().is_dir() else f"{adapter}//{subfolder}"


def without_folders(message: str) -> str:
    """Shortens every path in a message to its last name."""
    return _FOLDERS.sub("", message)


def _metric_name_only(name: str) -> str:
    """Removes the folders from a metric's name. The slash of a measure such as rewards/margins stays."""
    path = re.sub(r"rewards/([a-z]+|[^/]+/(mean|std))$", "", name)
    return name_only(path) + name.removeprefix(path)


def entry_without_folders(entry: dict[str, Any]) -> dict[str, Any]:
    """Removes the folders that `eval_on_each_dataset` puts into metrics' names. Equal names get a number."""
    shown: dict[str, Any] = {}
    for name, value in entry.items():
        if name.startswith("eval_"):
            metric = _metric_name_only(name.removeprefix("eval_"))
            names = (f"eval_{f'({n}) ' if n > 1 else ''}{metric}" for n in count(1))
            name = next(other for other in names if other not in shown)
        shown[name] = value
    return shown


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings without the folders of this machine."""
    shown = dict(settings)
    for key in PATH_KEYS & settings.keys():
        hide = model_name_only if key in _MODEL_KEYS else name_only
        if isinstance(settings[key], list):
            shown[key] = [hide(str(item)) for item in settings[key]]
        elif key == "custom_metric" and settings[key]:
            shown[key] = ",".join(f"{name_only(place)}:{name}" for place, name in listed(settings[key]))
        elif settings[key]:
            shown[key] = hide(str(settings[key]))
    if best := settings.get("metric_for_best_model"):
        shown["metric_for_best_model"] = _metric_name_only(best)
    return shown
