"""A record in any known layout to a `Conversation`, with its media found and measured."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from seetune.config.datasets import DatasetSpec
from seetune.core.conversation import Content, Conversation, MediaKind, Origin, Turn, Warn
from seetune.core.errors import BadRow
from seetune.data.formats import tools
from seetune.data.formats.layouts import Row
from seetune.data.formats.media_options import media_options
from seetune.data.formats.message import Message, Piece, Slot, as_list, first_of, folded
from seetune.data.formats.objects import place_objects
from seetune.data.formats.pairs import both_sides, is_pair, read_row
from seetune.data.formats.placeholders import place_inline_images, place_media
from seetune.data.media_files import MediaFinder

MAX_CHARACTERS = 4_000_000
MAX_MEDIA = 10_000
STILL_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


def placeholder_tags() -> dict[MediaKind, str]:
    kinds: tuple[MediaKind, ...] = ("image", "video")
    return {kind: os.environ.get(f"{kind.upper()}_PLACEHOLDER") or f"<{kind}>" for kind in kinds}


def to_conversations(
    record: Any, origin: Origin, spec: DatasetSpec, finder: MediaFinder, warn: Warn, pairs: bool = False
) -> list[Conversation]:
    """One or, with `pairs`, the chosen and the rejected."""
    row = read_row(record, spec)
    if is_pair(row) and not pairs:
        raise BadRow("preference_pair", "the row is a preference pair; set stage: dpo, or keep one answer")
    sides = zip(both_sides(row, warn) if pairs else [row.messages()], ("", "rejected_"), strict=False)
    return [_conversation(row, messages, side, origin, spec, finder, warn) for messages, side in sides]


def _conversation(
    row: Row, messages: list[Message], side: str, origin: Origin, spec: DatasetSpec, finder: MediaFinder, warn: Warn
) -> Conversation:
    _check_order(messages)
    offered = tools.read_tools(row["tools"])
    texts = [*offered, *(str(part) for message in messages for part in message.parts if not isinstance(part, Slot))]
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise BadRow("limit", f"the row's text is above the limit of {MAX_CHARACTERS:,} characters; split it")
    if row["images"] is None:
        place_inline_images(messages)
    for kind, tag in placeholder_tags().items():
        place_media(messages, kind, tag, _listed(row, kind, side, spec, warn), warn)
    slots = [part for message in messages for part in message.parts if isinstance(part, Slot)]
    if sum(len(slot.source) if isinstance(slot.source, list) else 1 for slot in slots) > MAX_MEDIA:
        raise BadRow("limit", f"the row is above the limit of {MAX_MEDIA:,} media files; split it")
    take = partial(first_of, row.fields | _template_arguments(row, warn))

    def content(part: Piece) -> list[Content]:
        if not isinstance(part, Slot):
            return [part]
        return [*finder.measure(replace(part, options=media_options(take, part.kind) | part.options))]

    turns = [Turn(m.role, tuple(item for part in m.parts for item in content(part)), m.learn) for m in messages]
    return Conversation(origin, tuple(place_objects(turns, row["objects"])), offered)


def _listed(row: Row, kind: MediaKind, side: str, spec: DatasetSpec, warn: Warn) -> list[Any]:
    column = f"{kind}s"
    field = row.field_of.get(column)
    if spec.columns and field and field != spec.columns.get(column, "").casefold():
        warn("unmapped_media", f"the field '{field}' is used although the entry's columns do not list it; add it")
    listed = as_list(row[side + column] or row[column], column)
    are_frames = kind == "video" and listed and all(str(item).lower().endswith(STILL_SUFFIXES) for item in listed)
    return [listed] if are_frames else listed


def _template_arguments(row: Row, warn: Warn) -> dict[str, Any]:
    """Where ms-swift keeps a row's own media settings."""
    arguments = folded(row.fields.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if unused := [
        name for name, value in arguments.items() if not media_options(partial(first_of, {name: value}), "video")
    ]:
        warn(
            "unused_setting", f"chat_template_kwargs {unused!r:.100} have no effect; fps, max_pixels and min_pixels do"
        )
    return arguments


def _check_order(messages: list[Message]) -> None:
    roles = [message.role for message in messages]
    if "system" in roles[1:]:
        raise BadRow("turn_order", "a system message stands after the first turn; move it to the start")
    if roles[-1:] != ["assistant"]:
        raise BadRow("turn_order", "the last turn is not the assistant's; add the answer or remove that turn")
    if any(message.role == "assistant" and not any(message.parts) for message in messages):
        raise BadRow("empty_answer", "an answer is missing or empty; fill it in or remove the turn")
