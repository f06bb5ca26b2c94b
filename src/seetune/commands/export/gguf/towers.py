"""The vision encoders that llama.cpp runs: their tensors' names, and their settings as the keys of mmproj.gguf."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, VisionProjectorType

from seetune.commands.export.gguf.architectures import cannot_run
from seetune.families.vision import levels_of

_QWEN_FIXED = {"spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3}
_QWEN_EPSILON = 1e-6
"""transformers' code has it, and no config."""
_QWEN_ROPE_THETA = 10_000
_QWEN_WINDOW = 112


@dataclass(frozen=True)
class Tower:
    """One kind of vision encoder, with its projector."""

    projector: str
    names: Mapping[str, str]
    """llama.cpp's name for each module, by the end of the stored one. `{}` stands for the number of a layer."""
    add_keys: Callable[[GGUFWriter, Any, Any], None]
    """Takes the model's config and the run's image processor. It refuses what llama.cpp would compute otherwise."""
    fuses_qkv: bool = False
    """Whether llama.cpp takes queries, keys and values from one matrix."""
    around_image: str = ""
    """The text that the processor puts before and after an image's tokens, and llama.cpp does not."""


def tower_of(config: Any) -> Tower | None:
    return TOWERS.get(config.model_type)


def tower_metadata(tower: Tower, config: Any, images: Any) -> GGUFWriter:
    metadata = GGUFWriter(None, "clip")
    metadata.add_type("mmproj")
    metadata.add_clip_has_vision_encoder(True)
    metadata.add_clip_projector_type(tower.projector)
    metadata.add_vision_patch_size(config.vision_config.patch_size)
    metadata.add_vision_projection_dim(config.get_text_config().hidden_size)
    means, deviations = zip(*levels_of(images), strict=True)  # of bytes, which llama.cpp always divides by 255
    metadata.add_vision_image_mean([mean / 255 for mean in means])
    metadata.add_vision_image_std([deviation / 255 for deviation in deviations])
    _add_activation(metadata, config.vision_config.hidden_act)
    tower.add_keys(metadata, config, images)
    return metadata


def tiled_side(images: Any) -> int:
    """Returns the longer side to which SmolVLM's processor scales an image, or 0 if it makes only the overview."""
    side = images.size.longest_edge
    return side if images.do_image_splitting and side > images.max_image_size["longest_edge"] else 0


def _add_activation(metadata: GGUFWriter, activation: str) -> None:
    if activation in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
        metadata.add_vision_use_gelu(True)  # always the form with tanh, which is within 0.0005 of the exact one
    elif activation == "silu":
        metadata.add_vision_use_silu(True)
    elif activation != "quick_gelu":  # which is what neither key means
        raise cannot_run(f"a vision encoder with the activation {activation}")


def idle_units(width: int, inner: int) -> int:
    """Returns the zeros that widen a feed-forward layer. llama.cpp swaps square matrices, as it must in old files."""
    return 32 if width == inner else 0


def _add_sizes(metadata: GGUFWriter, *, layers: int, width: int, inner: int, heads: int, epsilon: float) -> None:
    metadata.add_vision_block_count(layers)
    metadata.add_vision_embedding_length(width)
    metadata.add_vision_feed_forward_length(inner + idle_units(width, inner))
    metadata.add_vision_head_count(heads)
    metadata.add_vision_attention_layernorm_eps(epsilon)


def _require(key: str, value: Any, fixed: Any) -> None:
    if value != fixed:
        raise cannot_run(f"a vision encoder whose {key} is {value}, since it always takes {fixed}")


def _add_qwen(metadata: GGUFWriter, encoder: Any, images: Any, width: int, inner: int) -> None:
    for key, fixed in _QWEN_FIXED.items():
        _require(key, getattr(encoder, key), fixed)
    rope = getattr(encoder, "rope_parameters", None) or {}
    _require("rope_theta", rope.get("rope_theta", _QWEN_ROPE_THETA), _QWEN_ROPE_THETA)
    _add_sizes(metadata, layers=encoder.depth, width=width, inner=inner, heads=encoder.num_heads, epsilon=_QWEN_EPSILON)
    metadata.add_vision_spatial_merge_size(encoder.spatial_merge_size)
    metadata.add_vision_min_pixels(images.size.shortest_edge)
    metadata.add_vision_max_pixels(images.size.longest_edge)


def _add_qwen2(metadata: GGUFWriter, config: Any, images: Any) -> None:
    encoder = config.vision_config
    _add_qwen(metadata, encoder, images, encoder.embed_dim, int(encoder.embed_dim * encoder.mlp_ratio))
    metadata.add_vision_image_size(40 * encoder.patch_size)  # the key is required, and the size is each image's own


def _add_qwen2_5(metadata: GGUFWriter, config: Any, images: Any) -> None:
    encoder = config.vision_config
    _add_qwen(metadata, encoder, images, encoder.hidden_size, encoder.intermediate_size)
    metadata.add_vision_image_size(40 * encoder.patch_size)
    _require("window_size", encoder.window_size, _QWEN_WINDOW)
    metadata.add_vision_window_size(encoder.window_size)
    whole = sorted(number for number in encoder.fullatt_block_indexes if number < encoder.depth)
    period = min(whole, default=encoder.depth) + 1
    _require("fullatt_block_indexes", whole, list(range(period - 1, encoder.depth, period)))
    metadata.add_vision_n_wa_pattern(period)


def _add_qwen3(metadata: GGUFWriter, config: Any, images: Any) -> None:
    encoder = config.vision_config
    _add_qwen(metadata, encoder, images, encoder.hidden_size, encoder.intermediate_size)
    metadata.add_vision_image_size(math.isqrt(encoder.num_position_embeddings) * encoder.patch_size)
    metadata.add_vision_is_deepstack_layers([number in deepstack_layers(config) for number in range(encoder.depth)])


def deepstack_layers(config: Any) -> list[int]:
    """Returns the encoder's layer that each further merger reads, as far as the merger reaches an answer.

    What is added to a picture's tokens after the language model's last layer does not, and llama.cpp fails on it.
    """
    encoder = config.vision_config
    read = [layer for layer in getattr(encoder, "deepstack_visual_indexes", None) or [] if layer < encoder.depth]
    return read[: config.get_text_config().num_hidden_layers - 1]


def _add_siglip(metadata: GGUFWriter, encoder: Any, side: int) -> None:
    width, inner = encoder.hidden_size, encoder.intermediate_size
    _require("num_channels", encoder.num_channels, 3)
    layers, heads = encoder.num_hidden_layers, encoder.num_attention_heads
    _add_sizes(metadata, layers=layers, width=width, inner=inner, heads=heads, epsilon=encoder.layer_norm_eps)
    metadata.add_vision_image_size(side)


def _add_idefics3(metadata: GGUFWriter, config: Any, images: Any) -> None:
    tile = images.max_image_size["longest_edge"]
    # The merged export has cut the positions to a smaller tile.
    _require("tile size", tile, min(tile, config.vision_config.image_size))
    _add_siglip(metadata, config.vision_config, tile)
    metadata.add_vision_projector_scale_factor(config.scale_factor)
    metadata.add_vision_preproc_image_size(tiled_side(images))


def _add_gemma3(metadata: GGUFWriter, config: Any, images: Any) -> None:
    if images.do_pan_and_scan:
        raise cannot_run("Gemma 3 with do_pan_and_scan")
    encoder = config.vision_config
    _require("image size", (images.size.width, images.size.height), (encoder.image_size, encoder.image_size))
    _add_siglip(metadata, encoder, encoder.image_size)
    patches = encoder.image_size // encoder.patch_size
    metadata.add_vision_projector_scale_factor(patches // math.isqrt(config.mm_tokens_per_image))


_QWEN = {
    "patch_embed.proj": "v.patch_embd",
    "blocks.{}.norm1": "v.blk.{}.ln1",
    "blocks.{}.attn.qkv": "v.blk.{}.attn_qkv",
    "blocks.{}.attn.proj": "v.blk.{}.attn_out",
    "blocks.{}.norm2": "v.blk.{}.ln2",
}
_QWEN2_MERGER = {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"}
_QWEN2 = _QWEN | _QWEN2_MERGER | {"blocks.{}.mlp.fc1": "v.blk.{}.ffn_up", "blocks.{}.mlp.fc2": "v.blk.{}.ffn_down"}
_QWEN2_5 = {
    **_QWEN,
    **_QWEN2_MERGER,
    "blocks.{}.mlp.gate_proj": "v.blk.{}.ffn_gate",
    "blocks.{}.mlp.up_proj": "v.blk.{}.ffn_up",
    "blocks.{}.mlp.down_proj": "v.blk.{}.ffn_down",
}
_QWEN3 = {
    **_QWEN,
    "pos_embed": "v.position_embd",
    "blocks.{}.mlp.linear_fc1": "v.blk.{}.ffn_up",
    "blocks.{}.mlp.linear_fc2": "v.blk.{}.ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "deepstack_merger_list.{}.norm": "v.deepstack.{}.norm",
    "deepstack_merger_list.{}.linear_fc1": "v.deepstack.{}.fc1",
    "deepstack_merger_list.{}.linear_fc2": "v.deepstack.{}.fc2",
}
_SIGLIP = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "encoder.layers.{}.layer_norm1": "v.blk.{}.ln1",
    "encoder.layers.{}.self_attn.q_proj": "v.blk.{}.attn_q",
    "encoder.layers.{}.self_attn.k_proj": "v.blk.{}.attn_k",
    "encoder.layers.{}.self_attn.v_proj": "v.blk.{}.attn_v",
    "encoder.layers.{}.self_attn.out_proj": "v.blk.{}.attn_out",
    "encoder.layers.{}.layer_norm2": "v.blk.{}.ln2",
    "encoder.layers.{}.mlp.fc1": "v.blk.{}.ffn_up",
    "encoder.layers.{}.mlp.fc2": "v.blk.{}.ffn_down",
    "post_layernorm": "v.post_ln",
}
_IDEFICS3 = _SIGLIP | {"modality_projection.proj": "mm.model.fc"}
_GEMMA3 = _SIGLIP | {"mm_soft_emb_norm": "mm.soft_emb_norm", "mm_input_projection": "mm.input_projection"}

QWEN3 = Tower(VisionProjectorType.QWEN3VL, _QWEN3, _add_qwen3, fuses_qkv=True)
IDEFICS3 = Tower(VisionProjectorType.IDEFICS3, _IDEFICS3, _add_idefics3)
GEMMA3 = Tower(VisionProjectorType.GEMMA3, _GEMMA3, _add_gemma3, around_image="\n\n")
TOWERS = {
    "qwen2_vl": Tower(VisionProjectorType.QWEN2VL, _QWEN2, _add_qwen2),
    "qwen2_5_vl": Tower(VisionProjectorType.QWEN25VL, _QWEN2_5, _add_qwen2_5),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QWEN3),
    **dict.fromkeys(("idefics3", "smolvlm"), IDEFICS3),
    "gemma3": GEMMA3,
}
