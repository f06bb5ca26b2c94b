"""The keys that make `export` and `push` publish. They come from the command or its file, and never from a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seetune.config.dialects.arguments import ConfigSource, key_of, merge
from seetune.config.dialects.llamafactory import resolve
from seetune.config.dialects.swift_flags import NO_PUSH_TO_MODELSCOPE, SIGN
from seetune.config.runs import trains
from seetune.config.schema import HUB_KEYS, HubSettings
from seetune.config.values import as_switch
from seetune.core.errors import ConfigError, did_you_mean
from seetune.core.folders import require_readable

AS_IT_IS = "To push a folder as it is, run `seetune push FOLDER hub_model_id=NAME`."
_READ = {*HUB_KEYS, "hf_hub_token", "use_hf"}
_OF_THE_BASE = ("model_name_or_path", "cache_dir", "hf_hub_token", "ms_hub_token")


def for_export(run: ConfigSource, overrides: Mapping[str, Any]) -> tuple[HubSettings | None, dict[str, Any]]:
    """Returns how the export is pushed, or None if it is not, and the overrides that are left for the run."""
    written = merge(run, {}) if isinstance(run, Mapping) or (run and _is_config(Path(run).expanduser())) else {}
    if trains(written):
        # Its keys are for the run's own result, unless it names a repository for the export.
        other = {"push_to_hub", "hub_model_id"} if written.get("export_hub_model_id") else HUB_KEYS - {"hub_token"}
        written = {key: value for key, value in written.items() if key not in other}
    given = merge(None, overrides)
    hub = _checked(written | given)
    if hub.export_hub_model_id and (written | given).get("push_to_hub") is not None and not hub.push_to_hub:
        raise ConfigError("push_to_hub is false, but export_hub_model_id asks for a push. Set one of them to null.")
    if not (hub.push_to_hub or hub.export_hub_model_id):
        if given.get("hub_model_id") and "push_to_hub" not in given:
            raise ConfigError("hub_model_id alone pushes nothing. Write export_hub_model_id in its place.")
        return None, dict(overrides)
    if given.keys() & {SIGN, "adapters"}:
        raise ConfigError(f"ms-swift's --model and --adapters are not read here. {AS_IT_IS}")
    return hub, {key: value for key, value in overrides.items() if key_of(key) not in _READ - {"hf_hub_token"}}


def _is_config(path: Path) -> bool:
    require_readable(path)
    return path.is_file() and path.suffix != ".gguf"


def for_push(overrides: Mapping[str, Any]) -> tuple[HubSettings, dict[str, Any]]:
    """Returns how the folder is pushed, and the settings that reach its base."""
    given, read = merge(None, overrides), {*_READ, *_OF_THE_BASE}
    if key := min(given.keys() - read, default=None):
        raise ConfigError(f"push does not read '{key}'.{did_you_mean(key, read) or ' Remove it.'}")
    if given.get("push_to_hub") is not None and not as_switch("push_to_hub", given["push_to_hub"]):
        raise ConfigError("push_to_hub is false, but this command does nothing else. Remove the key.")
    return _checked(given), {key: given.get(key) for key in _OF_THE_BASE}


def _checked(given: Mapping[str, Any]) -> HubSettings:
    if given.get("use_hf") is not None and not as_switch("use_hf", given["use_hf"]):
        raise ConfigError(f"use_hf: false is refused: {NO_PUSH_TO_MODELSCOPE}.")
    own = {key: value for key, value in given.items() if key in _READ - {"use_hf"}}
    config, _ = resolve(own | {"model_name_or_path": "any"}, needs_data=False, find_data=False)
    hub = config.hub
    if hub.export_hub_model_id and hub.hub_model_id not in (None, hub.export_hub_model_id):
        raise ConfigError("export_hub_model_id and hub_model_id name different repositories. Remove one.")
    name, token = hub.export_hub_model_id or hub.hub_model_id, hub.hub_token or config.model.hf_hub_token
    return hub.model_copy(update={"hub_model_id": name, "hub_token": token})
