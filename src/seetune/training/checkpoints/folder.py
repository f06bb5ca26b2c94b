"""A checkpoint's folder, as it is read. `saving` writes it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from seetune.core.files import STATE_FILE, read_versioned
from seetune.core.lineage import Line, is_on, start_of
from seetune.training.progress import Progress

STATE_FOLDER = "state"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    format_version: int
    progress: Progress
    identity: dict[str, Any]
    pieces: list[list[str]]
    """The parameters in each piece of the stored state. Empty if only the model was saved."""
    saved_at: float = 0

    def is_on(self, line: Line) -> bool:
        return is_on(line, self.progress.line, self.progress.step)


def checkpoint_id(progress: Progress) -> str:
    return f"{start_of(progress.line, progress.step)}-{progress.step}"


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """What the folder says of itself. `manifest.damage` tells whether it is whole."""
    try:
        checkpoint = _CHECKPOINT.validate_python(read_versioned(folder / STATE_FILE) | {"folder": folder})
    except ValueError:
        return None
    checkpoint.progress.line = checkpoint.progress.line or [(checkpoint.progress.run_id, 0)]
    return checkpoint


def checkpoint_folders(output: Path) -> list[Path]:
    """By step."""
    named = [path for path in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(named, key=lambda path: int(path.name.split("-")[1]))


def checkpoints_on(line: Line, output: Path) -> list[Checkpoint]:
    """By step."""
    return [one for one in map(read_checkpoint, checkpoint_folders(output)) if one and one.is_on(line)]


_CHECKPOINT = TypeAdapter(Checkpoint)
