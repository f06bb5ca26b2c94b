"""PyTorch's own optimizers, with a rate for each part. No engine brings its own, so nothing compiles at start."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from seetune.config.schema import OptimizerSettings
from seetune.core.hubs import import_extra
from seetune.core.parts import Part

ADAM_KEYS = ("exp_avg", "exp_avg_sq")


@cache
def _eight_bit_adamw() -> type[Optimizer]:
    stock: Any = import_extra("bitsandbytes", "optim").optim.AdamW8bit

    class AdamW8bit(stock):
        """bitsandbytes' AdamW without its wait for the device after every tensor, which only paged state needs."""

        @torch.no_grad()
        def step(self) -> None:
            for group_number, group in enumerate(self.param_groups):
                for number, parameter in enumerate(group["params"]):
                    if parameter.grad is not None:
                        self.update_step(group, parameter, group_number, number)

    return AdamW8bit


class Moments:
    """An optimizer's state, as tensors of their parameters' shape."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def allocate(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Makes the state before the first step, since the rehearsal needs its memory and a resume its tensors."""
        if not isinstance(self._optimizer, AdamW):
            return
        if tensors is None:
            tensors = [tensor for group in self._optimizer.param_groups for tensor in group["params"]]
        for tensor in tensors:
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
        """Returns the codes, their values and each block's scale. A small tensor is in float32, without those two."""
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


@dataclass(frozen=True)
class OptimizerRecipe:
    """The settings from which an engine builds its optimizer, once it has placed the parameters."""

    settings: OptimizerSettings
    part_of: Callable[[str], Part]

    @property
    def kind(self) -> type[Optimizer]:
        if self.settings.eight_bit:
            return _eight_bit_adamw()
        return SGD if self.settings.optim == "sgd" else AdamW

    @property
    def options(self) -> dict[str, Any]:
        if self.kind is SGD:
            return {}
        settings = self.settings
        options = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
        return options if settings.eight_bit else options | {"fused": True}

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("weight",) if self.kind is SGD else ("weight", *ADAM_KEYS)

    def groups(self, trained: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        grouped = defaultdict(list)
        for name, parameter in trained.items():
            ratio = (self.settings.loraplus_lr_ratio or 1) if ".lora_B." in name else 1
            decay = self.settings.weight_decay if parameter.ndim > 1 else 0.0
            part = self.part_of(name)
            grouped[part, self.settings.rate_of(part) * ratio, decay].append(parameter)
        return [
            {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay, "part": part}
            for (part, rate, decay), parameters in grouped.items()
        ]

    def build(self, trained: dict[str, nn.Parameter]) -> Optimizer:
        return self.kind(self.groups(trained), **self.options)

    def moments(self, optimizer: Optimizer) -> Moments:
        return EightBitMoments(optimizer) if self.settings.eight_bit else Moments(optimizer)


def set_rate_factor(optimizer: Any, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
