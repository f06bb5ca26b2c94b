"""A model's rotary positions, as llama.cpp reads them."""

import math
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from seetune.commands.export.gguf.architectures import Architecture, cannot_run, head_width

_FIXED_FOR_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_TOO_SLOW_TO_MATTER = 1e-3
"""In radians per token. Qwen3-VL has two frequencies that llama.cpp does not turn, and they are below 1e-6."""


def parameters_of(text: Any) -> dict[str, Any]:
    """Returns the rotary settings of the layers with full attention."""
    return text.rope_parameters.get("full_attention", text.rope_parameters)


def _turned(text: Any) -> int:
    return int(head_width(text) * parameters_of(text).get("partial_rotary_factor", 1.0))


def _plain_frequencies(text: Any) -> Tensor:
    return parameters_of(text)["rope_theta"] ** -(torch.arange(0, _turned(text), 2) / _turned(text))


def add_rope(metadata: GGUFWriter, text: Any, table: Architecture) -> None:
    """`dynamic` scaling needs no key, since it starts only beyond the model's context."""
    rope = parameters_of(text)
    kind = rope["rope_type"]
    if kind not in table.rope_types:
        raise cannot_run(f"{text.model_type} with the rope_type {kind}")
    if table.pairs_rotary and _turned(text) != head_width(text):
        raise cannot_run(f"{text.model_type} with a partial_rotary_factor")
    metadata.add_rope_freq_base(rope["rope_theta"])
    metadata.add_rope_dimension_count(_turned(text))
    if local := text.rope_parameters.get("sliding_attention"):
        if local["rope_type"] != "default":
            raise cannot_run(f"sliding layers with the rope_type {local['rope_type']}")
        metadata.add_rope_freq_base_swa(local["rope_theta"])
    if table.axes:
        metadata.add_rope_dimension_sections([*_sections(text, table), 0])
    if kind == "linear":
        metadata.add_rope_scaling_type(RopeScalingType.LINEAR)
        metadata.add_rope_scaling_factor(rope["factor"])
    elif kind == "yarn":
        _add_yarn(metadata, text)
    elif kind == "longrope":
        metadata.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](text)[1])


def _add_yarn(metadata: GGUFWriter, text: Any) -> None:
    rope = parameters_of(text)
    for key, fixed in _FIXED_FOR_YARN.items():
        if rope.get(key) not in (None, fixed):
            raise cannot_run(f"YaRN with {key}: {rope[key]}")
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or text.max_position_embeddings / original
    metadata.add_rope_scaling_type(RopeScalingType.YARN)
    metadata.add_rope_scaling_factor(factor)
    metadata.add_rope_scaling_orig_ctx_len(original)
    # llama.cpp multiplies this by the factor of YaRN's paper.
    metadata.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["yarn"](text)[1] / (0.1 * math.log(factor) + 1))


def _sections(text: Any, table: Architecture) -> list[int]:
    named = list(parameters_of(text).get("mrope_section", table.sections))
    if table.axes == "blocks":
        return named
    # transformers gives every third frequency to the height and to the width, as far as they go, and the rest to time.
    frequencies = _plain_frequencies(text).tolist()
    height, width = (len(frequencies[axis : 3 * named[axis] : 3]) for axis in (1, 2))
    sections = [len(frequencies) - height - width, height, width]
    unturned = [frequency for number, frequency in enumerate(frequencies) if number >= 3 * sections[number % 3]]
    if max(unturned, default=0) > _TOO_SLOW_TO_MATTER:
        raise cannot_run(f"the mrope_section {named} with heads of this size")
    return sections


def rope_tensors(text: Any) -> dict[str, Tensor]:
    """Returns the divisors of the frequencies, for the kinds of scaling that llama.cpp reads from a tensor."""
    kind = parameters_of(text)["rope_type"]
    # For LongRoPE, llama.cpp chooses by the size of its cache and not by a prompt's length, so both are the short ones.
    names = {"llama3": ["rope_freqs"], "longrope": ["rope_factors_short", "rope_factors_long"]}.get(kind, [])
    return {f"{name}.weight": _plain_frequencies(text) / ROPE_INIT_FUNCTIONS[kind](text)[0] for name in names}
