"""Gives each of a row's listed media its place in the text."""

import re
from dataclasses import replace
from typing import Any

from seetune.core.conversation import MediaKind, Warn
from seetune.core.errors import BadRow
from seetune.core.findings import counted
from seetune.data.formats.message import Message, Piece, Slot

_INLINE_IMAGE = re.compile(r"<img>([^<>]+)</img>")


def place_inline_images(messages: list[Message]) -> None:
    """Qwen-VL writes a picture's path into the question itself."""
    for message in messages:
        if message.role != "assistant":
            pieces = (_INLINE_IMAGE.split(part) if isinstance(part, str) else [part] for part in message.parts)
            message.parts = [
                Slot("image", p, captioned=True) if n % 2 else p for split in pieces for n, p in enumerate(split)
            ]


def place_media(messages: list[Message], kind: MediaKind, tag: str, listed: list[Any], warn: Warn) -> None:
    """A tag is a placeholder only where the row has media for it, and never after a backslash."""
    placeholder = re.compile(rf"(?<!\\){re.escape(tag)}")
    prompts = [message for message in messages if message.role != "assistant"]

    def tags_in(some: list[Message]) -> int:
        return sum(len(placeholder.findall(part)) for item in some for part in item.parts if isinstance(part, str))

    typed = [part for item in messages for part in item.parts if isinstance(part, Slot) and part.kind == kind]
    sources = listed
    holders: list[Message] = []
    if typed:
        # Some writers repeat in the column what the parts already name.
        if len(listed) == len(typed):
            sources = [source for source, slot in zip(listed, typed, strict=True) if slot.source is None]
        if len(sources) != sum(slot.source is None for slot in typed):
            raise _mismatch(kind, f"{kind} part", len(typed), len(listed))
    elif not listed:
        if tags_in(prompts):
            warn("placeholder_without_media", f"the row has no {kind}, so {tag} stays text; list one under {kind}s")
    elif tags_in(prompts) == len(listed):
        holders = prompts
    elif tags_in(messages) == len(listed):
        holders = messages
    elif tags_in(prompts):
        raise _mismatch(kind, f"{tag} placeholder", tags_in(prompts), len(listed))
    else:
        next(message for message in messages if message.role != "system").parts[:0] = [Slot(kind)] * len(listed)
        warn("placeholder_added", f"the text has no {tag}, so the {kind}s go before the first question")

    remaining, holding = iter(sources), set(map(id, holders))
    for message in messages:
        parts: list[Piece] = []
        for part in message.parts:
            if isinstance(part, Slot) and part.kind == kind and part.source is None:
                part = replace(part, source=next(remaining))
            if not isinstance(part, str):
                parts.append(part)
                continue
            for index, text in enumerate(placeholder.split(part) if id(message) in holding else [part]):
                parts += [Slot(kind, next(remaining))] if index else []
                parts += [text.replace(f"\\{tag}", tag)] if text else []
        message.parts = parts


def _mismatch(kind: MediaKind, place: str, places: int, listed: int) -> BadRow:
    return BadRow(
        "placeholder_count",
        f"the row has {counted(places, place)} but {counted(listed, kind)}; give one for each {kind}",
    )
