"""An answer's text as its thought, its content and its calls. The parts are the same however the text is cut up."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from seetune.core.conversation import Call
from seetune.families.chat.thought_marks import Marks
from seetune.server.calls import CLOSE, OPEN


class Text(NamedTuple):
    """A piece of the answer, with the field of the message that it belongs to."""

    field: Literal["content", "reasoning_content"]
    text: str


class Splitter:
    """It holds back what may be the start of a mark, and space, which the answer loses at its ends as in `chat`.

    The `stops` end only the content. Without `read_call`, calls are content too. A call that it cannot read is content.
    """

    def __init__(
        self, marks: Marks, stops: Sequence[str], read_call: Callable[[str], Call | None] | None, one_call: bool
    ) -> None:
        self._thought_start, self._thought_end = marks.start.strip(), marks.end.strip()
        self._in_content = [*([OPEN] if read_call else []), *filter(None, stops)]
        self._read_call, self._one_call = read_call, one_call
        self._state: Literal["start", "thought", "content", "call"] = "start"
        self._held, self._is_fresh = "", True
        self.stopped = False
        """Whether the answer has ended by a stop, or with its only call."""

    def feed(self, text: str, is_last: bool = False) -> Iterator[Text | Call]:
        self._held += text
        before = None
        while before != (self._state, len(self._held)) and not self.stopped:
            before = self._state, len(self._held)
            if self._is_fresh:
                self._held = self._held.lstrip()
            if self._state == "start":
                self._start(is_last)
            elif self._state == "thought":
                yield from self._thought(is_last)
            elif self._state == "content":
                yield from self._content(is_last)
            else:
                yield from self._call(is_last)

    def _start(self, is_last: bool) -> None:
        if self._held.startswith(self._thought_start):
            self._state, self._held = "thought", self._held.removeprefix(self._thought_start)
        elif is_last or not self._thought_start.startswith(self._held):
            self._state = "content"

    def _thought(self, is_last: bool) -> Iterator[Text]:
        thought, mark = self._take_until([self._thought_end], is_last)
        yield from self._text("reasoning_content", thought.rstrip())
        if mark:
            self._state, self._held, self._is_fresh = "content", self._held.removeprefix(mark), True

    def _content(self, is_last: bool) -> Iterator[Text]:
        content, mark = self._take_until(self._in_content, is_last)
        if mark == OPEN and self._read_call:
            # The space before it stays, in case this is no call.
            self._state, self._held = "call", content[len(content.rstrip()) :] + self._held
            content = content.rstrip()
        elif mark:
            self.stopped = True
        yield from self._text("content", content)

    def _call(self, is_last: bool) -> Iterator[Text | Call]:
        written, close, rest = self._held.partition(CLOSE)
        if not (close or is_last):
            return
        assert self._read_call
        self._state, self._held = "content", rest
        if close and (call := self._read_call(written.lstrip().removeprefix(OPEN))):
            self.stopped = self._one_call
            yield call
        else:
            yield from self._text("content", (written + close).rstrip())

    def _text(self, field: Literal["content", "reasoning_content"], text: str) -> Iterator[Text]:
        if text:
            self._is_fresh = False
            yield Text(field, text)

    def _take_until(self, marks: Sequence[str], is_last: bool) -> tuple[str, str]:
        """Takes the text before the mark that ends first, and returns both. Without one, it takes what is safe."""
        held = self._held
        found = [(place + len(mark), place, mark) for mark in marks if (place := held.find(mark)) >= 0]
        if found:
            _, end, mark = min(found)
        else:
            begun = (size for one in marks for size in range(min(len(one), len(held) + 1)) if held.endswith(one[:size]))
            end, mark = len(held[: len(held) - (0 if is_last else max(begun, default=0))].rstrip()), ""
        self._held = held[end:]
        return held[:end], mark
