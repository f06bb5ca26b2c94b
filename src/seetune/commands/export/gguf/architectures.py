"""Which language models become GGUF files, and how llama.cpp's layout of each differs from transformers'."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from gguf import MODEL_ARCH

from seetune.core.errors import ConfigError

_OTHERWISE = "Export it without --format gguf"


@dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's architectures."""

    arch: MODEL_ARCH
    pairs_rotary: bool = False
    """Whether llama.cpp rotates neighbouring values of a head, where transformers rotates its two halves."""
    shifts_norms: bool = False
    """Whether transformers stores a norm's weight less one."""
    axes: Literal["blocks", "interleaved"] | None = None
    """How the rotary frequencies are shared among time, height and width."""
    sections: tuple[int, ...] = ()
    """The frequencies of each axis if config.json does not name them."""
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    activation: str = "silu"
    has_biases: bool = False
    """Whether llama.cpp reads a bias for every linear layer."""
    slides: bool = False
    """Whether llama.cpp applies the model's sliding window."""
    layers_of_27b: int | None = None
    """llama.cpp reads no scale for Gemma's attention. It tells the one size with another scale by its layers."""
    has_own_head: bool = True
    """Whether llama.cpp reads an output head that is not the embedding."""


_LLAMA = Architecture(
    MODEL_ARCH.LLAMA, pairs_rotary=True, has_biases=True, rope_types=(*Architecture.rope_types, "llama3")
)
_QWEN2_VL = Architecture(MODEL_ARCH.QWEN2VL, axes="blocks", sections=(16, 24, 24))
_QWEN3_VL = Architecture(MODEL_ARCH.QWEN3VL, axes="interleaved", sections=(24, 20, 20))
_QWEN3_5 = Architecture(MODEL_ARCH.QWEN35, shifts_norms=True, axes="interleaved", sections=(11, 11, 10))
_GEMMA3 = Architecture(
    MODEL_ARCH.GEMMA3,
    shifts_norms=True,
    rope_types=("default", "linear"),
    activation="gelu_pytorch_tanh",
    slides=True,
    layers_of_27b=62,
)
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral"), _LLAMA),
    "qwen2": Architecture(MODEL_ARCH.QWEN2),
    "qwen3": Architecture(MODEL_ARCH.QWEN3),
    "qwen3_moe": Architecture(MODEL_ARCH.QWEN3MOE),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2_VL),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, arch=MODEL_ARCH.QWEN3VLMOE),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _QWEN3_5),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), replace(_QWEN3_5, arch=MODEL_ARCH.QWEN35MOE)),
    "gemma2": replace(_GEMMA3, arch=MODEL_ARCH.GEMMA2, layers_of_27b=46, has_own_head=False),
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA3),
    "phi3": Architecture(MODEL_ARCH.PHI3, rope_types=("default", "longrope")),
}
"""By the `model_type` in config.json."""
_WITH_ANY_DECODER = ("idefics3", "smolvlm")
"""Their `text_config` names the language model."""
_NOT_IN_LLAMA_CPP = ("qwen", "mllama", "paligemma", "got_ocr2", "ernie4_5_vl_moe")
"""The vision-language models that seetune trains, and for whose vision encoder llama.cpp has no code."""


def cannot_run(what: str) -> ConfigError:
    return ConfigError(f"llama.cpp cannot run {what}. {_OTHERWISE}.", "--format gguf")


def no_table(what: str) -> ConfigError:
    return ConfigError(
        f"seetune has no GGUF table for {what}, though llama.cpp may run it. {_OTHERWISE}, and try llama.cpp's "
        "convert_hf_to_gguf.py on that folder.",
        "--format gguf",
    )


def require_table(model_type: str) -> None:
    if model_type in _NOT_IN_LLAMA_CPP:
        raise cannot_run(f"models of the type {model_type}")
    if model_type not in (*ARCHITECTURES, *_WITH_ANY_DECODER):
        raise no_table(f"models of the type {model_type}")


def architecture_of(config: Any) -> Architecture:
    """Returns the table for transformers' config of a model, or refuses the model."""
    kind = config.get_text_config().model_type if config.model_type in _WITH_ANY_DECODER else config.model_type
    require_table(kind)
    return ARCHITECTURES[kind]


def head_width(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
