"""The options of a multiple-choice question. They are written below the question, one to a line."""

import re
from functools import lru_cache
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from seetune.core.errors import BadRow
from seetune.data.formats.columns import Row
from seetune.data.formats.fields import keys_of
from seetune.data.formats.message import Message, as_text, folded, is_blank, unquoted

Options = dict[str, str]
"""Their texts, by the letter or number that marks each."""

_ONE_OPTION = re.compile(r"(?:option|choice|opt|op|answer)[_ ]?([a-z]|[0-9]{1,2})|([a-z])")
_MARKED = re.compile(r"\s*\(?([A-Za-z])[.):\uff1a\uff0e\u3001]\s*(.+)", re.DOTALL)


def add_options(row: Row, messages: list[Message], in_table: bool) -> None:
    """An answer that is an index becomes its option's text. Letters and texts stay as they are written."""
    options = _take_options(row)
    if options is None:
        if row.has("answer_index"):
            raise BadRow("invalid_options", "the row has an answer_index but no options; map those under columns")
        return
    question = next((message for message in reversed(messages) if message.role == "user"), None)
    if question is None:
        raise BadRow("empty_question", "the row has options but no question; add one, or set the key prompt")
    asked = "".join(part for part in question.parts if isinstance(part, str))
    written = options if isinstance(options, str) else "\n".join(f"{mark}. {text}" for mark, text in options.items())
    if not are_shown(options, asked):
        question.parts.append(f"\n{written}" if asked else written)
    if isinstance(options, dict):
        _resolve_index(row, messages[-1], options, in_table)


def are_shown(options: Options | str, question: str) -> bool:
    if isinstance(options, str):
        return options in question
    return all(re.search(rf"{re.escape(mark)}\W{{1,4}}{re.escape(text)}", question) for mark, text in options.items())


def as_options(value: Any) -> Options | None:
    """From a list, an object by letter, or ARC's lists of `label` and `text`."""
    if isinstance(value, list) and value and all(keys_of(item) >= {"label", "text"} for item in value):
        value = {fields.get("label"): fields.get("text") for fields in (folded(item, "an option") for item in value)}
    elif keys_of(value) == {"label", "text"}:
        marks, texts = (folded(value, "the options").get(name) for name in ("label", "text"))
        value = dict(zip(marks, texts, strict=False)) if isinstance(marks, list) and isinstance(texts, list) else None
    elif isinstance(value, list):
        value = {_letters(number): item for number, item in enumerate(value)}
    if not isinstance(value, dict) or not all(re.fullmatch(r"[A-Z]{1,3}|[a-z]|\d+", str(mark)) for mark in value):
        return None
    if any(isinstance(item, list | dict | bytes) for item in value.values()):
        return None
    options = {str(mark): _text(item) for mark, item in value.items() if not is_blank(item)}
    marked = {mark: _MARKED.fullmatch(text) for mark, text in options.items()}
    if all(match and match[1].upper() == mark.upper() for mark, match in marked.items()):
        return {match[1]: match[2].strip() for match in marked.values() if match}
    return options


def _letters(number: int) -> str:
    return (_letters(number // 26 - 1) if number >= 26 else "") + ascii_uppercase[number % 26]


def _text(option: Any) -> str:
    return (str(option) if isinstance(option, bool) else as_text(option)).strip()


@lru_cache(maxsize=256)
def _own_fields(names: tuple[str, ...]) -> dict[str, str]:
    """Those that hold one option each, such as A and B, by their marks."""
    matches = {name: _ONE_OPTION.fullmatch(name.casefold()) for name in names}
    found = {(match[1] or match[2]).upper(): name for name, match in matches.items() if match}
    for marks in (ascii_uppercase, [str(number) for number in range(100)], [str(number) for number in range(1, 100)]):
        run = list(takewhile(found.__contains__, marks))
        # Several fields called answer with a number hold right answers, not options.
        if len(run) > 1 and not (run[0].isdigit() and found[run[0]].casefold().startswith("answer")):
            return {mark: found[mark] for mark in run}
    return {}


def _take_options(row: Row) -> Options | str | None:
    paths, mapped = row.paths("options"), "options" in row.mapped
    if mapped and len(paths) > 1:
        value: Any = [row.peek(path) for path in paths]
    elif paths:
        paths = paths[:1]
        value = unquoted(row.peek(paths[0]), "the options", strict=False)
    else:
        own = {} if mapped else _own_fields(tuple(filter(row.is_free, row.fields.values)))
        paths, value = list(own.values()), {mark: row.peek(name) for mark, name in own.items()}
    options = value.strip() if isinstance(value, str) else as_options(value) if paths else None
    if options is None and mapped and paths:
        raise BadRow("invalid_options", f"options must be a list of texts, not {value!r:.60}")
    for path in paths if options else ():
        row.take(path, "options")
    return options or None


def _resolve_index(row: Row, answer: Message, options: Options, in_table: bool) -> None:
    written, declared = "".join(map(str, answer.parts)).strip(), row.has("answer_index")
    is_whole = re.fullmatch(r"(-?[0-9]{1,9})(\.0)?", written)  # pandas makes floats of a column with gaps
    if not declared and (not is_whole or is_whole[1] in options):
        return
    index = int(is_whole[1]) if is_whole else -1
    mark, text = list(options.items())[index] if 0 <= index < len(options) else (None, None)
    if not declared and written in options.values():
        # A table has no types, so only elsewhere do quotes show that the text is meant.
        quoted = not row.has("response") or isinstance(row.peek(row.paths("response")[0]), str)
        if text in (None, written) or (quoted and (not in_table or "response" in row.mapped)):
            return
        raise BadRow(
            "invalid_options",
            f"the answer {written} may be that option, or the index of the option {text!r:.40}; map its field under "
            "columns, as answer_index or, if it is text, as response",
        )
    if mark is None or text is None:
        raise BadRow(
            "invalid_options",
            f"the answer {written!r:.40} is none of the {len(options)} options, whose indexes count from 0; "
            "give its letter or its text",
        )
    answer.parts, answer.accepted = [text], (mark,)
