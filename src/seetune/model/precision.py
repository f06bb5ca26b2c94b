"""The types that a run computes in and keeps its trained weights in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from seetune.config.schema import HardwareSettings
from seetune.core.device import DeviceSpec
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter


@dataclass(frozen=True)
class Precision:
    """The type that a model computes in, and the type of the weights that train."""

    compute: torch.dtype
    """Also the type of frozen weights."""
    master: torch.dtype = torch.float32

    def __str__(self) -> str:
        name = str(self.compute).removeprefix("torch.")
        return name if self.compute == self.master else f"{name} with float32 master weights"


def precision_keys(
    hardware: HardwareSettings, device: DeviceSpec, resumed: Mapping[str, Any] | None = None
) -> dict[str, bool]:
    """Returns `bf16` and `fp16` with nothing left unset. A resumed run keeps those in `resumed`, on any device."""
    if hardware.names_precision:
        return {"bf16": bool(hardware.bf16), "fp16": bool(hardware.fp16)}
    unnamed = resumed or {"bf16": device.is_gpu and device.has_bf16, "fp16": device.is_gpu and not device.has_bf16}
    return {"bf16": unnamed["bf16"], "fp16": unnamed["fp16"] and hardware.fp16 is None}


def asked_precision(hardware: HardwareSettings) -> Precision:
    master = torch.bfloat16 if hardware.pure_bf16 else torch.float32
    if hardware.fp16:
        return Precision(torch.float16, master)
    return Precision(torch.bfloat16 if hardware.bf16 or hardware.pure_bf16 else torch.float32, master)


def training_precision(hardware: HardwareSettings, device: DeviceSpec, report: Reporter) -> Precision:
    precision = asked_precision(hardware.model_copy(update=precision_keys(hardware, device)))
    if device.is_gpu and precision.compute == torch.float32:
        report(
            Note("Computing in float32, since bf16 or fp16 is false. Half precision is faster and needs less memory.")
        )
    if device.is_gpu and precision.compute == torch.bfloat16 and not device.has_bf16:
        key = "pure_bf16" if hardware.pure_bf16 else "bf16"
        raise ConfigError(f"{key}: the {device.name} has no bfloat16. Replace that key with fp16: true.")
    return nearest_precision(precision, device, report)


def nearest_precision(wanted: Precision, device: DeviceSpec, report: Reporter) -> Precision:
    if wanted.compute != torch.bfloat16 or device.has_bf16:
        return wanted
    if device.is_gpu:
        report(Note(f"The {device.name} has no bfloat16, so the model runs in float16."))
        return Precision(torch.float16)
    report(Note("bf16: this CPU has no fast bfloat16, so the run computes in float32."))
    return Precision(torch.float32)


def half_precision_advice(compute: torch.dtype) -> str:
    """Returns advice on values that are not finite, with a leading space, or nothing if the type is not to blame."""
    if compute != torch.float16:
        return ""
    return " float16 may overflow: use bf16: true if the GPU has it, and else bf16: false, for float32, without fp16."
