"""Resolved settings as a config file. Config files are interpolated, so text in them is escaped to stay text."""

import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

_INTERPOLATION = re.compile(r"(\\*)\$\{")


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escaped(settings: dict[str, Any]) -> dict[str, Any]:
    """Escapes the settings, so that interpolating the result gives them back."""
    return _each_text(settings, lambda text: _INTERPOLATION.sub(lambda found: found[1] * 2 + "\\${", text))


def to_yaml(settings: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(escaped(settings))


def unescaped(settings: dict[Any, Any]) -> dict[str, Any]:
    """Undoes `escaped`, and leaves every interpolation as the text that it is."""

    def unescape(text: str) -> str:
        return _INTERPOLATION.sub(lambda found: found[1][: len(found[1]) // 2] + "${", text)

    return _each_text(settings, unescape)
