"""Linear layers that share an input, computed together with their adapters.

The input is read once for all adapters, and the parts of its gradient are summed inside the matrix products.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as PeftLinear
from torch import Tensor, nn
from torch.nn.functional import linear

from seetune.model.products import product, product_in_any_layout, suits_onednn
from seetune.model.unchanging import once_while_unchanging


class Projection(NamedTuple):
    """A linear layer's tensors. With an adapter, it computes `weight + scale * up @ down`."""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float | None = None


@once_while_unchanging
def projection_of(layer: Any) -> Projection | None:
    """Takes a plain layer, or a LoRA layer on a plain one. Returns None where its tensors do not say all it does."""
    if not isinstance(layer, PeftLinear):
        return Projection(layer.weight, layer.bias)
    base = layer.base_layer
    if layer.disable_adapters or layer.merged:  # with both, PEFT takes the adapter out of the weight again
        return None if layer.disable_adapters and layer.merged else Projection(base.weight, base.bias)
    dropout, up = layer.lora_dropout["default"], layer.lora_B["default"]
    if dropout.training and getattr(dropout, "p", 0):
        return None
    return Projection(base.weight, base.bias, layer.lora_A["default"].weight, up.weight, layer.scaling["default"])


def have_one_scale(projections: Sequence[Projection]) -> bool:
    return len({one.scale for one in projections} - {None}) <= 1


def compute_dtype(rows: Tensor) -> torch.dtype:
    kind = rows.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else rows.dtype


def _sum_of(large: list[tuple[Tensor, Tensor]], thin: tuple[Tensor, Tensor], scale: float, bias: Any = None) -> Tensor:
    """Adds up products, of which the thin one is scaled.

    That one does little but write the result, so on a GPU it comes first. The large ones then add to it while they
    compute, and no pass is spent on reading the result again.
    """
    terms = [(*operands, 1.0) for operands in large]
    total = bias
    for left, right, factor in [*terms, (*thin, scale)] if thin[0].is_cpu else [(*thin, scale), *terms]:
        total = product(left, right, total, factor)
    return total


def _projected(rows: Tensor, down: Tensor | None, scale: float, *tensors: Any) -> list[Any]:
    """What `_Project` computes."""
    narrow: Any = None if down is None else product_in_any_layout(rows, down.T, scale)
    outputs, start = [narrow], 0
    for weight, bias, up in zip(tensors[0::3], tensors[1::3], tensors[2::3], strict=True):
        if up is None:
            outputs.append(product(rows, weight.T, bias))
        else:
            own = narrow[:, start : (start := start + up.shape[1])]
            outputs.append(_sum_of([(rows, weight.T)], (own, up.T), 1.0, bias))
    return outputs


class _Project(torch.autograd.Function):
    """Takes the rows, all adapters' `down` as one matrix, their scale, and each layer's weight, bias and `up`.

    It returns the scaled narrow rows that `down` makes, and each layer's output. Without any `up`, adding the adapters
    is left to the caller.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor | None, scale: float, *tensors: Any) -> tuple[Any, ...]:
        weights, ups = tensors[0::3], tensors[2::3]
        narrow, *outputs = _projected(rows, down, scale, *tensors)
        needs = ctx.needs_input_grad
        ctx.scale = scale
        ctx.set_materialize_grads(False)  # zeros for the narrow rows would cost a launch
        kept_rows, kept_weights = rows if needs[1] or any(needs[3::3]) else None, weights if needs[0] else ()
        ctx.save_for_backward(kept_rows, down, narrow, *ups, *kept_weights)
        return narrow, *outputs

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
        by_narrow, *by_outputs = upstreams
        if all(one is None for one in upstreams):
            return (None,) * len(ctx.needs_input_grad)
        rows, down, narrow, *others = ctx.saved_tensors
        ups, weights, needs = others[: len(by_outputs)], others[len(by_outputs) :], ctx.needs_input_grad
        by_tensors, pieces, start = [], [], 0
        for number, (by_output, up) in enumerate(zip(by_outputs, ups, strict=True), 1):
            weight_trains, bias_trains, up_trains = needs[3 * number : 3 * number + 3]
            by_weight = product_in_any_layout(by_output.T, rows) if weight_trains else None
            by_up = None
            if up is not None:
                own = narrow[:, start : (start := start + up.shape[1])]
                pieces.append(product_in_any_layout(by_output, up))
                by_up = product_in_any_layout(by_output.T, own) if up_trains else None
            by_tensors += [by_weight, by_output.sum(0) if bias_trains else None, by_up]
        if pieces:
            by_narrow = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        by_down = product(by_narrow.T, rows, scale=ctx.scale) if needs[1] else None
        by_rows = None
        if needs[0] and down is not None:
            by_rows = _sum_of(list(zip(by_outputs, weights, strict=True)), (by_narrow, down), ctx.scale)
        elif needs[0]:
            for by_output, weight in zip(by_outputs, weights, strict=True):
                by_rows = product(by_output, weight, by_rows)
        return by_rows, by_down, None, *by_tensors


class _CastAdapters(torch.autograd.Function):
    """Takes some adapters' `down` and then their `up`. Returns the former as one matrix, in one launch for all."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        downs, ups = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        ctx.ranks, ctx.dtypes = list(map(len, downs)), [tensor.dtype for tensor in tensors]
        down = downs[0].new_empty(sum(ctx.ranks), downs[0].shape[1], dtype=dtype)
        copies = [torch.empty_like(up, dtype=dtype) for up in ups]
        torch._foreach_copy_([*down.split(ctx.ranks), *copies], tensors)
        return down, *copies

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        narrow = [*upstreams[0].split(ctx.ranks), *upstreams[1:]]
        wide = [one.new_empty(one.shape, dtype=dtype) for one, dtype in zip(narrow, ctx.dtypes, strict=True)]
        torch._foreach_copy_(wide, narrow)
        return None, *wide


@once_while_unchanging
def _adapters(dtype: torch.dtype, *projections: Projection) -> tuple[Tensor | None, float, list[Any]]:
    """Returns all `down` as one matrix, their scale, and each layer's `up`. One of the layers must have an adapter."""
    adapted: list[Any] = [one for one in projections if one.up is not None]
    downs, ups = [one.down for one in adapted], [one.up for one in adapted]
    if any(tensor.dtype != dtype for tensor in (*downs, *ups)):
        down, *ups = _CastAdapters.apply(dtype, *downs, *ups)
    else:
        down = torch.cat(downs) if len(downs) > 1 else downs[0]
    return down, adapted[0].scale, [None if one.up is None else ups.pop(0) for one in projections]


def project(rows: Tensor, projections: Sequence[Projection], adds_adapters: bool = True) -> Sequence[Tensor]:
    """Returns each layer's output. All adapters must have one scale.

    Without `adds_adapters`, what is needed to add them follows: their scaled narrow rows side by side, and each `up`.
    """
    dtype = compute_dtype(rows)

    def cast(tensor: Any) -> Any:
        return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)

    is_adapted = any(one.up is not None for one in projections)
    down, scale, ups = _adapters(dtype, *projections) if is_adapted else (None, 1.0, [None] * len(projections))
    tensors = []
    for one, up in zip(projections, ups, strict=True):
        tensors += [cast(one.weight), cast(one.bias), up if adds_adapters else None]
    narrow, *outputs = (_Project.apply if torch.is_grad_enabled() else _projected)(cast(rows), down, scale, *tensors)
    return outputs if adds_adapters else [*outputs, narrow, *ups]


def plain_linear(layer: nn.Linear, hidden: Tensor) -> Tensor:
    """Computes a layer without an adapter. Only for oneDNN is it worth leaving torch's own operation."""
    if not suits_onednn(hidden, layer.out_features) or torch.is_autocast_enabled("cpu"):
        return linear(hidden, layer.weight, layer.bias)
    (output,) = project(hidden.reshape(-1, layer.in_features), [Projection(layer.weight, layer.bias)])
    return output.reshape(*hidden.shape[:-1], -1)
