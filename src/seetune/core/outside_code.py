"""Keeps our libraries from fetching code from the Hugging Face hub, which they do unasked."""

import logging
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

OWN_CODE_ONLY = {"use_kernels": False, "trust_remote_code": False}
"""For a model's `from_pretrained`. transformers would swap in kernels from the hub whenever a GPU changes its mode."""


def forget_kernel_names(model_config: Any) -> None:
    """Clears the attention and experts kernels that config.json names, since transformers would fetch them."""
    model_config._attn_implementation = None
    model_config._experts_implementation = None


@cache
def preload_bitsandbytes() -> None:
    """Imports bitsandbytes safely. Call it before anything else can import it, as PEFT does for each adapter.

    On a CPU with AVX-512 bfloat16, that import fetches a kernel through the package `kernels`, so this hides it.
    """
    if not find_spec("bitsandbytes"):
        return
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing it
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
