"""Keeps our libraries from fetching or running other code than their own, which they do unasked."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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


@contextmanager
def hidden(*names: str) -> Iterator[None]:
    """Makes the import of these modules fail for a while, as if they were not installed."""
    modules: dict[str, Any] = sys.modules
    before = {name: modules[name] for name in names if name in modules}
    modules.update(dict.fromkeys(names))
    try:
        yield
    finally:
        for name in names:
            del modules[name]
        modules.update(before)


def plain_linear_attention() -> AbstractContextManager[None]:
    """For the first import of a model's code, which then stays on torch's own operations.

    transformers would import flash-linear-attention there, which takes seconds, and use it on any GPU unchecked.
    """
    return hidden("fla")


@cache
def preload_bitsandbytes() -> None:
    """Imports bitsandbytes safely. Call it before anything else can import it.

    On a CPU with AVX-512 bfloat16, that import fetches a kernel through the package `kernels`, so this hides it.
    """
    if not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing it
    with hidden("kernels"):
        import_module("bitsandbytes")
