"""What the name of a data set says besides where it lies, in ms-swift's notation: `hf::org/set:subset#500`."""

import os
import re
from dataclasses import dataclass

from seetune.core.errors import ConfigError


@dataclass(frozen=True)
class DatasetName:
    place: str
    hub: str | None = None
    """`hf` or `ms`."""
    subset: str | None = None
    rows: int | None = None
    """How many are drawn."""

    def __str__(self) -> str:
        place = f"{self.hub}::{self.place}" if self.hub else self.place
        return place + f":{self.subset}" * bool(self.subset) + f"#{self.rows}" * bool(self.rows)


def parse_name(written: str) -> DatasetName:
    """A file of that very name is meant as it is."""
    if os.path.exists(os.path.expanduser(written)):  # noqa: PTH110, PTH111 (Path raises on long text)
        return DatasetName(written)
    counted = re.fullmatch(r"(.+)#([0-9]{1,9})", written)
    place, rows = (counted[1], int(counted[2])) if counted else (written, None)
    if rows == 0:
        raise ConfigError(f"'{written}' asks for no rows. Give a number from 1 up after the #.")
    if on_a_hub := re.fullmatch(r"(hf|ms)::([^:]+)(?::(.+))?", place, re.IGNORECASE):
        return DatasetName(on_a_hub[2], on_a_hub[1].lower(), on_a_hub[3], rows)
    return DatasetName(place, rows=rows)
