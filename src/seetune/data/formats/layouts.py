"""The ways that rows lay out their turns. Each row's own fields tell which one it uses, unless `columns` does."""

import re
from typing import Any

from seetune.config.schema import RowSettings
from seetune.core.errors import BadRow
from seetune.data.formats.columns import FIELDS, Row
from seetune.data.formats.fields import Fields, Place, keys_of
from seetune.data.formats.media_names import medium_of
from seetune.data.formats.message import Message, Piece, as_list, as_text, parse_literal, text_of, unquoted
from seetune.data.formats.options import INDEX_COLUMNS, add_options
from seetune.data.formats.parts import MEDIA_TYPES, lists_answers, read_accepted, read_answer, read_parts
from seetune.data.formats.placeholders import placeholder_tags
from seetune.data.formats.turns import are_messages, has_role, read_messages

PROMPT_KEY = "(the key prompt)"
"""Stands for a field in the accounts."""
_ASKING, _ANSWERING = ("user", "human", "input", "question"), ("assistant", "gpt", "output", "answer")
_PRINTED = re.compile(r"[\[{][\[{ ]*'")


class Layout:
    """A reader of one row's turns, in whichever layout the row has them."""

    def __init__(self, row: Row, settings: RowSettings, in_table: bool) -> None:
        """The cells of a table are text, whatever they held."""
        self.row, self._settings, self.in_table = row, settings, in_table
        self.lacks_question = self.asks_prompt = False
        self.lists_turns = False
        """Whether the row has its turns as a list."""
        self._reads_answer = True

    def finished(self, messages: list[Message]) -> list[Message]:
        """With what the row keeps beside its turns: the system prompt and the options."""
        row = self.row
        if row["audios"] is not None:
            raise BadRow("audio", "the row has audio, which seetune does not train on; remove it")
        if messages and messages[0].role == "system" and not messages[0].parts:
            del messages[0]
        own_system = bool(messages) and messages[0].role == "system"
        # LLaMA-Factory's entries map `system` for the rows that have no system message.
        if row.has("system") and (not own_system or ("system" in row.mapped and not row.spec.registered)):
            messages[:own_system] = [Message("system", read_parts(row["system"], row.place("system")))]
        if self._settings.prompt and not any(map(is_question, messages)):
            self.lacks_question, self.asks_prompt = False, True
            _ask(messages, self._settings.prompt)
            row.ledger.note(PROMPT_KEY, "prompt")
        add_options(row, messages, self.in_table)
        return messages

    def turns(self, answered: bool = True) -> list[Message]:
        """Unless `answered`, the last answer may be missing, since the row has it elsewhere."""
        row = self.row
        flat = "prompt" in row.mapped and "messages" not in row.mapped
        if row.has("messages") and not flat:
            messages = self._listed("messages")
        elif row.has("exchanges") and not flat:  # the Cauldron
            messages = self._listed("exchanges")
        elif self.holds_messages("prompt"):  # TRL
            messages = self._listed("prompt")
        else:
            return [*self._listed("history"), self._question(), *self._answer(answered)]
        ends_in_answer = bool(messages) and messages[-1].role == "assistant"
        if ends_in_answer and not row.has("messages") and self.holds_messages("response"):
            return messages + self._answer()
        if ends_in_answer and "response" in row.mapped:
            return messages[:-1] + self._answer()
        if answered and not ends_in_answer and (row.has("response") or not row.has("messages")):
            return messages + self._answer()
        return messages

    def questions(self) -> list[Message]:
        """The turns before the last answer, which the row need not have."""
        self._reads_answer = False
        messages = self.turns(answered=False)
        return messages[:-1] if messages and messages[-1].role == "assistant" else messages

    def with_prefill(self) -> tuple[list[Message], str]:
        """The turns without any answer that stands in a field of its own, and the start of the answer to come.

        Only TRL's `prompt` has such a start. Any other list of messages ends with a whole answer.
        """
        self._reads_answer = False
        if "messages" in self.row.mapped or not self.holds_messages("prompt"):
            return self.turns(answered=False), ""
        messages = self._listed("prompt")
        begun = messages.pop().parts if messages[-1].role == "assistant" else []
        if self.holds_messages("response") and begun:  # its completion goes on with a turn of its own
            return [*messages, Message("assistant", begun), *self.last_answer()], ""
        if not all(isinstance(part, str) for part in begun):
            raise BadRow("turn_order", "the prompt ends with the start of an answer, which must be text; rewrite it")
        return messages, "".join(map(str, begun))

    def last_answer(self) -> list[Message]:
        """The one that stands in a field of its own. It is empty if the row has none."""
        self._reads_answer = True
        return self._answer(answered=False)

    def are_messages(self, value: Any) -> bool:
        return are_messages(value, self.row.spec.tags)

    def read(self, items: list[Any], place: Place) -> list[Message]:
        return read_messages(items, self.row.spec.tags, place, self._settings.train_on_prompt)

    def answer(self, value: Any, place: Place, spelled: bool = True) -> list[Message]:
        """Text, an object or a list, which may hold messages. Unless `spelled`, text holds them only beside others."""
        if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
            return [read_answer(value, place)]
        # Text that spells messages is learned as text, unless the row's other turns are messages too.
        spelled = spelled or self.row.has("messages") or self.holds_messages("prompt")
        parsed = unquoted(value, "an answer", strict=False) if spelled else value
        if are_messages(parsed, self.row.spec.tags):
            return self.read(as_list(parsed, "an answer"), place)
        if lists_answers(place.path):
            return [read_accepted(unquoted(value, "an answer", strict=False), place)]
        # JSON in a cell is an answer's own text, but Python's quotes show a list or object that pandas has printed.
        if self.in_table and isinstance(value, str) and _PRINTED.match(value):
            value = parse_literal(value) or value
        return [read_answer(value, place)]

    def _answer(self, answered: bool = True) -> list[Message]:
        row = self.row
        if not self._reads_answer:
            return []
        if column := next(filter(row.has, INDEX_COLUMNS), None):
            return [Message("assistant", [as_text(row[column])])]
        if len(paths := row.mapped.get("response", ())) > 1:
            return [read_accepted([row.take(path, "response") for path in paths], row.place("response"))]
        has_field = row.has("response") or "response" in row.mapped or row.fields.declares(*FIELDS["response"])
        if answered and not has_field:
            raise BadRow(
                "empty_answer",
                f"no answer is among the filled fields {row.listing()}; add one, or name its field under columns, as "
                "in {response: ...}",
            )
        return self.answer(row["response"], row.place("response"), spelled=False)

    def holds_messages(self, column: str) -> bool:
        if not self.row.has(column):
            return False
        path = self.row.paths(column)[0]
        value = self.row.peek(path)
        if path not in ("instruction", "question"):  # these may quote a conversation, to have it judged
            value = unquoted(value, column, strict=False)
        if not isinstance(value, list):
            return False
        # A prompt is no JSON to learn, so a faulty message in it is named as one.
        has_roles = column == "prompt" and isinstance(self.row.peek(path), list) and "role" in keys_of(value[0])
        return has_roles or are_messages(value, self.row.spec.tags)

    def _listed(self, column: str) -> list[Message]:
        """Messages, or questions that each stand with their answer."""
        if not self.row.has(column):
            return []
        self.lists_turns = True
        items, place = as_list(self.row[column], column), self.row.place(column)
        first = unquoted(items[0], column, strict=False) if items else None
        if has_role(first, self.row.spec.tags) or (column == "messages" and keys_of(first).isdisjoint(_ANSWERING)):
            return self.read(items, place)
        return [message for item in items for message in _exchange(item, place)]

    def _question(self) -> Message:
        row = self.row
        if self._reads_answer and not any(map(row.has, ("prompt", "query", "response", *INDEX_COLUMNS))):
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
                # Some sets have their picture as `input`, and some repeat the question within the prompt.
                is_file = path == "input" and medium_of(value) and " " not in str(value).strip()
                repeats = path != paths[0] and any(isinstance(part, str) and str(value) in part for part in parts)
                if column not in row.mapped and (is_file or repeats):
                    continue
                _require_one_question(row.written(path), value, column)
                if parts:
                    parts.append("\n")
                parts += read_parts(row.take(path, column), row.place(column, path))
        self.lacks_question = not parts
        return Message("user", ["".join(map(str, parts))] if all(isinstance(p, str) for p in parts) else parts)


def _require_one_question(name: str, value: Any, column: str) -> None:
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value):
        raise BadRow(
            "invalid_row",
            f"the field '{name:.100}' holds several questions; give each its own row, or list them under messages as "
            "objects of question and answer",
        )
    if isinstance(value, dict) and keys_of(value).isdisjoint(("type", "text", *MEDIA_TYPES)):
        raise BadRow(
            "invalid_row",
            f"the field '{name:.100}' holds an object with the keys {list(value)!r:.100}; name the one with the "
            f"question under columns, as in {{{column}: {name:.100}.{next(iter(value))!s:.40}}}",
        )


def _exchange(item: Any, place: Place) -> list[Message]:
    system = None
    if isinstance(item, dict):
        fields = Fields(item, "a question with its answer", place)
        system = fields.take("system")
        item = [fields.take(*_ASKING), fields.take(*_ANSWERING)]
    if not isinstance(item, list) or len(item) != 2:
        raise BadRow("invalid_row", f"a question with its answer was expected, not {item!r:.60}")
    opening = [] if system is None else [Message("system", read_parts(system, place))]
    return [*opening, Message("user", read_parts(item[0], place)), read_answer(item[1], place)]


def is_question(message: Message) -> bool:
    return message.role == "user" and bool(_without_tags(text_of([message])).strip())


def _without_tags(text: str) -> str:
    for tag in placeholder_tags().values():
        text = text.replace(tag, "")
    return text


def _ask(messages: list[Message], prompt: str) -> None:
    question = next((message for message in messages if message.role == "user"), None)
    if question is None:
        messages.insert(sum(message.role == "system" for message in messages), Message("user", [prompt]))
    else:
        places_media = any(not isinstance(part, str) or part.strip() for part in question.parts)
        question.parts.append(_without_tags(prompt) if places_media else prompt)
