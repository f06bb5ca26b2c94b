"""Which option an answer chooses: by its letter, its text or a number."""

import re

from seetune.core.errors import BadRow
from seetune.data.formats.columns import Row
from seetune.data.formats.message import Message, text_of

Options = dict[str, str]
"""Their texts, by the letter or number that marks each. A blank one stays, since an index counts it."""

INDEX_COLUMNS = {"answer_index": 0, "answer_number": 1}
"""Each with the number of the first option."""
UNCLEAR_COUNT = "unclear_count"
"""The kind of problem that casts doubt on the other rows' answers too, so that it can never be skipped."""
_MAP_IT = "map its field under columns, as answer_index if it counts from 0 or as answer_number if from 1"


def leave_out(row: Row) -> str:
    names = ",".join(row.ledger.read_as("options"))
    return f"set ignore_columns: {names:.100}"


def letter_in(answer: Message, options: Options | str) -> str | None:
    """Unless it is an option's own text, such as a blood group."""
    found = re.fullmatch(r"\(?([A-Z])[.)]?", text_of([answer]).strip())
    texts = options.values() if isinstance(options, dict) else ()
    return found[1] if found and found[1] not in texts else None


def check_marks(row: Row, answer: Message, options: Options | str) -> None:
    if isinstance(options, str):
        marks = re.findall(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])", options)
    else:
        marks = [mark for mark, text in options.items() if text]
    if (letter := letter_in(answer, options)) and letter not in map(str.upper, marks):
        raise BadRow(
            "invalid_options",
            f"the answer is {letter}, and no option has that letter; correct it, give the options as a list or in a "
            f"field each or, if those are no options, {leave_out(row)}",
        )
    # Of a list of answers only the first is learned, but several options may be right only together.
    chosen = [mark for mark in dict.fromkeys(marks) if mark in (text_of([answer]), *answer.accepted)]
    if len(chosen) > 1:
        raise BadRow(
            "invalid_options",
            f"the answer lists several options; give one or, if all are wanted, the text {', '.join(chosen)!r:.60}",
        )


def resolve_number(row: Row, answer: Message, options: Options, in_table: bool) -> None:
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
            f"{leave_out(row)}",
        )
    if not text:
        raise BadRow(
            UNCLEAR_COUNT if number >= 0 and index in (-1, len(options)) else "invalid_options",
            f"the answer {written!r:.40} is none of the {len(options)} options; correct it, {_MAP_IT} or, if those "
            f"are no options, {leave_out(row)}",
        )
    answer.parts, answer.accepted = [text], (mark,)
