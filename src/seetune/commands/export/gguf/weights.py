"""The tensors of a merged export, read one at a time, with an account of what became of each."""

import re
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from seetune.core.errors import model_error


class Weights:
    """Each tensor is either read for a GGUF file, or left out for a stated reason."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        for file in sorted(folder.glob("*.safetensors")):
            with safe_open(file, "pt") as opened:
                self._files |= dict.fromkeys(opened.keys(), file)
        self.names = sorted(self._files)
        self.left_out: dict[str, str] = {}
        """The reason for each tensor that is in no file."""
        self._read: set[str] = set()

    def read(self, name: str) -> Tensor:
        """Returns the tensor in its stored type. The file is mapped only for as long as the tensor lives."""
        self._read.add(name)
        with safe_open(self._files[name], "pt") as opened:
            return opened.get_tensor(name)

    def leave_out(self, pattern: str, reason: str) -> None:
        """Accounts for the tensors in whose names the regular expression is found."""
        self.left_out |= {name: reason for name in self.names if re.search(pattern, name)}

    def require_accounted(self) -> None:
        if rest := [name for name in self.names if name not in self._read and name not in self.left_out]:
            raise model_error(
                f"seetune's GGUF tables have no place for {len(rest)} of the model's tensors, such as {rest[0]}, so "
                "nothing was exported. Export it without --format gguf."
            )
