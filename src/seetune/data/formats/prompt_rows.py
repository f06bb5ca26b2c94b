"""A row as a prompt that may have a solution, as TRL, ms-swift, EasyR1 and verl write it, or any supervised row."""

from dataclasses import dataclass
from typing import Any

from seetune.config.question_format import template_of
from seetune.core.conversation import Call
from seetune.core.errors import BadRow
from seetune.data.formats.columns import Row
from seetune.data.formats.fields import plain_path, values_at
from seetune.data.formats.layouts import Layout
from seetune.data.formats.message import Message, Piece, Slot, as_json, text_of
from seetune.data.formats.options import INDEX_COLUMNS
from seetune.data.formats.tags import refuse_bad_answer

SOLUTION_FIELDS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
"""In this order, since a set with both `answer` and `solution` has the worked steps in the latter."""
AS_LABEL = ""
"""Stands for a solution that only the model's family can write, such as a call of a tool."""
_MEDIUM = "\ud800"
"""Half of a character, which no row's text may have."""


@dataclass(frozen=True)
class Asked:
    """A row's turns, of which the last is its solution or stands in for one, and what `Written` keeps of them."""

    messages: list[Message]
    prompt: str | list[dict[str, Any]]
    solution: Any
    prefill: str
    """The start of the answer, which belongs to the prompt."""


def read_prompt(layout: Layout, question_format: str | None) -> Asked:
    row = layout.row
    if not row.fields.declares("question"):  # beside a finished prompt, a and b are numbers for a reward
        row.reserve([name for name in row.fields.values if len(name) == 1 and name.islower()])
    messages, prefill = layout.with_prefill()
    last = messages.pop() if messages and messages[-1].role == "assistant" else None
    answers, value = _solution(layout, last)
    is_solved = bool(answers) and any(answers[-1].parts)
    messages += answers if is_solved else [Message("assistant", ["..."])]
    as_read = list(messages[-1].parts)
    messages = layout.finished(messages)
    if not any(one.role == "user" for one in messages):
        raise BadRow("empty_question", "the row's messages ask nothing; add a user's message")
    if question_format:
        question = next(one for one in reversed(messages) if one.role == "user")
        question.parts = _formatted(question.parts, question_format)
    if not is_solved:
        value = None
    elif any(isinstance(part, Call | Slot) for part in as_read):
        value = AS_LABEL
    elif value is None or messages[-1].parts != as_read:  # an option's index has become its text
        value = text_of(messages[-1:])
    is_plain = len(messages) == 2 and not layout.lists_turns and all(isinstance(p, str) for p in messages[0].parts)
    return Asked(messages, text_of(messages[:1]) if is_plain else list(map(_as_dict, messages[:-1])), value, prefill)


def _formatted(parts: list[Piece], template: str) -> list[Piece]:
    """Media keep their places in the text."""
    media = [part for part in parts if not isinstance(part, str)]
    content = "".join(part if isinstance(part, str) else _MEDIUM for part in parts)
    first, *texts = template_of(template).render(content=content).split(_MEDIUM)
    if len(texts) != len(media):
        raise BadRow("placeholder_count", "format_prompt repeats or drops the question's media; use content once")
    return [first, *(part for pair in zip(media, texts, strict=True) for part in pair)]


def _solution(layout: Layout, last: Message | None) -> tuple[list[Message], Any]:
    """Returns the solution as messages, and its field's value if that is no list of messages."""
    row = layout.row
    if any(map(row.has, INDEX_COLUMNS)) or len(row.mapped.get("response", ())) > 1:
        return layout.last_answer(), None
    names = [row.spec.columns["response"]] if "response" in row.mapped else SOLUTION_FIELDS
    own = [path for name in names for path in _unmapped(row, name)]
    if own:
        return _in_field(layout, own[0])
    if last and any(last.parts):
        refuse_bad_answer(row)
        return [last], None
    if paths := row.paths("response") or row.paths("chosen"):
        answer = _in_field(layout, paths[0])
        refuse_bad_answer(row)
        return answer
    kept = (name for name in names if plain_path(name) not in row.ledger.left_out)
    # A picture without objects has an empty list for its solution.
    empty = next((one for name in kept for one in values_at(row.fields.record, name) if one in ([], {})), None)
    return ([], None) if empty is None else ([Message("assistant", [as_json(empty)])], empty)


def _unmapped(row: Row, name: str) -> list[str]:
    """Returns the field's path, unless `columns` has given it to another column."""
    if "response" in row.mapped:
        return row.mapped["response"]
    return row.locate(name) if "." in name else [row.written(name)] if row.is_free(name) else []


def _in_field(layout: Layout, path: str) -> tuple[list[Message], Any]:
    row = layout.row
    value = row.take(path, "solution")
    try:
        answers = layout.answer(value, row.place("solution", path), spelled=False)
    except BadRow:  # such as true, which is no text to learn
        return [Message("assistant", [as_json(value)])], value
    return answers, None if layout.are_messages(value) else value


def _as_dict(message: Message) -> dict[str, Any]:
    if not any(isinstance(part, Slot) for part in message.parts):
        return {"role": message.role, "content": text_of([message])}
    shown = (part for part in message.parts if isinstance(part, Slot | str))
    parts = [{"type": part.kind} if isinstance(part, Slot) else {"type": "text", "text": part} for part in shown]
    return {"role": message.role, "content": parts}
