"""What is left of a row once it has been read. It is named, and it is an error if the row means little without it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from seetune.core.conversation import Warn
from seetune.core.errors import BadRow
from seetune.data.formats.columns import Row
from seetune.data.formats.fields import FOR_REWARDS, IGNORED, LEFT_OUT, Ledger, last_name, plain_path
from seetune.data.formats.media_names import Files, Medium, is_url, medium_of
from seetune.data.formats.message import Message, is_blank, text_of, unquoted
from seetune.data.formats.options import Options, as_options, as_shown, choice_of

_BOOKKEEPING = ("id", "tool_call_id", "type")
"""Keys of messages and calls that ask for nothing."""
_MEDIA_WORDS = re.compile("image|img|picture|photo|video|screenshot|thumbnail")
_OPTION_WORDS = re.compile("option|choice|candidate|alternative|distractor")
_LETTERED = re.compile(r"\(?A[.):]\s*+\S.{0,2000}?\s\(?B[.):]\s*\S", re.DOTALL)
_MARKED_NAME = re.compile(r"(.{0,100})([A-Ja-j1-9])\W{0,2}")
_NUMBER = re.compile(r"[-+.0-9eE]+")


def account_for_unread(row: Row, messages: list[Message], in_table: bool, warn: Warn, for_rewards: bool) -> None:
    """With `for_rewards`, the user's functions may read any field, so what seems to be missing only gets a warning."""
    ledger = row.ledger
    ignored = list(ledger.passed_over)
    for fields in ledger.objects:
        for name, whole in fields.unread.items():
            for path, value in _unclaimed(ledger, fields.prefix + name, whole):
                ignored.append((path, value))
                ledger.note(path, FOR_REWARDS if for_rewards and not fields.strict else IGNORED)
                if fields.strict and name.casefold() not in _BOOKKEEPING:
                    warn("unused_setting", f"'{path:.100}' has no effect here; remove it, or list it in ignore_columns")
    if not ignored:
        return
    values = [one for path, whole in ignored for one in _within(ledger, path, whole)]
    if for_rewards:
        _warn_of_unshown(ledger, values, messages, warn)
        return
    _refuse_media(ledger, values)
    choice = choice_of(row, messages, in_table)
    _refuse_options(values, messages, choice)
    if isinstance(choice, str) and not ledger.read_as("options"):
        _refuse_option_fields([path for path, _ in values])


def _warn_of_unshown(ledger: Ledger, values: list[tuple[str, Any]], messages: list[Message], warn: Warn) -> None:
    try:
        if not ledger.media:
            _refuse_media(ledger, values)
        _refuse_options(values, messages, choice=None)
    except BadRow as bad:
        warn(bad.kind, f"only the rewards get this: {bad.message.partition(', or set ignore_columns')[0]}")


def _is_left_out(ledger: Ledger, path: str) -> bool:
    """A key's own name is enough for one that would not be read anyway."""
    if not ledger.left_out:
        return False
    return plain_path(path) in ledger.left_out or last_name(path) in ledger.left_out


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


def _medium_in(path: str, value: Any) -> Medium | None:
    return medium_of(value) or ("image" if is_url(value) and _MEDIA_WORDS.search(path.casefold()) else None)


def _refuse_media(ledger: Ledger, values: list[tuple[str, Any]]) -> None:
    media = [(path, value, medium) for path, value in values if (medium := _medium_in(path, value))]
    if not media:
        return
    fed = Files(ledger.media)
    unread = [(path.removesuffix(".bytes"), value, medium) for path, value, medium in media if value not in fed]
    if not unread:
        return
    path, value, medium = unread[0]
    fixes = []
    if medium != "audio":
        # What `columns` names wins, so it must name the fields that are read already too.
        paths = list(dict.fromkeys([*(name for name in ledger.read_as(f"{medium}s") if _is_own(ledger, name)), path]))
        names = path if len(paths) == 1 else f"[{', '.join(paths)}]"
        fixes.append(f"add {{{medium}s: {names:.200}}} to columns to show it to the model")
    if path.casefold() == "input":
        fixes.append(f"add {{query: {path}}} if it is text")
    fixes.append(f"set ignore_columns: {','.join(dict.fromkeys(path for path, _, _ in unread)):.200}")
    shown = f"names {value.partition('?')[0]!r:.80}" if isinstance(value, str) else "holds a file's bytes"
    raise BadRow("unread_media", f"the field '{path:.100}' {shown}, but is not read; {', or '.join(fixes)}")


def _is_own(ledger: Ledger, path: str) -> bool:
    """A field of the row or one that `columns` names, and no key within such a field."""
    return path in ledger.objects[0].values or plain_path(path) in ledger.mapped


def _options_in(value: Any) -> Options | str | None:
    if isinstance(value, str):
        return value.strip() if _LETTERED.match(value.lstrip()) else None
    with suppress(BadRow):  # what is not even text holds no options
        options = as_options(value) if isinstance(value, list | dict) and len(value) <= 100 else None
        if options and sum(map(bool, options.values())) > 1:
            return options
    return None


def _refuse_options(values: list[tuple[str, Any]], messages: list[Message], choice: str | int | None) -> None:
    for path, value in values:
        has_the_name = _OPTION_WORDS.search(last_name(path))
        options = _options_in(value) if has_the_name or choice is not None else None
        if not options or not (has_the_name or _is_chosen_from(options, choice)):
            continue
        if not as_shown(options, text_of(messages[:-1])):
            raise BadRow(
                "unread_options",
                f"the field '{path:.100}' holds options, but is not read; add {{options: {path:.100}}} to columns to "
                f"write them below the question, or set ignore_columns: {path:.100}",
            )


def _refuse_option_fields(paths: list[str]) -> None:
    """The answer is a letter, and the names of some fields differ only in A and B, or in 1 and 2."""
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        if found := _MARKED_NAME.fullmatch(path):
            by_stem[found[1]][found[2].upper()] = path
    for named in by_stem.values():
        if named.keys() >= {"A", "B"} or named.keys() >= {"1", "2"}:
            names = ", ".join(named[mark] for mark in sorted(named))
            raise BadRow(
                "unread_options",
                f"the fields {names:.200} hold options, but are not read; add {{options: [{names:.200}]}} to columns "
                "to write them below the question, or list them in ignore_columns",
            )


def _is_chosen_from(options: Options | str, choice: str | int | None) -> bool:
    if isinstance(choice, int):  # numbers beside a number are more often a size or a box
        return isinstance(options, dict) and choice < len(options) and not all(map(_NUMBER.fullmatch, options.values()))
    return choice is not None and (isinstance(options, str) or choice in options)
