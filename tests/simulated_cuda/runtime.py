"""What stands in for the driver: torch.cuda's functions, streams, pinned memory, autocast and NCCL."""

import contextlib
import functools
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

from simulated_cuda.card import gpu, marks_of, on_gpu, plainly


class _Stream(contextlib.nullcontext):
    """Also an event. All work is done at once, so only the host's waiting means anything."""

    def __init__(self, *_, **__):
        super().__init__()
        self.device = gpu.device
        self.stream_id, self.device_index, self.device_type = 0, gpu.index, int(torch.autograd.DeviceType.CUDA)

    def synchronize(self):
        gpu.wait("synchronize")

    def record_event(self, *_):
        return _Stream()

    def is_capturing(self):
        return False

    def query(self, *_, **__):
        return True

    wait_stream = wait_event = wait = query

    def record(self, *_):
        self.time = gpu.milliseconds

    def elapsed_time(self, end):
        gpu.is_timed = False
        return end.time - self.time


def _nothing(*_, **__):
    pass


def _properties(*_, **__):
    major, minor = gpu.capability
    bus = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    bus["multi_processor_count"] = 132
    return SimpleNamespace(name=gpu.name, total_memory=gpu.memory, major=major, minor=minor, **bus)


def _set_device(device):
    gpu.index = device if isinstance(device, int) else torch.device(device).index or 0


def _count():
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else int(os.environ.get("SIMULATED_GPUS", 1))


def _cuda_functions():
    stream = _Stream()
    return {
        **dict.fromkeys(("_lazy_init", "init", "empty_cache", "manual_seed", "manual_seed_all"), _nothing),
        **dict.fromkeys(("Stream", "Event", "stream", "device"), _Stream),
        **dict.fromkeys(("current_stream", "default_stream"), lambda *_, **__: stream),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_, **__: gpu.live),
        "_sleep": lambda _: setattr(gpu, "is_timed", True),
        "is_available": lambda: _count() > 0,
        "is_initialized": lambda: True,
        "device_count": _count,
        "current_device": lambda: gpu.index,
        "set_device": _set_device,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda *_, **__: gpu.wait("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(gpu, "waiting_is_error", mode == "error"),
        "get_device_properties": _properties,
        "get_device_name": lambda *_, **__: gpu.name,
        "get_device_capability": lambda *_, **__: gpu.capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu.capability >= (8, 0),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "mem_get_info": lambda *_, **__: (gpu.memory - gpu.live, gpu.memory),
        "max_memory_allocated": lambda *_, **__: gpu.peak,
        "reset_peak_memory_stats": lambda *_, **__: setattr(gpu, "peak", gpu.live),
    }


def _pin(tensor, *_):
    if on_gpu(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    with plainly():
        pinned = tensor.clone()
    marks_of(pinned)["pinned"] = True
    return pinned


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **options: wrapper(original, *args, **options)))


def _for_the_cpu(original, device_type="cuda", *arguments):
    return original("cpu" if device_type == "cuda" else device_type, *arguments)


def _resized(original, storage, size):
    """FSDP2 frees gathered weights like this."""
    if block := vars(storage).get("block"):
        block.resize(size)
    return original(storage, size)


def replace_cuda():
    for name, value in _cuda_functions().items():
        setattr(torch.cuda, name, value)
    # A build of torch for the CPU alone knows of no accelerator.
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.set_device_index = torch.cuda.set_device
    counters = ("memory_allocated", "memory_reserved", "max_memory_allocated", "reset_peak_memory_stats")
    for name in ("current_stream", "empty_cache", *counters):
        setattr(torch.accelerator, name, getattr(torch.cuda, name))
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.backends.cudnn.version = lambda: 92400
    torch._C._is_cudnn_attention_decode_disabled = lambda: False
    # On the class, since the loader's threads have no modes.
    Tensor.pin_memory, Tensor.record_stream = _pin, _nothing
    Tensor.is_pinned = lambda tensor: "pinned" in (marks_of(tensor) or ())
    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        _wrap(torch, name, _for_the_cpu)
    _wrap(torch.UntypedStorage, "resize_", _resized)
    _wrap(dist, "init_process_group", lambda original, backend=None, **options: original("gloo", **options))
    _wrap(dist.device_mesh, "new_group", lambda original, **options: original(**options | {"backend": "gloo"}))
