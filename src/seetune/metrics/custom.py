"""The user's own metric, which the key `custom_metric` names."""

import math
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from seetune.core.errors import ConfigError
from seetune.metrics.table import BY_NAME, METRICS, Metric


def with_custom(written: str | None, larger_is_better: Callable[[str], bool]) -> tuple[Metric, ...]:
    """Returns the built-in metrics and the one that `custom_metric` names, whose faults are explained."""
    if not written:
        return METRICS
    place, _, name = written.rpartition(":")
    if not place or name in (*BY_NAME, "loss"):
        raise ConfigError(f"custom_metric: '{written}' must be file.py:function or module:function, with a new name.")
    try:
        found = _loaded(place)
    except Exception as error:  # it is the user's code
        raise ConfigError(f"custom_metric: cannot load {place}: {type(error).__name__}: {error}") from None
    if not callable(function := found.get(name)):
        raise ConfigError(f"custom_metric: {place} has no function {name}. Write `def {name}(answer, label):`.")

    def checked(answer: str, label: str) -> float:
        try:
            value = function(answer, label)
        except Exception as error:
            raise ConfigError(f"custom_metric: {name} raised {type(error).__name__}: {error}") from None
        with suppress(TypeError, ValueError):
            if not isinstance(value, str) and math.isfinite(value):
                return float(value)
        raise ConfigError(f"custom_metric: {name} returned {value!r:.60}, where a finite number is needed")

    larger = larger_is_better(name)
    pick = max if larger else min
    custom = Metric(name, name, lambda attempt: pick(checked(attempt.text, label) for label in attempt.right), larger)
    return (*METRICS, custom)


def metric_names(written: str | None) -> tuple[str, ...]:
    """Returns the names of those metrics, without running the user's code."""
    return (*BY_NAME, written.rpartition(":")[2]) if written else tuple(BY_NAME)


def metric_file(written: str | None) -> Path | None:
    place = (written or "").rpartition(":")[0]
    file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
    return Path(file).expanduser() if file and Path(file).expanduser().is_file() else None


def _loaded(place: str) -> dict[str, Any]:
    sys.path.append("")  # the working directory, as under `python -m`
    try:
        return runpy.run_path(str(Path(place).expanduser())) if place.endswith(".py") else vars(import_module(place))
    finally:
        sys.path.pop()
