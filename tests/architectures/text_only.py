"""Text models. Their templates take a string as content, and not a list of parts."""

import transformers

from architectures.shapes import DECODER, MIXED_LAYERS, WINDOW
from architectures.templates import LLAMA3, LLAMA3_DATES, LLAMA3_MARKS, QWEN_SYSTEM, chatml, turns
from architectures.vocabularies import bytes_tokenizer, words_of


def qwen3_text():
    tokenizer = bytes_tokenizer(["<|im_start|>"], "<|im_end|>", plain=["<think>", "</think>"])
    thought = "{{ '<think>\\n\\n</think>\\n\\n' if loop.last and m.role == 'assistant' }}"
    tokenizer.chat_template = chatml(thought + "{{ m.content if m.content is string }}")
    return transformers.Qwen3Config(**DECODER, **words_of(tokenizer), head_dim=8, tie_word_embeddings=True), tokenizer


def llama3_text():
    tokenizer = bytes_tokenizer(LLAMA3_MARKS, "<|eot_id|>", "<|begin_of_text|>", True)
    frames = LLAMA3 | {"system": [LLAMA3["system"][0] + LLAMA3_DATES, "<|eot_id|>"]}
    tokenizer.chat_template = turns(
        "<|begin_of_text|>", frames, "{{ m.content | trim }}", frames["assistant"][0], "".join(frames["system"])
    )
    return transformers.LlamaConfig(**DECODER, **words_of(tokenizer)), tokenizer


def smollm2_text():
    tokenizer = bytes_tokenizer([], "<|im_end|>", "<|im_start|>")
    tokenizer.chat_template = chatml("{{ '' + m.content }}", system=QWEN_SYSTEM)
    return transformers.LlamaConfig(**DECODER, **words_of(tokenizer), tie_word_embeddings=True), tokenizer


def in_chatml(config_class, **text):
    tokenizer = bytes_tokenizer(["<|im_start|>"], "<|im_end|>")
    tokenizer.chat_template = chatml("{{ '' + m.content }}")
    return config_class(**DECODER | words_of(tokenizer) | text), tokenizer


def gemma2_text():
    """The caps on attention scores and on logits are low enough to matter."""
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
    return in_chatml(transformers.Gemma2Config, **MIXED_LAYERS, **caps, query_pre_attn_scalar=8)


def gpt_oss_text():
    """Each head has a sink, which takes a share of its attention."""
    return in_chatml(transformers.GptOssConfig, **MIXED_LAYERS, num_local_experts=4, num_experts_per_tok=2)


def bamba_text():
    """A Mamba layer, whose state runs along the whole row."""
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": WINDOW}
    return in_chatml(transformers.BambaConfig, **mamba, attn_layer_indices=[1])


def phi3_text():
    """A row of more than 100 tokens has other rotary frequencies than a shorter one."""
    rotary = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    lengths = {"original_max_position_embeddings": 100, "max_position_embeddings": 4096}
    return in_chatml(transformers.Phi3Config, **lengths, rope_parameters=rotary)
