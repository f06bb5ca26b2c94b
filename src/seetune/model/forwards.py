"""Our forward methods for stock modules. They have the same weights and results, in fewer passes over tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import Linear as PeftLinear
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, pad
from transformers import AttentionInterface

from seetune.core.batch import Segments
from seetune.model.elementwise import Activation, Operations, gated_with_adapters
from seetune.model.products import THIN
from seetune.model.projections import Projection, have_one_scale, plain_linear, project, projection_of
from seetune.model.unchanging import once_while_unchanging

Rotary = tuple[Tensor, Tensor]
ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu"}
ALIGNMENT = 8
"""cuBLAS keeps its fastest kernels for matrices whose rows are a multiple of this."""


@once_while_unchanging
def _projections(*layers: Any) -> list[Projection] | None:
    """Returns their tensors, if computing with those is the same as calling the layers."""
    found = []
    for layer in layers:
        is_known = type(layer) is nn.Linear or getattr(type(layer), "our_forward", None) in (linear_layer, lora_layer)
        if not is_known or layer._forward_hooks or layer._forward_pre_hooks or not (own := projection_of(layer)):
            return None
        found.append(own)
    return found if have_one_scale(found) else None


def _together(rows: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    projections = _projections(*layers)
    return project(rows, projections) if projections else [layer(rows) for layer in layers]


def _attend(
    module: Any, forms: Operations, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary, segments: Segments
) -> Tensor:
    """Rotates and attends, from [tokens, heads, width] to [tokens, heads x width]."""
    query, key = forms.rotate(query, key, *(table.view(len(query), -1) for table in rotary))
    kernel = AttentionInterface()[module.config._attn_implementation]
    batched = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    dropout = module.attention_dropout if module.training else 0.0
    window = getattr(module, "sliding_window", None)
    output, _ = kernel(module, *batched, None, module.scaling, dropout, segments, sliding_window=window)
    return output.reshape(len(query), -1)


def norm_settings(norm: Any) -> tuple[float, float, bool]:
    """Returns what `Operations.normalize` takes after the weight."""
    if hasattr(norm, "eps"):  # the form of Gemma 1 to 3, whose weight starts at zero
        return norm.eps, 1.0, True
    is_like_gemma_4 = hasattr(norm, "with_scale")
    return norm.variance_epsilon, 0.0, is_like_gemma_4


def rms_norm(self: Any, forms: Operations, hidden_states: Tensor) -> Tensor:
    return forms.normalize(hidden_states, self.weight, *norm_settings(self))


def narrow_layer_norm(self: Any, _: Operations, hidden: Tensor) -> Tensor:
    """On a GPU, autocast would copy input and output in float32. The kernel computes in float32 without that."""
    with torch.autocast(hidden.device.type, enabled=self.weight is not None and self.weight.dtype != hidden.dtype):
        return layer_norm(hidden, self.normalized_shape, self.weight, self.bias, self.eps)


def text_attention(
    self: Any, forms: Operations, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> tuple[Tensor, None]:
    projected = _together(hidden_states.squeeze(0), self.q_proj, self.k_proj, self.v_proj)
    query, key, value = (tensor.unflatten(1, (-1, self.head_dim)) for tensor in projected)
    gate = None
    if self.q_proj.out_features == 2 * self.o_proj.in_features:  # Qwen3.5 follows each query with a gate
        query, gate = query.unflatten(1, (-1, 2)).unbind(2)
    if hasattr(self, "q_norm"):
        query, key = self.q_norm(query), self.k_norm(key)
    output = _attend(self, forms, query, key, value, position_embeddings, segments)
    if gate is not None:
        output = output * gate.sigmoid().flatten(1)
    return self.o_proj(output)[None], None


def vision_attention(
    self: Any, forms: Operations, hidden_states: Tensor, *, position_embeddings: Rotary, segments: Segments, **_: Any
) -> Tensor:
    query, key, value = self.qkv(hidden_states).unflatten(1, (3, self.num_heads, -1)).unbind(1)
    return self.proj(_attend(self, forms, query, key, value, position_embeddings, segments))


def _aligned(gate: Projection, up: Projection, down: Projection) -> list[Projection]:
    """Widens an MLP without adapters by units that are always zero."""
    more = -len(gate.weight) % ALIGNMENT
    inner = [
        Projection(pad(one.weight, (0, 0, 0, more)), None if one.bias is None else pad(one.bias, (0, more)))
        for one in (gate, up)
    ]
    return [*inner, Projection(pad(down.weight, (0, more)), down.bias)]


def gated_mlp(self: Any, forms: Operations, hidden: Tensor) -> Tensor:
    rows, activation = hidden.flatten(0, -2), ACTIVATIONS[type(self.act_fn).__name__]
    projections = _projections(self.gate_proj, self.up_proj, self.down_proj)
    if not projections:
        inner = forms.gated(*_together(rows, self.gate_proj, self.up_proj), activation)
        return self.down_proj(inner).unflatten(0, hidden.shape[:-1])
    gate, up, down = projections
    # The padded weights are copies, which a backward pass would keep.
    is_worth_aligning = rows.is_cuda and not rows.requires_grad and len(gate.weight) % ALIGNMENT
    if is_worth_aligning and all(one.up is None and not one.weight.requires_grad for one in projections):
        gate, up, down = _aligned(gate, up, down)
    has_kernel = forms.gated_with_adapters is not gated_with_adapters
    if has_kernel and gate.up is not None and up.up is not None and gate.up.shape[1] == up.up.shape[1] <= THIN:
        inner = forms.gated_with_adapters(*project(rows, [gate, up], adds_adapters=False), activation)
    else:
        inner = forms.gated(*project(rows, [gate, up]), activation)
    return project(inner, [down])[0].unflatten(0, hidden.shape[:-1])


def patch_projection(self: Any, _: Operations, patches: Tensor) -> Tensor:
    """Convolves whole patches by a matrix product. Some torch releases run the convolution 10 times slower."""
    return linear(patches.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


def linear_layer(self: Any, _: Operations, hidden: Tensor) -> Tensor:
    return plain_linear(self, hidden)


def lora_layer(self: Any, _: Operations, x: Tensor) -> Tensor:
    """Adds the adapter in place. PEFT makes three more tensors of the output's size, which costs more than the rest."""
    if self.disable_adapters and self.merged:
        return PeftLinear.forward(self, x)
    rows = x.flatten(0, -2)
    if projection := projection_of(self):
        return project(rows, [projection])[0].unflatten(0, x.shape[:-1])
    output = plain_linear(self.base_layer, rows)
    narrow = linear(self.lora_dropout.default(rows), self.lora_A.default.weight)
    # Autocast passes over operations in place. In this layout, a CPU computes the gradients up to four times as fast.
    up = self.lora_B.default.weight.T.to(output.dtype, memory_format=torch.contiguous_format, copy=True)
    return output.addmm_(narrow, up, alpha=self.scaling["default"]).unflatten(0, x.shape[:-1])
