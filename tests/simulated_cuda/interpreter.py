"""Triton's kernels, run by its interpreter. Each is charged for every tensor that it reads or writes.

The interpreter cannot compute in bfloat16. Such a kernel runs on copies in float32, and its results are rounded once.
"""

import os
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from simulated_cuda.card import gpu, on_gpu, plainly
from simulated_cuda.costs import size_of

_accesses = []
"""Of the kernel that runs: whether it wrote, and an address."""
_known = {}
"""By kernel and constants: the places of the arguments that it reads, and of those that it writes."""


def _recorded(access, writes):
    def recording(builder, pointers, *others):
        mask = others[1 if writes else 0]
        _accesses.extend((writes, int(address)) for address in pointers.data[mask.data.astype(bool)][:1])
        return access(builder, pointers, *others)

    return recording


def _widened(argument):
    if isinstance(argument, Tensor) and argument.dtype == torch.bfloat16:
        return torch.empty_strided(argument.shape, argument.stride()).copy_(argument.detach())
    return type(argument)("fp32") if str(getattr(argument, "name", "")) == "bf16" else argument


def _launcher(interpret):
    def launch(kernel, *arguments, grid, warmup, **options):
        if not (gpu.has_compiler and (gpu.runs_triton or "SIMULATED_TRITON" in os.environ)):
            raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
        given = [*arguments, *options.values()]
        tensors = {place: one for place, one in enumerate(given) if isinstance(one, Tensor)}
        if not all(map(on_gpu, tensors.values())):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        key = kernel.fn, tuple(tensors), tuple(one for one in given if isinstance(one, bool))
        needs_values = not (gpu.is_hollow or gpu.is_timed)
        with plainly(), np.errstate(all="ignore"):
            if needs_values or key not in _known:
                used = [_widened(one) if needs_values else one for one in given]
                named = dict(zip(options, used[len(arguments) :], strict=True))
                _accesses.clear()
                interpret(kernel, *used[: len(arguments)], grid=grid if needs_values else (1,), warmup=warmup, **named)
                _known[key] = _touched({place: used[place] for place in tensors})
                for writes, place in _known[key]:
                    if writes and used[place] is not given[place]:
                        given[place].data.copy_(used[place])
            gpu.charge(kernel.__name__, sum(size_of(tensors[place]) for _, place in _known[key]))

    return launch


def _touched(tensors):
    storages = {place: tensor.untyped_storage() for place, tensor in tensors.items()}
    return {
        (writes, place)
        for writes, address in set(_accesses)
        for place, storage in storages.items()
        if 0 <= address - storage.data_ptr() < storage.nbytes()
    }


def install():
    if not find_spec("triton"):
        return
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder
    from triton.runtime.jit import JITFunction

    # It lacks the card's own mathematics.
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    InterpreterBuilder.create_masked_load = _recorded(InterpreterBuilder.create_masked_load, writes=False)
    InterpreterBuilder.create_masked_store = _recorded(InterpreterBuilder.create_masked_store, writes=True)
    # It leaves a float as it is, where the compiler makes a scalar of it.
    converted = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda one: tl.full((), one, tl.float32) if type(one) is float else converted(one)
    # TRITON_INTERPRET=1 comes too late, since torch has imported Triton.
    interpreted = cache(InterpretedFunction)
    JITFunction.run = _launcher(lambda kernel, *given, **options: interpreted(kernel.fn).run(*given, **options))
    JITFunction.__call__ = lambda kernel, *given, **options: interpreted(kernel.fn)(*given, **options)
