"""How much memory a device has, and how much a piece of work really takes of it."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

USABLE_SHARE = {"cuda": 0.85, "cpu": 0.6}
"""The rest is for fragmentation and workspaces or, on a host, for everything that is no tensor."""


def usable_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return USABLE_SHARE["cuda"] * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    # The total, not what is free, so that a resumed run is planned as before.
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return USABLE_SHARE["cpu"] * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_during(work: Callable[[], Any], device: torch.device) -> int:
    """The most bytes of tensors at one time, beyond those that were there before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch._C._autograd._enable_record_function(False)  # allocations are wanted, and operations only take time
        try:
            work()
        finally:
            torch._C._autograd._enable_record_function(True)
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0))
