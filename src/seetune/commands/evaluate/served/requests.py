"""A row as the request that a user's program would send: its own turns, with nothing that a chat template adds."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from seetune.commands.evaluate.served.media_parts import MediaWriter, Part
from seetune.config.schema import GenerationSettings
from seetune.core.conversation import Box, Call, Content, Conversation, Label, ObjectList, Thought, Turn, Visual
from seetune.core.errors import BadRow
from seetune.families.vision import Vision
from seetune.inference.generation import decoding_options

Message = dict[str, Any]
NOT_IN_THE_API = ("top_k", "num_beams", "repetition_penalty", "length_penalty")
_RESULT = re.compile(r"<tool_response>\n(.*?)\n</tool_response>", re.DOTALL)


def decoding_of(settings: GenerationSettings, seed: int) -> dict[str, Any]:
    options = decoding_options(settings)
    chosen: dict[str, Any] = {"max_tokens": settings.max_new_tokens, "temperature": 0}
    if settings.samples:
        chosen |= {"temperature": options["temperature"], "top_p": options["top_p"], "seed": seed % 2**31}
    if settings.json_schema:
        schema = {"name": "answer", "schema": json.loads(settings.json_schema)}
        chosen["response_format"] = {"type": "json_schema", "json_schema": schema}
    return chosen


def question_of(row: Conversation, media: MediaWriter) -> dict[str, Any]:
    """Returns the messages before the row's last answer, and its tools. Raises `BadRow`."""
    if row.turns[-1].given:
        raise BadRow(
            "turn_order", "the prompt ends with the start of an answer, which the OpenAI API cannot go on with"
        )
    messages: list[Message] = []
    for turn in row.turns[:-1]:
        message = _message(turn, media, len(messages))
        calls = messages[-1].get("tool_calls", ()) if messages else ()
        messages += _results(message, calls) or [message]
    return {"messages": messages} | ({"tools": list(map(json.loads, row.tools))} if row.tools else {})


def _message(turn: Turn, media: MediaWriter, number: int) -> Message:
    parts: list[Part] = []
    shown = (item for item in turn.content if item and not isinstance(item, Thought | Call))
    for are_media, run in groupby(shown, key=lambda item: isinstance(item, Visual)):
        items: list[Any] = list(run)
        if are_media:
            parts += [part for visual in items for part in media.parts(visual)]
        else:
            parts.append({"type": "text", "text": "".join(_text(item, media.vision) for item in items)})
    is_plain = all(part["type"] == "text" for part in parts)
    message: Message = {"role": turn.role, "content": "".join(part["text"] for part in parts) if is_plain else parts}
    if thoughts := [item.text for item in turn.content if isinstance(item, Thought)]:
        message["reasoning_content"] = "".join(thoughts)
    if calls := [item for item in turn.content if isinstance(item, Call)]:
        message["tool_calls"] = [
            # Mistral's templates demand nine letters or digits.
            {"id": f"c{number:04}{place:04}", "type": "function", "function": dict(vars(call))}
            for place, call in enumerate(calls)
        ]
    return message


def _text(item: Content, vision: Vision) -> str:
    match item:
        case Box():
            return vision.box_text(item)
        case Label():
            return vision.boxes.label.format(item.text)
        case ObjectList():
            return vision.list_text(item)
    return str(item)


def _results(message: Message, calls: Sequence[dict[str, Any]]) -> list[Message]:
    """Returns a message for each result of those calls. A conversation holds them all in one turn of the user."""
    text = message["content"]
    if message["role"] != "user" or not isinstance(text, str) or _RESULT.sub("", text).strip():
        return []
    results = _RESULT.findall(text)
    if len(results) != len(calls):
        return []
    return [{"role": "tool", "tool_call_id": c["id"], "content": r} for c, r in zip(calls, results, strict=True)]
