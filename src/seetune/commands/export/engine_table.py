"""Which serving engine runs which kind of model, by the `model_type` in config.json.

It was read from the model registries of vLLM 0.36.0 and SGLang 1.0.1, and tried with Ollama 0.24.0. A type that is not
listed gets no command, though the engine may run it.
"""

_IN_BOTH = """
    qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen3_omni_moe kimi_vl gemma3 gemma3n gemma4
    gemma4_unified glm4v glm4v_moe lfm2_vl llama4 llava minicpmv4_6 mistral3 muse_glimmer
    gemma2 gemma3_text gpt_oss llama mistral mixtral phi3 qwen2 qwen3 qwen3_moe qwen3_5_text qwen3_5_moe_text
"""
_ONLY_IN_VLLM = "granite4_vision idefics3 internvl llava_next llava_onevision paligemma qwen2_5_omni smollm3 smolvlm"

IN_VLLM = frozenset([*_IN_BOTH.split(), *_ONLY_IN_VLLM.split()])
IN_SGLANG = frozenset([*_IN_BOTH.split(), "mllama"])
LAST_VLLM = {"qwen": "0.23.0", "bamba": "0.23.0", "aya_vision": "0.24.0", "mllama": "0.10.2"}
"""The last release that ran each of these."""
TEXT_ONLY_IN_SGLANG = ("gemma3", "llama4")
"""It loads them without their vision encoder unless it is told otherwise."""
OWN_PROMPT_IN_VLLM = ("gpt_oss",)
"""It writes their prompts without the chat template."""

NOT_IN_OLLAMA = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
"""Of the types that become GGUF files."""
