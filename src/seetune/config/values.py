"""Value types that accept the spellings people use in YAML files and on command lines."""

import json
import math
import re
from contextlib import suppress
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, WithJsonSchema

from seetune.core.errors import ConfigError
from seetune.core.text import encoding_named


def parsed(value: Any) -> Any:
    """Parses a list or mapping that was typed on a command line, and so arrives as text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):  # to PyYAML, 1e-6 is text
            return json.loads(value)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return yaml.safe_load(value)
        except yaml.YAMLError:
            raise ValueError("its brackets or quotes do not match") from None
    return value


def _items(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    # Brackets around the whole are YAML's. Others, as in the tokens [A],[B], belong to the items.
    if isinstance(value, str) and re.fullmatch(r"\s*\[[^\[\]]*(,|['\"])[^\[\]]*\]\s*", value):
        return parsed(value)
    # A Chinese keyboard types the full-width comma.
    return [item.strip() for item in str(value).replace("\uff0c", ",").split(",") if item.strip()]


def _joined(value: Any) -> Any:
    value = parsed(value)
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def as_word(value: Any) -> Any:
    """Returns the value in lower case and with underscores. YAML reads a bare `no` as false."""
    return "no" if value is False else str(value).strip().lower().replace("-", "_")


def _bits(value: Any) -> Any:
    text = str(value).strip().lower()
    if text in ("none", "false", "0", ""):
        return None
    return int(text) if text.isdecimal() else value


def _encoding(name: str) -> str:
    encoding_named(name)
    return name


def _pixel_range(value: Any) -> Any:
    if value is None:
        return None
    if as_word(value) == "image":
        return "image"
    with suppress(TypeError, ValueError):
        black, white = map(float, _items(value))
        if -math.inf < black < white < math.inf:
            return black, white
    raise ValueError("write the values for black and for white, the lower first, as in 0,4095, or write image")


def as_switch(key: str, value: Any) -> bool:
    """Returns the value as true or false, or raises a `ConfigError` that names the key."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{key}: {value!r} is not allowed. Write true or false.") from None


def as_type(key: str, kind: Any, value: Any) -> Any:
    """Checks and converts a value that is needed before the schema has checked it."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as invalid:
        raise ConfigError(f"{key}: {value!r:.200} is not allowed. {invalid.errors()[0]['msg']}.") from None


def in_steps(value: float, total_steps: int) -> int:
    """Returns a number of steps. A value below 1 is a share of the run."""
    return math.ceil(value * total_steps) if value < 1 else int(value)


Word = BeforeValidator(as_word)
Bits = Annotated[Literal[4, 8] | None, BeforeValidator(_bits)]
Names = Annotated[tuple[str, ...], BeforeValidator(_items)]
Shares = Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_items)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_items)]
Options = Annotated[dict[str, Any], BeforeValidator(parsed)]
PixelRange = Annotated[tuple[float, float] | Literal["image"] | None, BeforeValidator(_pixel_range)]
Text = Annotated[str, Field(min_length=1)]
Joined = Annotated[Text, BeforeValidator(_joined), WithJsonSchema({"type": ["string", "array"]})]
"""One name or several, kept as one text with commas between them."""
Encoding = Annotated[str, AfterValidator(_encoding)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
