"""The content of a message: text or typed parts and, in an answer, also JSON or several right answers."""

from decimal import Decimal
from typing import Any

from seetune.core.conversation import MediaKind, Thought
from seetune.core.errors import BadRow
from seetune.data.formats import tools
from seetune.data.formats.fields import Fields, Place, keys_of, last_name
from seetune.data.formats.media_options import media_options
from seetune.data.formats.message import Message, Piece, Slot, as_json, as_text, folded, is_blank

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
_Number = int | float | Decimal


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
    if "audio" in kind:
        raise BadRow("audio", "the row has audio, which seetune does not train on; remove it")
    raise BadRow("invalid_row", f"a part has the type {kind!r:.40}; use text, image or video")


def read_slot(kind: MediaKind, source: Any, place: Place) -> Slot:
    """`datasets`, OpenAI and Anthropic each wrap a medium in an object, which may hold its settings too."""
    if not isinstance(source, dict):
        return Slot(kind, source)
    fields = Fields(source, f"the {kind}", place, strict=True)
    if (name := fields.find(*_SOURCES, kind)) is None:
        raise BadRow("invalid_media", f"media must be a path, a URL or bytes, not {source!r:.60}")
    if name.casefold() != "path":
        place.ledger.media.append(fields.take("path"))  # what the file was called before it was embedded
    for label in ("type", "media_type"):  # the content itself tells these
        fields.take(label)
    return Slot(kind, fields.take(name), media_options(fields.take, kind))


def read_answer(value: Any, place: Place, in_message: bool = False) -> Message:
    if not isinstance(value, list | dict) or is_blank(value):
        return Message("assistant", read_parts(value, place))
    if isinstance(value, dict):
        is_part = folded(value, "an answer").keys() == {"type", "text"} and _are_parts([value], in_message)
        return Message("assistant", read_parts(value, place) if is_part else [as_json(value)])
    if _are_parts(value, in_message):
        return Message("assistant", read_parts(value, place))
    # A list of numbers alone is one answer, such as a box.
    are_texts = any(isinstance(item, str) for item in value) or all(map(is_blank, value))
    if are_texts and not any(isinstance(item, list | dict) for item in value):
        return _first_of(value)
    return Message("assistant", [as_json(value)])


def lists_answers(path: str) -> bool:
    """Such a field holds right answers, whatever their type."""
    return last_name(path) in ("answers", "captions")


def read_accepted(value: Any, place: Place) -> Message:
    """VQA and SQuAD wrap their answers in objects."""
    items = value if isinstance(value, list) else [value]
    if not all(keys_of(item) & {"answer", "text"} for item in items):
        return _first_of(items) if all(isinstance(item, _Number) for item in items) else read_answer(value, place)
    texts = [Fields(item, "an answer", place).take("answer", "text") for item in items]
    return _first_of([one for text in texts for one in (text if isinstance(text, list) else [text])])


def _first_of(answers: list[Any]) -> Message:
    texts = [as_text(answer) for answer in answers if not is_blank(answer)]
    return Message("assistant", [*texts[:1]], accepted=tuple(texts[1:]))


def _are_parts(items: list[Any], in_message: bool) -> bool:
    objects = [folded(item, "a part") for item in items if isinstance(item, dict)]
    if not objects or not all(isinstance(item, str | dict) for item in items):
        return False
    if all(str(fields.get("type")).strip().casefold() in TYPES for fields in objects):
        # The regions of a page have types such as text and image too, but they have boxes.
        return not any(_is_box(value) for fields in objects for value in fields.values())
    # Qwen's own examples leave out the type. They have one text, where a list of findings has one in each object.
    texts = [fields for fields in objects if not fields.keys() & MEDIA_TYPES.keys()]
    return in_message and len(texts) <= 1 and all(fields.keys() <= {"text"} for fields in texts)


def _is_box(value: Any) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value if isinstance(value, list) else list(value.values())
    return len(items) > 1 and all(isinstance(item, _Number) or _is_box(item) for item in items)
