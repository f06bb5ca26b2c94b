"""The user's own metrics, which the key `custom_metric` names."""

import inspect
import math
import pickle
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import regex

from seetune.core.cache import cache_folder, cache_writing
from seetune.core.digests import digest_of, file_digest
from seetune.core.errors import ConfigError
from seetune.core.files import write_bytes
from seetune.metrics.attempts import Attempt, Measured, mean_of
from seetune.metrics.table import OF_TEXT

IN_PYTHON = "<python>"
"""The place of a function that was given as an object."""
SET_PARAMETERS = ("answers", "predictions")
"""A function whose first parameter has such a name scores the whole set."""
SET_RESAMPLES = 200
_given: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class OwnMetric:
    """A function of one row or of the whole set. It returns a number, or a mapping of names to numbers."""

    name: str
    function: Callable[..., Any]
    larger_is_better: Callable[[str], bool]

    def measure(self, attempts: Sequence[Attempt], rows: Sequence[object]) -> dict[str, Measured]:
        """`rows` name the attempts in errors."""
        if self._scores_the_set():
            return self._of_set(attempts)
        by_row = [
            [self._call(attempt.text, label, f", on {row}.") for label in attempt.right]
            for attempt, row in zip(attempts, rows, strict=True)
        ]
        found = {}
        for name in dict.fromkeys(name for labels in by_row for scores in labels for name in scores):
            pick = max if self.larger_is_better(name) else min
            found[name] = mean_of([pick((one[name] for one in own if name in one), default=None) for own in by_row])
        return found

    def _scores_the_set(self) -> bool:
        with suppress(TypeError, ValueError):  # some built-in functions have no signature
            return next(iter(inspect.signature(self.function).parameters), "") in SET_PARAMETERS
        return False

    def _of_set(self, attempts: Sequence[Attempt]) -> dict[str, Measured]:
        def on(rows: Sequence[int]) -> dict[str, float]:
            answers, labels = [attempts[n].text for n in rows], [attempts[n].right[0] for n in rows]
            return self._call(answers, labels, ", on the whole set.")

        whole = on(range(len(attempts)))
        on_draws: dict[bytes, dict[str, float]] = {np.ones(len(attempts)).tobytes(): whole}

        def on_draw(weights: np.ndarray) -> dict[str, float]:
            """Calls the function on the first draws only, since it may be slow. It may refuse a draw."""
            if weights.tobytes() not in on_draws and len(on_draws) <= SET_RESAMPLES:
                on_draws[weights.tobytes()] = {}
                with suppress(ConfigError):
                    on_draws[weights.tobytes()] = on(np.repeat(np.arange(len(attempts)), weights.astype(int)).tolist())
            return on_draws.get(weights.tobytes(), {})

        def total(name: str, weights: np.ndarray) -> np.ndarray:
            return np.array([on_draw(line).get(name, math.nan) for line in weights])

        return {name: Measured([None] * len(attempts), partial(total, name)) for name in whole}

    def _call(self, answer: Any, label: Any, where: str) -> dict[str, float]:
        try:
            value = self.function(answer, label)
        except Exception as error:  # it is the user's code
            raise ConfigError(f"custom_metric: {self.name} raised {type(error).__name__}: {error}{where}") from None
        named = {f"{self.name}_{key}": one for key, one in value.items()} if isinstance(value, Mapping) else {}
        named = named or {self.name: value}
        with suppress(TypeError, ValueError):
            if all(not isinstance(one, str) and math.isfinite(one) for one in named.values()):
                return {name: float(one) for name, one in named.items()}
        raise ConfigError(f"custom_metric: {self.name} returned {value!r:.60}, where a finite number is needed{where}")


def listed(written: str | None) -> list[tuple[str, str]]:
    """Returns the place and the name of each metric. Only a comma after a name parts two, since paths may have one."""
    entries = regex.split(r"(?<=:\w+)\s*,\s*", written) if written else []
    return [(entry.rpartition(":")[0], entry.rpartition(":")[2]) for entry in entries if entry]


def own_names(written: str | None) -> list[str]:
    return [name for _, name in listed(written)]


def is_own(metric: str, names: Sequence[str]) -> bool:
    """Returns whether one of those functions gives the metric, by itself or in its mapping."""
    return any(metric == name or metric.startswith(f"{name}_") for name in names)


def own_metrics(written: str | None, larger_is_better: Callable[[str], bool]) -> tuple[OwnMetric, ...]:
    """Loads the functions, and explains their faults."""
    taken = ["loss", *(metric.name for metric in OF_TEXT)]
    load = cache(_loaded)
    found = []
    for place, name in listed(written):
        if not place or name in taken:
            raise ConfigError(
                f"custom_metric: '{f'{place}:' * bool(place)}{name}' must be file.py:function or module:function, with "
                "a new name."
            )
        taken.append(name)
        try:
            function = load(place).get(name)
        except Exception as error:  # it is the user's code
            raise ConfigError(f"custom_metric: cannot load {place}: {type(error).__name__}: {error}") from None
        if not callable(function):
            raise ConfigError(f"custom_metric: {place} has no function {name}. Write `def {name}(answer, label):`.")
        found.append(OwnMetric(name, function, larger_is_better))
    return tuple(found)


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


def _loaded(place: str) -> Mapping[str, Any]:
    if place == IN_PYTHON:
        return _given
    if place.endswith(".pickle") and Path(place).parent == cache_folder("metrics"):
        return pickle.loads(Path(place).read_bytes())
    sys.path.append("")  # the working directory, as under `python -m`
    try:
        return runpy.run_path(str(Path(place).expanduser())) if place.endswith(".py") else vars(import_module(place))
    finally:
        sys.path.pop()
