"""Where an adapter's files are: in a folder that the user names, or in a copy of a hub's."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download

from seetune.config.schema import ModelSettings
from seetune.core.errors import ConfigError
from seetune.core.hubs import model_source

ADAPTER_PATTERNS = ("*.json", "*.safetensors", "*.bin")


def adapter_folder(name: str, settings: ModelSettings) -> Path:
    """Returns the folder with the adapter's files. A hub name may end in `@` and a revision, and is fetched."""
    subfolder = settings.adapter_folder or ""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser() / subfolder
    repository, _, revision = name.partition("@")
    if inside := re.fullmatch(r"([0-9a-f]{40})/(.+)", revision):
        revision, subfolder = inside.groups()
    hub, token = settings.model_hub, settings.ms_hub_token
    source = model_source(repository, hub, settings.cache_dir, token, revision or "main", with_weights=True)
    if not Path(source).is_dir():
        try:
            source = snapshot_download(
                source,
                allow_patterns=[Path(subfolder, pattern).as_posix() for pattern in ADAPTER_PATTERNS],
                ignore_patterns=Path(subfolder, "*/*").as_posix(),
                revision=revision or "main",
                cache_dir=settings.cache_dir,
                token=settings.hf_hub_token,
            )
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"adapter_name_or_path: cannot load '{name}' ({error}). Name a folder with adapter_config.json and "
                "adapter_model.safetensors."
            ) from None
    return Path(source, subfolder)
