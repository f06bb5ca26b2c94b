"""A config file, `key=value` overrides and `--key value` flags, merged into one flat mapping."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from seetune.config.dialects import swift_flags
from seetune.config.dialects.keys import NOTED, REFUSED, TRANSLATED
from seetune.config.dialects.scripts import SCRIPT_FLAGS
from seetune.config.schema import SECTION_OF, SECTIONS
from seetune.config.stored_yaml import escaped, unescaped
from seetune.core.errors import ConfigError
from seetune.core.files import CONFIG_FILE
from seetune.core.folders import require_readable
from seetune.core.text import Undecodable, read_text

MAX_FILE_BYTES = 1_000_000
TAKE_SEVERAL = ("lora_target_modules", "report_to", "reward_funcs", "reward_weights")
"""Flags whose values follow each other with spaces between, as argparse has them."""

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


def split_arguments(arguments: Sequence[str], options: Sequence[str] = ()) -> tuple[str | None, dict[str, Any]]:
    """Returns the config file, if any, and the overrides. Values stay text until the schema gives them a type.

    `options` are the command's own options, which are not settings.
    """
    file = None
    overrides: dict[str, Any] = {}
    pending = list(arguments)
    is_swift = any(argument.partition("=")[0] == f"--{swift_flags.SIGN}" for argument in arguments)
    is_value = _is_swift_value if is_swift else _is_value
    while pending:
        argument = pending.pop(0)
        key, equals, value = argument.removeprefix("--").partition("=")
        flag = key.replace("-", "_")
        if equals and not (file is None and os.path.exists(argument)):  # noqa: PTH110 (Path raises on long text)
            overrides[key] = value
        elif argument.startswith("--") and _is_negated_switch(flag):
            overrides[flag.removeprefix("no_")] = "false"
        elif argument.startswith("--") and flag in swift_flags.LISTS and (file or is_swift):
            # Only here is it certain that no config file or run follows the values.
            values = list(takewhile(is_value, pending))
            del pending[: len(values)]
            overrides[key] = values[0] if len(values) == 1 else values
        elif argument.startswith("--"):
            overrides[key] = pending.pop(0) if pending and is_value(pending[0]) else "true"
            while flag in TAKE_SEVERAL and pending and _is_further_item(pending[0]):
                overrides[key] += f",{pending.pop(0)}"
        elif file is None:
            file = argument
        else:
            own = " --help lists the command's own options." if options else ""
            raise ConfigError(f"Unexpected argument '{argument}'. Write settings as key=value or --key value.{own}")
    for key in overrides:
        if key in options:
            raise ConfigError(f"{key} is not a setting. See --help for the command's own options.")
    return file, {key: None if value in ("null", "None") else value for key, value in overrides.items()}


def _is_negated_switch(flag: str) -> bool:
    """Returns whether it is a switch with `--no_` before it, a form that transformers' parser accepts."""
    key = flag.removeprefix("no_")
    if key in SECTION_OF and key != flag:
        return SECTIONS[SECTION_OF[key]].model_fields[key].annotation in (bool, bool | None)
    return key != flag and key in {*TRANSLATED, *NOTED, *REFUSED, *swift_flags.FLAGS, *SCRIPT_FLAGS}


def _is_value(argument: str) -> bool:
    """Returns whether the argument is a value, and not the next setting after a bare switch."""
    key, equals, _ = argument.partition("=")
    return not argument.startswith("--") and not (equals and key.isidentifier())


def _is_swift_value(argument: str) -> bool:
    """Returns whether it is a value, as `lr=1e-4` and `--- Be brief` are. Only a known key starts a setting."""
    key, equals, _ = argument.partition("=")
    is_flag = argument.startswith("--") and " " not in key
    return not is_flag and not (equals and key in {*SECTION_OF, *swift_flags.FLAGS})


def _is_further_item(argument: str) -> bool:
    return _is_value(argument) and not argument.lower().endswith((".yaml", ".yml", ".json"))


def merge(source: ConfigSource, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a file or mapping with the overrides applied and the interpolations resolved."""
    if not isinstance(source, Mapping):
        source = _read(Path(source)) if source else {}
    given, overrides = _spelled_alike(source), _spelled_alike(overrides)
    try:
        merged = OmegaConf.create(given)
        for key, value in overrides.items():
            if "." in key:
                merged.merge_with_dotlist([f"{key}={value}"])
            else:
                merged[key] = value
        resolved = OmegaConf.to_container(merged, resolve=True)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot resolve the settings: {error}\nFor a literal '${{', write '\\${{'.") from None
    assert isinstance(resolved, dict)
    return {str(key): value for key, value in resolved.items()}


def key_of(written: object) -> str:
    return str(written).strip().lower().replace("-", "_")


def _spelled_alike(settings: Mapping[Any, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for written, value in settings.items():
        key = key_of(written)
        if key in result:
            raise ConfigError(f"{key} is given twice, once as '{written}'. Keep one.")
        result[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return result


def config_text(path: Path) -> str:
    require_readable(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is above the limit of 1 MB for a config file. Data goes under the key dataset.")
        return read_text(path)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except Undecodable:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _read(path: Path) -> Mapping[Any, Any]:
    settings = parsed(config_text(path), str(path))
    if path.name == CONFIG_FILE:  # it may be somebody else's, and must not read this machine's environment
        return escaped(unescaped(settings))
    return settings


def parsed(text: str, name: str) -> dict[Any, Any]:
    """Returns the settings in a config file's text, with its interpolations unresolved. Errors call it by `name`."""
    try:
        config = OmegaConf.create(text)
    except (OmegaConfBaseException, yaml.YAMLError, RecursionError, AssertionError) as error:
        raise ConfigError(
            f"{name} is not valid YAML: {error}\nWrite one 'key: value' per line, and start a title with '#'."
        ) from None
    settings = OmegaConf.to_container(config)
    if not isinstance(config, DictConfig) or not isinstance(settings, dict):
        raise ConfigError(f"{name} must hold 'key: value' lines, not a list.")
    return settings
