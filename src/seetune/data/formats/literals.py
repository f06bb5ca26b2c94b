"""Lists and objects as pandas writes them into a cell, which is as Python prints them."""

import ast
import re
import warnings
from typing import Any

from seetune.data.sources.limits import MAX_NESTING, MAX_ROW_VALUES

_ITEM = re.compile(r"""('(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|[}\]])(\s++(?=b?['"{\[]))?|['"].*""", re.DOTALL)
"""The end of an item, and the space after it if another follows. A quote that is never closed takes all the rest."""


def parse_literal(text: str) -> list[Any] | dict[Any, Any] | None:
    """None for any other text."""
    # NumPy prints no commas, and Python would join ['a' 'b'] into one name.
    source = _ITEM.sub(lambda found: f"{found[1]}," if found[2] else found[0], text.strip())
    if source.count(",") > MAX_ROW_VALUES:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes, as in Windows paths
            return _as_data(ast.literal_eval(source), MAX_NESTING)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _as_data(value: Any, levels: int) -> Any:
    if levels < 0:
        raise ValueError
    if isinstance(value, dict):
        return {name: _as_data(item, levels - 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item, levels - 1) for item in value]
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    raise ValueError  # such as the dots with which NumPy shortens a long array
