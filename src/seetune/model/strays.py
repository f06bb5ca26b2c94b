"""Weight files that lie in a model's or an adapter's folder, and that are not loaded."""

import re
from collections.abc import Collection
from pathlib import Path

from seetune.core.events import Note, Reporter

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler|dl_state_dict)([_-]\d+)?\.\w+"
    r"|pytorch_model_fsdp(_\d+)?\.bin|.*_(optim|model)_states\.pt"
)
"""What transformers, Accelerate and DeepSpeed write for a resume."""


def stray_weights(folder: Path, loaded: Collection[str]) -> list[str]:
    """Returns their names. Sub-folders and hidden files do not count: they are other checkpoints, or unfinished."""
    names = (path.name for path in folder.iterdir() if path.suffix in _SUFFIXES and not path.is_dir())
    return sorted(name for name in names if not (name in loaded or name[0] == "." or _TRAINER_STATE.fullmatch(name)))


def name_strays(folder: Path, strays: list[str], loaded: str, report: Reporter) -> None:
    if strays:
        text = f"{folder} also holds {', '.join(strays)}, which is not loaded. Only {loaded} is."
        report(Note(text, warning=True))
