"""Qwen3-VL and Qwen3.5, dense and with experts: Qwen2-VL's images, with a video's time written as text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen3VLVideoProcessor
from transformers.image_utils import SizeDict
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as fit_clip
from transformers.vision_utils import get_vision_interpolation_indices_and_weights

from seetune.config.schema import MediaSettings
from seetune.core.batch import Batch
from seetune.core.conversation import Visual
from seetune.core.events import Reporter
from seetune.core.example import Media
from seetune.families.base import FamilySpec
from seetune.families.box_formats import QWEN_JSON
from seetune.families.decoder import Decoder
from seetune.families.qwen2_vl import Qwen2VLVision
from seetune.families.vision import VideoSampling, pixel_limits, run_block


class Qwen3VLVision(Qwen2VLVision):
    """Qwen2-VL's vision encoder, with a table of positions and with deepstack.

    Deepstack means that a few inner layers have mergers too, whose output is added to the first language layers'.
    """

    video_processor_class = Qwen3VLVideoProcessor
    boxes = QWEN_JSON

    def __init__(self, name: str, model_config: Any, processor: Any, media: MediaSettings, report: Reporter) -> None:
        super().__init__(name, model_config, processor, media, report)
        if getattr(model_config.vision_config, "deepstack_visual_indexes", None):
            self.part_paths = {"model.visual.deepstack_merger_list": "projector", **self.part_paths}

    def _limit_videos(self, videos: Any, media: MediaSettings) -> None:
        """The processor's `size` is for a whole clip. It has a cap per frame too, which it counts in tokens."""
        videos.size = pixel_limits(videos.size, media.video_min_pixels, media.video_max_pixels)
        videos.cap_pixels_per_frame = media.video_pixels_per == "frame"
        if videos.cap_pixels_per_frame:
            videos.max_video_tokens = max(media.video_max_pixels // (videos.patch_size * videos.merge_size) ** 2, 1)
            whole_clip = media.video_max_pixels * media.video_maxlen
            videos.size = SizeDict(shortest_edge=videos.size.shortest_edge, longest_edge=whole_clip)

    def _fit(self, source: Visual, canvas: tuple[int, int], largest: float | None) -> tuple[int, int]:
        if source.kind == "image":
            return super()._fit(source, canvas, largest)
        videos, side = self._videos, self._videos.patch_size * self._merge
        frames = max(source.frames, videos.temporal_patch_size)
        if videos.cap_pixels_per_frame:
            largest = largest or self._largest_frame()
        largest = largest * frames if largest else videos.size.longest_edge
        smallest = min(source.min_pixels * frames if source.min_pixels else videos.size.shortest_edge, largest)
        return fit_clip(frames, canvas[1], canvas[0], videos.temporal_patch_size, side, smallest, largest)

    def _markup(self, media: Media) -> str:
        source, steps = media.source, media.grid[0]
        if source.kind == "image":
            return super()._markup(media)
        times = np.array(source.seconds)
        times = np.pad(times, (0, steps * self._videos.temporal_patch_size - len(times)), mode="edge")
        slots = f"<|vision_start|>{'<|video_pad|>' * (media.tokens // steps)}<|vision_end|>"
        return "".join(f"<{time:.1f} seconds>{slots}" for time in times.reshape(steps, -1).mean(1))

    def _slot_runs(self, media: Media) -> list[np.ndarray]:
        return [np.zeros(1, dtype=np.int64)] * media.grid[0]

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        side = int(self.config.vision_config.num_position_embeddings**0.5)
        grids = torch.tensor([item.grid for item in media])
        corners, weights = get_vision_interpolation_indices_and_weights(grids, side, "bilinear", True, self._merge)
        return super().encoder_inputs(media, pixels) | {"corners": corners, "corner_weights": weights[:, :, None]}

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Returns the last layer's output, and beside it each deepstack layer's."""
        encoder = model.model.visual
        hidden = encoder.patch_embed(self.normalized(inputs["pixels"]))
        hidden = hidden + (encoder.pos_embed(inputs["corners"]) * inputs["corner_weights"]).sum(1).to(hidden.dtype)
        rotary = encoder.rotary_emb(hidden, inputs["position_ids"])
        inner = []
        for number, block in enumerate(encoder.blocks):
            hidden = run_block(block, hidden, rotary, inputs["frames"])
            if number in getattr(encoder, "deepstack_visual_indexes", ()):
                inner.append(hidden)
        return torch.stack([hidden, *inner], dim=1)

    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        mergers = [model.model.visual.merger, *getattr(model.model.visual, "deepstack_merger_list", ())]
        return torch.stack([merger(encoded[:, level].contiguous()) for level, merger in enumerate(mergers)], dim=1)

    def video_sampling(self) -> VideoSampling:
        videos = self._videos
        # Its processor refuses a single frame, which training doubles.
        fewest, most = (max(count, videos.temporal_patch_size) for count in (videos.min_frames, videos.max_frames))
        smallest = videos.size.shortest_edge // fewest
        return VideoSampling(videos.fps, fewest, most, smallest, self._largest_frame(), samples_again=False)

    def _largest_frame(self) -> int:
        videos = self._videos
        if videos.cap_pixels_per_frame:
            return videos.max_video_tokens * (videos.patch_size * self._merge) ** 2
        return videos.size.longest_edge

    def serving_notes(self) -> list[str]:
        if not self._videos.cap_pixels_per_frame:
            return []
        return [
            f"transformers 4 knows no limit per frame. There, give the processor a `size` for each video whose "
            f"`longest_edge` is {self._largest_frame()} times its sampled frames."
        ]


class DeepstackDecoder(Decoder):
    """A language model whose features have levels. The first fills the slots, and each other adds to one layer."""

    def forward(self, model: Any, batch: Batch, features: Tensor | None, **options: Any) -> Tensor:
        if features is not None and features.shape[1] > 1:
            added = features.new_zeros(len(batch.input_ids), *features.shape[1:])
            options["deepstack_visual_embeds"] = added.index_copy(0, batch.media_slots, features).unbind(1)[1:]
            # A mask of the slots would make the host wait for the device. This "mask" picks the batch's one row.
            options["visual_pos_masks"] = batch.input_ids.new_zeros(1)
        return super().forward(model, batch, None if features is None else features[:, 0], **options)


QWEN3_VL = FamilySpec(
    name="Qwen3-VL",
    templates=("qwen3_vl", "qwen3_vl_nothink"),
    vision=Qwen3VLVision,
    decoder=DeepstackDecoder(),
    fused=(
        *("Qwen3VLTextRMSNorm", "Qwen3VLTextAttention", "Qwen3VLVisionAttention", "Conv3d"),
        *("Qwen3VLMoeTextRMSNorm", "Qwen3VLMoeTextAttention", "Qwen3VLMoeVisionAttention"),
    ),
)
QWEN3_5 = FamilySpec(
    name="Qwen3.5",
    templates=("qwen3_5", "qwen3_5_nothink", "qwen3_6"),
    vision=Qwen3VLVision,
    decoder=DeepstackDecoder(),
    fused=(
        *("Qwen3_5RMSNorm", "Qwen3_5Attention", "Qwen3_5VisionAttention", "Conv3d"),
        *("Qwen3_5MoeRMSNorm", "Qwen3_5MoeAttention", "Qwen3_5MoeVisionAttention"),
    ),
)
"""It has one level of features, and three language layers in four have linear attention."""
