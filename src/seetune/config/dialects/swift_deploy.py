"""Translates the command line of ms-swift's `swift deploy` to the arguments of `serve`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seetune.config.dialects.reading import Reading
from seetune.config.stored_yaml import escaped
from seetune.config.values import Names, as_type
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.hubs import switched_on

_RENAMED = {"served_model_name": "name", "max_batch_size": "max_concurrent", "torch_dtype": "infer_dtype"}
_IDLE = {
    "requests are never logged": "verbose log_interval log_level result_path",
    "the server has one way to do that": "owned_by max_logprobs merge_lora stream attn_impl model_type",
}
_REFUSED = {
    "the server speaks plain HTTP; put a proxy with TLS in front of it": "ssl_keyfile ssl_certfile",
    "the system prompt is the run's; to replace it, give default_system=TEXT": "system",
}


def read_deploy(given: Mapping[str, Any]) -> tuple[str | None, dict[str, Any], list[Note]]:
    """Returns the run, the other arguments and the notes. What it does not know is left to be read as a key."""
    reading = Reading(dict(given))
    settings = reading.settings
    for reason, flags in _REFUSED.items():
        for flag in settings.keys() & flags.split():
            raise ConfigError(f"--{flag} is refused: {reason}.")
    reading.note_idle({flag: reason for reason, flags in _IDLE.items() for flag in flags.split()})
    for flag, key in _RENAMED.items():
        reading.rename(flag, key)
    use_hf = reading.switch("use_hf", switched_on("USE_HF"))
    adapters, model = as_type("--adapters", Names, settings.pop("adapters", ())), settings.pop("model", None)
    if len(adapters) > 1 or any("=" in adapter for adapter in adapters):
        raise ConfigError("--adapters: a server has one adapter, beside its base. Give one folder, without a name.")
    run = next(iter(adapters), model)
    if run is None:
        raise ConfigError("deploy needs --adapters or --model.")
    if model and not Path(model).expanduser().is_dir():
        reading.default(model_hub="huggingface" if use_hf else "modelscope")
        run = next(iter(adapters), None)
    if model and run != model:
        reading.put("model", "model_name_or_path", model)
    options = {key: settings.pop(key) for key in ("host", "port", "name", "max_concurrent") if key in settings}
    return run, options | escaped(settings), reading.notes
