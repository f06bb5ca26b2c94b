"""What the name of a data set says besides where it lies, in ms-swift's notation: `hf::org/set:subset#500`."""

import os
import re
from dataclasses import dataclass

from seetune.core.errors import ConfigError


@dataclass(frozen=True)
class DatasetName:
    """The parts of a data set's name."""

    place: str
    hub: str | None = None
    """`hf` or `ms`."""
    subset: str | None = None
    rows: int | None = None
    """How many rows are drawn."""

    def __str__(self) -> str:
        hub = f"{self.hub}::" if self.hub else ""
        subset = f":{self.subset}" if self.subset else ""
        rows = f"#{self.rows}" if self.rows else ""
        return f"{hub}{self.place}{subset}{rows}"


def parse_name(written: str) -> DatasetName:
    """Splits a name into its parts. The path of an existing file is never split."""
    if os.path.exists(os.path.expanduser(written)):  # noqa: PTH110, PTH111 (Path raises on long text)
        return DatasetName(written)
    counted = re.fullmatch(r"(.+)#([0-9]{1,9})", written)
    place, rows = (counted[1], int(counted[2])) if counted else (written, None)
    if rows == 0:
        raise ConfigError(f"'{written}' asks for no rows. Give a number from 1 up after the #.")
    if on_a_hub := re.fullmatch(r"(hf|ms)::([^:]+)(?::(.+))?", place, re.IGNORECASE):
        return DatasetName(on_a_hub[2], on_a_hub[1].lower(), on_a_hub[3], rows)
    return DatasetName(place, rows=rows)
