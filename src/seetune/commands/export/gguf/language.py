"""The sizes and settings of a language model, as the keys of model.gguf.

They come from transformers' config object, which has read either spelling of config.json and filled in its defaults.
"""

from typing import Any

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter

from seetune.commands.export.gguf.architectures import Architecture, architecture_of, cannot_run, head_width
from seetune.commands.export.gguf.rope import add_rope, parameters_of
from seetune.commands.export.gguf.towers import deepstack_layers


def language_metadata(config: Any) -> GGUFWriter:
    """Returns the keys that describe the language model. It refuses settings that llama.cpp would not apply."""
    table, text = architecture_of(config), config.get_text_config()
    _refuse_other_layers(text, table)
    metadata = GGUFWriter(None, MODEL_ARCH_NAMES[table.arch])
    metadata.add_block_count(text.num_hidden_layers)
    metadata.add_context_length(context_of(config)[0])
    metadata.add_embedding_length(text.hidden_size)
    if width := getattr(text, "intermediate_size", None):
        metadata.add_feed_forward_length(width)
    metadata.add_head_count(text.num_attention_heads)
    metadata.add_head_count_kv(text.num_key_value_heads)
    metadata.add_key_length(head_width(text))
    metadata.add_value_length(head_width(text))
    metadata.add_layer_norm_rms_eps(text.rms_norm_eps)
    add_rope(metadata, text, table)
    if table.slides:
        metadata.add_sliding_window(text.sliding_window or text.max_position_embeddings)
        metadata.add_sliding_window_pattern(_period(text))
        _add_caps(metadata, config, table)
    if hasattr(text, "moe_intermediate_size"):
        _add_experts(metadata, text)
    if hasattr(text, "linear_num_value_heads"):
        _add_linear_attention(metadata, text)
    if table.arch in (MODEL_ARCH.QWEN3VL, MODEL_ARCH.QWEN3VLMOE):
        metadata.add_num_deepstack_layers(len(deepstack_layers(config)))
    return metadata


def context_of(config: Any) -> tuple[int, str | None]:
    """Returns the tokens up to which llama.cpp computes what the model does, and why, if the model takes more."""
    text = config.get_text_config()
    limits: list[tuple[int, str | None]] = [(text.max_position_embeddings, None)]
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
    if window and "sliding_attention" in kinds and not architecture_of(config).slides:
        limits.append((window, "llama.cpp does not apply this model's sliding window"))
    if (rope := parameters_of(text))["rope_type"] == "longrope":
        reason = "llama.cpp does not change LongRoPE's frequencies with the length of a prompt"
        limits.append((rope["original_max_position_embeddings"], reason))
    return min(limits, key=lambda limit: limit[0])


def _refuse_other_layers(text: Any, table: Architecture) -> None:
    activation = getattr(text, "hidden_activation", None) or text.hidden_act
    if activation != table.activation:
        raise cannot_run(f"{text.model_type} with the activation {activation}")
    if not (table.has_own_head or text.tie_word_embeddings):
        raise cannot_run(f"{text.model_type} without tie_word_embeddings")
    for key in ("use_bidirectional_attention", *(() if table.has_biases else ("attention_bias",))):
        if getattr(text, key, False):
            raise cannot_run(f"{text.model_type} with {key}")


def _period(text: Any) -> int:
    """Returns n if just every n-th layer has full attention, which is the only order that llama.cpp knows."""
    full = [kind == "full_attention" for kind in text.layer_types]
    period = [*full, True].index(True) + 1
    if full != [number % period == 0 for number in range(1, len(full) + 1)]:
        raise cannot_run(f"{text.model_type} with layer_types whose full attention is not evenly spaced")
    return period


def _add_caps(metadata: GGUFWriter, config: Any, table: Architecture) -> None:
    text = config.get_text_config()
    if table.arch == MODEL_ARCH.GEMMA2:
        if not (text.attn_logit_softcapping and text.final_logit_softcapping):
            raise cannot_run("gemma2 without attn_logit_softcapping or final_logit_softcapping")
        metadata.add_attn_logit_softcapping(text.attn_logit_softcapping)
    if text is config and text.final_logit_softcapping:  # transformers caps no logits of a Gemma 3 that sees
        metadata.add_final_logit_softcapping(text.final_logit_softcapping)


def _add_experts(metadata: GGUFWriter, text: Any) -> None:
    if getattr(text, "mlp_only_layers", None) or getattr(text, "decoder_sparse_step", 1) != 1:
        raise cannot_run(f"{text.model_type} with layers that have no experts")
    if text.model_type == "qwen3_moe" and not text.norm_topk_prob:  # the later models always normalize
        raise cannot_run("qwen3_moe without norm_topk_prob")
    metadata.add_expert_count(text.num_experts)
    metadata.add_expert_used_count(text.num_experts_per_tok)
    metadata.add_expert_feed_forward_length(text.moe_intermediate_size)
    if shared := getattr(text, "shared_expert_intermediate_size", None):
        metadata.add_expert_shared_feed_forward_length(shared)


def _add_linear_attention(metadata: GGUFWriter, text: Any) -> None:
    if text.linear_key_head_dim != text.linear_value_head_dim:
        raise cannot_run(f"{text.model_type} with a linear_key_head_dim that is not its linear_value_head_dim")
    metadata.add_full_attention_interval(_period(text))
    metadata.add_ssm_conv_kernel(text.linear_conv_kernel_dim)
    metadata.add_ssm_state_size(text.linear_key_head_dim)
    metadata.add_ssm_group_count(text.linear_num_key_heads)
    metadata.add_ssm_time_step_rank(text.linear_num_value_heads)
    metadata.add_ssm_inner_size(text.linear_num_value_heads * text.linear_value_head_dim)
