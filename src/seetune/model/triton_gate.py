"""An MLP's gate that adds the adapters of its two inputs itself, so that they cost no pass over those. Liger lacks it.

Importing this file needs Triton.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seetune.model.elementwise import Activation
from seetune.model.products import product

TILE = {"ROWS": 32, "COLUMNS": 128, "num_warps": 8}
_LANES = tl.constexpr(16)
"""The fewest that a product on tensor cores takes."""


@triton.jit
def _adapter(
    narrow: tl.tensor,
    up: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    in_rows: tl.tensor,
    in_columns: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, RANK, _LANES):
        lanes = start + tl.arange(0, _LANES)
        left = tl.load(narrow + rows[:, None] * (2 * RANK) + lanes[None, :], in_rows & (lanes < RANK)[None, :], 0.0)
        right = tl.load(up + columns[None, :] * RANK + lanes[:, None], in_columns & (lanes < RANK)[:, None], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["height"])
def gate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    narrow: tl.tensor,
    to_gate: tl.tensor,
    to_up: tl.tensor,
    output: tl.tensor,
    by_gate: tl.tensor,
    by_up: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `output`. If it is given `by_gate` and `by_up`, it writes those, and `output` holds the upstream."""
    tiles_across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = (rows < height)[:, None], (columns < WIDTH)[None, :]
    places, inside = rows[:, None] * WIDTH + columns[None, :], in_rows & in_columns
    x = tl.load(gate + places, inside, 0.0).to(tl.float32)
    y = tl.load(up + places, inside, 0.0).to(tl.float32)
    x += _adapter(narrow, to_gate, rows, columns, in_rows, in_columns, RANK)
    y += _adapter(narrow + RANK, to_up, rows, columns, in_rows, in_columns, RANK)
    # Both activations are x * sigmoid(z), since (1 + tanh(z / 2)) / 2 is that sigmoid.
    if GELU:
        z, z_by_x = 1.5957691216057308 * x * (1 + 0.044715 * x * x), 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        z, z_by_x = x, 1.0
    share = tl.sigmoid(z)
    if by_gate is None:
        tl.store(output + places, x * share * y, inside)
    else:
        upstream = tl.load(output + places, inside, 0.0).to(tl.float32)
        tl.store(by_gate + places, upstream * y * share * (1 + x * (1 - share) * z_by_x), inside)
        tl.store(by_up + places, upstream * x * share, inside)


def _launch(inputs: tuple[Tensor, ...], activation: Activation, *others: Tensor | None) -> None:
    (height, width), rank = inputs[0].shape, inputs[-1].shape[1]
    tiles = -(-height // TILE["ROWS"]) * -(-width // TILE["COLUMNS"])
    gate_kernel[(tiles,)](*inputs, *others, height, WIDTH=width, RANK=rank, GELU=activation == "gelu", **TILE)


class _Gate(torch.autograd.Function):
    """The backward pass adds the adapters again, which is cheaper than writing the sums."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, *inputs: Tensor) -> Tensor:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        output = torch.empty_like(inputs[0])
        _launch(inputs, activation, output, None, None)
        ctx.save_for_backward(*inputs)
        ctx.activation = activation
        return output

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, narrow, to_gate, to_up = inputs = ctx.saved_tensors
        by_gate, by_up = torch.empty_like(gate), torch.empty_like(up)
        _launch(inputs, ctx.activation, upstreams[0].contiguous(), by_gate, by_up)
        by_narrow = torch.cat([product(by_gate, to_gate), product(by_up, to_up)], dim=1)
        of_gate, of_up = narrow.chunk(2, dim=1)
        return None, by_gate, by_up, by_narrow, product(by_gate.T, of_gate), product(by_up.T, of_up)


def gated_with_adapters(
    gate: Tensor, up: Tensor, narrow: Tensor, to_gate: Tensor, to_up: Tensor, activation: Activation
) -> Tensor:
    return _Gate.apply(activation, gate, up, narrow, to_gate, to_up)
