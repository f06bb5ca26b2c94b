"""The settings that a row, or a part of a message, may give its own media."""

from collections.abc import Callable
from typing import Any

from seetune.core.conversation import MediaKind
from seetune.data.formats.message import as_number

_SIZES = ("max_pixels", "min_pixels")
OPTIONS: dict[MediaKind, tuple[str, ...]] = {"image": _SIZES, "video": (*_SIZES, "fps")}
_SPELLINGS = {"fps": ("fps", "sample_fps", "video_fps")}


def media_options(take: Callable[..., Any], kind: MediaKind) -> dict[str, float]:
    """`take` returns the first filled field of the names that it is given."""
    given = {name: take(*_SPELLINGS.get(name, (name,))) for name in OPTIONS[kind]}
    return {name: as_number(v, name, lowest=1e-6 if name == "fps" else 1) for name, v in given.items() if v is not None}
