"""Qwen-VL and Qwen-VL-Chat (2023): every image is one square, and 256 tokens."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from tokenizers.normalizers import NFC
from torch import Tensor
from torchvision.transforms.v2.functional import normalize, pil_to_tensor
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from seetune.config.schema import RunConfig
from seetune.core.conversation import Content, Conversation, Visual, Warn
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.example import Media, TokenSequence
from seetune.families.base import FRAMES_AS_IMAGES, BaseFamily
from seetune.families.published import (
    CONTRACTION,
    SIGNS_AND_SPACE,
    PublishedFolder,
    PublishedProcessor,
    build_tokenizer,
)
from seetune.families.qwen_vl_model import IMAGE_TOKENS, QwenVLForConditionalGeneration, native_config

SPLIT_PATTERN = rf"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}|{SIGNS_AND_SPACE}"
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


class QwenVL(BaseFamily):
    name = "Qwen-VL"
    templates = ("qwen_vl", "qwen", "chatml")
    part_paths = {"resampler": "projector", "visual": "vision"}
    decoder_path = "model"
    encoder_layers_path = "visual.resblocks"
    media_tokens = MEDIA_TOKENS
    stock = False
    model_class = QwenVLForConditionalGeneration

    @classmethod
    def load(cls, source: str, config: RunConfig, report: Reporter, geometry_only: bool) -> Self:
        folder, tokenizer = PublishedFolder(source, config.model, config.prompt), None
        if not geometry_only:
            ranks = folder.read_ranks("qwen.tiktoken")
            tokenizer = build_tokenizer(ranks, SPLIT_PATTERN, dict(enumerate(SPECIAL_TOKENS, len(ranks))), NFC())
        model_config = native_config(folder.read_json("config.json"))
        processor = PublishedProcessor(folder, tokenizer, CHAT_TEMPLATE, model_config.visual)
        return cls(source, model_config, processor, config, report)

    def __init__(self, source: str, model_config: Any, processor: Any, config: RunConfig, report: Reporter) -> None:
        tower = model_config.visual
        self._patch: int = tower["patch_size"]
        self._side = tower["image_size"] = self._choose_side(tower["image_size"], config, report)
        idle = "image_max_pixels", "image_min_pixels", "video_max_pixels", "video_min_pixels"
        self._note_idle(config, report, idle, "scales every image and frame to image_size")
        if (config.rows.cutoff_len or 0) > (trained := model_config.max_position_embeddings):
            report(Note(f"Qwen-VL was trained on {trained:,} tokens, and its own code scales attention past them."))
        super().__init__(source, model_config, processor, config, report)
        self.slot_ids = frozenset({tower["image_start_id"] + 2})
        self.media_ids = frozenset(range(tower["image_start_id"], tower["image_start_id"] + 3))

    def _token_settings(self, config: RunConfig) -> list[dict[str, Any]]:
        return [{"pad_token": "<|endoftext|>"}]  # only its code says so

    def _choose_side(self, own: int, config: RunConfig, report: Reporter) -> int:
        side = config.media.image_size or own
        if side % self._patch:
            lower = max(side // self._patch, 1) * self._patch
            raise ConfigError(f"image_size: {side} is not a multiple of {self._patch}. Use {lower}, for example.")
        if side != own:
            text = f"image_size: an image stays {IMAGE_TOKENS} tokens at {side} pixels, so no more detail fits in them."
            if config.tuning.train_vision == "frozen":
                text += (
                    f" The frozen tower was trained at {own}, and sees worse at another size. Train it too, with "
                    "train_vision: full or --fix_vit False."
                )
            report(Note(text, warning=True))
        return side

    def arrange(self, conversation: Conversation, warn: Warn) -> Conversation:
        """The model knows an image as `Picture 1: <img>...</img>` and a line break."""
        conversation = super().arrange(conversation, warn)
        turns, number = [], 0
        for turn in conversation.turns:
            content: list[Content] = []
            for item, following in zip(turn.content, (*turn.content[1:], ""), strict=False):
                number += isinstance(item, Visual)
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

    def write_box(self, corners: list[float]) -> str:
        values = [min(round(value), 999) for value in corners]
        return f"<box>{','.join(f'({x},{y})' for x, y in zip(values[::2], values[1::2], strict=True))}</box>"

    def write_label(self, text: str) -> str:
        return f"<ref>{text}</ref>"

    def resized(self, media: Media, frames: Sequence[Image.Image]) -> Tensor:
        return torch.stack([pil_to_tensor(frame.resize(media.size, Image.Resampling.BICUBIC)) for frame in frames])

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        return normalize(resized / 255, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)

    def stand_in(self) -> tuple[Media, Tensor]:
        side = 2 * self._patch
        media = Media(Visual("image", (), side, side), (side, side), (side, side), (1, 2, 2), IMAGE_TOKENS)
        return media, torch.ones(1, 3, side, side)

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        return {"pixels": torch.cat(list(pixels))}

    def stock_inputs(
        self, samples: Sequence[TokenSequence], input_ids: Tensor, pixels: Sequence[Tensor]
    ) -> dict[str, Any]:
        return {"pixel_values": torch.cat(list(pixels))[None]}  # beams repeat the first axis

    def modules_meant(self, name: str) -> tuple[str, ...]:
        return (name,) if name == "attn_pool" else super().modules_meant(name)

    def split_adapter(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Query, key and value each get a copy of the fused layer's A, and their third of its B."""
        split = {key: tensor for key, tensor in tensors.items() if ".attn.c_attn." not in key}
        for key in tensors.keys() - split.keys():
            thirds = [tensors[key]] * 3 if ".lora_A." in key else tensors[key].chunk(3)
            split |= {key.replace("attn.c_attn", f"self_attn.{n}_proj"): t for n, t in zip("qkv", thirds, strict=True)}
        return split

    def see(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return model.visual(inputs["pixels"]).flatten(0, 1)

    def project(self, model: Any, seen: Tensor, media: Sequence[Media]) -> Tensor:
        return model.resampler(seen.unflatten(0, (-1, math.prod(media[0].grid[1:])))).flatten(0, 1)

    def save_side_files(self, folder: Path) -> None:
        published = self.processor.folder
        published.copy_to(folder, {"config.json": published.read_json("config.json") | {"visual": self.config.visual}})

    def _save_template(self, folder: Path) -> None:
        """The published code writes its prompts itself, and reads no template."""

    def serving_notes(self) -> list[str]:
        notes = ["vLLM runs Qwen-VL up to version 0.23, and SGLang does not.", FRAMES_AS_IMAGES]
        if (system := self._framing.default_system) != self._own_framing.default_system:
            notes.append(f"The model's code reads no chat template. Give it the system prompt of training, {system!r}.")
        return notes
