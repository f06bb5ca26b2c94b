"""Files with one JSON object on each line, in the order of their steps. They may be far larger than the memory."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from seetune.core.files import RUN_FILE, encoded, read_json
from seetune.core.lineage import Line, line_of, shared_steps

_STEP = re.compile(rb'\{"step": (\d{1,18}),')


def step_lines(step: int, entries: Iterable[dict[str, Any]]) -> bytes:
    return encoded("".join(json.dumps({"step": step} | entry, ensure_ascii=False) + "\n" for entry in entries))


def steps_in_common(folder: Path, line: Line, most: int) -> int:
    """Returns up to which step the folder's files tell of the run with that line, and not of another or of a branch."""
    return shared_steps(line, line_of(read_json(folder / RUN_FILE)), most)


def lines_up_to(path: Path, last_step: int) -> Iterator[bytes]:
    """Yields the file's first lines. It stops at one that a killed run has left half written."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            step = _STEP.match(line)
            if not (step and int(step[1]) <= last_step and line.endswith(b"\n")):
                return
            yield line
