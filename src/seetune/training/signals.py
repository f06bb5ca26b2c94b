"""Signals that would end the process, as a request to save and stop at the next step boundary."""

import signal
import threading
from types import FrameType, TracebackType
from typing import Any, Self

from seetune.core.errors import SeetuneError, error_for
from seetune.core.processes import STOP_SIGNALS


class StopRequest:
    """A context in which a stop signal is only noted, in `signal_number`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # The others stay as they are if somebody has chosen so, as nohup does.
            always = signal.SIGTERM, signal.SIGINT
            taken = [
                number for number in STOP_SIGNALS if number in always or signal.getsignal(number) == signal.SIG_DFL
            ]
            self._previous = {number: signal.signal(number, self._note) for number in taken}
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number


def stopped(signal_number: int, when: str) -> SeetuneError:
    """Returns the error that ends a run after a signal, with the exit code that shells give it."""
    return error_for(128 + signal_number, f"Stopped by {signal.Signals(signal_number).name} {when}.")
