"""Qwen-VL and Qwen-VL-Chat (2023): every image is one square, and 256 tokens."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from tokenizers.normalizers import NFC
from torch import Tensor
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from seetune.config.schema import MediaSettings, RunConfig
from seetune.core.conversation import Content, Conversation, Visual
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.example import Media
from seetune.families import box_formats
from seetune.families.base import FamilySpec
from seetune.families.decoder import Decoder
from seetune.families.published import CONTRACTION, NON_WORDS, PublishedFolder, PublishedProcessor, build_tokenizer
from seetune.families.qwen_vl_model import IMAGE_TOKENS, QwenVLForConditionalGeneration, native_config
from seetune.families.vision import FRAMES_AS_IMAGES, Vision

SPLIT_PATTERN = rf"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}|{NON_WORDS}"
TEXT_TOKENS = (
    *(f"<|extra_{number}|>" for number in range(205)),
    *("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"),
)
MEDIA_TOKENS = ("<img>", "</img>", "<imgpad>")
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *TEXT_TOKENS, *MEDIA_TOKENS)
CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% for part in turn.content %}{{ part.text if part.type == 'text' else '<img></img>' }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
"""The published folder has none: its code writes this format."""
_CAPTION = re.compile(r"Picture \d+: ?$")


def read_published(source: str, config: RunConfig, report: Reporter, geometry_only: bool) -> tuple[Any, Any]:
    folder = PublishedFolder(source, config.model, config.prompt)
    tokenizer = None
    if not geometry_only:
        ranks = folder.read_ranks("qwen.tiktoken")
        tokenizer = build_tokenizer(ranks, SPLIT_PATTERN, dict(enumerate(SPECIAL_TOKENS, len(ranks))), NFC())
    model_config = native_config(folder.read_json("config.json"))
    visual = model_config.visual
    visual["image_size"] = _choose_side(visual, config.media.image_size, config.tuning.train_vision, report)
    trained = model_config.max_position_embeddings
    if (config.rows.cutoff_len or 0) > trained:
        report(Note(f"Qwen-VL was trained on {trained:,} tokens, and its own code scales attention past them."))
    changed_files = {"config.json": folder.read_json("config.json") | {"visual": visual}}
    return model_config, PublishedProcessor(folder, tokenizer, CHAT_TEMPLATE, visual, changed_files)


def _choose_side(visual: dict[str, Any], asked: int | None, train_vision: str | None, report: Reporter) -> int:
    own, patch = visual["image_size"], visual["patch_size"]
    side = asked or own
    if side % patch:
        lower = max(side // patch, 1) * patch
        raise ConfigError(f"image_size: {side} is not a multiple of {patch}. Use {lower}, for example.")
    if side != own:
        text = f"image_size: an image stays {IMAGE_TOKENS} tokens at {side} pixels, so no more detail fits in them."
        if train_vision == "frozen":
            text += (
                f" The frozen vision encoder was trained at {own}, and sees worse at another size. Train it too, with "
                "train_vision: full or --fix_vit False."
            )
        report(Note(text, warning=True))
    return side


class QwenVLVision(Vision):
    """One square per image, which a resampler turns into 256 tokens."""

    boxes = box_formats.QWEN_VL
    part_paths = {"resampler": "projector", "visual": "vision"}
    layers_path = "visual.resblocks"
    media_tokens = MEDIA_TOKENS
    levels = [[255 * mean, 255 * deviation] for mean, deviation in zip(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, strict=True)]
    takes_image_size = True
    attn_pool_is_projector = False
    idle_keys = ("image_max_pixels", "image_min_pixels", "video_max_pixels", "video_min_pixels")
    idle_reason = "scales every image and frame to image_size"

    def __init__(self, name: str, model_config: Any, processor: Any, media: MediaSettings, report: Reporter) -> None:
        super().__init__(name, model_config, processor, media, report)
        visual = model_config.visual
        self._patch: int = visual["patch_size"]
        self._side: int = visual["image_size"]
        self.slot_ids = frozenset({visual["image_start_id"] + 2})
        self.media_ids = frozenset(range(visual["image_start_id"], visual["image_start_id"] + 3))

    def with_captions(self, conversation: Conversation) -> Conversation:
        """The model knows an image as `Picture 1: <img>...</img>` and a line break."""
        turns = []
        number = 0
        for turn in conversation.turns:
            content: list[Content] = []
            for item, following in zip(turn.content, (*turn.content[1:], ""), strict=False):
                if isinstance(item, Visual):
                    number += 1
                if isinstance(item, Visual) and not (item.captioned or (content and _CAPTION.search(str(content[-1])))):
                    content += [f"Picture {number}: ", item, "" if str(following).startswith("\n") else "\n"]
                else:
                    content.append(item)
            turns.append(replace(turn, content=tuple(content)))
        return replace(conversation, turns=tuple(turns))

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        """A video goes in as one image per frame."""
        grid = source.frames, self._side // self._patch, self._side // self._patch
        media = Media(source, (source.width, source.height), (self._side,) * 2, grid, IMAGE_TOKENS * source.frames)
        return media, f"<img>{'<imgpad>' * IMAGE_TOKENS}</img>" * source.frames

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        return resized

    def dummy(self) -> tuple[Media, Tensor]:
        side = 2 * self._patch
        media = Media(Visual("image", (), side, side), (side, side), (side, side), (1, 2, 2), IMAGE_TOKENS)
        return media, torch.ones(1, 3, side, side)

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return model.visual(self.normalized(inputs["pixels"])).flatten(0, 1)

    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        return model.resampler(encoded.unflatten(0, (-1, math.prod(media[0].grid[1:])))).flatten(0, 1)

    def serving_notes(self) -> list[str]:
        return [FRAMES_AS_IMAGES]


def _split_fused_attention(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives query, key and value each a copy of the fused layer's A, and their third of its B."""
    split = {key: tensor for key, tensor in tensors.items() if ".attn.c_attn." not in key}
    for key in tensors.keys() - split.keys():
        thirds = [tensors[key]] * 3 if ".lora_A." in key else tensors[key].chunk(3)
        split |= {key.replace("attn.c_attn", f"self_attn.{n}_proj"): t for n, t in zip("qkv", thirds, strict=True)}
    return split


QWEN_VL = FamilySpec(
    name="Qwen-VL",
    templates=("qwen_vl", "qwen", "chatml"),
    vision=QwenVLVision,
    decoder=Decoder("model", split_adapter=_split_fused_attention),
    fused=("Qwen2RMSNorm", "Qwen2Attention"),
    read_published=read_published,
    model_class=QwenVLForConditionalGeneration,
    special_tokens={"pad_token": "<|endoftext|>"},
    reads_template=False,
)
