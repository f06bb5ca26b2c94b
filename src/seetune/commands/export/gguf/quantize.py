"""K-quants, which only llama.cpp's own `llama-quantize` writes."""

import shutil
import subprocess
import sys
from pathlib import Path

from gguf import QK_K, GGMLQuantizationType

from seetune.commands.export.gguf.writer import Tensors, Written, read_back
from seetune.core.errors import ConfigError, ResourceError
from seetune.core.processes import die_with_parent

PROGRAM = "llama-quantize"


def quantizer(gguf_type: str) -> str:
    if not (program := shutil.which(PROGRAM)):
        raise ConfigError(
            f"{gguf_type} needs llama.cpp's {PROGRAM}, which is not on the PATH. Install llama.cpp, or set "
            "gguf_type=q8_0.",
            "gguf_type",
        )
    return program


def quantize(source: Path, target: Path, of_source: Written, tensors: Tensors, gguf_type: str) -> Written:
    """Writes `target`, and compares it with the `tensors` that `source` was written from."""
    done = subprocess.run(
        [quantizer(gguf_type), str(source.absolute()), str(target.absolute()), gguf_type.upper()],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
        preexec_fn=die_with_parent if sys.platform == "linux" else None,
    )
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())[-400:]
        raise ResourceError(f"{PROGRAM} failed, so nothing was exported. Check the free disk space. It said: {said}")
    stored = read_back(target, tensors)
    # Elsewhere the program chooses among the types on purpose.
    fell_back = [
        one.name for one in stored if of_source.types[one.name] != GGMLQuantizationType.F32 and one.shape[0] % QK_K
    ]
    return Written({one.name: one.tensor_type for one in stored}, fell_back)
