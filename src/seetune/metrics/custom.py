"""The user's own metrics: calling their functions, and explaining the faults."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from seetune.core.errors import ConfigError
from seetune.metrics.attempts import Attempt, Measured, mean_of
from seetune.metrics.functions import METRICS, listed, loaded
from seetune.metrics.table import OF_TEXT

SET_PARAMETERS = ("answers", "predictions")
"""A function whose first parameter has such a name scores the whole set."""
SET_RESAMPLES = 200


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


def own_metrics(written: str | None, larger_is_better: Callable[[str], bool]) -> tuple[OwnMetric, ...]:
    """Loads the functions, and explains their faults."""
    taken = ["loss", *(metric.name for metric in OF_TEXT)]
    load = cache(loaded)
    found = []
    for place, name in listed(written):
        if not place or name in taken:
            raise ConfigError(
                f"custom_metric: '{f'{place}:' * bool(place)}{name}' must be file.py:function or module:function, with "
                "a new name."
            )
        taken.append(name)
        try:
            function = load(METRICS, place).get(name)
        except Exception as error:  # it is the user's code
            raise ConfigError(f"custom_metric: cannot load {place}: {type(error).__name__}: {error}") from None
        if not callable(function):
            raise ConfigError(f"custom_metric: {place} has no function {name}. Write `def {name}(answer, label):`.")
        found.append(OwnMetric(name, function, larger_is_better))
    return tuple(found)
