"""Proof that activation checkpointing works. It is switched on through attributes that transformers may rename."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seetune.core.errors import ConfigError


class _Watch:
    """Counts the tensors that a layer keeps for the backward pass. A checkpoint takes all but the inputs for itself."""

    def __init__(self, keeps_inputs: bool) -> None:
        self.kept_too_much = False
        self._keeps_inputs = keeps_inputs
        self._allowed = 0
        self._counting = ExitStack()

    def enter(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._allowed = sum(isinstance(value, Tensor) for value in inputs) if self._keeps_inputs else 0
        self._counting.enter_context(saved_tensors_hooks(self._keep, lambda tensor: tensor))

    def leave(self, *_: Any) -> None:
        self._counting.close()

    def _keep(self, tensor: Tensor) -> Tensor:
        if tensor.numel() > 0:  # a checkpoint saves an empty tensor of its own
            self._allowed -= 1
        self.kept_too_much |= self._allowed < 0
        return tensor.detach()


@contextmanager
def checkpointing_verified(blocks: Sequence[nn.Module], recomputed: Sequence[int], offloaded: bool) -> Iterator[None]:
    """Raises `ConfigError` if one of those layers keeps its activations or, if `offloaded`, its input."""
    watches = {number: _Watch(keeps_inputs=not offloaded) for number in recomputed}
    with ExitStack() as hooks:
        for number, watch in watches.items():
            hooks.enter_context(blocks[number].register_forward_pre_hook(watch.enter))
            hooks.enter_context(blocks[number].register_forward_hook(watch.leave, always_call=True))
        try:
            yield
        finally:  # also when the pass has run out of memory, since this is then the cause
            if idle := [blocks[number] for number, watch in watches.items() if watch.kept_too_much]:
                raise ConfigError(
                    f"Activation checkpointing has no effect on {type(idle[0]).__name__} in transformers "
                    f"{version('transformers')}, so the memory plan would not hold. Install the release that seetune "
                    "asks for, or set recompute_layers: 0."
                )
