"""Gives each of a row's listed media its place in the text."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from seetune.core.conversation import MediaKind, Warn
from seetune.core.errors import BadRow
from seetune.core.findings import counted
from seetune.data.formats.media_names import medium_of
from seetune.data.formats.message import Message, Piece, Slot

_INLINE = re.compile(r"<(img|image|video)>([^<>]+)</\1>|<\|vision_start\|>([^<>]+)<\|vision_end\|>")
_NUMBERED = re.compile(r"(?<!\\)<image[ _]?(\d{1,4})>")


def placeholder_tags() -> dict[MediaKind, str]:
    kinds: tuple[MediaKind, ...] = ("image", "video")
    return {kind: os.environ.get(f"{kind.upper()}_PLACEHOLDER") or f"<{kind}>" for kind in kinds}


@cache
def _placeholder(tag: str) -> re.Pattern[str]:
    # With the tag first, the search can skip to its first character.
    return re.compile(rf"{re.escape(tag)}(?<!\\{re.escape(tag)})")


def _replace_in_prompts(
    messages: list[Message], pattern: re.Pattern[str], slot_for: Callable[[re.Match[str]], Slot | None]
) -> None:
    for message in messages:
        if message.role == "assistant":
            continue
        parts: list[Piece] = []
        for part in message.parts:
            start = 0
            for match in pattern.finditer(part) if isinstance(part, str) else ():
                if slot := slot_for(match):
                    parts += [match.string[start : match.start()], slot]
                    start = match.end()
            parts.append(part[start:] if isinstance(part, str) else part)
        message.parts = parts


def place_inline_media(messages: list[Message], images_listed: bool) -> None:
    """Qwen-VL writes a picture's path into the question itself, and tutorials for its successors do the same."""

    def slot_for(match: re.Match[str]) -> Slot | None:
        tag, name = match[1], match[2] or match[3]
        medium = medium_of(name)
        if medium == "video":
            return Slot("video", name)
        if medium == "image" or tag is None or (tag == "img" and not images_listed):
            return Slot("image", name, captioned=tag == "img")
        return None

    _replace_in_prompts(messages, _INLINE, slot_for)


def _place_numbered_images(messages: list[Message], listed: list[Slot], numbers: Sequence[int]) -> bool:
    """MMMU's `<image 1>`. A picture stands where it is first named, or else before the question."""
    if not len(set(numbers)) == len(numbers) == len(listed):
        numbers = range(1, len(listed) + 1)
    waiting = dict(zip(numbers, listed, strict=True))
    _replace_in_prompts(messages, _NUMBERED, lambda match: waiting.pop(int(match[1]), None))
    if placed := len(waiting) < len(listed):
        _first_question(messages).parts[:0] = waiting.values()
    return placed


def _first_question(messages: list[Message]) -> Message:
    return next(message for message in messages if message.role != "system")


def place_media(
    messages: list[Message], kind: MediaKind, tag: str, listed: list[Slot], warn: Warn, numbers: Sequence[int] = ()
) -> list[Slot]:
    """A tag is a placeholder only where the row has media for it, and never after a backslash.

    `numbers` are those in the names of the media's fields. Returns the listed media that have no place, because
    parts name media of their own.
    """
    typed = [part for item in messages for part in item.parts if isinstance(part, Slot) and part.kind == kind]
    if not (listed or typed or any(tag in part for one in messages for part in one.parts if isinstance(part, str))):
        return []
    placeholder = _placeholder(tag)
    prompts = [message for message in messages if message.role != "assistant"]

    def tags_in(some: list[Message]) -> int:
        return sum(len(placeholder.findall(part)) for item in some for part in item.parts if isinstance(part, str))

    unplaced: list[Slot] = []
    holders: list[Message] = []
    if typed or not listed:
        if len(listed) == len(typed):  # some writers repeat in the column what the parts already name
            unplaced = [one for one, part in zip(listed, typed, strict=True) if part.source is not None]
            listed = [one for one, part in zip(listed, typed, strict=True) if part.source is None]
        if len(listed) != sum(part.source is None for part in typed):
            raise _mismatch(kind, f"{kind} part", len(typed), len(listed))
        if tags_in(prompts):
            cause = f"parts place the row's {kind}s" if typed else f"the row has no {kind}"
            fix = "remove it" if typed else f"list one under {kind}s"
            warn("placeholder_without_media", f"{cause}, so {tag} stays text; {fix}")
    elif tags_in(prompts) == len(listed):
        holders = prompts
    elif tags_in(messages) == len(listed):
        holders = messages
    elif tags := tags_in(prompts or messages):
        raise _mismatch(kind, f"{tag} placeholder", tags, len(listed))
    elif not (kind == "image" and _place_numbered_images(messages, listed, numbers)):
        _first_question(messages).parts[:0] = listed
        warn("placeholder_added", f"the text has no {tag}, so the {kind}s go before the first question")

    remaining, holding = iter(listed), set(map(id, holders))
    for message in messages:
        parts: list[Piece] = []
        for part in message.parts:
            if isinstance(part, Slot) and part.kind == kind and part.source is None:
                one = next(remaining)
                part = replace(one, options=one.options | part.options)
            if not isinstance(part, str):
                parts.append(part)
                continue
            for index, text in enumerate(placeholder.split(part) if id(message) in holding else [part]):
                parts += [next(remaining)] if index else []
                parts += [text.replace(f"\\{tag}", tag)] if text else []
        message.parts = parts
    return unplaced


def _mismatch(kind: MediaKind, place: str, places: int, listed: int) -> BadRow:
    return BadRow(
        "placeholder_count",
        f"has {counted(places, place)} but {counted(listed, kind)}; give one for each {kind}",
        of_row=True,
    )
