"""Combinations of software and hardware that are known to ruin runs, each with where that is known from."""

import platform
import re
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from seetune.core.device import has_apple_gpu, is_gpu, spec_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.findings import Finding

SOUND_DEEPSPEED = (0, 19, 8)
SOUND_LINUX = (5, 5)
SMALLEST_SHARED_MEMORY = 2**30


def installed(package: str) -> str | None:
    """Returns the package's version, or None if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _numbers(release: str) -> tuple[int, ...]:
    """Returns a release's first numbers. `packaging` refuses those of Linux, such as 4.18.0-553.el8."""
    return tuple(map(int, re.findall(r"\d+", release)[:3]))


def _finding(name: str, found: str, faulty: bool, fault: str, source: str) -> Finding:
    return Finding(name, "warning", found + fault, source) if faulty else Finding(name, "ok", found, source)


def known_faults(device: torch.device) -> Iterator[Finding]:
    yield Finding(
        "cuDNN attention",
        "ok",
        "never used; on H100 and H200 it has returned NaN gradients, and is PyTorch's default since 2.11",
        "https://github.com/pytorch/pytorch/issues/196678",
    )
    if deepspeed := installed("deepspeed"):
        old = _numbers(deepspeed) < SOUND_DEEPSPEED
        fix = " may report a NaN gradient's norm as 1.0 and apply it. Run `pip install 'deepspeed>=0.19.8'`"
        source = "https://github.com/hiyouga/LlamaFactory/issues/7388, reproduced on DeepSpeed 0.16.7"
        yield _finding("DeepSpeed", deepspeed, old, fix, source)
    if sys.platform == "linux":
        old = _numbers(platform.release()) < SOUND_LINUX
        fix = " is before 5.5, on which runs with several processes have hung. Upgrade it if this one stalls"
        yield _finding("Linux", platform.release(), old, fix, "accelerate's check_os_kernel")
    if Path("/dev/shm").is_dir():
        size = shutil.disk_usage("/dev/shm").total
        fix = ", which is little for NCCL. Start Docker with --shm-size=8g"
        source = "https://github.com/pytorch/tutorials/pull/2475"
        yield _finding("/dev/shm", f"{size >> 20:,} MB", size < SMALLEST_SHARED_MEMORY, fix, source)
    if is_gpu(device):
        detail = "supported" if spec_of(device).has_bf16 else "this GPU has none, so runs compute in float16"
        yield Finding("bfloat16", "ok", detail)
    if has_apple_gpu():
        yield Finding("Apple GPU", "warning", "seetune does not use it, and runs on the CPU")


def check_machine(engine: str, ranks: int, device: torch.device, report: Reporter) -> None:
    """Reports the known faults that concern this run, and refuses a faulty DeepSpeed."""
    concerns = {"DeepSpeed": engine == "deepspeed", "Linux": ranks > 1, "/dev/shm": ranks > 1 and is_gpu(device)}
    concerns["Apple GPU"] = True
    for finding in known_faults(device):
        if finding.status != "ok" and concerns.get(finding.name):
            if finding.name == "DeepSpeed":
                raise ConfigError(f"DeepSpeed {finding.detail}, or set engine: torch.")
            report(Note(f"{finding.name}: {finding.detail}.", warning=True))
