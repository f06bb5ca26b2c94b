"""How `custom_metric` and `reward_funcs` name the user's functions, and how they reach other processes."""

import inspect
import json
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import regex

from seetune.core.cache import cache_folder, cache_writing
from seetune.core.digests import digest_of, file_digest
from seetune.core.errors import ConfigError
from seetune.core.files import read_json, write_bytes

IN_PYTHON = "<python>"
"""The place of a function that was given as an object."""
METRICS, REWARDS = FUNCTION_KEYS = "custom_metric", "reward_funcs"
_given: dict[str, dict[str, Callable[..., Any]]] = {key: {} for key in FUNCTION_KEYS}


def listed(written: str | None) -> list[tuple[str, str]]:
    """Returns the place and the name of each metric. Only a comma after a name parts two, since paths may have one."""
    entries = regex.split(r"(?<=:\w+)\s*,\s*", written) if written else []
    return [place_and_name(entry) for entry in entries if entry]


def place_and_name(entry: str) -> tuple[str, str]:
    place, _, name = entry.rpartition(":")
    return place, name


def own_names(written: str | None) -> list[str]:
    return [name for _, name in listed(written)]


def is_own(metric: str, names: Sequence[str]) -> bool:
    """Returns whether one of those functions gives the metric, by itself or in its mapping."""
    return any(metric == name or metric.startswith(f"{name}_") for name in names)


def code_digest(written: str | None) -> str:
    """Returns what changes when one of the metrics is edited. A copy has that in its path."""
    return "".join(function_digest(METRICS, *entry) for entry in listed(written) if not _is_copy(entry[0]))


def function_digest(key: str, place: str, name: str) -> str:
    """Returns what changes when the function is edited, or nothing if its code cannot be found. It runs none of it."""
    if place == IN_PYTHON:
        with suppress(KeyError, OSError, TypeError):
            return digest_of(inspect.getsource(_given[key][name]))
        return ""
    if _is_copy(place):
        return read_json(Path(place).with_suffix(".json")).get("code", "")
    file = Path(place if place.endswith(".py") else _file_of(place)).expanduser()
    return file_digest(file) if file.is_file() else ""


def _file_of(module: str) -> str:
    first, *rest = module.split(".")
    with _importing_from([""]), suppress(ImportError, ValueError):
        spec = find_spec(first)
        for part in rest:  # `find_spec` would import the packages on the way
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        return (spec and spec.origin) or ""
    return ""


def as_written(key: str, given: Any) -> Any:
    """Returns the key's value with a name in the place of each function. A mapping gives the names itself."""
    items = given.items() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    pairs = list(items) if isinstance(given, Mapping) else _named(items)
    if not any(callable(item) for _, item in pairs):
        return given
    for name, item in pairs:
        if callable(item):
            if not str(name).isidentifier():
                raise ConfigError(f"{key}: {name!r} cannot be a function's name. Use letters, digits and _.")
            _given[key][name] = item
    return [f"{IN_PYTHON}:{name}" if callable(item) else item for name, item in pairs]


def _named(functions: Any) -> list[tuple[str, Any]]:
    pairs, lambdas = [], 0
    for function in functions:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        if name == "<lambda>":
            lambdas += 1
            name = "custom" if lambdas == 1 else f"custom{lambdas}"
        pairs.append((name, function))
    return pairs


def for_other_processes(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with their functions copied to files in the cache, where launched ranks find them."""
    return settings | {
        key: [_copied(key, one) if str(one).startswith(IN_PYTHON) else one for one in settings[key]]
        for key in FUNCTION_KEYS
        if isinstance(settings.get(key), list)
    }


def pickled(key: str, name: str) -> bytes:
    """Returns a mapping from the name to the function that was given as an object."""
    import cloudpickle  # only here, since few runs need it

    if name not in _given[key]:
        raise ConfigError(
            f"{key}: {name} was given as an object in Python. Give it again, or name it as file.py:{name}."
        )
    try:
        return cloudpickle.dumps({name: _given[key][name]})
    except Exception as error:  # it is the user's object
        receiver = "the other ranks" if key == METRICS else "the process that runs the rewards"
        raise ConfigError(
            f"{key}: {name} cannot be sent to {receiver}: {error}. Put it into a file, and name it as file.py:{name}."
        ) from None


def _copied(key: str, written: str) -> str:
    _, name = place_and_name(written)
    content = pickled(key, name)
    path = cache_folder("metrics") / f"{digest_of(content.hex())}.pickle"
    # A function from a module is pickled by its name, so the ranks must find that module.
    about = {"code": function_digest(key, IN_PYTHON, name), "folders": list(map(str, sys.path))}
    with cache_writing(path):
        write_bytes(path, content)
        write_bytes(path.with_suffix(".json"), json.dumps(about).encode())
    return f"{path}:{name}"


def _is_copy(place: str) -> bool:
    return place.endswith(".pickle") and Path(place).parent == cache_folder("metrics")


def loaded(key: str, place: str) -> Mapping[str, Any]:
    """Runs the file, or imports the module, and returns what it defines."""
    if place == IN_PYTHON:
        return _given[key]
    if _is_copy(place):
        with _importing_from(read_json(Path(place).with_suffix(".json")).get("folders", [])):
            return pickle.loads(Path(place).read_bytes())
    with _importing_from([""]):  # the working directory, as under `python -m`
        return vars(_run(Path(place).expanduser()) if place.endswith(".py") else import_module(place))


def _run(file: Path) -> ModuleType:
    """The module's name is its own, since a file may be called math.py. A pool of processes finds it by that name."""
    module = ModuleType(f"seetune_functions_{digest_of(str(file.absolute()))}")
    module.__file__ = str(file.absolute())
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _importing_from(folders: Sequence[str]) -> Iterator[None]:
    added = [folder for folder in folders if folder not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]
