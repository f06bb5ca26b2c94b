"""Compiles the kernels of real models for one generation of cards, without a card: `python compile_kernels.py 90`.

It prints each kernel's name, registers and bytes of spilled registers, as JSON.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from seetune.model.gpu_kernel_check import TOKENS, Case
from seetune.model.gpu_kernels import KERNELS


def with_adapters(width, rank, activation):
    shapes = (TOKENS, width), (TOKENS, width), (TOKENS, 2 * rank), (width, rank), (width, rank)
    return Case("gated_with_adapters", shapes, (activation,))


CASES = [
    Case("normalize", ((TOKENS, 3584), (3584,)), (1e-6, 0.0, False)),
    Case("normalize", ((TOKENS, 8192), (8192,)), (1e-6, 1.0, True)),
    Case("normalize", ((TOKENS, 1024, 128), (128,)), (1e-6, 0.0, False)),
    Case("rotate", ((TOKENS, 64, 128), (TOKENS, 8, 128)), rotary_width=128),
    Case("rotate", ((TOKENS, 16, 80),) * 2, rotary_width=80),
    Case("gated", ((TOKENS, 18944),) * 2, ("silu",)),
    Case("gated", ((TOKENS, 3420),) * 2, ("silu",)),
    Case("gated", ((TOKENS, 12288),) * 2, ("gelu",)),
    with_adapters(11008, 8, "silu"),
    with_adapters(3420, 64, "gelu"),
]


def usage_of(compiled):
    with NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    return {"name": compiled.name, "registers": registers, "spilled": stack + local, "shared": compiled.metadata.shared}


def main(capability):
    target, launch, found = GPUTarget("cuda", capability, 32), JITFunction.run, []
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    JITFunction.run = lambda *given, warmup, **options: found.append(usage_of(launch(*given, warmup=True, **options)))
    for case in CASES:
        inputs = case.inputs(32, torch.device("cpu"), torch.bfloat16 if capability >= 80 else torch.float16)
        outputs = case.outputs(KERNELS, inputs)
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]))
