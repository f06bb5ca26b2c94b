"""The folder of a run's corrections: one file of rows, and the pictures that they show."""

import json
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock

from seetune.config.runs import results_folder
from seetune.core import files
from seetune.core.errors import DataError
from seetune.core.events import Note
from seetune.core.folders import require_writable
from seetune.core.output import OutputFolder
from seetune.core.results import CorrectResult

FOLDER = "corrections"
CORRECTS = "corrects"
"""The field that tells people where a correction's originals were."""
_QUEUE = ".seetune-queue"
"""The lock at which writers wait for their turn. The folder's own lock would refuse the second."""
_KEY = "--to"


def usual_folder(model: Path) -> Path:
    """A checkpoint's corrections are its run's, since checkpoints are deleted as training goes on."""
    whole = model.resolve()
    is_checkpoint = whole.name.startswith("checkpoint-") and (whole.parent / files.RUN_FILE).is_file()
    return (whole.parent if is_checkpoint else results_folder(model)) / FOLDER


def read_rows(file: Path) -> list[tuple[bytes, dict[str, Any]]]:
    """Returns each row with its line, which is kept as it is, since people may edit the file."""
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines() if file.is_file() else (), start=1):
        try:
            rows += [(line, {**json.loads(line)})] if line.strip() else []
        except (ValueError, TypeError, RecursionError):
            raise DataError(f"{file} line {number} is no row in JSON. Mend or remove that line.") from None
    return rows


def listed_in(rows: Iterable[Mapping[str, Any]], field: str) -> list[str]:
    """Returns what the rows list in that field, each item once."""
    lists = (row[field] for row in rows if isinstance(row.get(field), list))
    return list(dict.fromkeys(str(item) for items in lists for item in items))


def save(folder: Path, row: dict[str, Any], copies: Mapping[str, str], warnings: list[str]) -> CorrectResult:
    """Adds the row, or puts it in the place of the one with its id. `copies` has the file for each new name."""
    require_writable(folder, _KEY)
    files.check_writable(folder, _KEY)
    file, warnings = folder / files.CORRECTIONS_FILE, list(warnings)
    output = OutputFolder(folder, lambda event: warnings.append(event.text) if isinstance(event, Note) else None, _KEY)
    with FileLock(folder / _QUEUE), closing(output):
        output.lock()
        if file.is_symlink() or not output.once_wrote(file):
            output.require_free([file.name])
        output.require_free(copies)
        stored = read_rows(file)
        same = [number for number, (_, old) in enumerate(stored) if old.get("id") == row["id"]]
        for field in (CORRECTS, files.REPLACES):
            if originals := listed_in([*(stored[number][1] for number in same), row], field):
                row = row | {field: originals}
        lines = [line for number, (line, _) in enumerate(stored) if number not in same]
        number = same[0] if same else len(lines)
        lines.insert(number, files.encoded(json.dumps(row, ensure_ascii=False)))
        for name, source in copies.items():
            if not (folder / name).exists():
                output.write(name, Path(source).read_bytes())
        output.write(file.name, b"".join(line + b"\n" for line in lines))
    return CorrectResult(file, number + 1, len(lines), bool(same), warnings)
