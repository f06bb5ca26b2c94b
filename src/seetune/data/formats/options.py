"""The options of a multiple-choice question. They are written below it, and its answer chooses one of them."""

import re
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from seetune.core.errors import BadRow
from seetune.data.formats.columns import FIELDS, Row
from seetune.data.formats.fields import keys_of, names_in, plain_path
from seetune.data.formats.media_names import medium_of
from seetune.data.formats.message import Message, as_text, folded, is_blank, text_of, unquoted
from seetune.data.formats.parts import lists_answers

Options = dict[str, str]
"""Their texts, by the letter or number that marks each. A blank one stays, since an index counts it."""

INDEX_COLUMNS = {"answer_index": 0, "answer_number": 1}
"""Each with the number of the first option."""
UNCLEAR_COUNT = "unclear_count"
"""The kind of problem that casts doubt on the other rows' answers too, so that it can never be skipped."""
_MAP_IT = "map its field under columns, as answer_index if it counts from 0 or as answer_number if from 1"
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
    if isinstance(options, dict) and "1" in options and (is_index or _letter_in(messages[-1], options)):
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
            f"the row has options and several questions; write them into their question, or {_leave_out(row)}",
        )
    else:
        questions[-1].parts.append(f"\n{_written(options)}" if asked else _written(options))
    _check_marks(row, messages[-1], options)
    if isinstance(options, dict):
        _resolve_number(row, messages[-1], options, in_table)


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


def _leave_out(row: Row) -> str:
    names = ",".join(row.ledger.read_as("options"))
    return f"set ignore_columns: {names:.100}"


def _letter_in(answer: Message, options: Options | str) -> str | None:
    """Unless it is an option's own text, such as a blood group."""
    found = re.fullmatch(r"\(?([A-Z])[.)]?", text_of([answer]).strip())
    texts = options.values() if isinstance(options, dict) else ()
    return found[1] if found and found[1] not in texts else None


def _check_marks(row: Row, answer: Message, options: Options | str) -> None:
    if isinstance(options, str):
        marks = re.findall(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])", options)
    else:
        marks = [mark for mark, text in options.items() if text]
    if (letter := _letter_in(answer, options)) and letter not in map(str.upper, marks):
        raise BadRow(
            "invalid_options",
            f"the answer is {letter}, and no option has that letter; correct it, give the options as a list or in a "
            f"field each or, if those are no options, {_leave_out(row)}",
        )
    # Of a list of answers only the first is learned, but several options may be right only together.
    chosen = [mark for mark in dict.fromkeys(marks) if mark in (text_of([answer]), *answer.accepted)]
    if len(chosen) > 1:
        raise BadRow(
            "invalid_options",
            f"the answer lists several options; give one or, if all are wanted, the text {', '.join(chosen)!r:.60}",
        )


def _resolve_number(row: Row, answer: Message, options: Options, in_table: bool) -> None:
    """A number that counts the options becomes the text of its option."""
    written, column = text_of([answer]).strip(), next(filter(row.has, INDEX_COLUMNS), None)
    whole = re.fullmatch(r"(-?[0-9]{1,9})(\.0)?", written)  # pandas makes floats of a column with gaps
    if column is None and (whole is None or whole[1] in options):
        return
    number = int(whole[1]) if whole else -1
    index = number - INDEX_COLUMNS.get(column or "", 0)
    mark, text = list(options.items())[index] if 0 <= index < len(options) else ("", "")
    if column is None and written in options.values():
        # A table has no types, so only elsewhere do quotes show that the text is meant.
        quoted = not row.has("response") or isinstance(row.peek(row.paths("response")[0]), str)
        if text in ("", written) or (quoted and (not in_table or "response" in row.mapped)):
            return
        raise BadRow(
            "invalid_options",
            f"the answer {written} may be that option, or the index of the option {text!r:.40}; {_MAP_IT}, or as "
            "response if it is text",
        )
    # A list's index counts from 0. Nothing says so of options that have a field each.
    if column is None and 0 <= number <= len(options) and len(row.ledger.read_as("options")) > 1:
        raise BadRow(
            UNCLEAR_COUNT,
            f"the answer {written} may count the options from 0 or from 1; {_MAP_IT} or, if those are no options, "
            f"{_leave_out(row)}",
        )
    if not text:
        raise BadRow(
            UNCLEAR_COUNT if number >= 0 and index in (-1, len(options)) else "invalid_options",
            f"the answer {written!r:.40} is none of the {len(options)} options; correct it, {_MAP_IT} or, if those "
            f"are no options, {_leave_out(row)}",
        )
    answer.parts, answer.accepted = [text], (mark,)
