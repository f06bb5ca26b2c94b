"""A whole model on one device, for passes without gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seetune.core.batch import Batch, Prediction


class Holder:
    in_lockstep = False

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self._device = model, device
        self.wrapped: nn.Module = self._distribute()

    def _distribute(self) -> nn.Module:
        self.model.place(self.model, self._device)
        return self.model

    @torch.no_grad()
    def forward(self, batch: Batch) -> Prediction:
        return self.model.eval()(batch)

    @torch.no_grad()
    def with_stock(self, work: Callable[[Any], Tensor]) -> Tensor:
        return self.model.eval()(work)
