"""The content of a message: text, or a list of typed parts."""

from typing import Any

from seetune.core.conversation import MediaKind, Thought
from seetune.core.errors import BadRow
from seetune.data.formats import tools
from seetune.data.formats.fields import Fields, Place
from seetune.data.formats.media_options import media_options
from seetune.data.formats.message import Piece, Slot, as_text, is_blank

MEDIA_TYPES: dict[str, MediaKind] = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
TEXT_TYPES = ("text", "input_text", "output_text")
THOUGHT_TYPES = ("reasoning", "thinking")
_REFUSED_TYPES = ("audio", "audio_url", "input_audio", "file", "document", "refusal", "tool_use", "tool_result")
TYPES = {*MEDIA_TYPES, *TEXT_TYPES, *THOUGHT_TYPES, "tool_call", *_REFUSED_TYPES}
"""An object of one of these types is a part, and never an answer's JSON."""
_SOURCES = ("bytes", "base64", "data", "path", "url")


def read_parts(content: Any, place: Place) -> list[Piece]:
    if isinstance(content, list):
        return [piece for item in content for piece in _part(item, place)]
    if is_blank(content):
        return []
    return _part(content, place) if isinstance(content, dict) else [as_text(content)]


def _part(item: Any, place: Place) -> list[Piece]:
    if isinstance(item, str):
        return [as_text(item)]
    fields = Fields(item, "a part of a message", place, strict=True)
    # The type decides, since stored tables give every part all keys. Qwen's own examples leave it out.
    kind = str(fields.take("type") or fields.find("text", *MEDIA_TYPES)).strip().casefold()
    if kind in MEDIA_TYPES:
        media = MEDIA_TYPES[kind]
        name = fields.find(media, f"{media}_url", "url", "path", "value", "source", "base64", "bytes", "data")
        slot = read_slot(media, fields.take(name) if name else None, fields.place(name))
        return [Slot(media, slot.source, slot.options | media_options(fields.take, media))]
    name = fields.find(kind, "text", "value")
    value = fields.take(name) if name else None
    if kind in TEXT_TYPES:
        return ["" if value is None else as_text(value)]
    if kind in THOUGHT_TYPES:
        return [Thought(as_text(value))]
    if kind == "tool_call":
        return tools.read_calls(value, fields.place(name))
    raise BadRow("invalid_row", f"a part has the type {kind!r:.40}; use text, image or video")


def read_slot(kind: MediaKind, source: Any, place: Place) -> Slot:
    """`datasets`, OpenAI and Anthropic each wrap a medium in an object, which may hold its settings too."""
    if not isinstance(source, dict):
        return Slot(kind, source)
    fields = Fields(source, f"the {kind}", place, strict=True)
    if (name := fields.find(*_SOURCES)) is None:
        raise BadRow("invalid_media", f"media must be a path, a URL or bytes, not {source!r:.60}")
    if name.casefold() != "path":
        place.ledger.media.append(fields.take("path"))  # what the file was called before it was embedded
    for label in ("type", "media_type"):  # the content itself tells these
        fields.take(label)
    return Slot(kind, fields.take(name), media_options(fields.take, kind))
