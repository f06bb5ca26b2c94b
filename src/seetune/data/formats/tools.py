"""Tools and their calls, in the shapes that rows give them."""

import re
from typing import Any

from seetune.core.conversation import Call
from seetune.core.errors import BadRow
from seetune.data.formats.fields import Fields, Place, keys_of
from seetune.data.formats.message import Piece, as_json, as_list, as_text, unquoted

_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def read_tools(tools: Any) -> tuple[str, ...]:
    lines = []
    for tool in as_list(tools, "tools"):
        tool = unquoted(tool, "a tool")
        if not isinstance(tool, dict):
            raise BadRow("invalid_tool", f"tools must be a JSON list of function descriptions, not of {tool!r:.60}")
        lines.append(as_json(tool if tool.get("type") == "function" else {"type": "function", "function": tool}))
    return tuple(lines)


def read_calls(calls: Any, place: Place) -> list[Piece]:
    thought = ""
    if isinstance(calls, str):
        thought = match[0] if (match := _THOUGHT.match(calls)) else ""
        if "<tool_call>" in calls:
            return [as_text(calls)]
        calls = calls.removeprefix(thought)
    pieces: list[Piece] = [as_text(thought)] if thought else []
    return pieces + [_call(unquoted(call, "a tool call"), place) for call in as_list(calls, "a tool call") or [None]]


def _call(written: Any, place: Place) -> Call:
    call = Fields(written if keys_of(written) else {}, "a tool call", place, strict=True)
    if key := call.find("function"):
        call = Fields(call.take(key), "function", call.place(key), strict=True)
    if (name := call.take("name")) is None:
        raise BadRow("invalid_tool", f'a call must be {{"name": ..., "arguments": ...}}, not {written!r:.60}')
    arguments = call.take("arguments", "parameters", "args", "input") or {}
    return Call(as_text(name), as_json(unquoted(arguments, "a call's arguments")))
