"""The tensors of a language model, under llama.cpp's names and in its layout."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from gguf import get_tensor_name_map
from torch import Tensor

from seetune.commands.export.gguf.architectures import Architecture, architecture_of, cannot_run, head_width
from seetune.commands.export.gguf.rope import rope_tensors
from seetune.commands.export.gguf.weights import Weights

_STORED = re.compile(r"(?:(?:model|language_model|text_model)\.)*((?:embed_tokens|layers|norm|lm_head)\..+)")
"""Checkpoints nest the language model in several ways, and an export keeps the names of its base."""
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(.+)")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def language_tensors(weights: Weights, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of model.gguf. One that llama.cpp has no name for stays unaccounted in `weights`."""
    table, text = architecture_of(config), config.get_text_config()
    weights.leave_out(r"rotary_emb\.inv_freq$", "llama.cpp computes the rotary frequencies itself")
    weights.leave_out(r"^(model\.)?mtp\.", "the layers that draft further tokens were not tuned")
    stored = {found[1]: found[0] for found in map(_STORED.fullmatch, weights.names) if found}
    if _HEAD in stored and torch.equal(weights.read(stored[_HEAD]), weights.read(stored[_EMBEDDING])):
        weights.leave_out(re.escape(stored[_HEAD]), "the output head is the embedding")
    elif _HEAD in stored and not table.has_own_head:
        raise cannot_run(f"{text.model_type} with an output head that is not its embedding")
    names = get_tensor_name_map(table.arch, text.num_hidden_layers)

    def gguf_name(name: str) -> str | None:
        name = name.replace("dt_bias", "dt_proj.bias")
        return names.get_name(name if name == _HEAD else f"model.{name}", try_suffixes=(".weight", ".bias"))

    yield from rope_tensors(text).items()
    for name, own in stored.items():
        if own in weights.left_out:
            continue
        if ".experts." in name:
            yield from ((gguf_name(part) or part, stack) for part, stack in _experts(name, stored, weights, text))
        elif known_as := gguf_name(name):
            yield known_as, _arranged(name, weights.read(own), text, table)


def _experts(name: str, stored: dict[str, str], weights: Weights, text: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields each projection as one stack. A checkpoint has a tensor for each expert, or stacks with gate and up."""
    if one := _EXPERT.fullmatch(name):
        layer, number, projection = one.groups()
        if number == "0":
            each = [weights.read(stored[f"{layer}.{n}.{projection}"]) for n in range(text.num_experts)]
            yield f"{layer}.{projection}", torch.stack(each)
        return
    layer, _, projection = name.removesuffix(".weight").rpartition(".")
    stack, is_down = weights.read(stored[name]), projection == "down_proj"
    if stack.shape[-1] != (text.moe_intermediate_size if is_down else text.hidden_size):
        stack = stack.mT  # as Qwen3-VL was published
    parts = ("down_proj",) if is_down else ("gate_proj", "up_proj")
    yield from zip((f"{layer}.{part}.weight" for part in parts), stack.chunk(len(parts), 1), strict=True)


def _arranged(name: str, tensor: Tensor, text: Any, table: Architecture) -> Tensor:
    if ".linear_attn." in name:
        return _of_linear_attention(name.partition(".linear_attn.")[2], tensor, text)
    if table.shifts_norms and name.endswith("norm.weight"):
        tensor = tensor.float() + 1
    if table.pairs_rotary and re.search(r"\.[qk]_proj\.", name):
        return tensor.unflatten(0, (-1, 2, head_width(text) // 2)).transpose(1, 2).reshape(tensor.shape)
    last_of_query = "q_proj" if text.model_type == "gemma2" else "q_norm"
    if table.layers_of_27b and f".{last_of_query}." in name:
        is_27b = text.num_hidden_layers == table.layers_of_27b
        assumed = text.hidden_size // text.num_attention_heads if is_27b else head_width(text)
        return tensor.float() * (assumed / text.query_pre_attn_scalar) ** 0.5
    return tensor[0] if ".shared_expert_gate." in name else tensor


def _of_linear_attention(name: str, tensor: Tensor, text: Any) -> Tensor:
    """transformers puts the value heads of one key head side by side, and llama.cpp goes round the key heads."""
    keys, values = text.linear_num_key_heads, text.linear_num_value_heads

    def going_round(heads: Tensor) -> Tensor:
        return heads.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).reshape(heads.shape)

    if name == "norm.weight":
        return tensor
    if name == "out_proj.weight":
        return going_round(tensor.T).T
    if name in ("in_proj_qkv.weight", "conv1d.weight"):
        rows, first_value = tensor.flatten(1), 2 * keys * text.linear_key_head_dim
        return torch.cat([rows[:first_value], going_round(rows[first_value:])])
    return going_round(-tensor.float().exp() if name == "A_log" else tensor)
