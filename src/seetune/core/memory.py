"""An error that says what to change when memory runs out."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from seetune.core.conversation import Origin
from seetune.core.errors import ResourceError
from seetune.core.events import name_rows


def has_memory_limit() -> bool:
    """Returns whether `ulimit` limits this process's memory. No budget takes that into account."""
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits)


def is_shortage(error: Exception) -> bool:
    """Returns whether memory ran out. The texts are those of torch's allocators for ordinary and pinned memory."""
    said = any(words in str(error) for words in ("can't allocate memory", "CUDA error: out of memory"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def out_of_memory_explained(phase: str, rank: int, fix: str) -> Iterator[None]:
    """Turns a lack of memory into a `ResourceError` that names the rank, the phase and the fix."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_shortage(error):
            raise
        raise ResourceError(f"rank {rank} ran out of memory while {phase}. {fix}") from None


@contextmanager
def host_memory_explained(phase: str, rows: Iterable[Origin] = ()) -> Iterator[None]:
    """Turns a lack of host memory into a `ResourceError`. An outer call adds its rows to an inner call's message."""
    rows = tuple(rows)
    place = f"{name_rows(rows)}: " if rows else ""
    try:
        yield
    except ResourceError as error:
        raise ResourceError(f"{place}{error}") from None
    except (RuntimeError, MemoryError) as error:
        if not is_shortage(error):
            raise
        raise ResourceError(
            f"{place}Host memory ran out while {phase}. Scale the media down, or lower dataloader_num_workers, "
            "image_max_pixels or pack_tokens."
        ) from None
