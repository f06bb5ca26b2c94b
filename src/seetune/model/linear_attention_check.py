"""The choice of linear attention's kernels at the start of a run, by their values and their time on the device."""

import copy
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from seetune.core.batch import Segments
from seetune.core.device import CPU, DeviceSpec, release_cached_memory, spec_of, synchronize
from seetune.core.events import Note, Reporter, Working
from seetune.model.comparing import fault_of, slowness_of, tolerance_of, with_gradients, worst_error
from seetune.model.linear_attention import OPERATIONS, PACKING, Rows, packed_forward, stock_class

_LENGTHS = 872, 1, 64, 37, 872, 203, 872
"""Like a real pack, since the library tunes each kernel on its first call, for the whole run."""
_WITHOUT_KERNELS = "so linear attention loops over the rows of a pack and over every 64 tokens, which leaves a GPU idle"


def candidates(model: Any, device: DeviceSpec, dtype: torch.dtype) -> frozenset[str]:
    """Returns the choice if every check passes. The memory plan is made for it."""
    if not device.is_gpu or not any(map(stock_class, model.modules())):
        return frozenset()
    # The kernels multiply float32 in TensorFloat-32.
    return frozenset({PACKING, *OPERATIONS} if dtype != torch.float32 and find_spec("fla") else {PACKING})


def choose(model: Any, device: torch.device, dtype: torch.dtype, report: Reporter) -> frozenset[str]:
    """Returns the choice for `linear_attention.apply`. What the choices of all ranks share is a choice too."""
    if not (possible := candidates(model, spec_of(device), dtype)):
        return possible
    found = next(filter(stock_class, model.modules()))
    layer = narrow_layer(stock_class(found), model.config.get_text_config(), found.layer_idx)
    if fault := fault_of(partial(_packing_error, layer), 1e-4):
        report(Note(f"seetune's packed linear attention {fault}, so the stock one takes each row apart.", warning=True))
        return frozenset()
    if dtype == torch.float32:
        report(Note(f"flash-linear-attention is less exact than float32, {_WITHOUT_KERNELS}. Half precision uses it."))
        return possible
    if possible == {PACKING}:
        fix = "Install it with: pip install 'seetune[linear-attention]'"
        report(Note(f"flash-linear-attention is not installed, {_WITHOUT_KERNELS}. {fix}", warning=True))
        return possible
    report(Working("tuning linear attention's kernels, which takes minutes on a machine's first run", slow=True))
    chosen = {name for name in OPERATIONS if _is_better(name, layer, device, dtype, report)}
    release_cached_memory(device)
    return frozenset({PACKING, *chosen})


def narrow_layer(stock: Any, config: Any, number: int) -> Any:
    """Returns a layer with the model's heads, narrow projections and random weights. It changes no random state."""
    config = copy.copy(config)
    config.hidden_size = 16
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        layer = stock(config, number).float()
        layer.A_log.uniform_(-4, 0)  # as initialised, it forgets so quickly that a leak between rows would hardly show
        layer.norm.weight.uniform_(0.5, 1.5)
    return layer


def _packing_error(layer: Any) -> float:
    """Compares the packed layer with transformers' on each row, in float32 on the CPU, where no rounding hides much."""
    segments = Segments.of([9, 1, 7]).to(CPU)
    hidden = torch.randn(1, 17, layer.hidden_size, generator=torch.Generator().manual_seed(0), requires_grad=True)
    outputs = (
        packed_forward(layer, hidden, segments, ()),
        torch.cat([layer(row) for row in hidden.split(list(segments.lengths), 1)], dim=1),
    )
    return worst_error(*(with_gradients(output, [hidden, *layer.parameters()]) for output in outputs))


def _inputs(name: str, layer: Any, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(1, sum(_LENGTHS), *shape, generator=random).to(dtype)

    keys, values = (layer.num_k_heads, layer.head_k_dim), (layer.num_v_heads, layer.head_v_dim)
    if name == "convolution":
        inputs = [drawn(layer.conv_dim), layer.conv1d.weight.to(dtype)]
    elif name == "delta rule":
        decay = -0.1 * drawn(layer.num_v_heads).float().sigmoid()
        inputs = [drawn(*keys), drawn(*keys), drawn(*values), decay, drawn(layer.num_v_heads).sigmoid()]
    else:
        inputs = [drawn(*values), drawn(*values), layer.norm.weight.to(dtype)]
    return [tensor.detach().to(device).requires_grad_() for tensor in inputs]


def _seconds(form: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    """Returns the best time of a few passes in both directions. The host's counts: it limits the plain form."""
    times = []
    for _ in range(4):
        synchronize(inputs[0].device)
        start = time.perf_counter()
        output = form(*inputs)
        torch.autograd.grad(output, inputs, output.detach())
        synchronize(inputs[0].device)
        times.append(time.perf_counter() - start)
    return min(times)


def _is_better(name: str, layer: Any, device: torch.device, dtype: torch.dtype, report: Reporter) -> bool:
    rows = Rows.of(Segments.of(_LENGTHS).to(device), layer.conv_kernel_size - 1)
    plain, fast = partial(OPERATIONS[name].plain, layer, rows), partial(OPERATIONS[name].fast, layer, rows)
    inputs = _inputs(name, layer, device, dtype)
    seconds: list[float] = []

    def timed_error() -> float:
        got = with_gradients(fast(*inputs), inputs)
        wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
        error = worst_error(got, with_gradients(plain(*wide), wide))
        with torch.autocast(device.type, dtype, cache_enabled=False):
            seconds.extend(_seconds(form, inputs) for form in (fast, plain))
        return error

    fault = fault_of(timed_error, tolerance_of(device, dtype))
    if reason := fault or slowness_of(*seconds):
        report(Note(f"The {name} of flash-linear-attention {reason}, so the plain one is used.", warning=bool(fault)))
    return not reason
