"""A simulated CUDA device for tests on a CPU. It lies below torch's Python code, so every CUDA branch above it runs.

    python -m pytest -p simulated_cuda -m gpu tests/test_gpu*.py     # SIMULATED_CARD names the card, by default H100

Every tensor stays a CPU tensor with real values. "On the device" is a mark on its storage. A function mode shows Python
`cuda` for marked tensors, and a dispatch mode hands the mark on and refuses mixed operands. The device counts its
memory, the host's waits, and its launches with their bytes. Triton's kernels run in its interpreter. It knows nothing
of stream order, real kernels' rounding, fragmentation, NCCL or real time.
"""

import os
from importlib import import_module

from simulated_cuda import interpreter, modes, runtime
from simulated_cuda.card import CARDS, gpu

__all__ = ["CARDS", "gpu", "install"]


def install():
    """It lasts for the process. tests/children/sitecustomize.py gives it to those that seetune starts, too."""
    from seetune.core.outside_code import preload_bitsandbytes

    interpreter.install()
    # These ask the real driver while they are imported. bitsandbytes then keeps its kernels for the CPU.
    import_module("torch._dynamo")
    import_module("torch.distributed.fsdp")
    preload_bitsandbytes()
    gpu.become(os.environ.setdefault("SIMULATED_CARD", "H100"))
    gpu.installed = True
    runtime.replace_cuda()
    modes.enter()


def pytest_load_initial_conftests():
    import torch

    torch.set_num_threads(1)  # conftest.py comes too late to say so
    install()
