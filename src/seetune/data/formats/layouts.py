"""The ways that rows lay out their turns. Each row's own fields tell which one it uses, unless `columns` does."""

from typing import Any

from seetune.config.schema import DataSettings
from seetune.core.errors import BadRow
from seetune.data.formats.answers import read_accepted, read_answer
from seetune.data.formats.columns import FIELDS, Row
from seetune.data.formats.fields import Fields, Place, keys_of
from seetune.data.formats.literals import parse_literal
from seetune.data.formats.media_names import medium_of
from seetune.data.formats.message import Message, Piece, as_list, as_text, unquoted
from seetune.data.formats.options import add_options
from seetune.data.formats.parts import read_parts
from seetune.data.formats.placeholders import placeholder_tags
from seetune.data.formats.turns import are_messages, has_role, read_messages

PROMPT_KEY = "(the key prompt)"
"""Stands for a field in the accounts."""
_ASKING, _ANSWERING = ("user", "human", "input"), ("assistant", "gpt", "output")


class Layout:
    def __init__(self, row: Row, data: DataSettings, in_table: bool) -> None:
        """The cells of a table are text, whatever they held."""
        self.row, self._data, self._in_table = row, data, in_table
        self.lacks_question = False

    def finished(self, messages: list[Message]) -> list[Message]:
        """With what the row keeps beside its turns: the system prompt and the options."""
        row = self.row
        if row["audios"] is not None:
            raise BadRow("audio", "the row has audio, which these models cannot hear; remove it")
        if messages and messages[0].role == "system" and not messages[0].parts:
            del messages[0]
        own_system = bool(messages) and messages[0].role == "system"
        if row.has("system") and (not own_system or "system" in row.mapped):
            messages[:own_system] = [Message("system", read_parts(row["system"], row.place("system")))]
        if self._data.prompt and not any(map(_asks, messages)):
            self.lacks_question = False
            _ask(messages, self._data.prompt)
            row.ledger.note(PROMPT_KEY, "prompt")
        add_options(row, messages, self._in_table)
        return messages

    def turns(self, answered: bool = True) -> list[Message]:
        """Unless `answered`, the last answer may be missing, since the row has it elsewhere."""
        row = self.row
        flat = "prompt" in row.mapped and "messages" not in row.mapped
        if row.has("messages") and not flat:
            messages = self._listed("messages")
        elif row.has("pairs") and not flat:  # the Cauldron
            messages = self._listed("pairs")
        elif row.has("prompt") and self._holds_messages("prompt"):  # TRL
            messages = self._listed("prompt")
        else:
            return [*self._listed("history"), self._question(), *self._answer(answered)]
        ends_in_answer = bool(messages) and messages[-1].role == "assistant"
        if ends_in_answer and row.has("response") and self._holds_messages("response") and not row.has("messages"):
            return messages + self._answer()
        if ends_in_answer and "response" in row.mapped:
            return messages[:-1] + self._answer()
        if answered and not ends_in_answer and (row.has("response") or not row.has("messages")):
            return messages + self._answer()
        return messages

    def read(self, items: list[Any], place: Place) -> list[Message]:
        return read_messages(items, self.row.spec.tags, place, self._data.train_on_prompt)

    def answer(self, value: Any, place: Place) -> list[Message]:
        """Text, an object or a list, which may hold messages."""
        parsed = unquoted(value, "an answer", strict=False)
        if are_messages(parsed, self.row.spec.tags):
            return self.read(as_list(parsed, "an answer"), place)
        if place.path.rpartition(".")[2].casefold() in ("answers", "captions"):
            return [read_accepted(parsed, place)]
        # JSON in a cell is an answer's own text, but Python's quotes show a list or object that pandas has printed.
        printed = self._in_table and parsed is not value and value.lstrip("[{ ").startswith("'")
        return [read_answer(parse_literal(value) if printed else value, place)]

    def _answer(self, answered: bool = True) -> list[Message]:
        row = self.row
        if row.has("answer_index"):
            return [Message("assistant", [as_text(row["answer_index"])])]
        if answered and not (
            row.has("response") or "response" in row.mapped or row.fields.declares(*FIELDS["response"])
        ):
            raise BadRow(
                "empty_answer",
                f"no answer is among the filled fields {row.listing()}; add one, or name its field under columns, as "
                "in {response: ...}",
            )
        return self.answer(row["response"], row.place("response"))

    def _holds_messages(self, column: str) -> bool:
        value = unquoted(self.row.peek(self.row.paths(column)[0]), column, strict=False)
        return isinstance(value, list) and are_messages(value, self.row.spec.tags)

    def _listed(self, column: str) -> list[Message]:
        """Messages, or questions that each stand with their answer."""
        if not self.row.has(column):
            return []
        items, place = as_list(self.row[column], column), self.row.place(column)
        first = unquoted(items[0], column, strict=False) if items else None
        if has_role(first, self.row.spec.tags) or (column == "messages" and keys_of(first).isdisjoint(_ANSWERING)):
            return self.read(items, place)
        return [message for item in items for message in _exchange(item, place)]

    def _question(self) -> Message:
        row = self.row
        if not any(map(row.has, ("prompt", "query", "response", "answer_index"))):
            raise BadRow(
                "unknown_format",
                f"no conversation is among the filled fields {row.listing()}; use messages, conversations, or "
                "instruction and output, or name your own under columns, as in {prompt: ..., response: ...}",
            )
        queries = row.paths("query")
        if "prompt" in row.mapped and "query" not in row.mapped:  # as in LLaMA-Factory
            queries = [path for path in queries if path == "input"]
        parts: list[Piece] = []
        for column, paths in (("prompt", row.paths("prompt")), ("query", queries)):
            for path in paths:
                value = row.peek(path)
                is_file = medium_of(value) and " " not in value.strip() if isinstance(value, str) else False
                repeats = path != paths[0] and any(isinstance(part, str) and str(value) in part for part in parts)
                if column in row.mapped or not (is_file or repeats):
                    parts += ["\n"] * bool(parts) + read_parts(row.take(path, column), row.place(column, path))
        self.lacks_question = not parts
        return Message("user", ["".join(map(str, parts))] if all(isinstance(p, str) for p in parts) else parts)


def _exchange(pair: Any, place: Place) -> list[Message]:
    system = None
    if isinstance(pair, dict):
        fields = Fields(pair, "a pair", place)
        system, pair = fields.take("system"), [fields.take(*_ASKING), fields.take(*_ANSWERING)]
    if not isinstance(pair, list) or len(pair) != 2:
        raise BadRow("invalid_row", f"a question with its answer was expected, not {pair!r:.60}")
    opening = [] if system is None else [Message("system", read_parts(system, place))]
    return [*opening, Message("user", read_parts(pair[0], place)), read_answer(pair[1], place)]


def _asks(message: Message) -> bool:
    text = "".join(part for part in message.parts if isinstance(part, str))
    for tag in placeholder_tags().values():
        text = text.replace(tag, "")
    return message.role == "user" and bool(text.strip())


def _ask(messages: list[Message], prompt: str) -> None:
    question = next((message for message in messages if message.role == "user"), None)
    if question is None:
        messages.insert(sum(message.role == "system" for message in messages), Message("user", [prompt]))
    else:
        question.parts.append(prompt)
