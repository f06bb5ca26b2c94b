"""Memory: keeping it between steps, and an error that says what to change when it runs out."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from seetune.core.errors import ResourceError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_IN_HEAP, _NEVER = 32 * 2**20, -1


@contextmanager
def heap_kept(device: torch.device) -> Iterator[None]:
    """glibc would hand a step's activations back to the system, and fault each page in again in the next step."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_IN_HEAP)  # where its own adjustment ends


@contextmanager
def out_of_memory_explained(phase: str, rank: int, fix: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise ResourceError(f"rank {rank} ran out of memory while {phase}. {fix}") from None
