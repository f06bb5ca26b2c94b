"""What the fork server imports, so that its ranks need not."""

import gc
import importlib

gc.disable()
for module in (
    "seetune.training.run",
    *(f"seetune.commands.{name}" for name in ("check", "estimate", "evaluate.rank", "export.merge", "chat")),
    "seetune.distributed.launcher",
    "seetune.training.engines.ddp",
    "seetune.training.engines.fsdp",
    "seetune.training.engines.deepspeed",
    "torch._inductor.compile_fx",
    "matplotlib.figure",
    *(
        f"transformers.models.{family}.{part}_{family}"
        for family in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "llava")
        for part in ("modeling", "processing")
    ),
    "transformers.models.llama.modeling_llama",
    *(f"seetune.families.{name}" for name in ("qwen_vl", "qwen3_vl", "kimi_vl", "smolvlm", "generic")),
    "harness",
    "faults",
):
    importlib.import_module(module)
importlib.import_module("faults").cpu_without_bfloat16()
gc.freeze()  # else each rank's first full collection copies every page
gc.enable()
