"""The checks at the start of a run: each fast kernel and each replaced module against its plain form, on the device.

A new release of torch, transformers or PEFT can change what one of them computes without changing a name.
"""

import copy
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from seetune.core.batch import Segments
from seetune.core.device import CPU
from seetune.core.events import Note, Reporter
from seetune.model import attention, fused
from seetune.model.attention import SAFE, Kernel
from seetune.model.comparing import fault_of, tolerance_of, with_gradients, worst_error
from seetune.model.elementwise import Operations
from seetune.model.safe_attention import textbook


def _visible(query: Tensor, key: Tensor, causal: bool, window: int | None) -> Tensor:
    places = torch.arange(key.shape[2])
    back = places[-query.shape[2] :, None] - places
    return ((back >= 0) | (not causal)) & (back < (window or len(places)))


def kernel_error(
    kernel: Kernel, widths: Iterable[int], device: torch.device, dtype: torch.dtype, windowed: bool = False
) -> float:
    """Compares the output and three gradients with the formula. That runs on the CPU, to share no fault with it."""
    random = torch.Generator().manual_seed(0)
    segments = Segments.of([192, 1, 64, 64, 37, 21], [192, 1, 64, 64, 50, 150])
    got, wanted = [], []
    for width in widths:
        for (causal, key_heads), window in product(((True, 2), (False, 4)), (None, 40) if windowed else (None,)):
            segments = replace(segments, window=window)
            own, shared = (sum(segments.lengths), 4, width), (sum(segments.key_lengths), key_heads, width)
            drawn = [torch.randn(shape, generator=random).to(dtype) for shape in (own, shared, shared)]
            query, key, value = inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in drawn]
            got += with_gradients(kernel(query, key, value, segments.to(device), causal, width**-0.5, 0.0), inputs)
            inputs = [tensor.float().requires_grad_() for tensor in drawn]
            runs = attention.by_length(segments, *inputs)
            outputs = [textbook(q, k, v, _visible(q, k, causal, window), False, width**-0.5, 0.0) for q, k, v in runs]
            wanted += with_gradients(attention.joined(outputs), inputs)
    return worst_error(got, wanted)


def kernel_fault(
    kernel: Kernel, widths: Iterable[int], device: torch.device, dtype: torch.dtype, windowed: bool = False
) -> str:
    return fault_of(partial(kernel_error, kernel, widths, device, dtype, windowed), tolerance_of(device, dtype))


def first_sound_kernel(
    candidates: dict[str, Kernel],
    widths: set[int],
    device: torch.device,
    dtype: torch.dtype,
    report: Reporter,
    windowed: bool = False,
) -> str:
    for name, kernel in candidates.items():
        if not (fault := kernel_fault(kernel, widths, device, dtype, windowed)):
            return name
        report(Note(f"The {name} attention kernel {fault}, so a slower one is used.", warning=True))
    return SAFE


def head_widths(model: nn.Module) -> set[int]:
    attentions = [vars(module) for module in model.modules() if hasattr(module, "is_causal")]
    return {fields.get("qk_head_dim") or fields.get("head_dim") or 64 for fields in attentions} or {64}


def _module_error(module: nn.Module, replacement: fused.Replacement, device: torch.device, dtype: torch.dtype) -> float:
    """Compares the output and all gradients, on a copy with random weights. A new adapter's zeros would hide faults."""
    random = torch.Generator().manual_seed(0)
    clone: Any = copy.deepcopy(module)
    if replacement is fused.MLP:  # at its real size, filling it would take a second
        for name, sizes in {"gate_proj": (16, 36), "up_proj": (16, 36), "down_proj": (36, 16)}.items():
            setattr(clone, name, nn.Linear(*sizes, bias=getattr(clone, name).bias is not None, device="meta"))
    clone.to_empty(device=CPU).eval()
    for parameter in clone.parameters():
        spread = parameter[0].numel() ** -0.5
        parameter.data = torch.empty(parameter.shape).uniform_(-spread, spread, generator=random)
    clone.to(device, dtype).requires_grad_()
    if replacement is fused.LORA:  # as in a run
        clone.lora_A.float()
        clone.lora_B.float()
    if hasattr(clone, "config"):
        clone.config._attn_implementation = attention.implementation(SAFE, compiled=False)
    hidden, options = replacement.example(clone, random, device)
    hidden = hidden.to(device, dtype).requires_grad_()
    results = []
    for forward in (partial(replacement.forward, clone, Operations()), clone.forward):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            output = forward(hidden, **options)
        if isinstance(output, tuple):
            output = output[0]
        results.append(with_gradients(output, [hidden, *clone.parameters()]))
    return worst_error(*results)


def unsound_replacements(
    modules: Iterable[nn.Module], names: Collection[str], device: torch.device, dtype: torch.dtype, report: Reporter
) -> set[type]:
    """Returns the stock classes among these modules that must stay. The smallest module of a class stands for all."""
    replaced = [(module, found) for module in modules if (found := fused.replacement_for(module, names))]
    replaced.sort(key=lambda entry: sum(map(torch.numel, entry[0].parameters())), reverse=True)
    smallest = {type(module): (module, replacement) for module, replacement in replaced}
    unsound: set[type] = set()
    for stock, (module, replacement) in smallest.items():
        # Half precision and TensorFloat-32 would hide a small change of the formula.
        places = dict.fromkeys([(CPU, torch.float32), (device, dtype)])
        error_at = partial(_module_error, module, replacement)
        faults = (fault_of(partial(error_at, *place), tolerance_of(*place), "stock") for place in places)
        if fault := next(filter(None, faults), ""):
            name = f"{stock.__module__.partition('.')[0]}'s {stock.__name__}"
            report(Note(f"seetune's faster form of {name} {fault}, so the stock one is used.", warning=True))
            unsound.add(stock)
    return unsound
