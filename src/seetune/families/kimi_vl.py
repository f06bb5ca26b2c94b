"""Kimi-VL, on transformers' classes for Kimi K2.5, which has the same architecture under other names."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Kimi_K25Config, Kimi_K25ForConditionalGeneration, Kimi_K25ImageProcessor
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, PermuteForRope, WeightConverter, WeightRenaming
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.kimi_k25.image_processing_kimi_k25 import navit_resize
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from seetune.config.schema import MediaSettings, RunConfig
from seetune.core.batch import Segments
from seetune.core.conversation import Visual
from seetune.core.events import Reporter
from seetune.core.example import Media
from seetune.families import box_formats
from seetune.families.base import FamilySpec
from seetune.families.chat.thought_marks import Marks
from seetune.families.decoder import Decoder
from seetune.families.published import CONTRACTION, NON_WORDS, PublishedFolder, PublishedProcessor, build_tokenizer
from seetune.families.vision import AS_BYTES, DEFAULT_MAX_PIXELS, FRAMES_AS_IMAGES, Vision, levels_of, run_block

MAX_PATCHES_PER_SIDE = 510
"""The published code refuses 512."""
PUBLISHED_IMAGES = {"in_token_limit": 4096, "patch_size": 14, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SIGN = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = f"{_SIGN}{_UPPER}*{_LOWER}+{CONTRACTION}?|{_SIGN}{_UPPER}+{_LOWER}*{CONTRACTION}?"
SPLIT_PATTERN = rf"[\p{{Han}}]+|{_WORDS}|\p{{N}}{{1,3}}|{NON_WORDS}"


class KimiVLConfig(Kimi_K25Config):
    """Kimi K2.5's config under a type of its own, since transformers looks up the tensors' names on disk by type."""

    model_type = "seetune_kimi_vl"


# Applied from the top when loading, and from the bottom when saving.
_RENAMED = {
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head": "lm_head",
    r"^multi_modal_projector\.": "model.mm_projector.",
    r"mm_projector\.linear_1": "mm_projector.in_proj",
    r"mm_projector\.linear_2": "mm_projector.out_proj",
    r"^vision_tower\.": "model.vision_tower.",
    r"pos_emb\.weight": "pos_emb.position_embeddings",
    r"vision_tower\.encoder\.final_layernorm": "vision_tower.final_layernorm",
    r"vision_tower\.encoder\.blocks": "vision_tower.layers",
    **{
        rf"vision_tower\.layers\.(\d+)\.{old}": rf"vision_tower.layers.\1.{new}"
        for old, new in (
            *(("norm1", "norm2"), ("norm0", "norm1")),
            *(("mlp.fc1", "mlp.fc2"), ("mlp.fc0", "mlp.fc1"), ("wo", "attn.proj")),
        )
    },
}
register_checkpoint_conversion_mapping(
    KimiVLConfig.model_type,
    [
        *(WeightRenaming(old, new) for old, new in _RENAMED.items()),
        WeightConverter(
            r"\.wqkv",
            [rf"\.attn\.{name}_proj" for name in "qkv"],
            [Chunk(dim=0), PermuteForRope("vision_config", permute_layer_names=["q_proj", "k_proj"])],
        ),
    ],
    overwrite=True,
)


class Float32Router(DeepseekV3TopkRouter):
    """A router without autocast, which would round its scores so that close ones pick other experts."""

    def forward(self, hidden_states: Tensor) -> Any:
        with torch.autocast(hidden_states.device.type, enabled=False):
            return super().forward(hidden_states)


def native_config(published: dict[str, Any]) -> Any:
    encoder = {key.removeprefix("init_"): value for key, value in published["vision_config"].items()}
    del encoder["model_type"]
    return KimiVLConfig(
        text_config=published["text_config"] | {"model_type": "deepseek_v3"},
        vision_config=encoder,
        projection_hidden_size=encoder["hidden_size"],
        image_token_id=published["media_placeholder_token_id"],
        tie_word_embeddings=published.get("tie_word_embeddings", False),
        dtype=published.get("torch_dtype"),
    )


def read_published(source: str, config: RunConfig, report: Reporter, geometry_only: bool) -> tuple[Any, Any]:
    folder = PublishedFolder(source, config.model, config.prompt)
    tokenizer = None
    template = ""
    images: dict[str, Any] = dict(PUBLISHED_IMAGES)
    if not geometry_only:
        about = folder.read_json("tokenizer_config.json")
        images = folder.read_json("preprocessor_config.json")
        specials = {int(number): token["content"] for number, token in about["added_tokens_decoder"].items()}
        tokenizer = build_tokenizer(folder.read_ranks("tiktoken.model"), SPLIT_PATTERN, specials)
        file = folder.path / "chat_template.jinja"
        template = file.read_text("utf-8") if file.exists() else about.get("chat_template", "")
    patches = max((config.media.image_max_pixels or DEFAULT_MAX_PIXELS) // images["patch_size"] ** 2, 1)
    images["in_token_limit"] = min(patches, images["in_token_limit"])
    changed_files = {"config.json": folder.read_json("config.json"), "preprocessor_config.json": images}
    processor = PublishedProcessor(folder, tokenizer, template, images, changed_files)
    return native_config(folder.read_json("config.json")), processor


class KimiVLVision(Vision):
    """Patches at the image's own size, and boxes as fractions of it."""

    boxes = box_formats.KIMI_VL
    part_paths = {"model.mm_projector": "projector", "model.vision_tower": "vision"}
    layers_path = "model.vision_tower.layers"
    media_tokens = tuple(f"<|media_{name}|>" for name in ("start", "content", "pad", "end"))
    shows_grid = True
    idle_keys = ("image_min_pixels", "video_min_pixels")
    idle_reason = "never scales an image up"

    def __init__(self, name: str, model_config: Any, processor: Any, media: MediaSettings, report: Reporter) -> None:
        super().__init__(name, model_config, processor, media, report)
        images = processor.image_settings
        self._patch, self._merge = images["patch_size"], model_config.vision_config.merge_kernel_size[0]
        self._most_patches = {
            "image": images["in_token_limit"],
            "video": media.video_max_pixels / self._patch**2,
        }
        shared = {key: images[key] for key in ("patch_size", "image_mean", "image_std")}
        self._images = Kimi_K25ImageProcessor(**shared, merge_size=self._merge, max_patches=MAX_PATCHES_PER_SIDE**2)
        self.levels = levels_of(self._images)
        self.slot_ids = frozenset({model_config.image_token_id})
        self.media_ids = self.slot_ids | self._ids_of(self.media_tokens)

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        """A video goes in as one image per frame. `size` leaves out the black that pads it to whole tokens."""
        patch = self._patch
        most = source.max_pixels / patch**2 if source.max_pixels else self._most_patches[source.kind]
        if detail < 1:
            most = min(most, source.width * source.height / patch**2) * detail
        size, padded = navit_resize(source.height, source.width, patch, self._merge, most, MAX_PATCHES_PER_SIDE)
        grid = source.frames, padded[0] // patch, padded[1] // patch
        media = Media(source, (source.width, source.height), size[::-1], grid, math.prod(grid) // self._merge**2)
        slots = "<|media_pad|>" * (media.tokens // source.frames)
        return media, f"<|media_start|>image<|media_content|>{slots}<|media_end|>" * source.frames

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        return self._images(images=list(resized), return_tensors="pt", **AS_BYTES)["pixel_values"].byte()

    def dummy(self) -> tuple[Media, Tensor]:
        side = self._patch * self._merge
        media, _ = self.measure(Visual("image", (), side, side, max_pixels=side**2), detail=1)
        return media, torch.ones(media.patches, 3, self._patch, self._patch)

    @staticmethod
    def _grids(media: Sequence[Media]) -> Tensor:
        return torch.tensor([(1, *item.grid[1:]) for item in media for _ in range(item.grid[0])])

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        grids, table_side = self._grids(media), self.config.vision_config.pos_emb_height
        indices, weights = get_vision_interpolation_indices_and_weights(grids, table_side, "bicubic")
        lengths = grids.prod(1).tolist()
        # The projector joins neighbours, so it takes the patches in blocks, not row by row.
        rows, columns = get_vision_position_ids(grids, self._merge).T
        starts, widths = (
            values.repeat_interleave(grids.prod(1)) for values in (Segments.of(lengths).offsets[:-1], grids[:, 2])
        )
        return {
            "pixels": torch.cat(list(pixels)),
            "table": {"interp_indices": indices, "interp_weights": weights, "frame_index": torch.zeros_like(rows)},
            "position_ids": get_vision_position_ids(grids, 1),
            "images": Segments.of(lengths),
            "in_blocks": starts + rows * widths + columns,
        }

    def stock_inputs(self, media: Sequence[Media], input_ids: Tensor, pixels: Sequence[Tensor]) -> dict[str, Any]:
        return {"pixel_values": self.normalized(torch.cat(list(pixels))), "image_grid_thw": self._grids(media)}

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        encoder = model.model.vision_tower
        pixels = self.normalized(inputs["pixels"]).to(encoder.dtype)
        hidden = encoder.patch_embed(pixels, grid_thw=None, **inputs["table"])
        rotary = encoder.rotary_emb(hidden, inputs["position_ids"])
        for block in encoder.layers:
            hidden = run_block(block, hidden, rotary, inputs["images"])
        return encoder.final_layernorm(hidden)[inputs["in_blocks"]]

    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        return model.model.mm_projector(encoded.unflatten(0, (-1, self._merge**2)))[:, 0]

    def serving_notes(self) -> list[str]:
        pixels = round(self._most_patches["video"] * self._patch**2)
        return [f"{FRAMES_AS_IMAGES} Each has at most {pixels:,} pixels."]


def _route_in_float32(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, DeepseekV3TopkRouter):
            module.__class__ = Float32Router


def _sigmoid_shares(router_logits: Tensor) -> Tensor:
    scores = router_logits.sigmoid()
    return scores / scores.sum(-1, keepdim=True)


KIMI_VL = FamilySpec(
    name="Kimi-VL",
    templates=("kimi_vl",),
    vision=KimiVLVision,
    decoder=Decoder(expert_shares=_sigmoid_shares, adapt=_route_in_float32),
    fused=("DeepseekV3RMSNorm",),
    marks=Marks("◁think▷", "◁/think▷", empty="◁think▷◁/think▷"),
    read_published=read_published,
    model_class=Kimi_K25ForConditionalGeneration,
)
