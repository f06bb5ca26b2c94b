"""The device's state, and the marks that say where a tensor lies."""

import contextlib
import traceback
from collections import Counter

import torch
from torch import Tensor
from torch.nn.attention import varlen

CARDS = {"H100": ((9, 0), 80), "RTX 4090": ((8, 9), 24), "T4": ((7, 5), 15)}
"""Compute capability and GB of memory."""
_PLAIN = {Tensor, torch.nn.Parameter}
_SCALARS = {int, float, bool, type(None), torch.dtype, slice}
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


class Gpu:
    def __init__(self):
        self.installed = False
        self.index = self.live = self.peak = 0
        self.arriving = []
        """Host tensors that a copy has not yet reached, each with its values."""

    def become(self, card):
        self.name, (self.capability, gigabytes) = card, CARDS[card]
        self.memory = gigabytes * 2**30
        self.has_compiler = True
        self.runs_triton = False
        """The interpreter is slow, so Triton's kernels fail unless a test asks for them."""
        self.is_hollow = False
        """Whether large tensors get shapes but no values, so that a real model's step takes seconds."""
        self.is_timed = False
        """Between two events, only the cost of a Triton kernel matters."""
        self.launches, self.bytes = Counter(), Counter()
        """By operation. Bytes are those read and written, as if nothing stayed in a cache."""
        self.waiting_is_error = False
        self.waits, self.kernels = Counter(), Counter()
        """The host's waits by their place in the code, and the calls of the kernels that tests ask about."""
        for helper in vars(varlen).values():
            if hasattr(helper, "cache_clear"):  # torch remembers which card it has
                helper.cache_clear()

    @property
    def device(self):
        return torch.device("cuda", self.index)

    def charge(self, operation, size):
        self.launches[operation] += 1
        self.bytes[operation] += size

    @property
    def milliseconds(self):
        """A model, for code that compares two forms: memory at an H100's speed, and a little for each launch."""
        return self.bytes.total() / 2.6e9 + self.launches.total() * 2.5e-3

    def wait(self, why):
        if self.waiting_is_error:
            raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
        self.waits[f"{why} in {_caller()}"] += 1
        self.deliver()

    def deliver(self):
        with plainly():
            while self.arriving:
                target, values = self.arriving.pop()
                target.data.copy_(values)


gpu = Gpu()


class Block:
    """A storage's mark. It dies with the storage."""

    def __init__(self, size):
        self.gpu, self.size = gpu, 0
        self.resize(size)

    def resize(self, size):
        size = -(-size // 512) * 512
        if gpu.live + size - self.size > gpu.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        gpu.live, self.size = gpu.live + size - self.size, size
        gpu.peak = max(gpu.peak, gpu.live)

    def __del__(self):
        self.gpu.live -= self.size


@contextlib.contextmanager
def plainly():
    """Work that the simulation does not see."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield


def _caller():
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return next((file for file in files if "/simulated_cuda/" not in file and "/torch/" not in file), "")


def tensors_in(values):
    found = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN or (kind not in _SCALARS and isinstance(value, Tensor)):
            found.append(value)
        elif kind not in _SCALARS and isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def marks_of(tensor):
    """None for a tensor without data. It is called several times for each operation, so plain tensors come first."""
    with torch._C.DisableTorchFunction():
        if type(tensor) in _PLAIN and not _is_wrapped(tensor):
            return None if tensor.is_meta else tensor.untyped_storage().__dict__
        tensor = getattr(tensor, "_local_tensor", tensor)  # a shard
        tensor = getattr(tensor, "elem", tensor)  # a collective's result
        while _is_wrapped(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if tensor.is_meta or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            return None
        return vars(tensor.untyped_storage())


def on_gpu(tensor):
    return "block" in (marks_of(tensor) or ())


def mark(tensor):
    if (marks := marks_of(tensor)) is not None and "block" not in marks:
        marks["block"] = Block(tensor.untyped_storage().nbytes())
