"""What an answer's value means: text, parts, JSON, or several answers that are all right."""

from decimal import Decimal
from typing import Any

from seetune.data.formats.fields import Fields, Place, keys_of, last_name
from seetune.data.formats.message import Message, as_json, as_text, folded, is_blank
from seetune.data.formats.parts import MEDIA_TYPES, TYPES, read_parts

_Number = int | float | Decimal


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
