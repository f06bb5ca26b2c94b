"""The `doctor` command: versions, devices, attention kernels and the communication between ranks."""

import os
import platform
import sys
from collections.abc import Iterator

import torch

from seetune.config.schema import HardwareSettings
from seetune.core import VERSION
from seetune.core.device import CPU, gpu_count, gpu_names, open_device, spec_of
from seetune.core.errors import ConfigError, RankError
from seetune.core.findings import Finding, counted
from seetune.core.processes import FAILURE_FOLDER, is_rank, usable_cores
from seetune.core.results import DoctorResult
from seetune.distributed.launcher import run_ranks
from seetune.distributed.layout import NodeLayout, node_layout
from seetune.distributed.process_group import join
from seetune.model.attention import fast_kernels
from seetune.model.kernel_check import kernel_fault
from seetune.training.machine import installed, known_faults

PACKAGES = ("torch", "transformers", "peft", "deepspeed", "bitsandbytes", "datasets")
HEAD_WIDTHS = (64, 80, 128)


def examine(timeout: float) -> DoctorResult:
    communication = _communication(HardwareSettings(stall_timeout=timeout, use_cpu=not gpu_count()))
    if FAILURE_FOLDER in os.environ:  # a rank that was started for that test alone
        return DoctorResult({}, [], [communication])
    versions = {"seetune": VERSION, "python": platform.python_version(), "cuda": torch.version.cuda}
    cpu = f"CPU, {counted(usable_cores(), 'core')}, {'with' if spec_of(CPU).has_bf16 else 'without'} fast bfloat16"
    about_gpu = []
    try:
        device = open_device(use_cpu=False)
    except ConfigError as error:
        device = CPU
        about_gpu.append(Finding("GPU", "error", str(error)))
    return DoctorResult(
        versions | {package: installed(package) for package in PACKAGES},
        [*gpu_names(), cpu],
        [*about_gpu, *_kernels(device), communication, *known_faults(device)],
    )


def _kernels(device: torch.device) -> Iterator[Finding]:
    """Compares each fast attention kernel with the plain one, in each type that the device has."""
    spec = spec_of(device)
    dtypes = [torch.float32]
    if spec.is_gpu:
        dtypes.append(torch.float16)
        if spec.has_bf16:
            dtypes.append(torch.bfloat16)
    for dtype in dtypes:
        for name, kernel in fast_kernels(spec, dtype).items():
            title = f"{name} attention in {str(dtype).removeprefix('torch.')}"
            if fault := kernel_fault(kernel, HEAD_WIDTHS, device, dtype):
                yield Finding(title, "warning", f"it {fault}, so a run would use a slower one")
            else:
                yield Finding(title, "ok", "equals the plain one, gradients too")


def _communication(hardware: HardwareSettings) -> Finding:
    """Starts ranks that run `doctor` again, or, in such a rank, tests the collectives."""
    if sys.platform == "win32":
        return Finding("Communication", "warning", "on Windows seetune runs as one process. WSL runs several")
    try:
        if is_rank():
            with join(hardware) as (ranks, watchdog):
                ranks.test_collectives(watchdog)
            return Finding("Communication", "ok", f"{ranks.count} ranks add up and pass on tensors rightly")
        # One device has nobody to talk to, so two ranks on the CPU show that a launch works at all.
        layout = node_layout(hardware)
        on_cpu = {} if layout else {"CUDA_VISIBLE_DEVICES": ""}
        layout = layout or NodeLayout(nodes=1, node=0, per_node=2, host="127.0.0.1", port=0)
        if failure := run_ranks(["doctor", f"--timeout={hardware.stall_timeout}"], layout, on_cpu):
            raise failure.error()
    except (RankError, ConfigError) as error:
        if FAILURE_FOLDER in os.environ:
            raise
        return Finding("Communication", "error", str(error))
    ranks_on = f"{layout.count} ranks on {counted(layout.nodes, 'node')}"
    return Finding("Communication", "ok", f"{ranks_on} add up and pass on tensors rightly")
