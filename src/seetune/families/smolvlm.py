"""SmolVLM and Idefics3: an image is cut into square tiles, and one overview tile is added."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import Idefics3ImageProcessor
from transformers.image_utils import SizeDict
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings
from transformers.video_utils import VideoMetadata

from seetune.config.schema import MediaSettings
from seetune.core.conversation import Visual
from seetune.core.errors import ConfigError
from seetune.core.events import Reporter
from seetune.core.example import Media
from seetune.core.files import read_json, write_json
from seetune.families.base import FamilySpec
from seetune.families.decoder import Decoder
from seetune.families.side_files import change_processor, change_tensor
from seetune.families.vision import AS_BYTES, FRAMES_AS_IMAGES, Vision, levels_of

MAX_TILES_PER_SIDE = 6
"""The vocabulary has position markers for this many."""


class SmolVLMVision(Vision):
    """Square tiles of one size, and a connector that joins neighbouring patches."""

    part_paths = {"model.connector": "projector", "model.vision_model": "vision"}
    layers_path = "model.vision_model.encoder.layers"
    media_tokens = ("<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>")
    takes_image_size = True
    idle_keys = ("image_min_pixels", "video_min_pixels", "video_max_pixels")
    idle_reason = "scales every image and frame to whole tiles"

    @classmethod
    def geometry_processor(cls, model_config: Any) -> Any:
        tile = model_config.vision_config.image_size
        images = Idefics3ImageProcessor(size={"longest_edge": 4 * tile}, max_image_size={"longest_edge": tile})
        return SimpleNamespace(tokenizer=None, image_processor=images, replace_image_token=lambda *_: "")

    def __init__(self, name: str, model_config: Any, processor: Any, media: MediaSettings, report: Reporter) -> None:
        super().__init__(name, model_config, processor, media, report)
        self._images = processor.image_processor
        self.takes_video = hasattr(processor, "video_processor")  # SmolVLM2 does
        self._patch: int = model_config.vision_config.patch_size
        self._token_side: int = self._patch * model_config.scale_factor
        self._limit_size(media, model_config.vision_config.image_size)
        self._tile: int = self._images.max_image_size["longest_edge"]
        processor.image_seq_len = (self._tile // self._token_side) ** 2
        self._sampling = {"fps": media.video_fps, "num_frames": media.video_maxlen}
        self.levels = levels_of(self._images)
        self.slot_ids = frozenset({model_config.image_token_id})
        self.media_ids = self.slot_ids | self._ids_of(self.markers())
        self._tiling = lru_cache(maxsize=4096)(self._tile_counts)

    def _limit_size(self, media: MediaSettings, native_tile: int) -> None:
        side = media.image_size
        if side is not None:
            step = self._token_side if side <= native_tile else native_tile
            if side % step or side > native_tile * MAX_TILES_PER_SIDE:
                raise ConfigError(
                    f"image_size: {side} does not fit this model. Use a multiple of {self._token_side} up to "
                    f"{native_tile}, or a multiple of {native_tile} up to {native_tile * MAX_TILES_PER_SIDE}."
                )
        if media.image_max_pixels is not None:
            allowed = math.isqrt(media.image_max_pixels)
            step = self._token_side if allowed <= native_tile else native_tile
            side = min(side or self._images.size.longest_edge, max(allowed // step, 1) * step)
        if side is not None:
            self._images.size = SizeDict(longest_edge=side)
            self._images.max_image_size = {"longest_edge": min(side, native_tile)}
            self._images.do_image_splitting = side > native_tile

    def _tile_counts(self, width: int, height: int, side: int) -> tuple[int, int]:
        """Returns the rows and columns of tiles. Both are 0 if the overview is the only tile."""
        return tuple(self._images.get_number_of_image_patches(height, width, {"size": {"longest_edge": side}})[1:])

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        """A video goes in as one image per frame, each a single tile."""
        longest = self._images.size.longest_edge if source.kind == "image" else self._tile
        side = min(longest * math.sqrt(detail), math.sqrt(source.max_pixels or math.inf))
        side = longest if side == longest else max(int(side) // self._tile, 1) * self._tile
        rows, columns = self._tiling(source.width, source.height, side)
        tiles, patches = (rows * columns + 1) * source.frames, self._tile // self._patch
        size = max(columns, 1) * self._tile, max(rows, 1) * self._tile
        tokens = tiles * self.processor.image_seq_len
        media = Media(source, (source.width, source.height), size, (tiles, patches, patches), tokens)
        if source.kind == "video" and self.takes_video:
            return media, self._video_markup(source)
        return media, self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0) * source.frames

    def _video_markup(self, video: Visual) -> str:
        """Writes the clip's length and each frame's time. They are cut to seconds, so 0.9999999 must first become 1."""
        seconds, duration = video.seconds, round(video.frames / video.rate, 3)
        milliseconds = [round(1000 * (time - seconds[0])) for time in seconds]
        clip = VideoMetadata(video.frames, 1000, duration=duration, frames_indices=milliseconds)
        return self.processor.replace_video_token({"video_metadata": [clip]}, 0)

    def resized(self, media: Media, frames: Sequence[Image]) -> Tensor:
        side = self._images.size.longest_edge
        if self._images.do_image_splitting:
            side = min(side, max(media.size))
        as_bytes = AS_BYTES | {"do_pad": False}
        tiles = self._images(images=list(frames), size={"longest_edge": side}, return_tensors="pt", **as_bytes)
        return tiles["pixel_values"][0].byte()

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        return resized

    def dummy(self) -> tuple[Media, Tensor]:
        side, patches = self._token_side, self._token_side // self._patch
        media = Media(Visual("image", (), side, side), (side, side), (side, side), (1, patches, patches), tokens=1)
        return media, torch.ones(1, 3, side, side)

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        encoder = model.model.vision_model
        pixels = self.normalized(inputs["pixels"]).to(encoder.dtype)
        return encoder(pixel_values=pixels).last_hidden_state.flatten(0, 1)

    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        return model.model.connector(encoded.unflatten(0, (-1, math.prod(media[0].grid[1:])))).flatten(0, 1)

    def save_serving_files(self, folder: Path) -> None:
        """Engines demand tiles of the size in config.json, so an encoder that trained on smaller ones is cut."""
        if self._tile >= self.config.vision_config.image_size:
            return
        used = self._positions_used()
        change_tensor(folder, "vision_model.embeddings.position_embedding.weight", lambda table: table[used])
        config, tile = read_json(folder / "config.json"), {"longest_edge": self._tile}
        encoder = config["vision_config"]
        encoder |= {"image_size": self._tile} | {key: tile for key in ("size", "max_image_size") if key in encoder}
        write_json(folder / "config.json", config)
        change_processor(folder, "video_processor", {"max_image_size": tile})

    def _positions_used(self) -> Tensor:
        """Returns the position embedding's row for each patch of a tile, as the stock module picks them."""
        encoder, patches = copy.copy(self.config.vision_config), self._tile // self._patch
        encoder.hidden_size = 1
        embeddings = Idefics3VisionEmbeddings(encoder).requires_grad_(False)
        embeddings.patch_embedding.bias.zero_()
        embeddings.position_embedding.weight[:, 0] = torch.arange(embeddings.num_positions)
        black, whole = torch.zeros(1, 3, self._tile, self._tile), torch.ones(1, patches, patches, dtype=torch.bool)
        return embeddings(black, whole).flatten().long()

    def save_video_sampling(self, folder: Path, saw_video: bool) -> None:
        if self.takes_video and saw_video:
            sampling: dict[str, Any] = dict(self._sampling)
            if published := getattr(self.processor.video_processor, "video_sampling", None):  # it wins on loading
                sampling["video_sampling"] = published | {"fps": sampling["fps"], "max_frames": sampling["num_frames"]}
            change_processor(folder, "video_processor", sampling)

    def tokens_of_only_tile(self) -> int | None:
        is_cut = self._images.do_image_splitting and self._images.size.longest_edge > self._tile
        return None if is_cut else self.processor.image_seq_len

    def serving_notes(self) -> list[str]:
        return [] if self.takes_video else [f"{FRAMES_AS_IMAGES} Each is a single tile."]


def _has_plain_attention(stored: dict[str, Any]) -> bool:
    """Idefics3 takes any language model. Those that the tests do not cover have to prove themselves."""
    return (stored.get("text_config") or {}).get("model_type", "llama") in ("llama", "qwen2", "qwen3")


SMOLVLM = FamilySpec(
    name="SmolVLM",
    templates=("smolvlm", "idefics3"),
    vision=SmolVLMVision,
    decoder=Decoder("model.text_model"),
    fused=("LlamaRMSNorm", "LlamaAttention", "Qwen2RMSNorm", "Qwen2Attention"),
    accepts=_has_plain_attention,
)
