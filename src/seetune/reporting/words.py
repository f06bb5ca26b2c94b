"""The words of the report and the local page, in English or Chinese. The folder `chinese` has the translations."""

from contextvars import ContextVar
from functools import cache
from importlib.resources import files

import yaml

LANGUAGES = {"en": "English", "zh": "中文"}
LANGUAGE: ContextVar[str] = ContextVar("language", default="en")


@cache
def chinese() -> dict[str, str]:
    catalogs = (files(__package__) / "chinese").iterdir()
    return {text: own for file in catalogs for text, own in yaml.load(file.read_bytes(), yaml.BaseLoader).items()}


def _(text: str, /, **values: object) -> str:
    """Translates the text, and fills in its `{names}`. The result is plain text, which a template escapes."""
    own = chinese().get(text, text) if LANGUAGE.get() == "zh" else text
    return own.format(**values) if values else own


def _n(one: str, many: str, n: int, /, **values: object) -> str:
    """As `_`, for a text with the count `{n}`. Chinese has one form, which is listed under `many`."""
    return _(one if n == 1 and LANGUAGE.get() == "en" else many, n=f"{n:,}", **values)
