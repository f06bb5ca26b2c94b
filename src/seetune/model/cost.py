"""How much work a row is, for balancing ranks and for finding the heaviest batch."""

from typing import Any

import numpy as np
from torch import nn

from seetune.families.base import Family
from seetune.model.selection import Selection


def row_costs(
    tokens: np.ndarray, patches: np.ndarray, skeleton: Any, family: Family, selection: Selection
) -> np.ndarray:
    """Returns the layers' multiply-adds. Backward counts as two forward passes, and a frozen encoder has none."""
    language, encoder = family.decoder.layers(skeleton), family.vision.layers(skeleton)
    width = skeleton.get_input_embeddings().embedding_dim
    per_token = _weights(language) + tokens.astype(np.float64) * width * len(language)
    per_patch = _weights(encoder) * (3 if "vision" in selection.parts else 1)
    return 3 * tokens * per_token + patches.astype(np.float64) * per_patch


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
