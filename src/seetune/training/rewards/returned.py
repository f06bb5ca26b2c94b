"""From what a reward function returns, logs or raises to numbers, or to a fault."""

import json
import math
import reprlib
import sysconfig
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seetune.training.rewards.calls import Fault, Values

SCORE_KEYS = ("overall", "score")
"""Those of EasyR1 and verl."""
OWN_FIELDS = ("step", "epoch", "loss", "learning_rate", "reward", "reward_std", "kl", "entropy", "skipped", "rows")
OWN_PREFIXES = ("eval_", "train_", "grad_norm", "completions/", "seconds/", "sampling/", "clip_ratio/", "frac_reward")
"""A function's metric must not take the place of the run's."""
SHOWN_FRAMES, SHOWN_CHARACTERS = 3, 500


def as_number(value: Any) -> float | None:
    """Returns None for what is no single number. A text is none, even if it spells one."""
    with suppress(Exception):  # it is the user's object
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, str | bytes) else float(value)
    return None


def as_list(returned: Any, count: int) -> list[Any]:
    if hasattr(returned, "tolist"):
        returned = returned.reshape(-1).tolist() if getattr(returned, "shape", ()) == (count, 1) else returned.tolist()
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        raise Fault("returned no list", f"It returned {reprlib.repr(returned)}. Return one reward for each completion.")
    if len(listed := list(returned)) != count:
        fix = f"It returned {len(listed)} for {count} completions. Return None where it does not apply."
        raise Fault("returned the wrong number of rewards", fix)
    return listed


class Collector:
    """The values of one request, which takes what the function returns and logs."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = name, count
        self.values = Values()

    def add(self, returned: Any, sample: int) -> float | None:
        """Returns one completion's reward. The other entries of a mapping are logged."""
        if isinstance(returned, Mapping):
            key = next((key for key in SCORE_KEYS if key in returned), None)
            if key is None:
                raise Fault(f"returned {reprlib.repr(returned)}", "A mapping needs overall or score.", sample)
            for other in returned.keys() - {key}:
                self.log_metric(f"rewards/{self._name}/{other}", returned[other])
            returned = returned[key]
        number = as_number(returned)
        if returned is not None and (number is None or not math.isfinite(number)):
            raise Fault(f"returned {reprlib.repr(returned)}", "Return a finite number, or None for no reward.", sample)
        return number

    def log_metric(self, name: str, value: Any) -> None:
        if name in OWN_FIELDS or str(name).startswith(OWN_PREFIXES):
            name = f"rewards/{self._name}/{name}"
        if (number := as_number(value)) is not None and math.isfinite(number):
            self.values.metrics.setdefault(str(name), []).append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.values.columns.setdefault(str(column), []).extend(map(_as_json, values))

    def finished(self, rewards: list[float | None]) -> Values:
        for column, values in self.values.columns.items():
            if len(values) != self._count:
                counts = f"It has {len(values)} for {self._count} completions."
                raise Fault(f"gave log_extra the wrong number of values for {column}", counts)
        self.values.rewards = rewards
        return self.values


def _as_json(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(json.dumps(value, allow_nan=False, default=lambda one: getattr(one, "tolist", one.__str__)()))
    return str(value)


def fault_of(error: BaseException, sample: int | None = None) -> Fault:
    if isinstance(error, Fault):
        return error
    lines = users_lines(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SystemExit):
        return Fault(f"called sys.exit({error.code!r})", lines, sample)
    return Fault(f"raised {type(error).__name__}: {str(error)[:SHOWN_CHARACTERS]}".rstrip(": "), lines, sample)


def users_lines(frames: Sequence[traceback.FrameSummary]) -> str:
    """Returns the innermost frames of the user's own code, or of any package if the function is from one."""
    ours, python = str(Path(__file__).parents[2]), sysconfig.get_path("stdlib")
    theirs = [one for one in frames if not one.filename.startswith((ours, "<frozen"))]
    packages = [one for one in theirs if "-packages" in one.filename]
    own = [one for one in theirs if "-packages" not in one.filename and not one.filename.startswith(python)]
    shown = (own or packages)[-SHOWN_FRAMES:]
    return "\n".join(f"  {one.filename}:{one.lineno} in {one.name}: {one.line}".rstrip(": ") for one in shown)
