"""While weights stay as they are, what follows from them alone is made only once.

A pass of generation has few tokens. Finding each layer's tensors, and joining and casting its adapters, would take a
large share of its time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

T = TypeVar("T")
_MADE: ContextVar[dict[Any, Any] | None] = ContextVar("made", default=None)


@contextmanager
def unchanging_weights() -> Iterator[None]:
    """Inside it, no weight may change or be sharded, no adapter be switched, and no gradient be taken."""
    before = _MADE.set({})
    try:
        yield
    finally:
        _MADE.reset(before)


def once_while_unchanging(function: Callable[..., T]) -> Callable[..., T]:
    """For a function of modules or weights, which are told apart by their identity."""

    @wraps(function)
    def remembering(*arguments: Any) -> T:
        made = _MADE.get()
        if made is None:
            return function(*arguments)
        key = function, *map(id, arguments)
        if key not in made:
            made[key] = function(*arguments), arguments  # they stay alive, so that no other object gets their id
        return made[key][0]

    return remembering
