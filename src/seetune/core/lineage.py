"""Which checkpoints lie on the way to a run's present weights, and which a rollback has abandoned."""

from collections.abc import Sequence
from typing import Any

Start = tuple[str, int]
"""One start of `train`: its id, and the step after which it went on."""
Line = Sequence[Start]
"""The starts that led to some weights, in order. The first has the run's id."""


def start_of(line: Line, step: int) -> str | None:
    """Returns the id of the start that trained that step."""
    return next((start for start, after in reversed(line) if after < step), None)


def is_on(line: Line, other: Line, step: int) -> bool:
    """Returns whether the weights that `other` had after that step are also those of `line`."""
    return start_of(line, step) == start_of(other, step)


def shared_steps(line: Line, other: Line, most: int) -> int:
    """Returns the last step, up to `most`, after which both had the same weights."""
    ends = (0, most, *(after for _, after in (*line, *other) if after < most))
    return max(step for step in ends if is_on(line, other, step))


def line_of(run: dict[str, Any]) -> Line:
    """Reads the line from the contents of run.json. Format 1 knows only the run's id."""
    if "line" in run:
        return [(start, after) for start, after in run["line"]]
    return [(run["run_id"], 0)] if "run_id" in run else []
