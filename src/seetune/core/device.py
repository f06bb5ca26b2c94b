"""All that differs between a CPU and a CUDA device. No other module asks torch which of them it has."""

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from seetune.core.errors import ConfigError, ResourceError
from seetune.core.hubs import switched_on
from seetune.core.processes import is_rank

T = TypeVar("T")
CPU = torch.device("cpu")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_IN_HEAP, _NEVER = 32 * 2**20, -1
_IDLE_CYCLES = 10_000_000
"""About five milliseconds."""


@dataclass(frozen=True)
class DeviceSpec:
    """What a plan needs to know of a device. It can describe one that is not in this machine."""

    name: str
    is_gpu: bool
    has_bf16: bool
    """Whether the hardware has bfloat16. Emulated, it is slower than float32."""
    has_flash_attention: bool
    usable_share: float
    """The share of its memory for tensors. The rest is for fragmentation, workspaces and other objects."""
    largest_pack: int
    """The number of tokens beyond which a larger pack gains nothing."""
    pass_overhead: int
    """What a pass costs whatever its size, in tokens' worth of time. The GPU's figure is assumed, not measured."""


MODERN_GPU = DeviceSpec("GPU", True, True, True, usable_share=0.85, largest_pack=16_384, pass_overhead=1024)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def spec_of(device: torch.device) -> DeviceSpec:
    if is_gpu(device):
        built_with_flash = torch.backends.cuda.is_flash_attention_available()  # builds for Windows have lacked it
        return replace(
            MODERN_GPU,
            name=torch.cuda.get_device_name(device),
            has_bf16=torch.cuda.is_bf16_supported(including_emulation=False),
            has_flash_attention=built_with_flash and torch.cuda.get_device_capability(device) >= (8, 0),
        )
    # Older releases of torch cannot tell, and float32 is never wrong.
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    has_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return DeviceSpec("CPU", False, has_bf16, False, usable_share=0.6, largest_pack=2048, pass_overhead=32)


def has_amd_avx512() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        return "AuthenticAMD" in description.read(200)
    return "AuthenticAMD" in platform.processor()  # as Windows says it


def gpu_count() -> int:
    """Returns the number of GPUs that torch can use. Its own count includes those whose driver is too old."""
    return torch.accelerator.device_count() if torch.cuda.is_available() else 0


def gpu_names() -> list[str]:
    cards = map(torch.cuda.get_device_properties, range(gpu_count()))
    return [f"{card.name}, {card.total_memory / 2**30:.0f} GB" for card in cards]


def has_apple_gpu() -> bool:
    return torch.backends.mps.is_available()


def open_device(use_cpu: bool, index: int = 0, tf32: bool = False) -> torch.device:
    """Prepares and returns this process's device. It raises `ConfigError` if there is a GPU that torch cannot use."""
    if not use_cpu:
        _refuse_unreachable_gpus()
    if use_cpu or not gpu_count():
        if is_rank() or not gpu_count():  # else a later run from this process may want DeepSpeed on the GPU
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        # torch and oneDNN each keep a kernel for the last 1,024 shapes, which takes up to a gigabyte. A pack has few.
        for cache_size in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
            os.environ.setdefault(cache_size, "128")
        return CPU
    if index >= gpu_count():
        raise ConfigError(f"NPROC_PER_NODE is above this node's {gpu_count()} visible GPUs. Lower it.")
    # Packs differ in size from step to step, which would fragment fixed segments. torch reads this at its first use.
    if switched_on("OPTIM_TORCH", default="1") and sys.platform == "linux" and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    device = torch.device("cuda", index)
    try:
        torch.accelerator.set_device_index(device)
        torch.ones(1, device=device).item()  # a build without kernels for this card fails only now
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise ResourceError(f"GPU {index} is full. End what uses it, or set CUDA_VISIBLE_DEVICES.") from None
        raise _unusable(_listed_gpus(), str(error).splitlines()[0]) from None
    torch.backends.cuda.enable_cudnn_sdp(False)  # its backward pass has returned NaN for finite inputs
    _use_built_kernels_only()
    if tf32:
        torch.set_float32_matmul_precision("high")
    return device


def _use_built_kernels_only() -> None:
    """Keeps torch from compiling operations at their first use, as it does from 2.14 on. That needs a C compiler."""
    if native := getattr(torch.backends, "python_native", None):
        for language in native.available_dsls:
            getattr(native, language).disable()


def _refuse_unreachable_gpus() -> None:
    """Raises `ConfigError` if there is a GPU that torch cannot reach. On the CPU, the run would be far slower."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    cards, counted = _listed_gpus(), torch.cuda.device_count()
    if cards and not counted and torch.version.cuda and (named := os.environ.get("CUDA_VISIBLE_DEVICES")):
        raise ConfigError(f"CUDA_VISIBLE_DEVICES is '{named}', which names no GPU here. Fix it, or set use_cpu: true.")
    if cards or counted:
        raise _unusable(cards, _why_cuda_fails())


def _why_cuda_fails() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition(". ")[0]
    return "CUDA does not start"


def _listed_gpus() -> list[list[str]]:
    """Returns each card's name and driver version, from nvidia-smi. A torch for the CPU alone sees neither."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.rsplit(", ", 1) for line in listing.splitlines() if ", " in line]


def _unusable(cards: list[list[str]], cause: str) -> ConfigError:
    card = "the {} (driver {})".format(*cards[0]) if cards else "this machine's GPU"
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return ConfigError(
        f"torch {torch.__version__}, {build}, cannot use {card}: {cause}. CUDA 13 needs driver 580 or later and a "
        "card from the T4 on. For an older driver or card, install the build for CUDA 12: `pip install "
        "--force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126`. For a newer one, "
        "write cu130 there. To run on the CPU, set use_cpu: true, or the variable CUDA_VISIBLE_DEVICES to -1."
    )


def collective_backend(device: torch.device) -> str:
    return "nccl" if is_gpu(device) else "gloo"


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


def gpu_seconds(work: Callable[[], Any], device: torch.device) -> float:
    """Returns the time that a GPU takes for a few launches. It idles first, so that it need not wait for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_IDLE_CYCLES)
    start.record()
    work()
    end.record()
    synchronize(device)
    return start.elapsed_time(end) / 1000


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(held: T, for_each: Callable[[T, Callable[[Tensor], Any]], T], device: torch.device) -> T:
    """Copies the tensors of `held` to a GPU on a stream of their own, while it still computes with earlier ones."""
    if not is_gpu(device):
        return held
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = for_each(held, lambda tensor: tensor.to(device, non_blocking=True))
    computing.wait_stream(copying)
    for_each(moved, lambda tensor: tensor.record_stream(computing))  # or the next copy could take its memory too early
    return moved


def usable_bytes(device: torch.device) -> float:
    share = spec_of(device).usable_share
    if is_gpu(device):
        return share * (torch.cuda.mem_get_info(device)[0] + torch.accelerator.memory_reserved(device))
    # The total, not what is free, so that a resumed run is planned as before.
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return share * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def allocated_bytes(device: torch.device) -> int | None:
    """Returns the bytes of a GPU's tensors. It returns None for the CPU, which keeps no such count."""
    return torch.accelerator.memory_allocated(device) if is_gpu(device) else None


def peak_during(work: Callable[[], Any], device: torch.device) -> int:
    """Runs the work, and returns the most bytes of tensors at one time beyond those that were there before."""
    before = allocated_bytes(device)
    if before is not None:
        torch.accelerator.reset_peak_memory_stats(device)
        work()
        return torch.accelerator.max_memory_allocated(device) - before
    # The profiler's library would log each start and stop, and an error if it finds no GPU. Its levels end at 5.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch._C._autograd._enable_record_function(False)  # allocations are wanted, and operations only take time
        try:
            work()
        finally:
            torch._C._autograd._enable_record_function(True)
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0))


def release_cached_memory(device: torch.device) -> None:
    if is_gpu(device):
        torch.accelerator.empty_cache()


@contextmanager
def heap_kept(device: torch.device) -> Iterator[None]:
    """Keeps glibc from returning a step's activations to the system, and faulting each page in again next step."""
    if is_gpu(device) or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_IN_HEAP)  # where its own adjustment ends
