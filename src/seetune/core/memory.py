"""An error that says what to change when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from seetune.core.errors import ResourceError


@contextmanager
def out_of_memory_explained(phase: str, rank: int, fix: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise ResourceError(f"rank {rank} ran out of memory while {phase}. {fix}") from None
