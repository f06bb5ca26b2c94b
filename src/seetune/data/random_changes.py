"""The random changes of one row in one epoch."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from random import Random

from seetune.core.change import Change

CHANCE = 0.5
"""Each change but the flips, whose chance is their strength, is made to this share of the rows."""
WARPS_TRIED = 10
HUE_SHARE = 0.1
"""The hue turns by this share of the strength of `color`, since more would change what a colour is called."""


def changes(strengths: Mapping[str, float], seed: int, row: int, epoch: int) -> Iterator[Change]:
    """Yields the drawn change, and then those that take its place if it does not suit the row. The last moves nothing.

    `row` is the hash of the row's content, which is the same for every model, rank and order of the rows.
    """
    # Of all its methods, only `random` is promised to give the same numbers in later releases of Python.
    random = Random(f"{seed} {row} {epoch}").random

    def within(reach: float) -> float:
        return (2 * random() - 1) * reach

    chances = {name: strength if name.endswith("flip") else CHANCE for name, strength in strengths.items()}
    chosen = {name: strengths[name] for name, chance in chances.items() if random() < chance}
    change = Change("hflip" in chosen, "vflip" in chosen)
    if color := chosen.get("color"):
        change = replace(change, color=(*(1 + within(color) for _ in range(3)), within(color * HUE_SHARE)))
    if blur := chosen.get("blur"):
        change = replace(change, blur=blur * (1 - 0.8 * random()))
    if lowest := chosen.get("jpeg"):
        change = replace(change, quality=round(lowest + (95 - lowest) * random()))
    for _ in range(WARPS_TRIED if chosen.keys() & {"crop", "scale", "rotate"} else 0):
        enlarged = 1 / (1 - chosen.get("crop", 0) * random())
        shift = within((enlarged - 1) / 2), within((enlarged - 1) / 2)
        zoom = enlarged * (1 + within(chosen.get("scale", 0)))
        yield replace(change, angle=within(chosen.get("rotate", 0)), zoom=zoom, shift=shift)
    yield change
    yield change.without_moves()
