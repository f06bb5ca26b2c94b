"""PyTorch's own optimizers, with a rate for each part. No engine brings its own, so nothing compiles at start."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from seetune.config.schema import OptimizerSettings
from seetune.core.hubs import import_extra
from seetune.core.parts import Part
from seetune.training.engines.moments import ADAM_KEYS, EightBitMoments, Moments


@cache
def _eight_bit_adamw() -> type[Optimizer]:
    stock: Any = import_extra("bitsandbytes", "optim").optim.AdamW8bit

    class AdamW8bit(stock):
        @torch.no_grad()
        def step(self) -> None:
            """bitsandbytes' own waits for the device after every tensor, which only paged state needs."""
            for group_number, group in enumerate(self.param_groups):
                for number, parameter in enumerate(group["params"]):
                    if parameter.grad is not None:
                        self.update_step(group, parameter, group_number, number)

    return AdamW8bit


@dataclass(frozen=True)
class OptimizerRecipe:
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
        return (EightBitMoments if self.settings.eight_bit else Moments)(optimizer)


def set_rate_factor(optimizer: Any, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
