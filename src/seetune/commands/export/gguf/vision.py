"""The tensors of a vision encoder and its projector, under llama.cpp's names and in its layout."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from seetune.commands.export.gguf.overview import Substitutes
from seetune.commands.export.gguf.towers import (
    GEMMA3,
    Tower,
    deepstack_layers,
    idle_units,
    tower_of,
)
from seetune.commands.export.gguf.weights import Weights
from seetune.families.base import Family

_STORED = re.compile(
    r"(?:model\.)?(?:(?:visual|vision_tower|vision_model|connector|multi_modal_projector)\.)+(.+)[._](weight|bias)"
)
"""Checkpoints nest the encoder in several ways, and an export keeps the names of its base."""
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def vision_tensors(weights: Weights, tower: Tower, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of mmproj.gguf. One that the table has no name for stays unaccounted in `weights`."""
    weights.leave_out(r"vision_(model|tower)\.head\.", "the model does not use its vision encoder's pooling head")
    for found in filter(None, map(_STORED.fullmatch, weights.names)):
        stored, module, kind = found[0], found[1], found[2]
        if not (name := tower.names.get(_LAYER.sub("{}", module))):
            continue
        layers = [int(number) for number in _LAYER.findall(module)]
        if ".deepstack." in name:  # llama.cpp numbers these mergers by the layer that they read
            if layers[0] >= len(deepstack_layers(config)):
                weights.leave_out(re.escape(stored), "what their merger adds reaches no answer")
                continue
            layers = [deepstack_layers(config)[layers[0]]]
        name, tensor = f"{name.format(*layers)}.{kind}", weights.read(stored)
        if ".ffn_" in name and (idle := idle_units(*weights.read(stored.removesuffix(kind) + "weight").shape)):
            tensor = _widened(name, tensor, idle)
        yield from _arranged(name, tensor, tower)


def _widened(name: str, tensor: Tensor, units: int) -> Tensor:
    if name.endswith("ffn_down.bias"):
        return tensor
    return pad(tensor, (0, 0, 0, units) if name.endswith(("ffn_up.weight", "ffn_gate.weight")) else (0, units))


def _arranged(name: str, tensor: Tensor, tower: Tower) -> Iterator[tuple[str, Tensor]]:
    if tensor.ndim == 5:  # Qwen's patches span two frames, and llama.cpp has a flat kernel for each
        yield from zip((name, f"{name}.1"), tensor.unbind(2), strict=True)
    elif "attn_qkv" in name and not tower.fuses_qkv:
        yield from zip((name.replace("qkv", part) for part in "qkv"), tensor.chunk(3), strict=True)
    elif "soft_emb_norm" in name:  # Gemma stores the scale less 1
        yield name, tensor.float() + 1
    else:
        yield name, tensor


def picture_notes(family: Family, substitutes: Substitutes) -> list[str]:
    """Returns what no file or flag makes llama.cpp do as training did, as sentences for the console and the card."""
    if not (tower := tower_of(family.config)):
        return []
    notes = [
        "llama.cpp resizes pictures with filters of its own, and ignores their EXIF turn and their transparency. "
        "`seetune eval RUN --endpoint URL` shows what that does to the scores."
    ]
    if tower is GEMMA3:
        notes.append("llama.cpp pads a picture to a square, where training stretched it. Send square pictures.")
    if family.vision.tokens_of_only_tile():
        notes.append(
            "Training showed each picture as one tile, as llama.cpp's build 9222 does. Later builds add a second tile."
        )
    if substitutes.absorbed:
        notes.append("A picture that does not begin its message gets one token more than in training.")
    if substitutes.joined_before:
        notes.append("In a prompt, an indented line after a blank one may get one token more than in training.")
    return notes
