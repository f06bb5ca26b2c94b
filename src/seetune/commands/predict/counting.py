"""Reads the file that `predict` has written, and sums it up."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seetune.core.errors import Interrupted
from seetune.core.findings import counted
from seetune.core.processes import prints_results
from seetune.core.results import PredictResult
from seetune.core.terminal import printable, say
from seetune.data.sources.limits import MAX_ROW_BYTES

LONGEST_LINE = 8 * MAX_ROW_BYTES
"""A row may grow as JSON, but a file without line ends is not read whole."""


def lines_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while line := file.readline(LONGEST_LINE):
            yield line


def parsed_line(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def stopped(path: Path, exit_code: int) -> Interrupted:
    """Returns the error that says what a stopped command has saved."""
    lines = map(parsed_line, lines_of(path) if path.is_file() else ())
    saved = sum(isinstance(line, dict) and "stamp" in line for line in lines)
    error = Interrupted(f"{path} has {counted(saved, 'saved line')}. The same command goes on from there.")
    error.exit_code = exit_code
    return error


def summarised(path: Path) -> PredictResult:
    """Counts the lines, and shows the counts. A node that does not see the first rank's file finds none."""
    rows = errors = cut_off = 0
    for line in filter(None, map(parsed_line, lines_of(path) if path.is_file() else ())):
        rows, errors, cut_off = rows + 1, errors + ("error" in line), cut_off + ("cut_off" in line)
    sentences = [f"{path} has {counted(rows, 'line')}."]
    if errors:
        sentences.append(f"{counted(errors, 'input')} failed, and the field error says why.")
        sentences.append("Once that is mended, the same command answers them.")
    if cut_off:
        sentences.append(f"max_new_tokens cut off {counted(cut_off, 'answer')}, marked with cut_off.")
    if rows and prints_results():
        say(printable(" ".join(sentences)), stderr=True)
    return PredictResult(path, rows, errors, cut_off)
