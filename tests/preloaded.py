"""What the fork server imports, so that its ranks need not."""

import gc
import pkgutil
from importlib import import_module

import seetune
from seetune.core.outside_code import preload_bitsandbytes

gc.disable()
preload_bitsandbytes()
for module in (
    *(found.name for found in pkgutil.walk_packages(seetune.__path__, "seetune.") if "__main__" not in found.name),
    "torch._inductor.compile_fx",
    "matplotlib.figure",
    "pandas",
    *(
        f"transformers.models.{family}.{part}_{family}"
        for family in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "llava")
        for part in ("modeling", "processing")
    ),
    "transformers.models.llama.modeling_llama",
    "harness",
):
    import_module(module)
import_module("faults").cpu_without_bfloat16()
gc.freeze()  # else each rank's first full collection copies every page
gc.set_threshold(100_000)  # as the program does
gc.enable()
