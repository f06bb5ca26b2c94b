"""Ways to spend less time on importing torch and transformers."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any


@contextmanager
def without_collections() -> Iterator[None]:
    """Collects no garbage in the block. Imports make a million objects, and nearly all of them stay."""
    if not gc.isenabled() or gc.get_freeze_count():  # the program manages that itself
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This moves them to the oldest generation without looking at them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def put_off_scipy() -> None:
    """Imports transformers' losses, which every model does, without the SciPy that those for object detection call."""
    name = "scipy.optimize"
    if name in sys.modules:
        return

    def linear_sum_assignment(*arguments: Any, **options: Any) -> Any:
        return import_module(name).linear_sum_assignment(*arguments, **options)

    stand_in = sys.modules[name] = ModuleType(name)
    vars(stand_in)["linear_sum_assignment"] = linear_sum_assignment
    try:
        with suppress(ImportError):  # something needs more of SciPy, and gets it from the usual import
            import_module("transformers.loss.loss_utils")
    finally:
        del sys.modules[name]
