"""The two modes: one for what Python sees of a tensor, and one for what the device does with it."""

import contextlib
import functools
import os
import threading
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

from simulated_cuda import costs, kernels
from simulated_cuda.card import gpu, mark, marks_of, on_gpu, plainly, tensors_in

CPU = torch.device("cpu")
AUTOCAST_TO_FLOAT32 = {
    *("exp", "expm1", "log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "pow", "__pow__", "__rpow__"),
    *("softplus", "layer_norm", "rms_norm", "group_norm", "logsumexp", "interpolate", "softmax", "log_softmax"),
    *("cumsum", "cumprod", "sum", "norm", "linalg_vector_norm"),
}
"""CUDA's autocast runs these in float32, and the CPU's does not."""
WAITING = {
    *("_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount", "_linalg_check_errors"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class _Making(threading.local):
    on_gpu = True
    """Where a tensor without inputs goes. What C++ makes by itself, as in a backward formula, is the device's."""
    moving = False
    """Whether the result goes there wherever its inputs lie."""


_making = _Making()


class _ResultsGo:
    """A context that says where new tensors go. It is a class because every operation enters one."""

    def __init__(self, there, moving=False):
        self.wanted = there, moving

    def __enter__(self):
        self.before = _making.on_gpu, _making.moving
        _making.on_gpu, _making.moving = self.wanted

    def __exit__(self, *_):
        _making.on_gpu, _making.moving = self.before


def _copied(target, non_blocking):
    if not non_blocking:
        gpu.wait("upload" if on_gpu(target) else "download")
    elif "pinned" in marks_of(target) and target.is_floating_point():  # the host must not read it before it has waited
        with plainly():
            gpu.arriving.append((target, target.detach().clone()))
            target.data.fill_(torch.nan)


def _to(tensor, *arguments, copy=False, **options):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], Tensor) and on_gpu(arguments[0]):
        device = gpu.device
    options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
    if device is not None and device.type == "meta":
        return Tensor.to(tensor, device, **options)
    there = on_gpu(tensor) if device is None else device.type == "cuda"
    crosses = there != on_gpu(tensor) and marks_of(tensor) is not None
    with _ResultsGo(there, moving=crosses):
        moved = Tensor.to(tensor, CPU if device else tensor.device, copy=copy or crosses, **options)
    if crosses:
        if non_blocking and not there:
            marks_of(moved)["pinned"] = True
        _copied(moved, non_blocking)
    return moved


def _widened(value):
    return value.float() if isinstance(value, Tensor) and value.dtype in kernels.HALF else value


class _AsPythonSeesIt(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            field = getattr(func.__self__, "__name__", "")
            if field in ("device", "is_cuda", "is_cpu") and on_gpu(args[0]):
                return {"device": gpu.device, "is_cuda": True, "is_cpu": False}[field]
            return func(*args)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if name in ("backward", "grad") and func.__module__.startswith("torch"):
            with _ResultsGo(on_gpu(tensors_in(args)[0])):
                return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.type_as):
            return _to(*args, **kwargs)
        if func in (Tensor.cpu, Tensor.cuda):
            return _to(args[0], CPU if func is Tensor.cpu else gpu.device)
        there = any(map(on_gpu, tensors_in((*args, *kwargs.values()))))
        if there and name == "get_device":
            return gpu.index
        if there:
            args, kwargs = _as_cuda_takes_them(name, args, kwargs)
        return _placed(func, args, kwargs, there)


def _as_cuda_takes_them(name, args, kwargs):
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if name == "index_copy" and args[0].dtype != args[3].dtype:  # only the CPU's autocast makes them equal
        raise RuntimeError("index_copy_(): self and source expected to have the same dtype")
    if name == "tolist":
        gpu.wait("tolist")
    if name == "scaled_dot_product_attention" and gpu.capability >= (9, 0) and args[0].dtype in kernels.HALF:
        gpu.kernels["cuDNN attention"] += torch.backends.cuda.cudnn_sdp_enabled()  # it is torch's first choice there
    if name in AUTOCAST_TO_FLOAT32 and torch._C.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
        with _ResultsGo(True):
            return list(map(_widened, args)), {key: _widened(value) for key, value in kwargs.items()}
    return args, kwargs


def _placed(func, args, kwargs, there):
    """Calls it for the CPU, whatever device and pinning it names."""
    if pinned := kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    if (device := kwargs.get("device")) is not None:
        there = isinstance(device, int) or torch.device(device).type == "cuda"
        kwargs = kwargs | {"device": CPU} if there else kwargs
    if func in FROM_DATA and (device is not None or func is Tensor.new_tensor):
        with _ResultsGo(False):
            made = func(*args, **kwargs)
        return made if made.is_meta else _to(made, gpu.device if there else CPU)
    with _ResultsGo(there, moving=device is not None):
        result = func(*args, **kwargs)
    if pinned:
        marks_of(result)["pinned"] = True
    return result


class _AsTheDeviceRunsIt(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if types and any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # it comes back with the local tensors
        with torch._C.DisableTorchFunction():
            inputs = tensors_in((*args, *kwargs.values()))
            marks = list(map(marks_of, inputs))
            if None in marks or func.namespace in ("profiler", "prim"):
                return func(*args, **kwargs)
            if func.namespace != "torch_attn":
                host = [tensor for tensor, own in zip(inputs, marks, strict=True) if "block" not in own]
                return _run(func, inputs, host, args, kwargs)
        # Variable-length attention picks its kernel in Python, which must see the device.
        with torch._C._EnableTorchFunction(), _AsPythonSeesIt(), self:
            return getattr(varlen, func._opname)._init_fn(*args, **kwargs)


def _run(func, inputs, host, args, kwargs):
    there = _making.on_gpu if _making.moving or not inputs else len(host) < len(inputs)
    if not there:
        return func(*args, **kwargs)
    if host and any(marks_of(tensor) is marks_of(target) for tensor in host for target, _ in gpu.arriving):
        gpu.deliver()  # the device itself needs no wait to read back what it has sent
    if func._opname == "copy_" and len(host) == 1 and not _making.moving:
        result = func(*args, **kwargs)
        _copied(args[0], args[2:] == (True,) or kwargs.get("non_blocking"))
        return result
    if not _making.moving:
        _refuse_mixed(func._opname, host, args)
        if _waits(func, args, kwargs):
            gpu.wait(func._opname)
    is_hollow = gpu.is_hollow and not func.is_view and any(map(costs.is_hollow, inputs))
    result = (costs.hollow_result if is_hollow else kernels.run)(func, args, kwargs)
    if not func.is_view:
        if len(host) < len(inputs) or not inputs:  # else it is an upload
            costs.charge(func._opname, inputs, tensors_in([result]))
        on_host = {id(marks_of(tensor)) for tensor in host}
        for tensor in tensors_in([result]):
            if not host or id(marks_of(tensor)) not in on_host:
                mark(tensor)
    return result


def _refuse_mixed(name, host, args):
    for tensor in host:
        if name in INDEXING and tensor is not args[0] and any(tensor is index for index in args[1]):
            gpu.wait("upload of an index")
        elif tensor.ndim or name.startswith("_fused_") or (name.endswith("_") and tensor is args[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")


def _waits(func, args, kwargs):
    name = func._opname
    if name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
        return name == "index" or args[2].numel() > 1 or on_gpu(args[2])  # else it becomes masked_fill_
    if name == "_grouped_mm":  # elsewhere torch loops over the experts
        return not (gpu.capability >= (9, 0) and args[0].dtype == torch.bfloat16)
    return name in WAITING or (func is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None)


def _still_seen(work, *arguments, **options):
    """A mode is off inside the call that it handles, and the backward pass is such a call."""
    is_on = any(isinstance(mode, _AsPythonSeesIt) for mode in torch.overrides._get_current_function_mode_stack())
    with contextlib.nullcontext() if is_on else _AsPythonSeesIt():
        return work(*arguments, **options)


def enter():
    autograd, push = torch._C._autograd, torch._C._autograd._push_saved_tensors_default_hooks
    torch.autograd._engine_run_backward = functools.partial(_still_seen, torch.autograd._engine_run_backward)
    autograd._push_saved_tensors_default_hooks = lambda *hooks: push(
        *(functools.partial(_still_seen, hook) for hook in hooks)
    )
    _AsPythonSeesIt().__enter__()
    _AsTheDeviceRunsIt().__enter__()


@contextlib.contextmanager
def paused():
    """Takes the device away, which makes work on the host several times quicker. Yields a context that has it again."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")

    @contextlib.contextmanager
    def resumed():
        with seen, run, patch.dict(os.environ):
            del os.environ["CUDA_VISIBLE_DEVICES"]
            if visible is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = visible
            yield

    with (
        torch.overrides._pop_mode_temporarily() as seen,
        _pop_mode_temporarily() as run,
        patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
    ):
        yield resumed
