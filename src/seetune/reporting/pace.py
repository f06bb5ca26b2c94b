"""A run's speed and the time that it has left, from its last steps."""

import time
from collections import deque

from seetune.core.events import Event, Logged, Planned, StepDone

SPEED_WINDOW = 20
"""The steps that speed and time left are averaged over."""


class Pace:
    """A reporter that times the steps."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=SPEED_WINDOW + 1)
        self._has_stepped = False

    def __call__(self, event: Event) -> None:
        if isinstance(event, StepDone):
            self._has_stepped = True
            self._recent.append((time.monotonic(), event.tokens))
        elif isinstance(event, Planned | Logged) and not self._has_stepped:
            self._recent.clear()  # an evaluation before the first step says nothing of the pace
            self._recent.append((time.monotonic(), 0))

    @property
    def tokens_a_second(self) -> float:
        return (sum(tokens for _, tokens in self._recent) - self._recent[0][1]) / self._seconds

    def seconds_for(self, steps: int) -> float:
        return self._seconds / max(len(self._recent) - 1, 1) * steps

    @property
    def _seconds(self) -> float:
        return max(self._recent[-1][0] - self._recent[0][0], 1e-9)
