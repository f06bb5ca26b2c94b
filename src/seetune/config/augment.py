"""The value of `augment`: the names of the changes, as people type them, and their strengths."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, WithJsonSchema

from seetune.config.values import as_word, parsed
from seetune.core.errors import did_you_mean


class Kind(NamedTuple):
    """One named change."""

    usual: float
    """Its strength, if none is given."""
    least: float
    most: float
    meaning: str
    """What the strength is."""
    spellings: str


KINDS = {
    "hflip": Kind(0.5, 0, 1, "the share of rows that are flipped", "flip mirror horizontalflip fliplr fliphorizontal"),
    "vflip": Kind(0.5, 0, 1, "the share of rows that are flipped", "verticalflip flipud flipvertical"),
    "crop": Kind(0.2, 0, 0.8, "the largest share of a side that is cut off", "crops cropping resizedcrop"),
    "scale": Kind(0.2, 0, 0.8, "the largest share by which the size changes", "scaling zoom"),
    "rotate": Kind(10, 0, 180, "the largest angle in degrees", "rotation rotations rotating"),
    "color": Kind(0.2, 0, 0.8, "the largest share by which a tone changes", "colour colors colours colorjitter jitter"),
    "blur": Kind(1, 0, 10, "the largest radius in pixels", "gaussianblur blurring"),
    "jpeg": Kind(40, 1, 95, "the lowest quality", "jpg jpegnoise jpegcompression compression"),
}
MOVING = frozenset({"hflip", "vflip", "crop", "scale", "rotate"})
"""The changes that boxes must follow."""
_NAMES = {spelling: name for name, kind in KINDS.items() for spelling in (name, *kind.spellings.split())}
_OFF = ("", "no", "none", "false", "off")
_ITEM = re.compile(r"(.*?)(?:\s*[=:(\s]\s*([-+.\d][^)]*)\)?)?", re.DOTALL)


def _named(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each name with its strength, which is true if none is given."""
    if isinstance(value, Mapping):
        yield from ((str(name), True if strength is None else strength) for name, strength in value.items())
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named(item)
    else:
        for item in filter(None, map(str.strip, re.split("[,;\uff0c]", str(value)))):
            match = _ITEM.fullmatch(item)
            assert match
            yield match[1], match[2] or True


def _strength(name: str, written: Any) -> float:
    kind = KINDS[name]
    if isinstance(written, bool):
        return kind.usual if written else 0
    with suppress(TypeError, ValueError):
        if (strength := float(written)) == 0 or kind.least <= strength <= kind.most:
            return strength
    span = f"from {kind.least:g} to {kind.most:g}"
    raise ValueError(f"the strength of {name} is {kind.meaning}, {span}, as in {name}={kind.usual:g}")


def _strengths(value: Any) -> dict[str, float]:
    if value is None or as_word(value) in _OFF:
        return {}
    found: dict[str, float] = {}
    for written, strength in _named(parsed(value)):
        name = _NAMES.get(re.sub(r"[\s_-]", "", written.lower()).removeprefix("random"))
        if name is None:
            raise ValueError(
                f"{written!r:.40} is not a change.{did_you_mean(written, KINDS)} "
                f"Name some of {', '.join(KINDS)}, as in hflip,rotate=5"
            )
        if name in found:
            raise ValueError(f"{name} is named twice")
        found[name] = _strength(name, strength)
    return {name: found[name] for name in KINDS if found.get(name)}


def described(strengths: Mapping[str, float]) -> str:
    """Returns the value as it can be typed."""
    return ", ".join(f"{name}={strength:g}" for name, strength in strengths.items())


Strengths = Annotated[
    dict[str, float], BeforeValidator(_strengths), WithJsonSchema({"type": ["string", "array", "object", "boolean"]})
]
