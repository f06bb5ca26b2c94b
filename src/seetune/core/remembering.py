"""Results that take seconds to compute, kept in the cache as JSON. Without the cache, they are only computed again."""

import json
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from seetune.core.cache import cache_folder, cache_place
from seetune.core.digests import digest_of, file_digest, file_stamp
from seetune.core.errors import ConfigError
from seetune.core.files import read_json, replacing

T = TypeVar("T")

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}


def remembered(
    kind: str,
    key: Any,
    compute: Callable[[], T],
    classes: Collection[type],
    lasts: Callable[[T], bool] = lambda _: True,
) -> T:
    """Returns what `compute` gives, which may depend only on `key`, seetune's code and the installed packages.

    The result may hold dataclasses of these `classes`. It is stored if it `lasts`, and is equal when it is read back.
    With a key of None, nothing is read or stored.
    """
    if key is None:
        return compute()
    try:
        name = digest_of([key, _own_code(), _installed()])
        path = cache_place(kind) / f"{name}.json"
    except (OSError, RuntimeError):  # the latter if the user has no home folder
        return compute()
    known = {one.__name__: one for one in classes}
    entry = read_json(path) if file_stamp(path) else {}
    if "value" in entry and entry.get("digest") == digest_of([name, entry["value"]]):
        with suppress(LookupError, TypeError, ValueError):
            return _from_json(entry["value"], known)
    result = compute()
    with suppress(LookupError, TypeError, OSError, ConfigError):
        value = as_json(result)
        if lasts(result) and _from_json(value, known) == result:
            cache_folder(kind)
            with replacing(path) as partial:
                partial.write_text(json.dumps({"value": value, "digest": digest_of([name, value])}), "ascii")
    return result


def as_json(value: Any) -> Any:
    """Returns plain data that names the types. It is the same in every process. Raises `TypeError` for a function."""
    if value is None or isinstance(value, str | int | float):
        return value
    if is_dataclass(value):
        given = [field.name for field in fields(value) if getattr(value, field.name) is not field.default]
        return [type(value).__name__, {name: as_json(getattr(value, name)) for name in given}]
    if type(value) not in _COLLECTIONS.values():
        raise TypeError(f"{type(value).__name__} cannot be stored")
    items = list(map(as_json, value.items() if isinstance(value, dict) else value))
    return [type(value).__name__, items if isinstance(value, list | tuple) else sorted(items, key=json.dumps)]


def _from_json(value: Any, classes: dict[str, type]) -> Any:
    if not isinstance(value, list):
        return value
    name, content = value
    if isinstance(content, dict):
        return classes[name](**{field: _from_json(inner, classes) for field, inner in content.items()})
    return _COLLECTIONS[name](_from_json(inner, classes) for inner in content)


@cache
def _own_code() -> str:
    """Returns a digest of seetune's files, since its version does not change with each of them."""
    return digest_of(list(map(file_digest, sorted(Path(__file__).parents[1].rglob("*.py")))))


def _installed() -> list[str]:
    """Returns Python's version and those of all packages. Models change their code by which others are installed."""
    found = [sys.version]
    for folder in sys.path:
        with suppress(OSError):  # the folders' names hold the versions, and reading their metadata would take long
            for one in sorted(Path(folder).glob("*-info")):
                found.append(one.name + file_stamp(one / "PKG-INFO"))  # an egg's name may lack the version
    return found
