"""The options of a multiple-choice question. They are written below the question, one to a line."""

import re
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from seetune.core.errors import BadRow
from seetune.data.formats.answers import lists_answers
from seetune.data.formats.choices import INDEX_COLUMNS, Options, check_marks, leave_out, letter_in, resolve_number
from seetune.data.formats.columns import FIELDS, Row
from seetune.data.formats.fields import keys_of, names_in, plain_path
from seetune.data.formats.media_names import medium_of
from seetune.data.formats.message import Message, as_text, folded, is_blank, text_of, unquoted

_ONE_OPTION = re.compile(r"(?:option|choice|opt|op|answer)[_ ]?([a-z]|[0-9]{1,2})|([a-z])")
_LETTERS_A_AND_B = [re.compile(rf"(?<![A-Za-z]){letter}[.):]") for letter in "AB"]
_CHOICE = re.compile(r"\(?(?P<letter>[A-Z])[.)]?|(?P<index>[0-9]{1,2})")
_STOP = r"[.):\]\uff1a\uff0e\uff09\u3001]\W{0,3}"
_FROM_0, _FROM_1 = ([str(number) for number in range(first, 100)] for first in (0, 1))
_MARKED = re.compile(r"\s*\(?([A-Za-z])[.):\uff1a\uff0e\u3001]\s*(.+)", re.DOTALL)


def add_options(row: Row, messages: list[Message], in_table: bool) -> None:
    """An answer that is an index becomes its option's text. Letters and texts stay as they are written."""
    options = _take_options(row)
    is_index = any(map(row.has, INDEX_COLUMNS))
    if options is None:
        if is_index:
            raise BadRow("invalid_options", "the row's answer is an index, but it has no options; map those too")
        return
    if isinstance(options, dict) and "1" in options and (is_index or letter_in(messages[-1], options)):
        options = as_options(list(options.values())) or options
    questions = [message for message in messages if message.role == "user"]
    if not questions:
        raise BadRow("empty_question", "the row has options but no question; add one, or set the key prompt")
    asked = text_of(questions[-1:])
    if shown := as_shown(options, asked):
        options = shown
    elif as_shown(options, text_of(questions)):
        return
    elif sum(message.role == "assistant" for message in messages) > 1 and not row.has("history"):
        raise BadRow(
            "invalid_options",
            f"the row has options and several questions; write them into their question, or {leave_out(row)}",
        )
    else:
        questions[-1].parts.append(f"\n{_written(options)}" if asked else _written(options))
    check_marks(row, messages[-1], options)
    if isinstance(options, dict):
        resolve_number(row, messages[-1], options, in_table)


def _written(options: Options | str) -> str:
    if isinstance(options, str):
        return options
    return "\n".join(f"{mark}. {text}" for mark, text in options.items() if text)


def as_shown(options: Options | str, question: str) -> Options | str | None:
    """With the marks that the question gives them, which may be numbers. None if it does not list them."""
    if isinstance(options, str):
        return options if options in question else None
    texts = list(options.values())
    if not all(text in question for text in texts):
        return None
    for marks, gap in ((options, r"\W{1,4}"), (ascii_lowercase, _STOP), (_FROM_1, _STOP), (_FROM_0, _STOP)):
        shown = dict(zip(marks, texts, strict=False))
        patterns = (re.escape(mark) + gap + re.escape(text) for mark, text in shown.items() if text)
        if len(shown) == len(texts) and all(re.search(pattern, question) for pattern in patterns):
            return shown
    return None


def choice_of(row: Row, messages: list[Message], in_table: bool) -> str | int | None:
    """The answer as a letter or an index, if it may choose from options that the model is not shown."""
    answer = _CHOICE.fullmatch(text_of(messages[-1:]).strip())
    if answer is None or messages[-1].accepted or sum(message.role == "assistant" for message in messages) > 1:
        return None
    path = next(iter(row.paths("response")), "")
    if lists_answers(path) or row.fields.declares(*FIELDS["options"]) or "options" in row.mapped:
        return None
    if all(letter.search(text_of(messages[:-1])) for letter in _LETTERS_A_AND_B):
        return None
    if answer["letter"]:
        return answer["letter"]
    is_number = path and (in_table or isinstance(row.peek(path), int))
    return int(answer["index"]) if is_number else None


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
    options = {str(mark): "" if is_blank(item) else _text(item) for mark, item in value.items()}
    marked = {mark: _MARKED.fullmatch(text) for mark, text in options.items()}
    if all(match and match[1].upper() == mark.upper() for mark, match in marked.items()):
        return {match[1]: match[2].strip() for match in marked.values() if match}
    return options if any(options.values()) else {}


def _letters(number: int) -> str:
    return (_letters(number // 26 - 1) if number >= 26 else "") + ascii_uppercase[number % 26]


def _text(option: Any) -> str:
    return (str(option) if isinstance(option, bool) else as_text(option)).strip()


@lru_cache(maxsize=256)
def _own_fields(names: tuple[Any, ...]) -> dict[str, str]:
    """Those that hold one option each, such as A and B, by their marks."""
    matches = {name: _ONE_OPTION.fullmatch(name.casefold()) for name in map(str.strip, map(str, names))}
    found = {(match[1] or match[2]).upper(): name for name, match in matches.items() if match}
    for marks in (ascii_uppercase, _FROM_0, _FROM_1):
        run = list(takewhile(found.__contains__, marks))
        # Several fields called answer with a number hold right answers, not options.
        if len(run) > 1 and not (run[0].isdigit() and found[run[0]].casefold().startswith("answer")):
            return {mark: found[mark] for mark in run}
    return {}


def _take_options(row: Row) -> Options | str | None:
    paths, mapped = row.paths("options"), "options" in row.mapped
    if separate := _separate_fields(row):
        # MMBench fills the options that a question lacks with pandas' word for no value.
        paths = [name for name in separate.values() if row.locate(name) and row.peek(name) != "nan"]
        value: Any = {mark: row.peek(name) if name in paths else None for mark, name in separate.items()}
    else:
        paths = paths[:1]
        value = unquoted(row.peek(paths[0]), "the options", strict=False) if paths else None
    # The names of pictures are no options as text, so they stay unread.
    if not paths or (not mapped and isinstance(value, list) and all(map(medium_of, value))):
        return None
    options = value.strip() if isinstance(value, str) else as_options(value)
    if options is None and mapped:
        raise BadRow("invalid_options", f"options must be a list of texts, not {value!r:.60}")
    for path in paths if options else ():
        row.take(path, "options")
    return options or None


def _separate_fields(row: Row) -> dict[str, str]:
    """By their marks, if each option has a field. A blank one keeps its mark, so that the others keep theirs."""
    if "options" in row.mapped:
        written = row.spec.columns["options"]
        names = names_in(written)
        if len(names) == 1 or row.fields.declares(plain_path(written)):
            return {}
        numbers = [found[1] for name in names if (found := re.search(r"([0-9]{1,2})\W*$", name))]
        marks = numbers if len(set(numbers)) == len(names) else map(_letters, range(len(names)))
        return dict(zip(marks, names, strict=True))
    own = {} if row.has("options") else _own_fields(tuple(row.fields.record))
    free = [name for name in own.values() if row.is_free(name)]
    return {mark: name for mark, name in own.items() if name in free or not row.fields.find(name)} if free[1:] else {}
