"""The record that a model on the Hugging Face hub has of its training."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seetune.config.model_record import ModelRecord, read_record
from seetune.core.files import EXPORT_FILE
from seetune.core.hubs import uses_modelscope

_PLAIN_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?:@([\w.-]+))?")


def pushed_record(settings: Mapping[str, Any]) -> ModelRecord | None:
    """Fetches the record of the last adapter or, without one, of the model. Other tools' repositories have none."""
    adapters = settings.get("adapter_name_or_path")
    named = _PLAIN_NAME.fullmatch(adapters[-1] if adapters else settings["model_name_or_path"])
    if not named or settings.get("adapter_folder") or uses_modelscope(settings.get("model_hub")):
        return None

    from huggingface_hub import hf_hub_download  # slow, and a folder does without it

    revision = named[2] if adapters else settings.get("model_revision")
    access: dict[str, Any] = {"cache_dir": settings.get("cache_dir"), "token": settings.get("hf_hub_token")}
    try:
        file = hf_hub_download(named[1], EXPORT_FILE, revision=revision, **access)
    except (OSError, ValueError):  # if the name is wrong, loading says so
        return None
    return read_record(Path(file).parent)
