"""Whether a function wants each completion as a list of messages or as a text, which its signature does not tell.

A function that gets the wrong form may fail silently: `len` of a list is 1, and `try` hides the rest. So its first
calls are watched.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_TEXT_AS_MESSAGES = ("string indices must be", "string index out of range", "'str' object has no attribute 'get'")


class Watch:
    """What one call does with its completions."""

    def __init__(self, as_messages: bool) -> None:
        self.as_messages = as_messages
        self.read_a_message = False
        self._misused = False

    @property
    def wants_the_other(self) -> bool:
        return self._misused and not self.read_a_message

    def completion(self, text: str) -> Any:
        if not self.as_messages:
            return text
        completion = CompletionMessages([_Message(role="assistant", content=text)])
        completion.watch = completion[0].watch = self
        return completion

    def used_as_text(self) -> None:
        self._misused = True

    @contextmanager
    def errors_seen(self) -> Iterator[None]:
        """Sees the errors that the wrong form causes, also those that the function catches."""
        signs = (CompletionMessages.__name__,) if self.as_messages else _TEXT_AS_MESSAGES

        def trace(frame: FrameType, event: str, raised: Any) -> Any:
            frame.f_trace_lines = False
            if event == "exception" and raised[0] in (TypeError, AttributeError, IndexError):
                self._misused |= any(sign in str(raised[1]) for sign in signs)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(before)


def _telling(method: Any, tell: Any) -> Any:
    def told(self: Any, *arguments: Any) -> Any:
        tell(self.watch, *arguments)
        return method(self, *arguments)

    return told


def _read(watch: Watch, *_: Any) -> None:
    watch.read_a_message = True


def _as_text(watch: Watch, *arguments: Any) -> None:
    if all(isinstance(one, str) for one in arguments):
        watch.used_as_text()


class _Message(dict[str, str]):
    watch: Watch
    __getitem__, get, pop = (_telling(one, _read) for one in (dict.__getitem__, dict.get, dict.pop))
    items, values, __iter__ = (_telling(one, _read) for one in (dict.items, dict.values, dict.__iter__))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class CompletionMessages(list[_Message]):
    """A completion in TRL's form. A list has some of a text's operations, which would give no error."""

    watch: Watch
    __contains__, __eq__, __ne__ = (_telling(one, _as_text) for one in (list.__contains__, list.__eq__, list.__ne__))
    __len__, __str__, count = (_telling(one, _as_text) for one in (list.__len__, list.__repr__, list.count))

    def __bool__(self) -> bool:
        return bool(self[:])  # without this, `if completion` would count as a use of its length

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)
