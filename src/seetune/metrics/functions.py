"""How `custom_metric` names the user's functions, and how they reach each rank."""

import inspect
import pickle
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import regex

from seetune.core.cache import cache_folder, cache_writing
from seetune.core.digests import digest_of, file_digest
from seetune.core.errors import ConfigError
from seetune.core.files import write_bytes

IN_PYTHON = "<python>"
"""The place of a function that was given as an object."""
_given: dict[str, Callable[..., Any]] = {}


def listed(written: str | None) -> list[tuple[str, str]]:
    """Returns the place and the name of each metric. Only a comma after a name parts two, since paths may have one."""
    entries = regex.split(r"(?<=:\w+)\s*,\s*", written) if written else []
    return [(entry.rpartition(":")[0], entry.rpartition(":")[2]) for entry in entries if entry]


def own_names(written: str | None) -> list[str]:
    return [name for _, name in listed(written)]


def is_own(metric: str, names: Sequence[str]) -> bool:
    """Returns whether one of those functions gives the metric, by itself or in its mapping."""
    return any(metric == name or metric.startswith(f"{name}_") for name in names)


def code_digest(written: str | None) -> str:
    """Returns what changes when one of the functions is edited."""
    digests = []
    for place, name in listed(written):
        file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
        if file and Path(file).expanduser().is_file():
            digests.append(file_digest(Path(file).expanduser()))
        elif place == IN_PYTHON:
            with suppress(KeyError, OSError, TypeError):
                digests.append(digest_of(inspect.getsource(_given[name])))
    return "".join(digests)


def as_written(given: Any) -> Any:
    """Returns the key's value with a name in the place of each function. A mapping gives the names itself."""
    items = given.items() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    pairs = list(items) if isinstance(given, Mapping) else [(_name_of(item), item) for item in items]
    if not any(callable(item) for _, item in pairs):
        return given
    for name, item in pairs:
        if callable(item):
            if not str(name).isidentifier():
                raise ConfigError(f"custom_metric: {name!r} cannot be a metric's name. Use letters, digits and _.")
            _given[name] = item
    return [f"{IN_PYTHON}:{name}" if callable(item) else item for name, item in pairs]


def _name_of(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "custom" if name == "<lambda>" else name


def for_other_processes(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with their functions copied to files in the cache, where launched ranks find them."""
    written = settings.get("custom_metric")
    if not isinstance(written, list):
        return settings
    return settings | {"custom_metric": [_copied(one) if one.startswith(IN_PYTHON) else one for one in written]}


def _copied(written: str) -> str:
    import cloudpickle  # only here, since few runs need it

    name = written.rpartition(":")[2]
    try:
        content = cloudpickle.dumps({name: _given[name]})
    except Exception as error:  # it is the user's object
        raise ConfigError(
            f"custom_metric: {name} cannot be sent to the other ranks: {error}. Put it into a file, and name it as "
            f"file.py:{name}."
        ) from None
    path = cache_folder("metrics") / f"{digest_of(content.hex())}.pickle"
    with cache_writing(path):
        write_bytes(path, content)
    return f"{path}:{name}"


def loaded(place: str) -> Mapping[str, Any]:
    if place == IN_PYTHON:
        return _given
    if place.endswith(".pickle") and Path(place).parent == cache_folder("metrics"):
        return pickle.loads(Path(place).read_bytes())
    sys.path.append("")  # the working directory, as under `python -m`
    try:
        return runpy.run_path(str(Path(place).expanduser())) if place.endswith(".py") else vars(import_module(place))
    finally:
        sys.path.pop()
