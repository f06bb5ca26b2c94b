"""A list of messages, in the vocabulary of ShareGPT, OpenAI, TRL or ms-swift."""

import re
from typing import Any

from seetune.core.conversation import Thought
from seetune.core.errors import BadRow
from seetune.data.formats import tools
from seetune.data.formats.fields import Fields, Place, keys_of
from seetune.data.formats.message import (
    Message,
    Piece,
    as_json,
    as_list,
    as_number,
    as_text,
    folded,
    is_blank,
    unquoted,
)
from seetune.data.formats.parts import read_answer, read_parts, read_slot
from seetune.data.formats.placeholders import place_media, placeholder_tags

SPEAKERS = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "system": ("system", "developer"),
    "function": ("function_call", "tool_call"),
    "observation": ("observation", "tool", "tool_response", "function"),
}
"""By the name of each one's tag in dataset_info.json."""
_SPEAKER_OF = {word: speaker for speaker, words in SPEAKERS.items() for word in words}
_ONE_TURN = (("assistant", "function"), ("function", "function"), ("observation", "observation"))
"""Calls belong to the answer before them, and parallel calls or results make one turn."""
_CALLS = ("tool_calls", "function_call")
_LOSS_SWITCHES = ("loss", "weight", "loss_weight", "loss_scale", "train", "training")
_ONLY_A_THOUGHT = re.compile(r"\s*<think>(?:(?!</think>).)*+</think>\s*", re.DOTALL)


def _speakers(tags: dict[str, str]) -> dict[str, str]:
    return _SPEAKER_OF | {tags[f"{name}_tag"].casefold(): name for name in SPEAKERS if f"{name}_tag" in tags}


def has_role(item: Any, tags: dict[str, str]) -> bool:
    return not keys_of(item).isdisjoint(("role", "from", tags.get("role_tag", "role").casefold()))


def are_messages(value: Any, tags: dict[str, str]) -> bool:
    """An answer's JSON may have a `from` or a `role` of its own, but then no speaker who says something."""
    first = value[0] if isinstance(value, list) and value else value
    if not has_role(first, tags) or keys_of(first).isdisjoint((*_content_names(tags), *_CALLS)):
        return False
    fields = folded(first, "a message")
    words = (fields.get(name) for name in (tags.get("role_tag", "from").casefold(), "from", "role"))
    return any(str(word).strip().casefold() in _speakers(tags) for word in words)


def _content_names(tags: dict[str, str]) -> tuple[str, ...]:
    return tags.get("content_tag", "value").casefold(), "value", "content"


def read_messages(items: list[Any], tags: dict[str, str], place: Place, prompts_learn: bool) -> list[Message]:
    speakers = _speakers(tags) if tags else _SPEAKER_OF
    content_names = _content_names(tags)
    messages: list[Message] = []
    previous = None
    for item in _with_results_in_order(items):
        fields = Fields(item, "a message", place, strict=True)
        word = fields.take(tags.get("role_tag", "from"), "from", "role")
        speaker = speakers.get(str(word).strip().casefold())
        if speaker is None:
            raise BadRow(
                "unknown_role",
                f"a message has the role {word!r:.60}; use system, user, assistant or tool, or map it under tags",
            )
        message = _message(speaker, fields, content_names)
        switch = _loss_switch(fields, None if message.role == "assistant" else prompts_learn)
        if (previous, speaker) in _ONE_TURN:
            _append(messages[-1].parts, message.parts)
        elif previous == speaker == "assistant" and _is_thought(messages[-1]):  # as ms-swift joins them
            messages[-1].parts += message.parts
            messages[-1].accepted = message.accepted
        else:
            message.learn = switch is not False
            messages.append(message)
        if message.role == "assistant" and switch not in (None, messages[-1].learn):
            raise BadRow(
                "loss_weight",
                "a thought, an answer and its tool calls are one turn, which is learned whole or not at all; "
                "give their messages the same loss switch",
            )
        previous = speaker
    return messages


def _with_results_in_order(items: list[Any]) -> list[Any]:
    """A prompt has no ids, so only its place tells which call a result answers."""
    answered = [item.get("tool_call_id") if isinstance(item, dict) else None for item in items]
    if not any(answered):
        return items
    places: list[tuple[int, int]] = []
    turn, calls = -1, dict[str, int]()
    for number, (item, call_id) in enumerate(zip(items, answered, strict=True)):
        if not is_blank(call_id):
            places.append((turn, calls.get(str(call_id), len(calls))))
            continue
        listed = unquoted(item.get("tool_calls"), "tool_calls", strict=False) if isinstance(item, dict) else None
        ids = [str(one.get("id")) for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
        # Some programs give all calls one id, which then says nothing.
        turn, calls = number, {name: place for place, name in enumerate(ids)} if len(set(ids)) == len(ids) else {}
        places.append((turn, -1))
    return [items[number] for number in sorted(range(len(items)), key=places.__getitem__)]


def _append(parts: list[Piece], more: list[Piece]) -> None:
    """The space before a call is the family's to write."""
    if parts and isinstance(more[0], str):
        parts.append("\n")
    parts += more


def _is_thought(message: Message) -> bool:
    parts = [part for part in message.parts if part]
    return len(parts) == 1 and (isinstance(parts[0], Thought) or bool(_ONLY_A_THOUGHT.fullmatch(str(parts[0]))))


def _message(speaker: str, fields: Fields, content_names: tuple[str, ...]) -> Message:
    name = fields.find(*content_names)
    content = fields.take(*content_names)
    place = fields.place(name)
    if speaker == "assistant":
        message = read_answer(content, place, in_message=True)
        if calls := fields.find(*_CALLS):
            _append(message.parts, tools.read_calls(fields.take(calls), fields.place(calls)))
        if thought := fields.take("reasoning_content", "thinking", "reasoning"):
            message.parts.insert(0, Thought(as_text(thought)))
        return message
    if speaker == "function":
        return Message("assistant", tools.read_calls(content, place))
    if speaker == "observation":
        return Message("user", ["<tool_response>\n", *_result(content, place), "\n</tool_response>"])
    message = Message("system" if speaker == "system" else "user", read_parts(content, place))
    if fields.unread:
        _add_own_media(message, fields)
    if not message.parts and speaker == "user" and "" not in (fields.record.get(name) for name in content_names):
        raise BadRow("empty_question", f"a user's message has no content among {list(fields.values)!r:.100}; add it")
    return message


def _result(content: Any, place: Place) -> list[Piece]:
    """A tool may return any JSON."""
    if isinstance(content, dict):
        return [as_json(content)]
    read = read_answer(content, place, in_message=True)
    return [as_json(content)] if read.accepted else read.parts


def _add_own_media(message: Message, fields: Fields) -> None:
    """Ollama lists the pictures with their message."""
    for kind, tag in placeholder_tags().items():
        if name := fields.find(f"{kind}s", kind):
            listed = [read_slot(kind, source, fields.place(name)) for source in as_list(fields.take(name), name)]
            unplaced = place_media([message], kind, tag, listed, lambda *_: None)
            fields.ledger.passed_over += [(fields.prefix + name, slot.source) for slot in unplaced]


def _loss_switch(fields: Fields, fixed: bool | None) -> bool | None:
    """Where a setting has `fixed` whether the message is learned, a switch that says otherwise stays unread."""
    said = set()
    for name in [name for name in fields.unread if name.casefold() in _LOSS_SWITCHES]:
        switch = fields.values[name]
        weight = as_number({"true": 1, "false": 0}.get(str(switch).lower(), switch), "a turn's loss weight")
        if weight not in (0, 1):
            raise BadRow("loss_weight", f"a turn has the loss weight {switch}; only 0 and 1 are supported")
        if fixed in (None, weight):
            fields.take(name)
        said.add(bool(weight))
    return all(said) if said else None
