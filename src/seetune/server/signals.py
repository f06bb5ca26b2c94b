"""How Ctrl-C and SIGTERM end a server."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from seetune.core.errors import error_for


class _Signalled(BaseException):
    """It is no `Exception`, which would count as the failure of one request."""


@contextmanager
def ended_by_signals(stop: threading.Event) -> Iterator[None]:
    """The handler raises, so that a long pass of the model ends after its next operation."""
    received: list[int] = []

    def end(number: int, _: Any) -> None:
        received.append(number)
        stop.set()  # in case a library swallows the exception
        raise _Signalled

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, end) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        with suppress(_Signalled):
            yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if received:
        raise error_for(128 + received[0], f"The server has ended on {signal.Signals(received[0]).name}.")
