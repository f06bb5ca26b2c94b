"""What the checks at the start of a run share: how a fast form is compared with a plain one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from seetune.core.device import is_gpu


def with_gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.device, output.dtype)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]


def worst_error(got: list[Tensor], wanted: list[Tensor]) -> float:
    errors = [
        (one.to(other.device).float() - other.float()).norm() / other.float().norm()
        for one, other in zip(got, wanted, strict=True)
    ]
    return float(torch.stack(errors).max().detach())


def tolerance_of(device: torch.device, dtype: torch.dtype) -> float:
    """Far above rounding, TensorFloat-32 included, and far below any leak across a border."""
    in_float32 = 5e-3 if is_gpu(device) else 1e-4
    return in_float32 if dtype == torch.float32 else 3e-2


def fault_of(error_of: Callable[[], float], tolerance: float, other: str = "plain") -> str:
    """Says what is wrong, in words that follow the kernel's name. It is empty if nothing is."""
    try:
        error = error_of()
    except Exception as failure:  # a kernel's compiler, for one, raises errors of its own
        first_line = str(failure).strip().partition("\n")[0]
        return f"does not run here ({type(failure).__name__}: {first_line})"
    return "" if error <= tolerance else f"differs from the {other} one (relative error {error:.1e})"


def slowness_of(own: float, plain: float) -> str:
    """Says that a kernel takes more seconds than the plain form, in words that follow its name, or nothing.

    It must lose clearly, so that noise does not give two starts of one run other kernels.
    """
    return f"takes {own * 1e3:.2f} ms here against {plain * 1e3:.2f}" if own > 1.1 * plain else ""
