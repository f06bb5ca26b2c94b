"""The fastest that transformers and PEFT get with Qwen2.5-VL: rows packed without padding, and Liger's kernels."""

from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

from seetune.model.attention import _SHARED_KEYS

NAME = "packed_rows"


def use_liger(model):
    from liger_kernel.transformers import apply_liger_kernel_to_qwen2_5_vl, liger_rotary_pos_emb

    apply_liger_kernel_to_qwen2_5_vl(model=model)
    # Liger replaces it under a name that transformers no longer calls.
    modeling_qwen2_5_vl.apply_rotary_pos_emb = liger_rotary_pos_emb


def pack_rows(model, collate):
    """Returns a collator that joins the rows of `collate`. The model attends within each, as with flash-attn."""
    current = {}

    def take_borders(_, arguments, options):
        current.update(borders=options.pop("borders"), longest=options.pop("longest"))
        return arguments, options

    def attend(module, query, key, value, *_, scaling, **__):
        query, key, value = (tensor[0].transpose(0, 1).to(value.dtype).contiguous() for tensor in (query, key, value))
        both = *[current["borders"]] * 2, *[current["longest"]] * 2
        return varlen_attn(query, key, value, *both, scale=scaling, window_size=(-1, 0), **_SHARED_KEYS)[None], None

    def packed(rows):
        batch = dict(collate(rows))
        positions, _ = model.model.get_rope_index(**batch)
        kept = batch.pop("attention_mask").bool()
        joined = {name: batch[name][kept][None] for name in ("input_ids", "labels", "mm_token_type_ids")}
        borders = {"borders": pad(kept.sum(1).cumsum(0), (1, 0)).int(), "longest": kept.shape[1]}
        return batch | joined | borders | {"position_ids": positions[:, kept][:, None], "use_cache": False}

    AttentionInterface.register(NAME, attend)
    model.config.text_config._attn_implementation = NAME
    model.model.register_forward_pre_hook(take_borders, with_kwargs=True)
    return packed
