"""What is left of a row once it has been read. It is named, and it is an error if the row means little without it."""

import re
from collections.abc import Iterator
from typing import Any

from seetune.core.conversation import Warn
from seetune.core.errors import BadRow
from seetune.data.formats.fields import IGNORED, LEFT_OUT, Ledger, plain_path
from seetune.data.formats.media_names import is_url, medium_of, names_same_file
from seetune.data.formats.message import Message, is_blank, unquoted
from seetune.data.formats.options import are_shown, as_options

_BOOKKEEPING = ("id", "tool_call_id", "type")
"""Keys of messages and calls that ask for nothing."""
_MEDIA_WORDS = re.compile("image|img|picture|photo|video|screenshot|thumbnail")
_OPTION_WORDS = re.compile("option|choice|candidate|alternative|distractor")
_LETTERED = re.compile(r"(?:^|\s)\(?A[.):]\s*\S.{0,2000}?\s\(?B[.):]\s*\S", re.DOTALL)
_LETTER = re.compile(r"\(?([A-Z])[.)]?")


def account_for_unread(ledger: Ledger, messages: list[Message], warn: Warn) -> None:
    ignored = list(ledger.passed_over)
    for fields in ledger.objects:
        for name, whole in fields.unread.items():
            for path, value in _unclaimed(ledger, fields.prefix + name, whole):
                ignored.append((path, value))
                ledger.note(path, IGNORED)
                if fields.strict and name.casefold() not in _BOOKKEEPING:
                    warn("unused_setting", f"'{path:.100}' has no effect here; remove it, or list it in ignore_columns")
    for top, whole in ignored:
        for path, value in _within(ledger, top, whole):
            _refuse_media(ledger, path, value)
            _refuse_options(path, value, messages)


def _is_left_out(ledger: Ledger, path: str) -> bool:
    """A key's own name is enough for one that would not be read anyway."""
    return bool(ledger.left_out) and not {plain_path(path), plain_path(path).rpartition(".")[2]}.isdisjoint(
        ledger.left_out
    )


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        return ((f"{path}.{name}", inner) for name, inner in value.items() if not is_blank(inner))
    return ((path, item) for item in (value if isinstance(value, list) else ()) if not isinstance(item, int | float))


def _unclaimed(ledger: Ledger, path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The field whole or, if a setting names something within it, the rest."""
    if _is_left_out(ledger, path):
        ledger.note(path, LEFT_OUT)
    elif not ledger.mapped:
        yield path, value
    elif any(named.startswith(f"{plain_path(path)}.") for named in ledger.mapped):
        for child in _children(path, unquoted(value, path, strict=False)):
            yield from _unclaimed(ledger, *child)
    elif plain_path(path) not in ledger.mapped:
        yield path, value


def _within(ledger: Ledger, path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value, and all that it holds."""
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        if _is_left_out(ledger, path):
            ledger.note(path, LEFT_OUT)
            continue
        value = unquoted(value, path, strict=False)
        yield path, value
        pending += reversed([*_children(path, value)])


def _refuse_media(ledger: Ledger, path: str, value: Any) -> None:
    medium = medium_of(value) or ("image" if is_url(value) and _MEDIA_WORDS.search(path.casefold()) else None)
    if medium is None or any(names_same_file(value, fed) for fed in ledger.media):
        return
    if isinstance(value, bytes):
        path = path.removesuffix(".bytes")
    shown = f"names {value.partition('?')[0]!r:.80}" if isinstance(value, str) else "holds a file's bytes"
    use = "" if medium == "audio" else f"add {{{medium}s: {path:.100}}} to columns to show it to the model, or "
    raise BadRow(
        "unread_media", f"the field '{path:.100}' {shown}, but is not read; {use}set ignore_columns: {path:.100}"
    )


def _refuse_options(path: str, value: Any, messages: list[Message]) -> None:
    if isinstance(value, str):
        options: Any = value.strip() if "B" in value and _LETTERED.match(value.lstrip()) else None
    else:
        options = as_options(value) if isinstance(value, list | dict) and 1 < len(value) <= 100 else None
    if not options or len(options) < 2:
        return
    question = "".join(part for one in messages if one.role != "assistant" for part in one.parts if type(part) is str)
    answer = "".join(map(str, messages[-1].parts)).strip()
    letter = match[1] if (match := _LETTER.fullmatch(answer)) else None
    if isinstance(options, str):
        chosen = letter is not None
    else:
        are_words = isinstance(value, list) and all(isinstance(item, str) for item in value)
        chosen = letter in options or (are_words and answer in map(str, range(len(options))))
    if (chosen or _OPTION_WORDS.search(path.rpartition(".")[2].casefold())) and not are_shown(options, question):
        raise BadRow(
            "unread_options",
            f"the field '{path:.100}' holds options, but is not read; add {{options: {path:.100}}} to columns to "
            f"write them below the question, or set ignore_columns: {path:.100}",
        )
