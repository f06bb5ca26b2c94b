"""What a chat template does to a conversation besides framing it: system prompt, tools, thoughts and spacing."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from seetune.core.conversation import Call, Content, Conversation, Thought, Turn, Visual, Warn
from seetune.core.errors import BadRow
from seetune.families.chat.template import Framing, Strips
from seetune.families.chat.thinking import Thinking
from seetune.families.chat.tools import QwenTools, TemplateTools


@dataclass(frozen=True)
class Arranger:
    """Puts a conversation into the shape that the chat template gives it, before it becomes tokens."""

    framing: Framing
    thinking: Thinking
    tools: QwenTools | TemplateTools | None

    def __call__(self, conversation: Conversation, warn: Warn) -> Conversation:
        turns = list(conversation.turns)
        system = turns.pop(0).content if turns[0].role == "system" else (self.framing.default_system,)
        system = self._written("system", system, warn)
        if self.framing.drops_system and conversation.tools:
            raise BadRow("invalid_tool", "the chat template leaves out the system prompt; offer tools in a question")
        if self.framing.drops_system and system:
            warn(
                "dropped_system",
                "the chat template drops the system prompt once the question is answered; put it into the question",
            )
            system = ()
        if conversation.tools:
            if not all(isinstance(item, str) for item in system):
                raise BadRow("invalid_tool", "a system prompt with tools must be plain text; move its media")
            system = (self._tool_format().offer("".join(map(str, system)), conversation.tools),)

        last_question = max((number for number, turn in enumerate(turns) if _is_question(turn)), default=0)
        for number, turn in enumerate(turns):
            thought, content = self.thinking.split(turn.content) if turn.role == "assistant" else (None, turn.content)
            turns[number] = replace(turn, content=self._written(turn.role, content, warn))
            if turn.role == "assistant":
                turns[number] = self.thinking.with_block(turns[number], thought, number < last_question, warn)
        if conversation.written:  # a prompt is the same whether or not its solution has a thought
            turns[-1] = replace(turns[-1], given=self.thinking.before_answer(conversation.turns[-1].given))

        if system and self.framing.takes_system:
            turns.insert(0, Turn("system", system))
        elif system:
            turns[0] = replace(turns[0], content=(*system, self.framing.after_system, *turns[0].content))
        return replace(conversation, turns=tuple(turns), tools=(), group=None, variants=())

    def _tool_format(self) -> QwenTools | TemplateTools:
        if self.tools is None:
            raise BadRow(
                "invalid_tool", "this model's tool format is not supported; write tools and calls as plain text"
            )
        return self.tools

    def _written(self, role: str, content: Iterable[Content], warn: Warn) -> tuple[Content, ...]:
        marks = self.thinking.marks
        items = _merged(marks.around(item.text) if isinstance(item, Thought) else item for item in content)
        items = self._stripped(items, self.framing.strips_of.get(role, self.framing.strips))
        if self.framing.images_first:
            items = self._images_first(items, warn)
        written: list[Content] = []
        for are_calls, group in groupby(items, key=lambda item: isinstance(item, Call)):
            run: list[Any] = list(group)
            if are_calls:
                run = [self._tool_format().write_calls(run, str(written[-1]) if written else "")]
            written += run
        return tuple(filter(None, written))

    def _stripped(self, items: list[Content], strips: Strips) -> list[Content]:
        """Strips text as the template does. Space beside a box or a label is inside the text, and stays."""
        if strips == "nothing":
            return items
        edges = (type(None), Call, Visual) if strips == "texts" else (type(None), Call)
        stripped = []
        for before, item, after in zip([None, *items], items, [*items[1:], None], strict=False):
            item = item.lstrip() if isinstance(item, str) and isinstance(before, edges) else item
            stripped.append(item.rstrip() if isinstance(item, str) and isinstance(after, edges) else item)
        return list(filter(None, stripped))

    def _images_first(self, items: list[Content], warn: Warn) -> list[Content]:
        images: list[Content] = [item for item in items if isinstance(item, Visual)]
        if items[: len(images)] != images:
            warn("moved_media", "the chat template puts a turn's images before its text, so they were moved there")
        texts = [list(run) for is_image, run in groupby(items, lambda item: isinstance(item, Visual)) if not is_image]
        return images + [item for text in texts for item in (self.framing.between_texts, *text)][1:]


def _merged(content: Iterable[Content]) -> list[Content]:
    merged: list[Content] = []
    for item in filter(None, content):
        if merged and isinstance(item, str) and isinstance(merged[-1], str):
            merged[-1] += item
        else:
            merged.append(item)
    return merged


def _is_question(turn: Turn) -> bool:
    """Tells a user's turn from a tool's result. The answers around a result are steps of one reply."""
    first = turn.content[0] if turn.content else None
    return turn.role == "user" and not (isinstance(first, str) and first.startswith("<tool_response>"))
