"""What the merged model makes of a probe, computed in float32 whatever type it is stored in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seetune.commands.export.gguf.probes import Probe
from seetune.commands.export.reloading import probe_logits, stock_model
from seetune.families.base import Family
from seetune.inference.generation import stock_inputs


class Reference:
    """The merged export on the CPU. Half precision would itself be further from the truth than llama.cpp may be."""

    def __init__(self, merged: Path, family: Family) -> None:
        self._family = family
        self._model = stock_model(str(merged))
        layers = self._model.get_decoder().layers
        of_layers = {id(parameter) for parameter in layers.parameters()}
        for parameter in self._model.parameters():
            parameter.data = parameter.data if id(parameter) in of_layers else parameter.data.float()
        for layer in layers:
            _widen_while_running(layer)

    def log_probs(self, probe: Probe) -> Tensor:
        """Returns those of the answer's first token."""
        pixels = [self._family.vision.pixels(probe.prompt.media[0], [probe.picture])] if probe.picture else []
        return probe_logits(self._model, stock_inputs([probe.prompt], pixels, self._family))[-1].log_softmax(-1)

    @contextmanager
    def with_older_positions(self, probe: Probe) -> Iterator[None]:
        """Stretches Qwen3-VL's table of positions over the picture as llama.cpp's build 9222 does.

        That treats the table as a picture, where transformers and later builds put its corners on the corner patches.
        """
        encoder = self._model.model.visual
        table, (_, rows, columns) = encoder.pos_embed.weight.data, probe.prompt.media[0].grid
        square = table.T.unflatten(1, (math.isqrt(len(table)), -1))
        stretched = nn.functional.interpolate(square[None], (rows, columns), mode="bilinear", antialias=True)[0]
        by_token = stretched.view(-1, rows // 2, 2, columns // 2, 2).permute(1, 3, 2, 4, 0).flatten(0, 3)
        encoder.pos_embed.weight.data = torch.zeros_like(table)
        with encoder.patch_embed.register_forward_hook(lambda _, __, patches: patches + by_token):
            yield
        encoder.pos_embed.weight.data = table


def _widen_while_running(layer: nn.Module) -> None:
    """Only one layer at a time takes twice its memory."""
    stored = [(parameter, parameter.data) for parameter in layer.parameters()]

    def widen(*_: Any) -> None:
        for parameter, values in stored:
            parameter.data = values.float()

    def restore(*_: Any) -> None:
        for parameter, values in stored:
            parameter.data = values

    layer.register_forward_pre_hook(widen)
    layer.register_forward_hook(restore)
