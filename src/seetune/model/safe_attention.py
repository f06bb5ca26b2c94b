"""The textbook formula of attention in float32, computed in blocks so that it needs no more memory than a fast kernel.

A step that was not finite is tried again on it, under the memory plan that was made for the fast one.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import create_position_bias_mask

from seetune.core.errors import model_error

QUERIES_PER_SCORE = 4
"""A block has one score for this many values of the layer's queries, so it is small beside the layer's own tensors."""
FEWEST_SCORES = 2**14


def refuse_unless_unset(module: nn.Module, arguments: dict[str, Any]) -> None:
    """Raises `ConfigError` if one of these arguments, which our attention does not compute, asks for anything."""
    if given := [name for name, value in arguments.items() if value is not None and value is not False]:
        raise model_error(
            f"{type(module).__name__} calls attention with {', '.join(given)}, which seetune's "
            "attention does not compute. The model would train on wrong results."
        )


def scores_at_once(query: Tensor) -> int:
    return max(query.numel() // QUERIES_PER_SCORE, FEWEST_SCORES)


def visible_keys(queries: int, keys: int, device: torch.device, later: int = 0) -> Tensor:
    """Returns a causal mask. The queries are the last of the keys, but for the `later` ones."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - later - queries)


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, p: float, room: int
) -> Tensor:
    """Attends over tensors of [batch, heads, length, width]. `room` is the most scores of a block."""
    key_heads, keys = key.shape[1:3]
    length, width = query.shape[2:]
    groups = query.shape[1] // key_heads
    rows = max(room // (groups * keys), 1)
    heads = max(rows // max(length, width), 1)
    entries = max(heads // key_heads, 1)

    def pieces(tensor: Tensor, per_key_head: int = 1) -> list[Tensor]:
        return [piece for some in tensor.split(entries) for piece in some.split(heads * per_key_head, dim=1)]

    queries = pieces(query, groups)
    masks = [None] * len(queries) if mask is None else pieces(mask.expand(*query.shape[:3], keys), groups)
    attend = partial(_recomputed, _some_heads, p, causal=causal, scale=scale, rows=rows)
    outputs = [attend(*piece) for piece in zip(queries, pieces(key), pieces(value), masks, strict=True)]
    # A piece is whole entries or some heads of one, so they follow each other in the order of both.
    return torch.cat([output.flatten(0, 1) for output in outputs]).unflatten(0, query.shape[:2])


def _recomputed(work: Any, p: float, *tensors: Tensor | None, **options: Any) -> Tensor:
    """Runs `work`, and keeps only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return work(*tensors, p=p, **options)
    return checkpoint(work, *tensors, use_reentrant=False, preserve_rng_state=p > 0, p=p, **options)


def _some_heads(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, p: float, rows: int
) -> Tensor:
    length = query.shape[2]
    # Cast once for all blocks, so that their gradients add up in float32.
    wide = key.float(), value.float()
    if length <= rows:
        return textbook(query, *wide, mask, causal, scale, p)
    outputs = []
    for first, block in zip(range(0, length, rows), query.split(rows, dim=2), strict=True):
        own_mask = None if mask is None else mask[:, :, first : first + rows]
        later = max(length - first - rows, 0)
        outputs.append(_recomputed(textbook, p, block, *wide, own_mask, causal=causal, scale=scale, later=later))
    return torch.cat(outputs, dim=2)


def textbook(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, p: float, later: int = 0
) -> Tensor:
    """Attends with all scores at once. A mask is true where a key is visible, or else is added to the scores."""
    batch, heads, length, width = query.shape
    with torch.autocast(query.device.type, enabled=False):
        # The heads that share keys count as more queries of one head.
        scores = query.reshape(batch, key.shape[1], -1, width).float() @ key.float().mT
        scores = scores.view(batch, heads, length, -1).mul_(scale)
        if causal:
            mask = visible_keys(length, key.shape[2], query.device, later)
        if mask is not None:
            scores = scores.add_(mask) if mask.is_floating_point() else scores.masked_fill_(~mask, -math.inf)
        weights = dropout(scores.softmax(-1), p).view(batch, key.shape[1], -1, key.shape[2])
        return (weights @ value.float()).view(batch, heads, length, -1).to(query.dtype)


def masked_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Replaces transformers' `sdpa`, with its masks, for a model that keeps its own attention."""
    refuse_unless_unset(module, {name: others.get(name) for name in ("softcap", "s_aux")})  # a cap and sinks
    causal = attention_mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)
    if position_bias is not None:
        attention_mask = create_position_bias_mask(position_bias, attention_mask, causal, query, key)
        causal = False
    output = attend_in_blocks(query, key, value, attention_mask, causal, scale, dropout, scores_at_once(query))
    return output.transpose(1, 2).contiguous(), None
