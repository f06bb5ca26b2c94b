"""Trained weights and optimizer state on disk: float32, by parameter name, in safetensors files.

Tensors are stored whole, so any engine loads them on any number of ranks. They go in pieces of bounded size, which
keeps host memory small and lets the ranks that see the output folder write side by side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from seetune.core.digests import file_digest
from seetune.core.errors import ConfigError
from seetune.core.events import Reporter, Working
from seetune.core.files import writing
from seetune.distributed.ranks import Ranks
from seetune.training.checkpoints import format1
from seetune.training.checkpoints.folder import STATE_FOLDER, Checkpoint
from seetune.training.engines.base import Engine

PIECE_VALUES = 2**28
"""1 GB."""


def _piece_file(folder: Path, number: int) -> Path:
    return folder / STATE_FOLDER / f"{number}.safetensors"


@dataclass(frozen=True)
class StateStore:
    """The writer and reader of an engine's state. All ranks call it together."""

    engine: Engine
    ranks: Ranks
    writers: Sequence[int]
    """The ranks that see the same output folder as rank 0."""
    report: Reporter

    def pieces(self) -> list[list[str]]:
        pieces: list[list[str]] = [[]]
        values = 0
        for name, shape in self.engine.shapes.items():
            if values >= PIECE_VALUES:
                pieces.append([])
                values = 0
            pieces[-1].append(name)
            values += shape.numel() * len(self.engine.state_keys)
        return pieces

    def save(self, folder: Path, step: int) -> dict[Path, str]:
        """Returns the files' digests, which each writer takes while its file is still in memory."""
        pieces = list(enumerate(self.pieces()))
        digests = {}
        for start in range(0, len(pieces), len(self.writers)):
            own: dict[str, Tensor] = {}
            own_number = 0
            for writer, (number, names) in zip(self.writers, pieces[start:], strict=False):
                self.report(Working("saving", step, done=number, total=len(pieces), slow=True, between_steps=True))
                for name in names:
                    for key in self.engine.state_keys:
                        tensor = self.engine.read(name, key)
                        if writer == self.ranks.rank:
                            # Copied, since an engine's tensors may be views of one buffer.
                            own[f"{name}:{key}"] = tensor.to("cpu", torch.float32, copy=True).contiguous()
                            own_number = number
            written = self.ranks.together(partial(_write, own, _piece_file(folder, own_number)))
            for writer, (number, _) in zip(self.writers, pieces[start:], strict=False):
                digests[_piece_file(folder, number)] = written[writer]
        return digests

    def load(self, checkpoint: Checkpoint) -> None:
        """Puts the checkpoint's state into the engine. Rank 0 reads, so the folder need be on its disk only."""
        keys, shapes = self.engine.state_keys, self.engine.shapes
        if unmatched := sorted({name for names in checkpoint.pieces for name in names} ^ shapes.keys()):
            raise _misfit(checkpoint, f"only one of the two runs trains {unmatched[0]}")
        for number, names in enumerate(checkpoint.pieces):
            self.report(Working("loading the checkpoint", done=number, total=len(checkpoint.pieces), slow=True))
            places = [(name, key) for name in names for key in keys]
            tensors = {f"{name}:{key}": torch.empty(shapes[name]) for name, key in places}
            self.ranks.leader_only(partial(_read_into, tensors, checkpoint, number))
            for name, key in places:
                self.engine.write(name, key, self.ranks.broadcast(tensors.pop(f"{name}:{key}"), source=0))
        self.engine.set_update_count(checkpoint.progress.updates)


def _write(tensors: dict[str, Tensor], path: Path) -> str:
    if not tensors:
        return ""
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        save_file(tensors, path)
        return file_digest(path)


def _read_into(tensors: dict[str, Tensor], checkpoint: Checkpoint, number: int) -> None:
    try:
        if checkpoint.format_version == 1:
            stored = format1.read_piece(checkpoint.folder / STATE_FOLDER / str(number))
        else:
            stored = load_file(_piece_file(checkpoint.folder, number))
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot read piece {number} of {checkpoint.folder / STATE_FOLDER}: {error}. Copy the checkpoint again, or "
            "name an earlier one as resume_from_checkpoint."
        ) from None
    for name, tensor in tensors.items():
        if not isinstance(stored.get(name), Tensor) or stored[name].shape != tensor.shape:
            raise _misfit(checkpoint, f"it has no {name} of the shape {tuple(tensor.shape)}")
        tensor.copy_(stored[name])


def _misfit(checkpoint: Checkpoint, cause: str) -> ConfigError:
    return ConfigError(
        f"Cannot resume from {checkpoint.folder}: {cause}. The optimizer and the trained parameters must be the same "
        "as then; set overwrite_output_dir: true to start again."
    )
