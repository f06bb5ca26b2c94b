"""What a row says and shows, as one number. It does not depend on the model, the settings or any file's name."""

import json
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

import xxhash

from seetune.core.conversation import Box, Content, Conversation, ObjectList, Turn, Visual


def content_of(conversation: Conversation, media_by: Literal["digests", "files"] = "digests") -> int:
    """Returns the hash of a conversation as it was read, before a family has arranged it.

    With its media known by their `files` instead, a row stays the same when its pictures are saved anew.
    """
    written = [
        (one.tools, [(turn.role, _items(turn, media_by)) for turn in one.turns]) for one in conversation.versions
    ]
    return xxhash.xxh3_64_intdigest(json.dumps(written).encode())


def question_of(conversation: Conversation) -> int:
    """Returns the hash of all that precedes the last answer. It is 0 for a row with two answers, or with none."""
    if conversation.good is not None:  # good and bad answers to one question are meant to differ
        return 0
    if len(conversation.versions) > 1 or (conversation.written and conversation.written.solution is None):
        return 0
    return content_of(replace(conversation, turns=conversation.turns[:-1]))


def _items(turn: Turn, media_by: str) -> list[Any]:
    """Lists the content with neighbouring texts joined, since layouts cut the same text into different pieces."""
    items: list[Any] = []
    for are_texts, run in groupby(filter(None, turn.content), key=lambda item: isinstance(item, str)):
        if are_texts:
            items.append("".join(map(str, run)))
        else:
            items += [_described(item, media_by) for item in run]
    return items


def _described(item: Content, media_by: str) -> Any:
    if isinstance(item, Visual):
        return item.kind, getattr(item, media_by), *filter(None, (item.pages, item.clip))
    if isinstance(item, Box):
        return "box", getattr(item.image, media_by), item.corners, *item.image.pages
    if isinstance(item, ObjectList):  # its row has one image
        return "objects", [(one.label, one.corners, one.ignored) for one in item.in_reading_order()]
    # Stored runs hold these hashes, so the names of the classes and the order of their fields must stay.
    return type(item).__name__, *vars(item).values()


def only_question(conversation: Conversation) -> str | None:
    """Returns the question of a row that has only one."""
    prompts = [turn for turn in conversation.turns[:-1] if turn.role != "system"]
    if conversation.tools or [turn.role for turn in prompts] != ["user"]:
        return None
    return _with_tags(prompts[0])


def own_system(conversation: Conversation) -> str | None:
    first = conversation.turns[0]
    return _with_tags(first) if first.role == "system" else None


def _with_tags(turn: Turn) -> str | None:
    """Returns the text with a tag in the place of each medium, unless the turn has other content too."""
    if not all(isinstance(item, str | Visual) for item in turn.content):
        return None
    return "".join(f"<{item.kind}>" if isinstance(item, Visual) else str(item) for item in turn.content)
