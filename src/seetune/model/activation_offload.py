"""Ways to save more memory when recomputing every layer is not enough."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from seetune.core.device import is_gpu
from seetune.core.files import writing

MLP_PIECES = 8
"""A piece then takes less than the layer's attention does."""


def split_mlps(blocks: Iterable[Any], wanted: bool) -> None:
    """Makes each dense MLP take its tokens in pieces, and recompute one at a time. Experts' are small already."""
    for mlp in (block.mlp for block in blocks if not hasattr(block.mlp, "experts")):
        vars(mlp).pop("forward", None)
        if wanted:
            draws = any(isinstance(module, nn.Dropout) and module.p for module in mlp.modules())
            mlp.forward = partial(_in_pieces, mlp.forward, draws)


def _in_pieces(mlp: Callable[[Tensor], Tensor], draws: bool, hidden: Tensor) -> Tensor:
    run = partial(checkpoint, mlp, use_reentrant=False, preserve_rng_state=draws) if torch.is_grad_enabled() else mlp
    return torch.cat([run(piece) for piece in hidden.flatten(0, -2).chunk(MLP_PIECES)]).view_as(hidden)


def offload_inputs(blocks: Iterable[nn.Module], device: torch.device, folder: Path) -> None:
    """Keeps each recomputed layer's input off the device: a GPU's in host memory, and a CPU's in a temporary file."""

    def to_file(tensor: Tensor) -> IO[bytes]:
        with writing(folder):
            file = TemporaryFile(dir=folder)  # noqa: SIM115 (it is closed when it is read)
            torch.save(tensor.detach(), file)
        return file

    def from_file(file: IO[bytes]) -> Tensor:
        with file:
            file.seek(0)
            return torch.load(file)

    def recomputed(layer: Callable[..., Tensor], *inputs: Any) -> Tensor:
        with save_on_cpu(pin_memory=True) if is_gpu(device) else saved_tensors_hooks(to_file, from_file):
            return checkpoint(layer, *inputs, use_reentrant=False)

    for block in blocks:
        block._gradient_checkpointing_func = recomputed  # type: ignore[assignment]
