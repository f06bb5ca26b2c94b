"""What the generic family cannot measure, by model type. Most models need no entry."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seetune.families.box_formats import GEMMA_4, GLM, INTERNVL, LIKE_QWEN, PALIGEMMA, BoxFormat
from seetune.families.processor_vision import ProcessorVision
from seetune.families.vision import DEFAULT_MAX_PIXELS


class CrossAttentionVision(ProcessorVision):
    """Llama 3.2 Vision's images, which have one token each. A mask says which of their tiles each token sees."""

    def _for_tokens(self, inputs: dict[str, Any], input_ids: Tensor) -> dict[str, Any]:
        from transformers.models.mllama import processing_mllama  # slow, and of no use to other models

        tiles = inputs["aspect_ratio_mask"]
        spans = [processing_mllama.get_cross_attention_token_mask(row, self.image_slot) for row in input_ids.tolist()]
        mask = processing_mllama.convert_sparse_cross_attention_mask_to_dense(
            spans, tiles.sum(-1).tolist(), tiles.shape[-1], input_ids.shape[1]
        )
        return inputs | {"cross_attention_mask": torch.from_numpy(mask)}


@dataclass(frozen=True)
class Declared:
    """The facts of one model type."""

    boxes: BoxFormat | None = None
    """As its makers document it."""
    max_pixels: int | None = None
    """For a processor whose `size` is a range of areas: the limit of an image, unless the run has its own."""
    vision: type[ProcessorVision] = ProcessorVision
    thinker: str = ""
    """The class of the part that reads and writes text, for a checkpoint that also holds one that speaks."""
    answer_types: bool = False
    """As in `StockDecoder`."""


DECLARED = {
    "gemma4": Declared(GEMMA_4),
    "gemma4_unified": Declared(GEMMA_4),
    "glm4v": Declared(GLM),
    "glm4v_moe": Declared(GLM),
    "glm46v": Declared(GLM),
    "internvl": Declared(INTERNVL),
    "mllama": Declared(vision=CrossAttentionVision),
    "paligemma": Declared(PALIGEMMA, answer_types=True),
    "qwen2_5_omni": Declared(LIKE_QWEN, DEFAULT_MAX_PIXELS, thinker="Qwen2_5OmniThinkerForConditionalGeneration"),
    "qwen3_omni_moe": Declared(LIKE_QWEN, DEFAULT_MAX_PIXELS, thinker="Qwen3OmniMoeThinkerForConditionalGeneration"),
    "qwen4": Declared(LIKE_QWEN, DEFAULT_MAX_PIXELS),
}
