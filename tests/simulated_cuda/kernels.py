"""The operations that only CUDA has, or that it computes in its own way, by their names in torch."""

from itertools import pairwise, starmap

import torch
from torch import Tensor

from simulated_cuda.card import gpu, plainly

HALF = torch.bfloat16, torch.float16


def _segments(query, key, value, offsets, key_offsets, causal, scale, window):
    """Flash attention's rules: masks and windows end at the last key, and heads may share keys."""
    groups = query.shape[1] // key.shape[1]
    spans = (starmap(slice, pairwise(borders.tolist())) for borders in (offsets, key_offsets))
    for own, shared in zip(*spans, strict=True):
        q = query[own].float().transpose(0, 1)
        k, v = (x[shared].float().repeat_interleave(groups, 1).transpose(0, 1) for x in (key, value))
        queries, keys = q.shape[1], k.shape[1]
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        left, right = (keys if side < 0 else side for side in window)
        hidden = (ahead < -left) | (ahead > (0 if causal else right))
        yield own, shared, q, k, v, (q @ k.mT * scale).masked_fill_(hidden, -torch.inf).softmax(-1)


def _flash_forward(_, query, key, value, offsets, key_offsets, max_q, max_k, dropout, causal, debug=False, **options):
    if gpu.capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if not (query.dtype == key.dtype == value.dtype in HALF and offsets.dtype == torch.int32):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type, and int32 offsets")
    if query.shape[2] % 8 or query.shape[2] > 256 or max_q < offsets.diff().max() or max_k < key_offsets.diff().max():
        raise RuntimeError("FlashAttention takes a head width that is a multiple of 8 up to 256, and true maxima")
    gpu.kernels[f"flash attention, {query.shape[1]} heads on {key.shape[1]}"] += 1
    output, unused = torch.empty_like(query), torch.empty(0)
    for own, _, _, _, v, weights in _segments(query, key, value, offsets, key_offsets, causal, *_shape(options)):
        output[own] = (weights @ v).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64), unused, unused


def _flash_backward(_, upstream, query, key, value, output, sums, offsets, key_offsets, *rest, **options):
    causal, (scale, window) = rest[3], _shape(options)
    by_query, by_key, by_value = map(torch.empty_like, (query, key, value))
    for own, shared, q, k, v, weights in _segments(query, key, value, offsets, key_offsets, causal, scale, window):
        slope = upstream[own].float().transpose(0, 1)
        by_scores = slope @ v.mT
        by_scores = weights * (by_scores - (by_scores * weights).sum(-1, keepdim=True)) * scale
        by_query[own] = (by_scores @ k).transpose(0, 1)
        for total, part in ((by_key, by_scores.mT @ q), (by_value, weights.mT @ slope)):
            total[shared] = part.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return by_query, by_key, by_value


def _shape(options):
    return options["scale"], (options.get("window_size_left", -1), options.get("window_size_right", -1))


def _cudnn_attention(*_, **__):
    gpu.kernels["cuDNN attention"] += 1
    raise RuntimeError("cuDNN attention is not simulated")


def _product(operation, *arguments, **options):
    """Half-precision products add up in float32 and round once, as tensor cores do. A CPU may also be slow at them."""
    first = arguments[0]
    if operation._opname == "bmm" and first.shape[2] == 1 and _compiles_with_triton():
        gpu.kernels["compiled by Triton"] += 1
        if not gpu.has_compiler:
            raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    floats = [one for one in arguments if isinstance(one, Tensor) and one.is_floating_point()]
    if first.dtype not in HALF or any(one.dtype != first.dtype for one in floats):
        return operation(*arguments, **options)
    wide = [one.float() if isinstance(one, Tensor) and one.is_floating_point() else one for one in arguments]
    if "out" in options:
        return options.pop("out").copy_(operation.overloadpacket(*wide, **options))
    result = operation(*wide, **options)
    if operation._opname.endswith("_"):
        return first.copy_(result)
    if isinstance(result, tuple):
        return tuple(one if one is None else one.to(first.dtype) for one in result)
    return result.to(first.dtype)


def _compiles_with_triton():
    """As torch/_native/ops/bmm_outer_product does."""
    native = getattr(torch.backends, "python_native", None)
    return native is not None and native.triton.enabled and "bmm" in native.get_dsl_operations("triton")


def _histc(_, values, *arguments, **options):
    return torch.histc(values.float(), *arguments, **options).to(values.dtype)  # only CUDA's takes integers


KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    **dict.fromkeys(("_cudnn_attention_forward", "_cudnn_attention_backward"), _cudnn_attention),
    **dict.fromkeys(("mm", "addmm", "addmm_", "bmm", "baddbmm", "convolution", "convolution_backward"), _product),
    "histc": _histc,
}


def run(operation, arguments, options):
    if operation.namespace != "aten" or operation._opname not in KERNELS:
        return operation(*arguments, **options)
    with plainly():
        return KERNELS[operation._opname](operation, *arguments, **options)
