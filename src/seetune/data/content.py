"""What a row says and shows, as one number. It does not depend on the model, the settings or any file's name."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import xxhash

from seetune.core.conversation import Box, Content, Conversation, Turn, Visual


def content_of(sides: Sequence[Conversation]) -> int:
    """Takes the conversations as they were read, before a family has arranged them."""
    written = [(side.tools, [(turn.role, _items(turn)) for turn in side.turns]) for side in sides]
    return xxhash.xxh3_64_intdigest(json.dumps(written).encode())


def _items(turn: Turn) -> list[Any]:
    """Neighbouring texts are joined, since layouts cut the same text into different pieces."""
    items: list[Any] = []
    for are_texts, run in groupby(filter(None, turn.content), key=lambda item: isinstance(item, str)):
        if are_texts:
            items.append("".join(map(str, run)))
        else:
            items += map(_described, run)
    return items


def _described(item: Content) -> Any:
    if isinstance(item, Visual):
        return item.kind, item.digests
    if isinstance(item, Box):
        return "box", item.image.digests, item.corners
    return type(item).__name__, *vars(item).values()
