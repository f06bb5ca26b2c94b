"""K-quants, which only llama.cpp's own `llama-quantize` writes."""

import re
import shutil
import subprocess
from pathlib import Path

from gguf import GGUFReader

from seetune.commands.export.gguf.writer import Written
from seetune.core.errors import ConfigError, ResourceError

PROGRAM = "llama-quantize"
_K_BLOCK = 256


def quantizer(gguf_type: str) -> str:
    if not (program := shutil.which(PROGRAM)):
        raise ConfigError(
            f"{gguf_type} needs llama.cpp's {PROGRAM}, which is not on the PATH. Install llama.cpp, or set "
            "gguf_type=q8_0.",
            "gguf_type",
        )
    return program


def quantize(source: Path, target: Path, gguf_type: str) -> Written:
    """Writes `target`, and checks that it has every tensor of `source` in its shape."""
    command = [quantizer(gguf_type), str(source.absolute()), str(target.absolute()), gguf_type.upper()]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = re.sub(r"\s+", " ", done.stderr.decode(errors="replace"))[-400:]
        raise ResourceError(f"{PROGRAM} failed, so nothing was exported. Check the free disk space. It said: {said}")
    before, after = ({one.name: one for one in GGUFReader(path).tensors} for path in (source, target))
    for name, one in before.items():
        if name not in after or after[name].n_elements != one.n_elements:
            raise ResourceError(f"{PROGRAM} has lost {name}, so nothing was exported. Try gguf_type=q8_0.")
    fell_back = [name for name, one in after.items() if len(one.shape) > 1 and one.shape[0] % _K_BLOCK]
    return Written({name: one.tensor_type for name, one in after.items()}, fell_back)
