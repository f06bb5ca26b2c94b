"""What a piece of work takes in FLOPs and tensor bytes. Neither has noise. It needs only torch, so it runs in peers."""

from contextlib import contextmanager
from itertools import accumulate

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


def _scores(query, key, offsets=None, key_offsets=None):
    if offsets is None:
        return query.shape[:3].numel() * key.shape[2]
    lengths = zip(offsets.diff().tolist(), key_offsets.diff().tolist(), strict=True)
    return query.shape[1] * sum(own * keys for own, keys in lengths)


def _forward(query, key, value, *offsets):
    return 2 * _scores(query, key, *offsets) * (query.shape[-1] + value.shape[-1])


def _backward(query, key, value, *offsets):
    """It computes the scores again."""
    return 2 * _scores(query, key, *offsets) * (3 * query.shape[-1] + 2 * value.shape[-1])


_SDPA = [f"_scaled_dot_product_{name}" for name in ("flash_attention", "flash_attention_for_cpu", "cudnn_attention")]
FORMULAS = {
    "addmm_": lambda _, left, right, **__: 2 * left.numel() * right.shape[1],
    "_linear_pointwise": lambda left, *_, out_val: 2 * left.numel() * out_val.shape[1],
    **dict.fromkeys(_SDPA, lambda *a, **_: _forward(*a[:3])),
    **dict.fromkeys((f"{name}_backward" for name in _SDPA), lambda *a, **_: _backward(*a[1:4])),
    "_varlen_attn": lambda *a, **_: _forward(*a[:5]),
    "_varlen_attn_backward": lambda *a, **_: _backward(*a[1:4], *a[6:8]),
}
"""Those that torch 2.11 lacks, or has only for as many key heads as query heads."""


class _FlopCounter(TorchDispatchMode):
    """torch's own also tracks modules, with hooks that keep tensors alive."""

    flops = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # that guard takes longer than most operations

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if formula := FORMULAS.get(func.overloadpacket.__name__) or flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


@contextmanager
def counting(cuda=False):
    """Fills in `flops`, and `peak`: the most bytes of tensors at one time, beyond those that were there before."""
    found = {}
    if cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with torch.autograd.profiler.profile(enabled=not cuda, profile_memory=True) as profile, _FlopCounter() as counter:
        torch._C._autograd._enable_record_function(False)  # allocations are wanted, and operations only take time
        try:
            yield found
        finally:
            torch._C._autograd._enable_record_function(True)
    found["flops"] = counter.flops
    if cuda:
        found["peak"] = torch.cuda.max_memory_allocated() - before
    else:
        changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        found["peak"] = max(accumulate(size for _, size in changes))
