"""What torch's operations cost the device, and tensors without values for counting a real model's step."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from simulated_cuda.card import gpu, marks_of

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
ATTENTION = {"_flash_attention_forward", "_flash_attention_backward"}
_WITHOUT_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "set_", "resize_", "lift_fresh", "_local_scalar_dense"),
}
_READ_WHAT_THEY_RETURN = {"embedding", "index", "index_select", "gather"}
_OVERWRITE = {"copy_", "fill_", "zero_"}
_SMALL, _LARGE = 2**13, 2**20


def size_of(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # an expanded one is read once


def charge(name, inputs, outputs):
    if name in _WITHOUT_KERNEL:
        return
    if name in _READ_WHAT_THEY_RETURN:
        inputs = outputs
    elif name == "scatter_add_":
        inputs = outputs = inputs[1:]
    elif name in _OVERWRITE or name.startswith("new_") or name.endswith("_like"):
        inputs = inputs[1:]
    gpu.charge(name, sum(map(size_of, (*inputs, *outputs))))


def elementwise_bytes():
    return sum(size for name, size in gpu.bytes.items() if name not in PRODUCTS | ATTENTION)


def is_hollow(tensor):
    return tensor.is_floating_point() and (tensor.numel() > _LARGE or "hollow" in marks_of(tensor))


def hollow_result(operation, arguments, options):
    """A large result is memory that is never touched. A small one, such as a loss, is ones."""

    def made(like):
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        if like.is_floating_point() and like.numel() > _SMALL:
            marks_of(tensor)["hollow"] = True
            return tensor
        return tensor.fill_(like.is_floating_point() or like.dtype == torch.bool)

    if operation._opname.endswith("_"):
        return arguments[0] if operation._schema.returns else None
    if written := [options[one.name] for one in operation._schema.arguments if one.is_out]:
        return written[0]
    arguments, options = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (arguments, options))
    options |= {"device": "meta"} if "device" in options else {}
    return tree_map_only(Tensor, made, operation(*arguments, **options))
