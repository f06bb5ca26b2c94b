"""One attention call per layer of Qwen2.5-VL's stock vision encoder, as every tuned setup has it.

Stock transformers does that only with the package flash-attn, and otherwise calls attention once for each window. This
gives it torch's own kernel instead. A card without flash attention gets one call for each size of window.
"""

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
from transformers.utils import generic

NAME = "packed_tower"


def _attend(module, query, key, value, scaling, cu_seq_lens_q, max_length_q, **_):
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype).contiguous() for tensor in (query, key, value))
    if query.is_cuda and torch.cuda.get_device_capability() >= (8, 0):
        borders, longest = cu_seq_lens_q.int(), max_length_q
        return varlen_attn(query, key, value, borders, borders, longest, longest, scale=scaling)[None], None
    output, lengths = torch.empty_like(query), cu_seq_lens_q.diff()
    for length in lengths.unique().tolist():
        places = cu_seq_lens_q[:-1][lengths == length, None] + torch.arange(length, device=query.device)
        windows = (tensor[places].transpose(1, 2) for tensor in (query, key, value))
        output[places] = scaled_dot_product_attention(*windows, scale=scaling).transpose(1, 2)
    return output[None], None


def pack_tower(model):
    stock = generic.is_flash_attention_requested

    def takes_borders(config=None, **options):
        return getattr(config, "_attn_implementation", None) == NAME or stock(config, **options)

    generic.is_flash_attention_requested = modeling_qwen2_5_vl.is_flash_attention_requested = takes_borders
    AttentionInterface.register(NAME, _attend)
    model.config.vision_config._attn_implementation = NAME
