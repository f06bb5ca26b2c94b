"""Toys of the language models that become GGUF files, and their conversion."""

import json
from functools import partial

import pytest
import torch
import toys
import transformers
from architectures.shapes import DECODER, MIXED_LAYERS
from architectures.templates import chatml
from architectures.vocabularies import words_of
from serving import opened, side_files

from seetune.commands.export.gguf.language_tensors import language_tensors
from seetune.commands.export.gguf.llama_server import find_llama_server, llama_server
from seetune.commands.export.gguf.overview import substitutes_of
from seetune.commands.export.gguf.run import model_metadata, refuse_unconvertible
from seetune.commands.export.gguf.template import chat_template
from seetune.commands.export.gguf.tokenizer import add_name
from seetune.commands.export.gguf.weights import Weights
from seetune.commands.export.gguf.writer import write_gguf

needs_server = pytest.mark.skipif(not find_llama_server(), reason="llama-server is not installed")
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 4.0}
LONG = PLAIN | {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [8.0] * 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "rope_parameters": PLAIN | {"partial_rotary_factor": 0.5},
}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
TWO_ROPES = {"full_attention": LINEAR, "sliding_attention": PLAIN | {"rope_theta": 10.0}}
TEXT_MODELS = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3, "head_dim": 16}),
    "smollm2": ("Llama", {"tie_word_embeddings": True}),
    "dynamic": ("Llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}),
    "mistral": ("Mistral", {"sliding_window": 256}),
    "qwen2": ("Qwen2", {}),
    "yarn": ("Qwen2", {"rope_parameters": YARN}),
    "yarn with its own factor": ("Qwen3", {"head_dim": 16, "rope_parameters": YARN | {"attention_factor": 1.5}}),
    "qwen3": ("Qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5_text": ("Qwen3_5Text", DELTA),
    "qwen3_5_moe_text": ("Qwen3_5MoeText", DELTA | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "gemma2": ("Gemma2", MIXED_LAYERS | CAPS | {"query_pre_attn_scalar": 4}),
    "gemma3_text": ("Gemma3Text", MIXED_LAYERS | {"query_pre_attn_scalar": 4, "rope_parameters": TWO_ROPES}),
    "phi3": ("Phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 256}),
    "partly turned": ("Phi3", {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}}),
}


def text_config(name, **changes):
    kind, own = TEXT_MODELS[name]
    sizes = DECODER | {"max_position_embeddings": 512, "rope_parameters": PLAIN}
    return getattr(transformers, f"{kind}Config")(**json.loads(json.dumps(sizes | own | changes)))


def text_toy(name, folder, tokenizer=None, **changes):
    if tokenizer is None:
        tokenizer = toys.byte_tokenizer(toys.QWEN_SPECIALS, eos_token="<|im_end|>")
    tokenizer.chat_template = tokenizer.chat_template or chatml("{{ '' + m.content }}")
    config = text_config(name, **words_of(tokenizer) | {"vocab_size": len(tokenizer) + 5} | changes)
    torch.manual_seed(0)
    toys.stirred(transformers.AutoModelForCausalLM.from_config(config)).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def converted(base, folder, stops=(), **settings):
    """Converts a checkpoint as an export of it is converted, without the slow reload. Returns the file."""
    family, _ = side_files(base, folder, **settings)
    run, weights = opened(base, **settings), Weights(base)
    refuse_unconvertible(family, run.config)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*stops, family.stop_id]}))
    metadata = model_metadata(folder, run, family)
    add_name(metadata, folder.name)
    metadata.add_chat_template(chat_template(folder, family, substitutes_of(family)))
    write_gguf(folder / "model.gguf", metadata, partial(language_tensors, weights, family.config), "f16")
    weights.leave_out("visual|vision|connector|projector", "they read pictures")
    weights.require_accounted()
    return folder / "model.gguf"


def served(file):
    return llama_server(file, flags=["--threads", "1", "--ctx-size", "512", "--no-warmup"])
