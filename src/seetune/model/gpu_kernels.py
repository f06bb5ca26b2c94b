"""One kernel for each of `elementwise.Operations`, in each direction: Liger's, and one of our own.

Triton and Liger are imported at the first call, which a run on a CPU never makes.
"""

from collections.abc import Collection
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from seetune.model.elementwise import Activation, Operations

_WIDEST_ROW = 4096
"""Liger's gates hold a whole row in registers, which spill over with a wider one."""


@cache
def _liger(module: str, function: str) -> Any:
    return getattr(import_module(f"liger_kernel.ops.{module}"), function).apply


def normalize(hidden: Tensor, weight: Tensor, epsilon: float, offset: float, rounds_last: bool) -> Tensor:
    rounding, overwrites_upstream = "gemma" if rounds_last else "llama", False  # a residual sum may share it
    return _liger("rms_norm", "LigerRMSNormFunction")(hidden, weight, epsilon, offset, rounding, overwrites_upstream)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = _liger("rope", "LigerStridedRopeFunction")(query[:, None], key[:, None], cos, sin, cos.shape[1], 0)
    return query.squeeze(1), key.squeeze(1)


@cache
def _row_piece(width: int) -> int:
    return next(piece for piece in range(min(width, _WIDEST_ROW), 0, -1) if width % piece == 0)


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Its backward pass overwrites both inputs."""
    names = ("swiglu", "LigerSiLUMulFunction") if activation == "silu" else ("geglu", "LigerGELUMulFunction")
    piece = _row_piece(gate.shape[-1])
    return _liger(*names)(gate.reshape(-1, piece), up.reshape(-1, piece)).view(gate.shape)


def gated_with_adapters(*arguments: Any) -> Tensor:
    return import_module("seetune.model.triton_gate").gated_with_adapters(*arguments)


KERNELS = Operations(normalize, rotate, gated, gated_with_adapters)


def operations_with(kernels: Collection[str]) -> Operations:
    """Returns torch's forms, but for the operations of those names."""
    return Operations(**{name: getattr(KERNELS, name) for name in kernels})
