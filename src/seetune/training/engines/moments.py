"""An optimizer's state, as tensors of their parameters' shape."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from seetune.core.hubs import import_extra

ADAM_KEYS = ("exp_avg", "exp_avg_sq")


class Moments:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def allocate(self, tensors: Iterable[Tensor] | None = None) -> None:
        """AdamW would wait for its first step, but the rehearsal needs its memory and a resume its tensors."""
        if isinstance(self._optimizer, torch.optim.AdamW):
            for tensor in tensors or (tensor for group in self._optimizer.param_groups for tensor in group["params"]):
                moments = {key: torch.zeros_like(tensor) for key in ADAM_KEYS}
                self._optimizer.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}

    def read(self, parameter: Tensor, key: str) -> Tensor:
        return self._optimizer.state[parameter][key]

    def write(self, parameter: Tensor, key: str, value: Tensor) -> None:
        self.read(parameter, key).copy_(value)

    def set_update_count(self, updates: int) -> None:
        for state in self._optimizer.state.values():
            if "step" in state:
                state["step"].fill_(updates)


class EightBitMoments(Moments):
    """bitsandbytes' state. Checkpoints hold it in float32 like any other, so either optimizer can resume the other."""

    BLOCK = 256

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._functional = import_extra("bitsandbytes.functional", "optim")

    def allocate(self, tensors: Iterable[Tensor] | None = None) -> None:
        for group_number, group in enumerate(self._optimizer.param_groups):
            for number, parameter in enumerate(group["params"]):
                self._optimizer.init_state(group, parameter, group_number, number)

    def _parts(self, parameter: Tensor, key: str) -> tuple[Tensor, Any, Any]:
        """The codes, their meanings and each block's scale. A small tensor is held in float32, without those two."""
        state, number = self._optimizer.state[parameter], ADAM_KEYS.index(key) + 1
        return state[f"state{number}"], state.get(f"qmap{number}"), state.get(f"absmax{number}")

    def read(self, parameter: Tensor, key: str) -> Tensor:
        held, code, scales = self._parts(parameter, key)
        if code is None:
            return held
        return self._functional.dequantize_blockwise(held, absmax=scales, code=code, blocksize=self.BLOCK)

    def write(self, parameter: Tensor, key: str, value: Tensor) -> None:
        held, code, scales = self._parts(parameter, key)
        if code is not None:
            value, state = self._functional.quantize_blockwise(value, code=code, blocksize=self.BLOCK)
            scales.copy_(state.absmax)
        held.copy_(value)

    def set_update_count(self, updates: int) -> None:
        for state in self._optimizer.state.values():
            state["step"] = updates
