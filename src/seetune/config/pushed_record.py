"""The record that a model on the Hugging Face hub has of its training."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seetune.config.model_record import ModelRecord, read_record
from seetune.core.files import ADAPTER_CONFIG, EXPORT_FILE
from seetune.core.hubs import uses_modelscope

_PLAIN_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?:@([\w.-]+))?")


def pushed_record(settings: Mapping[str, Any]) -> ModelRecord | None:
    """Fetches the record of the last adapter or, without one, of the model. Other tools' repositories have none."""
    adapters = settings.get("adapter_name_or_path")
    named = _PLAIN_NAME.fullmatch(adapters[-1] if adapters else settings["model_name_or_path"])
    if not named or settings.get("adapter_folder") or uses_modelscope(settings.get("model_hub")):
        return None

    # They are slow, and a folder does without them.
    from httpx2 import HTTPError
    from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache

    name, revision = named[1], named[2] if adapters else settings.get("model_revision")
    cache, token = settings.get("cache_dir"), settings.get("hf_hub_token")

    def is_cached(file: str) -> bool:
        return isinstance(try_to_load_from_cache(name, file, cache, revision), str)

    try:
        # Without a network, a download tries for 23 seconds. A model that has had no record is asked only once.
        had_none = is_cached(ADAPTER_CONFIG if adapters else "config.json") and not is_cached(EXPORT_FILE)
        if had_none and not file_exists(name, EXPORT_FILE, revision=revision, token=token):
            return None
        file = hf_hub_download(name, EXPORT_FILE, revision=revision, cache_dir=cache, token=token)
    except (OSError, ValueError, HTTPError):  # if the name is wrong, loading says so
        return None
    return read_record(Path(file).parent)
