"""The choice of a GPU's kernels at the start of a run, by their values and their time at the model's own widths."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seetune.core.device import CPU, gpu_seconds, is_gpu, release_cached_memory
from seetune.core.events import Note, Reporter, Working
from seetune.model import forwards, fused
from seetune.model.comparing import fault_of, slowness_of, tolerance_of, with_gradients, worst_error
from seetune.model.elementwise import Operations
from seetune.model.gpu_kernels import KERNELS, operations_with
from seetune.model.products import THIN

TITLES = {
    "normalize": "the norm",
    "rotate": "the rotary embedding",
    "gated": "the MLP's gate",
    "gated_with_adapters": "the MLP's gate with adapters",
}
_COMPARED_TOKENS = 37
_TIMED_VALUES, _MOST_TIMED_TOKENS = 2**24, 2**14
_NARROW_NORMS, _MANY_HEADS = range(64, 257), 1024
"""For a norm over heads, Liger has another kernel from 32,768 rows on."""
TOKENS = -1


@dataclass(frozen=True)
class Case:
    """One way in which the model calls an operation."""

    operation: str
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors that have a gradient. `TOKENS` stands for their number."""
    settings: tuple[Any, ...] = ()
    rotary_width: int = 0

    def inputs(self, tokens: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        random = torch.Generator().manual_seed(0)

        def drawn(*shape: int) -> Tensor:
            """Many tokens repeat a few, which spares the host the work."""
            few = torch.randn([_COMPARED_TOKENS if size == TOKENS else size for size in shape], generator=random)
            few = few.to(device, dtype)
            return few[torch.arange(tokens, device=device) % len(few)] if shape[0] == TOKENS else few

        tables = [drawn(TOKENS, self.rotary_width // 2).tile(2) for _ in range(2 if self.rotary_width else 0)]
        return [*(drawn(*shape).requires_grad_() for shape in self.shapes), *tables]

    def outputs(self, forms: Operations, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = getattr(forms, self.operation)(*inputs, *self.settings)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def _attention_case(module: Any) -> Case:
    width = module.head_dim
    if hasattr(module, "qkv"):
        return Case("rotate", ((TOKENS, module.num_heads, width),) * 2, rotary_width=width)
    heads = module.o_proj.in_features // width, module.k_proj.out_features // width
    share = module.config.rope_parameters.get("partial_rotary_factor", 1)
    return Case("rotate", tuple((TOKENS, count, width) for count in heads), rotary_width=int(width * share))


def _mlp_cases(module: Any) -> Iterator[Case]:
    width, activation = module.gate_proj.out_features, (forwards.ACTIVATIONS[type(module.act_fn).__name__],)
    yield Case("gated", ((TOKENS, width),) * 2, activation)
    rank, other = (getattr(layer, "r", {}).get("default", 0) for layer in (module.gate_proj, module.up_proj))
    if 0 < rank == other <= THIN:
        shapes = *((TOKENS, width),) * 2, (TOKENS, 2 * rank), *((width, rank),) * 2
        yield Case("gated_with_adapters", shapes, activation)


def cases_of(model: nn.Module, names: Collection[str]) -> list[Case]:
    cases: list[Case] = []
    module: Any
    for module in model.modules():
        replacement = fused.replacement_for(module, names)
        if replacement is fused.NORM:
            width = len(module.weight)
            shapes = [(TOKENS, width), *[(TOKENS, _MANY_HEADS, width)] * (width in _NARROW_NORMS)]
            cases += [Case("normalize", (shape, (width,)), forwards.norm_settings(module)) for shape in shapes]
        elif replacement is fused.MLP:
            cases += _mlp_cases(module)
        elif replacement and replacement.needs_segments:
            cases.append(_attention_case(module))
    return list(dict.fromkeys(cases))


def error_of(case: Case, device: torch.device, dtype: torch.dtype) -> float:
    """Compares the output and all gradients with torch's form. That runs in float32 on the CPU, to share no fault."""
    results = []
    for forms, place in ((KERNELS, (device, dtype)), (Operations(), (CPU, torch.float32))):
        drawn = case.inputs(_COMPARED_TOKENS, CPU, dtype)
        inputs = [tensor.detach().to(*place).requires_grad_(tensor.requires_grad) for tensor in drawn]
        results.append(with_gradients(torch.cat(case.outputs(forms, inputs), dim=1), inputs[: len(case.shapes)]))
    return worst_error(*results)


def _seconds(case: Case, forms: Operations, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the best time of a few passes in both directions."""
    tokens = min(_TIMED_VALUES // math.prod(case.shapes[0][1:]), _MOST_TIMED_TOKENS)
    inputs = case.inputs(tokens, device, dtype)

    def both_ways() -> None:
        outputs = case.outputs(forms, inputs)
        torch.autograd.grad(outputs, inputs[: len(case.shapes)], [one.detach() for one in outputs], allow_unused=True)

    return min(gpu_seconds(both_ways, device) for _ in range(4))


def _in_place_of_kernel(chosen: Collection[str]) -> Operations:
    """Returns what a run spends without a kernel. Adapters that the gate does not add cost one write of each output."""
    gated = operations_with(chosen).gated

    def with_adapters(_: Tensor, __: Tensor, narrow: Tensor, to_gate: Tensor, to_up: Tensor, activation: str) -> Tensor:
        of_gate, of_up = narrow.chunk(2, dim=1)
        return gated(of_gate @ to_gate.T, of_up @ to_up.T, activation)

    return Operations(gated_with_adapters=with_adapters)


def _shortfall(cases: list[Case], plain: Operations, device: torch.device, dtype: torch.dtype) -> str:
    """Says why a kernel is not to be used. It is empty if nothing speaks against it."""
    seconds = []

    def timed_error(case: Case) -> float:
        error = error_of(case, device, dtype)
        seconds.append([_seconds(case, forms, device, dtype) for forms in (KERNELS, plain)])
        return error

    for case in cases:
        if fault := fault_of(partial(timed_error, case), tolerance_of(device, dtype)):
            return fault
    return slowness_of(*map(sum, zip(*seconds, strict=True)))


def choose(
    model: nn.Module, names: Collection[str], device: torch.device, dtype: torch.dtype, report: Reporter
) -> frozenset[str]:
    """Returns the operations whose kernels are right on this device, and no slower than torch's forms."""
    if not is_gpu(device):
        return frozenset()
    report(Working("checking the GPU's kernels, which a machine's first run compiles", slow=True))
    cases = cases_of(model, names)
    chosen: set[str] = set()
    dropped: dict[str, list[str]] = {}
    for operation, title in TITLES.items():
        if own := [case for case in cases if case.operation == operation]:
            if shortfall := _shortfall(own, _in_place_of_kernel(chosen), device, dtype):
                dropped.setdefault(shortfall, []).append(title)
            else:
                chosen.add(operation)
    for reason, titles in dropped.items():
        listed = " and ".join(filter(None, [", ".join(titles[:-1]), titles[-1]]))
        report(Note(f"Triton's kernel for {listed} {reason}, so the plain one is used."))
    release_cached_memory(device)
    return frozenset(chosen)
