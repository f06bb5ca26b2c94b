"""ModelScope in place of the Hugging Face hub, by `model_hub` or by LLaMA-Factory's switch."""

import os
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal

from seetune.core.errors import ConfigError
from seetune.core.folders import require_readable
from seetune.core.outside_code import preload_bitsandbytes

OTHER_WEIGHTS = ["*.pt", "*.pth", "*.gguf", "*.onnx", "*.onnx_data"]
"""Formats that some repositories hold too, and that are never read."""
SWITCHED_ON = ("1", "true", "y", "yes", "on")
_LICENCE_FILE = re.compile(
    r"(BASE_)?(MODEL[-_])?(?i:licen[cs]e|notice|copying|use_policy)([-_][A-Z0-9]+)*(?i:\.(txt|md|rst|pdf|model))?"
)
"""Further words must be in capitals, as in LICENSE-MODEL, since license_plates.txt is somebody's data."""


def switched_on(variable: str, default: str = "") -> bool:
    return os.environ.get(variable, default).strip().lower() in SWITCHED_ON


def is_licence_file(name: str) -> bool:
    """Returns whether a file of that name in a model's repository states its terms."""
    return bool(_LICENCE_FILE.fullmatch(name))


def uses_modelscope(hub: str | None = None) -> bool:
    """Returns whether names are looked up on ModelScope, by the value of `model_hub` or else by the environment."""
    if hub:
        return hub == "modelscope"
    if switched_on("USE_OPENMIND_HUB"):
        raise ConfigError("USE_OPENMIND_HUB: that hub is not supported. Download the files, and name their folder.")
    return switched_on("USE_MODELSCOPE_HUB")


def import_extra(package: str, needed_for: str) -> ModuleType:
    try:
        if package.startswith("bitsandbytes"):
            preload_bitsandbytes()
        return import_module(package)
    except ModuleNotFoundError:
        raise ConfigError(f"{needed_for} needs the package {package}. Run `pip install {package}`.") from None


def from_modelscope(
    name: str,
    kind: Literal["model", "dataset"],
    cache_dir: str | None,
    token: str | None,
    revision: str = "main",
    without: list[str] | None = None,
) -> str:
    """Downloads a repository, less the files that match `without`, and returns its folder."""
    modelscope = import_extra("modelscope", f"Fetching {name} from ModelScope")
    revision = "master" if revision == "main" else revision
    try:
        folder = modelscope.snapshot_download(
            name, revision, cache_dir, repo_type=kind, token=token, ignore_patterns=without
        )
    except Exception as error:  # its errors share no base class
        raise ConfigError(f"Cannot fetch the {kind} {name} from ModelScope: {error}") from None
    return str(folder)


def model_source(
    name: str, hub: str | None, cache_dir: str | None, token: str | None, revision: str, with_weights: bool
) -> str:
    """Returns what transformers and PEFT are to load: a folder, or a name on the Hugging Face hub."""
    require_readable(name, "model_name_or_path")  # a record may name it
    name = os.path.expanduser(name)  # noqa: PTH111 (or a hub name)
    if not uses_modelscope(hub) or Path(name).is_dir():
        return name
    without = OTHER_WEIGHTS if with_weights else [*OTHER_WEIGHTS, "*.safetensors", "*.bin"]
    return from_modelscope(name, "model", cache_dir, token, revision, without)
