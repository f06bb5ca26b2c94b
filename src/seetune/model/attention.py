"""Attention within the segments of a packed row, in three kernels that plug into transformers' registry."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from seetune.core.batch import Segments
from seetune.core.device import DeviceSpec
from seetune.families.decoder import Reach
from seetune.model import safe_attention
from seetune.model.reach import attend_within, in_window
from seetune.model.safe_attention import attend_in_blocks, refuse_unless_unset, scores_at_once, textbook, visible_keys

SAFE = "plain"

# cuDNN is left out: its backward pass has returned NaN for finite inputs.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# torch 2.11 takes fewer key heads without being asked.
_SHARED_KEYS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
WIDEST_FLASH_HEAD = 256
CPU_KEY_BLOCK = 512
"""torch's kernel for a CPU takes so many keys at a time. With fewer, it skips no score of a causal segment."""
_NOT_FOR_ATTENTION = ("position_ids", "use_cache", "logits_to_keep", "return_dict")
"""What models hand down to attention, although it has done its work by then."""

Kernel = Callable[[Tensor, Tensor, Tensor, Segments, bool, float, float], Tensor]
"""Query, key and value as [tokens, heads, width], the segments, causal, scale and dropout."""


def by_length(segments: Segments, query: Tensor, *shared: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields each run of equally long segments as one batch of [segments, heads, length, width]."""
    runs = [(len(list(run)), *both) for both, run in groupby(zip(segments.lengths, segments.key_lengths, strict=True))]
    pieces = [query.split([count * length for count, length, _ in runs])]
    pieces += [tensor.split([count * keys for count, _, keys in runs]) for tensor in shared]
    for (count, _, _), *run in zip(runs, *pieces, strict=True):
        yield tuple(tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in run)


def _by_key_head(segments: Segments, query: Tensor, *shared: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields each segment as a batch of [key heads, their query heads, length, width], without a copy of the keys.

    `enable_gqa` is no substitute. On a CPU its backward pass gives each key head one thread, and on CUDA only flash
    attention takes it.
    """
    key_heads = shared[0].shape[1]
    pieces = [query.split(list(segments.lengths)), *(tensor.split(list(segments.key_lengths)) for tensor in shared)]
    for own, *theirs in zip(*pieces, strict=True):
        own = own.transpose(0, 1).unflatten(0, (key_heads, -1))
        yield own, *(tensor.transpose(0, 1)[:, None].expand(-1, own.shape[1], -1, -1) for tensor in theirs)


def _concatenated(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def joined(batches: list[Tensor]) -> Tensor:
    """Undoes `by_length`."""
    return _concatenated([batch.transpose(1, 2).flatten(0, 1) for batch in batches])


def plain(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool, scale: float, p: float
) -> Tensor:
    room = scores_at_once(query)
    runs = by_length(segments, query, key, value)
    if segments.window:
        masked = partial(attend_in_blocks, causal=False, scale=scale, p=p, room=room)
        return joined([in_window(masked, q, k, v, causal, segments.window) for q, k, v in runs])
    return joined([attend_in_blocks(q, k, v, None, causal, scale, p, room) for q, k, v in runs])


def sdpa(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool, scale: float, p: float) -> Tensor:
    attend = partial(scaled_dot_product_attention, dropout_p=p, scale=scale)
    grouped = key.shape[1] < query.shape[1]
    outputs = []
    with sdpa_kernel(_SDPA_BACKENDS):
        for q, k, v in (_by_key_head if grouped else by_length)(segments, query, key, value):
            shared = k.shape[2] - q.shape[2] if causal else 0
            if segments.window and segments.window < k.shape[2]:
                outputs.append(in_window(attend, q, k, v, causal, segments.window))
            elif shared > q.shape[2] or (shared and q.is_cpu and k.shape[2] <= CPU_KEY_BLOCK):
                outputs.append(attend(q, k, v, attn_mask=visible_keys(q.shape[2], k.shape[2], q.device)))
            elif shared:  # a mask would cost more than a few empty queries do
                outputs.append(attend(pad(q, (0, 0, shared, 0)), k, v, is_causal=True)[:, :, shared:])
            else:
                outputs.append(attend(q, k, v, is_causal=causal))
    if grouped:
        return _concatenated([output.permute(2, 0, 1, 3) for output in outputs]).flatten(1, 2)
    return joined(outputs)


def varlen(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool, scale: float, p: float
) -> Tensor:
    """Attends within all segments in one call of flash attention."""
    if p or query.dtype == torch.float32 or query.shape[2] > WIDEST_FLASH_HEAD:
        return sdpa(query, key, value, segments, causal, scale, p)
    queries, keys = max(segments.lengths), max(segments.key_lengths)
    # Without a window, torch 2.14 picks cuDNN on an H100 whatever it is told. One as wide as a segment hides nothing.
    window = (-1, 0) if causal else (keys, keys)
    if segments.window:
        window = segments.window - 1, window[1]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = varlen_attn(
            query.contiguous(), key.contiguous(), value.contiguous(), segments.offsets, segments.key_offsets,
            queries, keys, scale=scale, window_size=window, **_SHARED_KEYS,
        )  # fmt: skip
    assert isinstance(output, Tensor)
    return output


KERNELS: dict[str, Kernel] = {"varlen": varlen, "sdpa": sdpa, SAFE: plain}


def _attend(
    kernel: Kernel,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    segments: Segments | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Runs a kernel by transformers' calling convention. Without `segments`, each entry of the batch is one segment.

    Raises `ConfigError` for any argument that it does not compute, such as a mask, a cap or sinks.
    """
    unread = {name: argument for name, argument in others.items() if name not in _NOT_FOR_ATTENTION}
    refuse_unless_unset(module, unread | {"attention_mask": attention_mask})
    causal = bool(module.is_causal if is_causal is None else is_causal)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    entries, _, length, _ = query.shape
    _, _, keys, width = value.shape
    if segments is None:
        steps = torch.arange(entries + 1, dtype=torch.int32, device=query.device)
        segments = Segments((length,) * entries, steps * length, (keys,) * entries, steps * keys)
    if width < query.shape[3]:  # no fast kernel takes values that are narrower than the keys
        value = pad(value, (0, query.shape[3] - width))
    # Rotary embedding may have promoted query and key to float32.
    query, key, value = (tensor.to(value.dtype).transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))

    def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
        return kernel(query, key, value, segments, causal, scale, dropout)

    reach = getattr(module, "reach", Reach())
    if causal and segments.cache:
        masked = partial(scaled_dot_product_attention, scale=scale)
        if kernel is plain:
            masked = partial(textbook, causal=False, scale=scale, p=0.0)
        output = segments.cache.attend(reach, sliding_window, attend, masked, query, key, value)
    elif causal:
        output = attend_within(reach, sliding_window, attend, query, key, value, segments)
    else:
        refuse_unless_unset(module, {"sliding_window": sliding_window, "a shared prefix": segments.key_places})
        output = attend(query, key, value, segments, False)
    return output[..., :width].unflatten(0, (entries, length)), None


def implementation(kernel: str, compiled: bool) -> str:
    """Registers the kernel with transformers, and returns its name there. It has no mask function, so none is built."""
    name = f"seetune_kernel_{list(KERNELS).index(kernel)}"  # names with "sdpa" or "flash" get special treatment
    attend = partial(_attend, KERNELS[kernel])
    if compiled:  # traced, it would be compiled again for each set of lengths
        name = f"{name}_apart"
        attend = torch.compiler.disable(attend)
    AttentionInterface.register(name, attend)
    return name


def like_safe_in_memory() -> str:
    """Registers a kernel that keeps only its inputs, as the safe one does, whose blocks can take a minute to trace."""
    recomputed = partial(checkpoint, sdpa, use_reentrant=False, preserve_rng_state=False)
    AttentionInterface.register("seetune_recomputed", partial(_attend, recomputed))
    return "seetune_recomputed"


def stock_implementation(model: Any, kernel: str, for_training: bool) -> dict[str, str]:
    """Returns the attention of each part of a model whose masks only transformers knows.

    Training avoids eager attention, which keeps all scores, except in a part that has no other, as with a cap or sinks.
    """
    AttentionInterface.register("seetune_masked", safe_attention.masked_attention)
    AttentionMaskInterface.register("seetune_masked", sdpa_mask)
    name = "sdpa" if kernel != SAFE else "seetune_masked" if for_training else "eager"
    only_eager = {id(part.config) for part in model.modules() if not getattr(part, "_supports_sdpa", True)}

    def of(config: Any) -> str:
        return "eager" if id(config) in only_eager or getattr(config, "attn_logit_softcapping", None) else name

    return {"": of(model.config)} | {key: of(getattr(model.config, key)) for key in model.config.sub_configs}


def for_language_model(model: Any, name: str, kernel: str) -> dict[str, str]:
    """Returns the attention of each part of a model: the one of that name for text, and a stock one for the others."""
    stock, text = stock_implementation(model, kernel, for_training=True), model.config.get_text_config()
    return {key: name if getattr(model.config, key, model.config) is text else stock[key] for key in stock}


def fast_kernels(device: DeviceSpec, dtype: torch.dtype) -> dict[str, Kernel]:
    names = ("varlen", "sdpa") if device.has_flash_attention and dtype != torch.float32 else ("sdpa",)
    return {name: KERNELS[name] for name in names}
