"""Qwen2-VL and Qwen2.5-VL: images at their own aspect ratio, and three rotary positions per token."""

import math
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from seetune.config.schema import MediaSettings
from seetune.core.batch import Segments
from seetune.core.conversation import Visual
from seetune.core.events import Reporter
from seetune.core.example import Media, TokenSequence
from seetune.families.base import FamilySpec
from seetune.families.box_formats import QWEN_JSON, QWEN_TOKENS
from seetune.families.side_files import change_processor
from seetune.families.vision import (
    AS_BYTES,
    DEFAULT_MAX_PIXELS,
    ImageAreas,
    VideoSampling,
    Vision,
    levels_of,
    pixel_limits,
    run_block,
)

MAX_ASPECT_RATIO = 200
"""transformers' resize rule refuses thinner images, so those are padded."""


class Qwen2VLVision(Vision):
    """Patches at the media's own aspect ratio, of which a merger joins each square of neighbours into one token."""

    part_paths = {"model.visual.merger": "projector", "model.visual": "vision"}
    layers_path = "model.visual.blocks"
    media_tokens = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>")
    shows_grid = True
    takes_video = True
    takes_box_tokens = True
    boxes = QWEN_TOKENS
    """Whether boxes and their labels stand between special tokens."""
    video_processor_class: ClassVar[Any] = Qwen2VLVideoProcessor

    @classmethod
    def geometry_processor(cls, model_config: Any) -> Any:
        encoder = model_config.vision_config
        shape = {"patch_size": encoder.patch_size, "merge_size": encoder.spatial_merge_size}
        images, videos = Qwen2VLImageProcessor(**shape), cls.video_processor_class(**shape)
        return SimpleNamespace(tokenizer=None, image_processor=images, video_processor=videos)

    def __init__(self, name: str, model_config: Any, processor: Any, media: MediaSettings, report: Reporter) -> None:
        super().__init__(name, model_config, processor, media, report)
        images, videos = processor.image_processor, processor.video_processor
        images.size = pixel_limits(images.size, media.image_min_pixels, media.image_max_pixels or DEFAULT_MAX_PIXELS)
        videos.fps, videos.min_frames, videos.max_frames = media.video_fps, media.video_minlen, media.video_maxlen
        self._limit_videos(videos, media)
        if media.box_tokens is not None:
            self.boxes = QWEN_TOKENS if media.box_tokens else QWEN_JSON
        self._images, self._videos = images, videos
        self.levels = levels_of(images)
        # A pack's images and videos are normalized as one.
        self._patch_options = {"do_resize": False} | (AS_BYTES if self.levels == levels_of(videos) else {})
        self._merge: int = images.merge_size
        self.slot_ids = frozenset({model_config.image_token_id, model_config.video_token_id})
        self.media_ids = self.slot_ids | {model_config.vision_start_token_id, model_config.vision_end_token_id}

    def _limit_videos(self, videos: Any, media: MediaSettings) -> None:
        videos.size = pixel_limits(videos.size, media.video_min_pixels, media.video_max_pixels)
        videos.cap_pixels_per_frame = False

    def _fit(self, source: Visual, canvas: tuple[int, int], largest: float | None) -> tuple[int, int]:
        """Returns height and width, within the run's limit or within the area `largest`."""
        limits = (self._images if source.kind == "image" else self._videos).size
        largest = largest or limits.longest_edge
        smallest = min(source.min_pixels or limits.shortest_edge, largest)
        return smart_resize(canvas[1], canvas[0], self._images.patch_size * self._merge, smallest, largest)

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        shortest = math.ceil(max(source.width, source.height) / MAX_ASPECT_RATIO)
        canvas = max(source.width, shortest), max(source.height, shortest)
        height, width = self._fit(source, canvas, source.max_pixels)
        if detail < 1:
            height, width = self._fit(source, canvas, height * width * detail)
        patch = self._images.patch_size
        grid = (math.ceil(source.frames / self._images.temporal_patch_size), height // patch, width // patch)
        media = Media(source, canvas, (width, height), grid, math.prod(grid) // self._merge**2)
        return media, self._markup(media)

    def _markup(self, media: Media) -> str:
        return f"<|vision_start|>{f'<|{media.source.kind}_pad|>' * media.tokens}<|vision_end|>"

    def _slot_runs(self, media: Media) -> list[np.ndarray]:
        """Returns, for each unbroken run of its slots, the times of the steps in it."""
        return [np.arange(media.grid[0])]

    def positions(self, row: TokenSequence) -> np.ndarray:
        """Returns time, row and column. Text advances all three together, and media spread over a box from there."""
        slots = np.flatnonzero(np.isin(row.input_ids, list(self.slot_ids)))
        positions = np.empty((3, len(row)), dtype=np.int64)
        written = slots_used = next_position = 0
        for media in row.media:
            for times in self._slot_runs(media):
                start = slots[slots_used]
                positions[:, written:start] = next_position + np.arange(start - written)
                box = np.indices((len(times), *(side // self._merge for side in media.grid[1:]))).reshape(3, -1)
                box[0] = times[box[0]]
                box += next_position + start - written
                written = start + box.shape[1]
                slots_used += box.shape[1]
                next_position = box.max() + 1
                positions[:, start:written] = box
        positions[:, written:] = next_position + np.arange(len(row) - written)
        return positions

    def resized(self, media: Media, frames: Sequence[Image]) -> Tensor:
        if media.source.kind == "video":  # its frames come at their final size
            return torch.stack([pil_to_tensor(frame) for frame in frames])
        size = SizeDict(width=media.size[0], height=media.size[1])
        # The processor's own filter, but to the size that was planned.
        return TorchvisionBackend.resize(self._images, pil_to_tensor(frames[0]), size, self._images.resample)

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        if media.source.kind == "video":
            patches = self._videos(videos=[resized], do_sample_frames=False, return_tensors="pt", **self._patch_options)
            return patches["pixel_values_videos"]
        return self._images(images=[resized], return_tensors="pt", **self._patch_options)["pixel_values"]

    def dummy(self) -> tuple[Media, Tensor]:
        patch = self._images.patch_size
        size = (patch * self._merge, patch * self._merge)
        media = Media(Visual("image", (), *size), size, size, (1, self._merge, self._merge), tokens=1)
        return media, torch.ones(media.patches, 3 * self._images.temporal_patch_size * patch**2)

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        grids = [item.grid for item in media]
        return {
            "pixels": torch.cat(list(pixels)),
            "position_ids": get_vision_position_ids(torch.tensor(grids), self._merge),
            "frames": Segments.of(rows * columns for steps, rows, columns in grids for _ in range(steps)),
        }

    def stock_inputs(self, media: Sequence[Media], input_ids: Tensor, pixels: Sequence[Tensor]) -> dict[str, Any]:
        inputs = {"mm_token_type_ids": (input_ids == self.config.image_token_id).int()}
        inputs["mm_token_type_ids"] += 2 * (input_ids == self.config.video_token_id)
        for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if own := [number for number, item in enumerate(media) if item.source.kind == kind]:
                inputs[name] = self.normalized(torch.cat([pixels[number] for number in own]))
                inputs[f"{kind}_grid_thw"] = torch.tensor([media[number].grid for number in own])
        return inputs

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        encoder = model.model.visual
        hidden = encoder.patch_embed(self.normalized(inputs["pixels"]))
        rotary = encoder.rotary_emb(hidden, inputs["position_ids"])
        for number, block in enumerate(encoder.blocks):
            in_windows = "windows" in inputs and number not in encoder.fullatt_block_indexes
            hidden = run_block(block, hidden, rotary, inputs["windows" if in_windows else "frames"])
        return hidden

    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        return model.model.visual.merger(encoded)

    def save_limits(self, folder: Path) -> None:
        # Where these keys are missing, transformers 4 takes its own defaults in place of `size`.
        for name, part in (("image_processor", self._images), ("video_processor", self._videos)):
            if isinstance(part, Qwen2VLImageProcessor | Qwen2VLVideoProcessor):
                change_processor(folder, name, _area_keys(part.size))

    def save_video_sampling(self, folder: Path, saw_video: bool) -> None:
        sampling = self.video_sampling()
        # Engines fail if the processor samples again, so the switch is left alone for a model that saw no video.
        switch = {"do_sample_frames": True} if saw_video or not sampling.samples_again else {}
        change_processor(folder, "video_processor", sampling.frames | switch)

    def image_areas(self) -> ImageAreas:
        return ImageAreas.of(self._images)

    def video_sampling(self) -> VideoSampling:
        # Its processor drops an odd frame, which training doubles.
        step, videos = self._videos.temporal_patch_size, self._videos
        fewest, most = (math.ceil(count / step) * step for count in (videos.min_frames, videos.max_frames))
        return VideoSampling(videos.fps, fewest, most, **_area_keys(videos.size), samples_again=True)


class Qwen25VLVision(Qwen2VLVision):
    """Qwen2-VL's vision encoder, but most of its layers attend within windows, not whole frames."""

    boxes = QWEN_JSON

    def box_scale(self, media: Media) -> tuple[float, float]:
        return media.size

    def box_units(self) -> str:
        return (
            "x1, y1, x2, y2 in pixels of the picture as the processor has resized it. That height and width are the "
            f"last two numbers of the processor's `image_grid_thw`, each times {self.config.vision_config.patch_size}"
        )

    def _slot_runs(self, media: Media) -> list[np.ndarray]:
        """Times follow the clock. The product is in float32, as in the stock model, so that it rounds down alike."""
        steps = np.arange(media.grid[0], dtype=np.float32)
        step_seconds = np.float32(self._images.temporal_patch_size / (media.source.rate or 1))
        return [(steps * (np.float32(self.config.vision_config.tokens_per_second) * step_seconds)).astype(np.int64)]

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        encoder = self.config.vision_config
        grids = torch.tensor([item.grid for item in media])
        token_order, offsets = get_vision_window_index(grids, self._merge, encoder.window_size, encoder.patch_size)
        order = torch.arange(sum(item.patches for item in media)).view(-1, self._merge**2)[token_order].flatten()
        inputs = super().encoder_inputs(media, pixels)
        # Within a frame, windows of one size come together, since SDPA takes each such run in one call.
        sizes, frames = offsets.diff().long(), torch.bucketize(offsets[:-1], inputs["frames"].offsets, right=True)
        sort_keys = frames * sizes.max() - sizes
        order = order[sort_keys.repeat_interleave(sizes).argsort(stable=True)]
        windows = Segments.of(sizes[sort_keys.argsort()].tolist())
        by_window = {name: inputs[name][order] for name in ("pixels", "position_ids")}
        return inputs | by_window | {"windows": windows, "unsort": order.argsort()}

    def stock_inputs(self, media: Sequence[Media], input_ids: Tensor, pixels: Sequence[Tensor]) -> dict[str, Any]:
        rates = [item.source.rate for item in media if item.source.kind == "video"]
        timing = {"second_per_grid_ts": self._images.temporal_patch_size / torch.tensor(rates)} if rates else {}
        return super().stock_inputs(media, input_ids, pixels) | timing

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return super().encode(model, inputs)[inputs["unsort"]]


def _area_keys(size: Any) -> dict[str, Any]:
    return {"min_pixels": size.shortest_edge, "max_pixels": size.longest_edge}


QWEN2_VL = FamilySpec(
    name="Qwen2-VL",
    templates=("qwen2_vl", "qwen2_5_vl", "qwen2.5_vl"),
    vision=Qwen2VLVision,
    fused=("Qwen2VLRMSNorm", "Qwen2VLAttention", "VisionAttention", "Conv3d"),
)
QWEN2_5_VL = FamilySpec(
    name="Qwen2.5-VL",
    templates=QWEN2_VL.templates,
    vision=Qwen25VLVision,
    fused=("Qwen2_5_VLRMSNorm", "Qwen2_5_VLAttention", "Qwen2_5_VLVisionAttention", "Conv3d"),
)
