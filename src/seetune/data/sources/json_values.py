"""JSON text to values, within the limits of a row. Numbers stay as written, and NaN is read as Python writes it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from seetune.core.errors import BadRow
from seetune.core.text import is_sound
from seetune.core.values import as_written
from seetune.data.sources.limits import MAX_NESTING, MAX_ROW_BYTES, MAX_ROW_VALUES, TOO_DEEP, TOO_LARGE, TOO_MANY
from seetune.data.sources.text_file import TextFile

_DECODER = json.JSONDecoder(parse_float=as_written)
_SIGN = re.compile(r"[^ \t\r\n\ufeff]")  # files that were joined have a byte order mark between them
_LONGEST_WORD = len("-Infinity")


def parse_json(text: str, decoder: json.JSONDecoder = _DECODER) -> Any:
    """A JSON value within the limits."""
    _refuse_many(text)  # before parsing, since parsed values take twenty times the memory of their text
    try:
        value = decoder.decode(text)
    except RecursionError:
        raise BadRow("limit", TOO_DEEP) from None
    _refuse_deep(text, value)
    return value


def _refuse_many(text: str) -> None:
    if len(text) > MAX_ROW_VALUES and text.count(",") > MAX_ROW_VALUES:
        raise BadRow("limit", TOO_MANY)


def _refuse_deep(text: str, value: Any) -> None:
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
            level = [child for children in nested for child in children]
        if any(map(_nests, level)):
            raise BadRow("limit", TOO_DEEP)


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


class JsonStream:
    """A reader that steps through the arrays and objects that hold rows, and has `json` parse each row.

    The streaming parsers of other libraries refuse NaN and respell numbers.
    """

    def __init__(self, file: TextFile) -> None:
        self._file, self._chunks = file, file.chunks()
        self._text, self._at, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is no white space, or nothing at the end."""
        while not (sign := _SIGN.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = sign.start()
        return sign[0]

    def items(self) -> Iterator[Any]:
        """Of the array that comes next."""
        return (self.value() for _ in self._entries("[", "]"))

    def keys(self) -> Iterator[str]:
        """Of the object that comes next. The caller reads each key's value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._fault("Expecting property name enclosed in double quotes", self._at)
            key = self.value()
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._take(",")
                yield
        self._take(closing)

    def _take(self, sign: str) -> None:
        if self.peek() != sign:
            raise self._fault(f"Expecting '{sign}'", self._at)
        self._at += 1

    def value(self) -> Any:
        self.peek()
        value, end = self._parse()
        text = self._text[self._at : end]
        if not is_sound(text):
            raise self._file.undecodable("it")
        _refuse_many(text)
        _refuse_deep(text, value)
        self._at = end
        return value

    def _parse(self) -> tuple[Any, int]:
        """What stops at the end of the text that has been read may go on in the next chunk."""
        while True:
            near_end = len(self._text) - _LONGEST_WORD
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end < near_end or not isinstance(value, int | float) or not self._read_more():
                    return value, end
            except RecursionError:
                raise BadRow("limit", TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut = error.pos >= near_end or error.msg.startswith("Unterminated string")
                if not (cut and self._read_more()):
                    raise self._fault(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None

    def _read_more(self) -> bool:
        """Doubles what is left, so that a long row is parsed only a few times."""
        rest = self._text[self._at :]
        if len(rest) > MAX_ROW_BYTES:
            raise BadRow("limit", TOO_LARGE)
        _refuse_many(rest)
        pieces, size, commas = [rest], len(rest), 0
        for chunk in self._chunks:
            pieces.append(chunk)
            size, commas = size + len(chunk), commas + chunk.count(",")
            if size > min(2 * len(rest), MAX_ROW_BYTES) or commas > MAX_ROW_VALUES:
                break
        if len(pieces) == 1:
            return False
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at = "".join(pieces), 0
        return True

    def _fault(self, message: str, position: int) -> ValueError:
        """It quotes nothing, since the file may be in the middle of a signed URL there."""
        if not is_sound(self._text[self._at : position + 1]) or self._text.startswith("\0", position):
            return self._file.undecodable("it")
        if position >= len(self._text):
            return ValueError("it ends in the middle of its JSON; copy or write it again")
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        return ValueError(f"line {line} is not JSON ({message})")
