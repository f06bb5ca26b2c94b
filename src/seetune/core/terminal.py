"""Standard output and error, which may be closed, full or unread, and which foreign text must not steer."""

import os
import re
import select
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from seetune.core.errors import ResourceError

PATIENCE = 2.0
"""The seconds that a run waits, once, for a reader that has stopped reading."""
PIECE = 1000
"""A pipe that has any room takes this many characters without blocking."""

_unread: set[int] = set()
_swapping = threading.RLock()


def printable(text: str) -> str:
    """Spells out control characters, so that text cannot steer the terminal. JSON has none."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)


def say(text: str = "", *, stderr: bool = False, end: str = "\n") -> None:
    """Prints the text safely. Use it in place of `print`."""
    outlet(stderr).write(printable(text) + end)


def outlet(stderr: bool) -> Any:
    stream = sys.stderr if stderr else sys.stdout
    return stream if isinstance(stream, Outlet) else Outlet(stream)


class Outlet:
    """A text stream that drops what cannot be written, unless that is `needed`: the very result of a command."""

    def __init__(self, stream: Any, needed: bool = False) -> None:
        stream = getattr(stream, "rich_proxied_file", stream)
        self._stream: Any = stream._stream if isinstance(stream, Outlet) else stream
        if self._stream is None:  # it was closed when Python started
            self._stream = open(os.devnull, "w")  # noqa: PTH123, SIM115
        self._needed = needed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        spelled = text.encode(encoding, "backslashreplace").decode(encoding)
        with self._guarded():
            for start in range(0, len(spelled), PIECE):
                if not self._has_room():
                    break
                self._stream.write(spelled[start : start + PIECE])
                self._stream.flush()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._guarded():
            if self._has_room():
                self._stream.flush()

    def _has_room(self) -> bool:
        if self._needed:
            return True
        try:
            number = self._stream.fileno()
            _, ready, _ = select.select([], [number], [], 0 if number in _unread else PATIENCE)
        except (OSError, ValueError, AttributeError):  # it is no file, or this is Windows
            return True
        if ready:
            _unread.discard(number)
        else:
            _unread.add(number)
        return bool(ready)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self._discard()
            if self._needed and isinstance(error, BrokenPipeError):
                raise SystemExit(1) from None  # the reader has seen enough
            if self._needed:
                raise ResourceError(f"Cannot write to standard output: {error}. Send it elsewhere.") from None

    def _discard(self) -> None:
        """Empties the buffer. What stays in it would fail again when Python ends, and make the exit code 120."""
        with _swapping, suppress(OSError, ValueError, AttributeError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
            number = self._stream.fileno()
            own = os.dup(number)
            try:
                os.dup2(nowhere.fileno(), number)
                self._stream.flush()
            finally:
                os.dup2(own, number)
                os.close(own)


def fill_closed_streams() -> None:
    """Opens closed standard streams on the null device. Otherwise the next file would get what libraries print."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


@contextmanager
def harmless_output() -> Iterator[None]:
    """Keeps all output from failing or blocking, whether it is ours, a tracker's or that of the user's own metric."""
    fill_closed_streams()
    with redirect_stdout(Outlet(sys.stdout)) as out, redirect_stderr(Outlet(sys.stderr)) as errors:
        try:
            yield
        finally:  # a logger may have kept the stream itself, and left something in its buffer
            out.flush()
            errors.flush()
