"""The settings that name files, and how files that are meant to be shared leave this machine's folders out."""

import re
from pathlib import PurePath
from typing import Any

INPUT_KEYS = ("model_name_or_path", "adapter_name_or_path", "dataset", "eval_dataset", "dataset_dir", "media_dir")
"""What a finished run needs again."""
PATH_KEYS = (
    *INPUT_KEYS,
    *("ref_model", "ref_model_adapters", "cache_dir", "output_dir", "resume_from_checkpoint", "custom_metric"),
    *("logging_dir", "export_dir"),
)
# A folder's name may hold single spaces. The last part of the path is kept.
_FOLDERS = re.compile(r"""(?<![\w:/.~-])(?:~|\.\.|[A-Za-z]:)?(?:[/\\]+(?:[^\s/\\'",;]| (?![\s/\\]))+)+[/\\]+""")


def name_only(path: str) -> str:
    """A hub name such as maker/model stays whole, and so does a short relative path, which looks the same."""
    pure = PurePath(path)
    hidden = pure.is_absolute() or len(pure.parts) > 2 or path.startswith(("~", ".."))
    return pure.name if hidden else path


def without_folders(message: str) -> str:
    return _FOLDERS.sub("", message)


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    def hidden(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(hidden, value))
        return name_only(value) if isinstance(value, str) else value

    return {key: hidden(value) if key in PATH_KEYS else value for key, value in settings.items()}
