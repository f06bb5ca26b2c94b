"""A list of messages, in the vocabulary of ShareGPT, OpenAI, TRL or ms-swift."""

from functools import partial
from typing import Any

from seetune.core.conversation import MediaKind, Role, Thought
from seetune.core.errors import BadRow
from seetune.data.formats import tools
from seetune.data.formats.media_options import media_options
from seetune.data.formats.message import (
    Message,
    Piece,
    Slot,
    as_number,
    as_text,
    first_of,
    folded,
    is_blank,
)

SPEAKERS = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "system": ("system", "developer"),
    "function": ("function_call", "tool_call"),
    "observation": ("observation", "tool", "tool_response", "function"),
}
"""By the name of each one's tag in dataset_info.json."""
_SPEAKER_OF = {word: speaker for speaker, words in SPEAKERS.items() for word in words}
_ROLE_OF: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "function": "assistant",
    "observation": "user",
}
_PART_KINDS: dict[str, MediaKind] = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}


def read_messages(items: list[Any], tags: dict[str, str]) -> list[Message]:
    speakers = _SPEAKER_OF | {tags[f"{name}_tag"].casefold(): name for name in SPEAKERS if f"{name}_tag" in tags}
    messages: list[Message] = []
    previous = None
    for item in items:
        fields = folded(item, "a message")
        word = first_of(fields, tags.get("role_tag", "from"), "from", "role")
        speaker = speakers.get(str(word).strip().casefold())
        if speaker is None:
            raise BadRow(
                "unknown_role",
                f"a message has the role {word!r:.60}; use system, user, assistant or tool, or map it under tags",
            )
        parts = _parts_of(speaker, fields, first_of(fields, tags.get("content_tag", "value"), "value", "content"))
        # Calls belong to the answer before them, and parallel calls or results make one turn.
        if (previous, speaker) in (("assistant", "function"), ("function", "function"), ("observation", "observation")):
            _append(messages[-1].parts, parts)
        else:
            messages.append(Message(_ROLE_OF[speaker], parts, learn=_learns(fields)))
        previous = speaker
    return messages


def _append(parts: list[Piece], more: list[Piece]) -> None:
    """The space before a call is the family's to write."""
    if parts and isinstance(more[0], str):
        parts.append("\n")
    parts += more


def _parts_of(speaker: str, fields: dict[str, Any], content: Any) -> list[Piece]:
    if speaker == "function":
        return tools.read_calls(content)
    if speaker == "observation":
        return tools.as_result([tools.as_json(content)] if isinstance(content, dict) else read_parts(content))
    parts = read_parts(content)
    if calls := first_of(fields, "tool_calls", "function_call"):
        _append(parts, tools.read_calls(calls))
    if thought := first_of(fields, "reasoning_content", "thinking"):
        parts.insert(0, Thought(as_text(thought)))
    return parts


def _learns(fields: dict[str, Any]) -> bool:
    switch = first_of(fields, "loss", "weight", "loss_weight", "loss_scale")
    if switch is None:
        return True
    weight = as_number({"true": 1, "false": 0}.get(str(switch).lower(), switch), "a turn's loss weight")
    if weight not in (0, 1):
        raise BadRow("loss_weight", f"a turn has the loss weight {switch}; only 0 and 1 are supported")
    return bool(weight)


def read_parts(content: Any) -> list[Piece]:
    if is_blank(content):
        return []
    return [piece for item in content for piece in _part(item)] if isinstance(content, list) else [as_text(content)]


def _part(item: Any) -> list[Piece]:
    if isinstance(item, str):
        return [as_text(item)]
    fields = folded(item, "a part of a message")
    # The type decides, since stored tables give every part all keys. Qwen's own examples leave it out.
    kind = str(fields.get("type") or next((key for key in ("text", *_PART_KINDS) if key in fields), None)).casefold()
    if kind in _PART_KINDS:
        media = _PART_KINDS[kind]
        options = media_options(partial(first_of, fields), media)
        return [Slot(media, first_of(fields, media, f"{media}_url", "url", "path", "value"), options)]
    value = first_of(fields, kind, "text", "value")
    if kind in ("text", "input_text", "output_text"):
        return ["" if value is None else as_text(value)]
    if kind in ("reasoning", "thinking"):
        return [Thought(as_text(value))]
    if kind == "tool_call":
        return tools.read_calls(value)
    raise BadRow("invalid_row", f"a part has the type {kind!r:.40}; use text, image or video")
