"""Value types that accept the spellings people use in YAML files and on command lines."""

import json
import math
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, WithJsonSchema

from seetune.core.errors import ConfigError
from seetune.core.text import encoding_named


def _parsed(value: Any) -> Any:
    """A list or mapping typed on a command line arrives as text."""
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
        return _parsed(value)
    # A Chinese keyboard types the full-width comma.
    return [item.strip() for item in str(value).replace("\uff0c", ",").split(",") if item.strip()]


def _field_names(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _columns(value: Any) -> Any:
    value, known = _parsed(value), get_args(Column)
    if not isinstance(value, dict):
        raise ValueError("write each column with its field, as in {prompt: q, response: a}")
    for column, field in value.items():
        if _word(column) not in known and _word(field) in known:
            raise ValueError(f"the column comes first and then its field, as in {{{field}: {column}}}")
    return {column: field for column, field in value.items() if field}  # null is unset, as in dataset_info.json


def _word(value: Any) -> Any:
    # YAML reads a bare `no` as false.
    return "no" if value is False else str(value).strip().lower().replace("-", "_")


def _bits(value: Any) -> Any:
    text = str(value).strip().lower()
    return None if text in ("none", "false", "0", "") else int(text) if text.isdecimal() else value


def _encoding(name: str) -> str:
    encoding_named(name)
    return name


def _pixel_range(value: Any) -> Any:
    if value is None:
        return None
    if _word(value) == "image":
        return "image"
    with suppress(TypeError, ValueError):
        black, white = map(float, _items(value))
        if -math.inf < black < white < math.inf:
            return black, white
    raise ValueError("write the values for black and for white, the lower first, as in 0,4095, or write image")


def as_switch(key: str, value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ConfigError(f"{key}: {value!r} is not allowed. Write true or false.") from None


def as_type(key: str, kind: Any, value: Any) -> Any:
    """For a value that is needed before the schema has checked it."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as invalid:
        raise ConfigError(f"{key}: {value!r:.200} is not allowed. {invalid.errors()[0]['msg']}.") from None


def in_steps(value: float, total_steps: int) -> int:
    """Below 1, a value is a share of the run."""
    return math.ceil(value * total_steps) if value < 1 else int(value)


Word = BeforeValidator(_word)
Bits = Annotated[Literal[4, 8] | None, BeforeValidator(_bits)]
Names = Annotated[tuple[str, ...], BeforeValidator(_items)]
Shares = Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_items)]
Options = Annotated[dict[str, Any], BeforeValidator(_parsed)]
Column = Literal[
    "prompt", "query", "response", "history", "messages", "system", "tools", "images", "videos", "audios",
    "objects", "options", "answer_index", "answer_number", "chosen", "rejected", "rejected_images", "rejected_videos",
    "kto_tag",
]  # fmt: skip
FieldNames = Annotated[str, BeforeValidator(_field_names), WithJsonSchema({"type": ["string", "array"]})]
"""The field of a row that holds a column. Some columns may have several, with commas between."""
Columns = Annotated[dict[Annotated[Column, Word], FieldNames], BeforeValidator(_columns)]
PixelRange = Annotated[tuple[float, float] | Literal["image"] | None, BeforeValidator(_pixel_range)]
Text = Annotated[str, Field(min_length=1)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
