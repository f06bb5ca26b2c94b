"""Matrix products, by whichever of torch's two libraries is the faster one on this processor.

torch gives float32 products to Intel's MKL, which leaves AVX-512 unused on a processor of AMD's. oneDNN uses it, and is
about twice as fast there. The choice follows from the processor and not from a timing, so a resumed run makes it alike.
"""

from functools import cache

import torch
from torch import Tensor

from seetune.core.device import has_amd_avx512

THIN = 64
"""The most columns of a thin matrix, as an adapter makes them."""
LEAST_WORK = 2**20
"""In multiply-adds. Below it, preparing oneDNN's kernel costs more than the kernel gains."""


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def onednn_product(left: Tensor, right: Tensor, added: Tensor | None = None) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise
    if added is None or added.ndim == 1:
        return linear(left.contiguous(), _dense(right.T), None if added is None else added.contiguous(), "none", [], "")
    return linear.binary(left.contiguous(), added.contiguous(), _dense(right.T), None, "add")


@cache
def prefers_onednn() -> bool:
    """The operation is not a public one, so it is tried before it is trusted."""
    if not (has_amd_avx512() and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    matrix = torch.arange(9, dtype=torch.float32, device="cpu").view(3, 3)
    cases = (matrix, matrix.T, matrix), (matrix.T, matrix, matrix[1])
    try:
        return all(onednn_product(left, right, added).equal(left @ right + added) for left, right, added in cases)
    except (AttributeError, RuntimeError):
        return False


def suits_onednn(left: Tensor, columns: int) -> bool:
    """Whether a product of `left` with so many columns goes to it. A tensor without data is of another type."""
    is_plain = type(left) is Tensor and left.is_cpu and left.dtype == torch.float32
    return is_plain and left.numel() * columns >= LEAST_WORK and prefers_onednn()


def product(left: Tensor, right: Tensor, added: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """Returns `added + scale * left @ right`, without a gradient. `added` is a bias, or a matrix to overwrite."""
    is_update = added is not None and (scale != 1 or right.shape[0] <= THIN)  # torch makes that in place
    if not is_update and suits_onednn(left, right.shape[1]):
        result = onednn_product(left, right, added)
        return result if scale == 1 else result.mul_(scale)
    if added is not None:
        return added.addmm(left, right, alpha=scale) if added.ndim == 1 else added.addmm_(left, right, alpha=scale)
    if scale == 1:
        return left.mm(right)
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def product_in_any_layout(left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """As `product`, but on a CPU the result may be transposed in memory, which is up to four times as fast."""
    if suits_onednn(left, right.shape[1]):  # it copies a left operand that is transposed
        turns = not left.is_contiguous() and right.numel() < left.numel()
    else:
        turns = left.is_cpu and right.shape[1] <= THIN < left.shape[0]
    return product(right.T, left.T, scale=scale).T if turns else product(left, right, scale=scale)
