"""Signals that would end the process, as a request to save and stop at the next step boundary."""

import signal
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Self

from seetune.core.errors import SeetuneError, error_for
from seetune.core.events import CalledOff, Reporter
from seetune.core.processes import STOP_SIGNALS


class StopRequest(ExitStack):
    """A context in which a stop signal is only noted, in `signal_number`. A second Ctrl-C interrupts at once."""

    signal_number = 0
    _is_open = False

    def __init__(self, watchdog: Reporter) -> None:
        super().__init__()
        self._watchdog, self._when = watchdog, "before it began to train"

    def ask(self) -> None:
        """Stops the run from any thread, as SIGTERM would. Outside the context there is no step to wait for."""
        self.signal_number = self.signal_number or signal.SIGTERM
        if not self._is_open:
            self._watchdog(CalledOff(f"Stopped {self._when}.", 128 + signal.SIGTERM))

    def __enter__(self) -> Self:
        self._is_open, self._when = True, "before the last evaluation had ended. The result is saved"
        self.callback(setattr, self, "_is_open", False)
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                # The others stay as they are if somebody has chosen so, as nohup does.
                if number in (signal.SIGTERM, signal.SIGINT) or signal.getsignal(number) == signal.SIG_DFL:
                    previous = signal.signal(number, self._note)
                    self.callback(signal.signal, number, previous)
        return self

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number


def stopped(signal_number: int, when: str) -> SeetuneError:
    """Returns the error that ends a run after a signal, with the exit code that shells give it."""
    return error_for(128 + signal_number, f"Stopped by {signal.Signals(signal_number).name} {when}.")
