"""Qwen-VL (2023) as modules: transformers' Qwen2 for the language model, and our own vision encoder and resampler."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, linear
from transformers import Qwen2Config, Qwen2ForCausalLM
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter, WeightRenaming
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen2.modeling_qwen2 import eager_attention_forward

IMAGE_TOKENS = 256
"""At any image size. The encoder's position table has as many entries."""
RESAMPLER_HEAD_WIDTH = 128
EPSILON = 1e-6


def native_config(published: dict[str, Any]) -> Any:
    return Qwen2Config(
        **{key: published[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")},
        num_key_value_heads=published["num_attention_heads"],
        intermediate_size=published["intermediate_size"] // 2,
        max_position_embeddings=published["seq_length"],
        rms_norm_eps=published["layer_norm_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": float(published["rotary_emb_base"])},
        tie_word_embeddings=False,
        visual=published["visual"],
        dtype=published.get("torch_dtype"),
    )


def _stretched(table: Tensor, patches: int) -> Tensor:
    """Resizes a square table of positions for a square of that many patches."""
    square = table.float().T.unflatten(1, (math.isqrt(len(table)), -1))[None]
    return interpolate(square, math.isqrt(patches), mode="bicubic")[0].flatten(1).T.to(table.dtype)


class _Attention(nn.Module):
    is_causal, num_key_value_groups = False, 1

    def __init__(self, config: Any, width: int, heads: int) -> None:
        super().__init__()
        self.config, self.head_dim = config, width // heads
        self.out_proj = nn.Linear(width, width)

    def attend(self, *query_key_value: Tensor) -> Tensor:
        """Attends over tensors of [images, tokens, heads, width]."""
        kernel = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        mixed, _ = kernel(self, *(x.transpose(1, 2) for x in query_key_value), None, scaling=self.head_dim**-0.5)
        return self.out_proj(mixed.flatten(2))


class SelfAttention(_Attention):
    """The attention of a vision encoder's layer."""

    def __init__(self, config: Any, width: int, heads: int) -> None:
        super().__init__(config, width, heads)
        self.in_proj = nn.Linear(width, 3 * width)

    def forward(self, hidden: Tensor) -> Tensor:
        # Unlike the model's other fused projections, this one is interleaved by head.
        return self.attend(*self.in_proj(hidden).unflatten(-1, (-1, 3, self.head_dim)).unbind(-2))


class CrossAttention(_Attention):
    """The attention of the resampler's queries over an image's patches."""

    def __init__(self, config: Any, width: int) -> None:
        super().__init__(config, width, max(width // RESAMPLER_HEAD_WIDTH, 1))
        self.in_proj_weight = nn.Parameter(torch.zeros(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        thirds = zip(
            (queries[None], keys, values), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True
        )
        projected = [linear(*third).unflatten(-1, (-1, self.head_dim)) for third in thirds]
        return self.attend(*(tensor.expand(len(keys), -1, -1, -1) for tensor in projected))


class Block(GradientCheckpointingLayer):
    """One layer of the vision encoder."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.visual["width"]
        inner = int(width * config.visual["mlp_ratio"])
        self.ln_1, self.ln_2 = nn.LayerNorm(width, EPSILON), nn.LayerNorm(width, EPSILON)
        self.attn = SelfAttention(config, width, config.visual["heads"])
        layers = OrderedDict(c_fc=nn.Linear(width, inner), gelu=nn.GELU(), c_proj=nn.Linear(inner, width))
        self.mlp = nn.Sequential(layers)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.ln_1(hidden))
        return hidden + self.mlp(self.ln_2(hidden))


class VisionEncoder(nn.Module):
    """A vision transformer that gives one row per patch."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, patch = config.visual["width"], config.visual["patch_size"]
        self.conv1 = nn.Conv2d(3, width, patch, stride=patch, bias=False)
        self.positional_embedding = nn.Parameter(torch.zeros(IMAGE_TOKENS, width))
        self.ln_pre = nn.LayerNorm(width, EPSILON)
        self.resblocks = nn.ModuleList(Block(config) for _ in range(config.visual["layers"]))

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.conv1(pixels.to(self.positional_embedding.dtype)).flatten(2).mT
        hidden = self.ln_pre(hidden + _stretched(self.positional_embedding, hidden.shape[1]))
        for block in self.resblocks:
            hidden = block(hidden)
        return hidden


class AttentionPool(nn.Module):
    """Learned queries that sum up any number of patches in 256 rows."""

    pos_embed: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.visual["output_dim"]
        self.query = nn.Parameter(torch.zeros(IMAGE_TOKENS, width))
        self.register_buffer("pos_embed", torch.zeros(IMAGE_TOKENS, width))  # a sine table, which must not train
        self.kv_proj = nn.Linear(config.visual["width"], width, bias=False)
        self.ln_q, self.ln_kv = nn.LayerNorm(width, EPSILON), nn.LayerNorm(width, EPSILON)
        self.attn = CrossAttention(config, width)

    def forward(self, patches: Tensor) -> Tensor:
        values = self.ln_kv(self.kv_proj(patches))
        table = self.pos_embed.to(values.dtype)
        return self.attn(self.ln_q(self.query) + table, values + _stretched(table, values.shape[1]), values)


class Resampler(nn.Module):
    """The projector: the attention pool, a norm and a matrix."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.visual["output_dim"]
        self.attn_pool = AttentionPool(config)
        self.ln_post = nn.LayerNorm(width, EPSILON)
        self.proj = nn.Parameter(torch.zeros(width, width))

    def forward(self, patches: Tensor) -> Tensor:
        return self.ln_post(self.attn_pool(patches)) @ self.proj


class QwenVLForConditionalGeneration(Qwen2ForCausalLM):
    """The whole model, with a forward pass that transformers can generate with."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.visual, self.resampler = VisionEncoder(config), Resampler(config)

    def forward(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, logits_to_keep: int = 0, **options: Any
    ) -> Any:
        embeddings = self.get_input_embeddings()(input_ids)
        slots = input_ids == self.config.visual["image_start_id"] + 2
        if pixel_values is not None and slots.any():  # generation passes the pixels at every step
            features = self.resampler(self.visual(pixel_values.flatten(0, -4)))
            embeddings = embeddings.masked_scatter(slots[..., None], features.to(embeddings.dtype))
        return super().forward(**options | {"inputs_embeds": embeddings, "logits_to_keep": logits_to_keep})


# Applied from the top when loading, and from the bottom when saving.
_RENAMED = {
    r"^transformer\.visual\.": "visual.",
    r"^visual\.transformer\.resblocks": "visual.resblocks",
    **{rf"^visual\.{name}": f"resampler.{name}" for name in ("attn_pool", "ln_post", "proj")},
    r"^transformer\.wte": "model.embed_tokens",
    r"^transformer\.ln_f": "model.norm",
    r"^transformer\.h\.": "model.layers.",
    **{
        rf"^model\.layers\.(\d+)\.{old}": rf"model.layers.\1.{new}"
        for old, new in (
            *(("ln_1", "input_layernorm"), ("ln_2", "post_attention_layernorm"), ("attn.c_proj", "self_attn.o_proj")),
            *(("mlp.w1", "mlp.up_proj"), ("mlp.w2", "mlp.gate_proj"), ("mlp.c_proj", "mlp.down_proj")),
        )
    },
}
register_checkpoint_conversion_mapping(
    QwenVLForConditionalGeneration.__name__,
    [
        *(WeightRenaming(old, new) for old, new in _RENAMED.items()),
        WeightConverter("attn.c_attn", [f"self_attn.{name}_proj" for name in "qkv"], [Chunk(dim=0)]),
    ],
    overwrite=True,
)
