"""Images and video for the generic family, as the model's own processor and `get_image_features` handle them."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image
from transformers.video_utils import VideoMetadata

from seetune.config.schema import MediaSettings
from seetune.core.conversation import Conversation, MediaKind, Visual
from seetune.core.errors import BadRow, model_error
from seetune.core.events import Note, Reporter
from seetune.core.example import Media, TokenSequence
from seetune.families.box_formats import BoxFormat
from seetune.families.chat.calling import own_template_of
from seetune.families.chat.processors import fixed_prompt_of
from seetune.families.chat.protection import Tags
from seetune.families.chat.template import probe_framing
from seetune.families.features import Layout, taken_apart
from seetune.families.processor_check import PROBE_SIDE, SLOT_MASKS
from seetune.families.vision import ImageAreas, Vision, pixel_limits

PROBES = {
    "image": Visual("image", (), PROBE_SIDE, PROBE_SIDE),
    "video": Visual("video", ("", ""), PROBE_SIDE, PROBE_SIDE, rate=1),
}
TILED = Visual("image", (), 1536, 1024)
"""Large enough for a processor to write the markers of its tiles."""
PROCESSOR_ERRORS = (ValueError, RuntimeError, TypeError, KeyError, IndexError)
_OF_TEXT = ("input_ids", "attention_mask", "labels", "video_metadata", "text_replacement_offsets")

Item = tuple[Media, Tensor]


def taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in inspect.signature(function).parameters}


class ProcessorVision(Vision):
    """Media whose tokens and pixels only the processor knows. It is asked once for each size."""

    attn_pool_is_projector = False
    encodes_apart = False
    idle_reason = "takes no video"

    def __init__(
        self,
        skeleton: Any,
        boxes: BoxFormat | None,
        max_pixels: int | None,
        name: str,
        model_config: Any,
        processor: Any,
        media: MediaSettings,
        report: Reporter,
    ) -> None:
        """`boxes` and `max_pixels` are as in `Declared`."""
        self.processor, self.config, self.name = processor, model_config, name
        self._skeleton = skeleton
        plain = BoxFormat(documented=bool(boxes and boxes.documented))
        self.boxes = boxes if boxes and media.box_format == "own" else plain
        self._limits = {
            "image": (media.image_min_pixels if media.changed("image_min_pixels") else 0, media.image_max_pixels),
            "video": (media.video_min_pixels, media.video_max_pixels),
        }
        self._sampling = media.video_fps, media.video_maxlen
        self._has_areas = bool(max_pixels)
        if max_pixels:
            images, self._limits["image"] = processor.image_processor, (0, None)
            images.size = pixel_limits(images.size, media.image_min_pixels, media.image_max_pixels or max_pixels)
        self._expansion = lru_cache(maxsize=4096)(self._expand)
        framing = probe_framing(own_template_of(processor), processor.tokenizer.bos_token or "")
        self._in_template = {"image": framing.image, "video": framing.video}
        self.image_slot: int = model_config.image_token_id
        self.slot_ids = frozenset({self.image_slot})
        self._find_row_context()
        self.takes_video = self._try_video()
        if not self.takes_video:
            self.kinds = ("image",)
            self.idle_keys = tuple(key for key in MediaSettings.model_fields if key.startswith("video"))
        super().__init__(name, model_config, processor, media, report)
        if not max_pixels and (changed := media.changed("image_max_pixels", "image_min_pixels")):
            report(Note(f"{', '.join(changed)}: applied before the model's processor, and not saved with it."))

        tokenizer = processor.tokenizer
        markups = [self.measure(probe, 1)[1] for probe in (PROBES["image"], TILED)]
        self._markers = Tags(tokenizer).in_media(markups)
        if self.takes_video:
            markups.append(self.measure(PROBES["video"], 1)[1])
            self._markers |= Tags(tokenizer).in_media(markups[-1:])
        # Gemma 3 sets a picture apart by an empty line. That is plain text, even if it is an added token.
        added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        in_markup = added.intersection(tokenizer.encode(markups[0], add_special_tokens=False))
        self.media_ids = self.slot_ids | in_markup | self._ids_of(self._markers)
        self._find_token_types()

    def _find_token_types(self) -> None:
        """Finds the outputs in which the processor gives each token a type, and in unusual ones each id's type."""
        probes = [self._process([[self.dummy(kind)]], framed=True) for kind in self.kinds]
        self._mask_names = probes[0].keys() & SLOT_MASKS
        self._types_by_id = {
            name: dict(
                pair for one in probes for pair in zip(one["input_ids"][0].tolist(), one[name][0].tolist(), strict=True)
            )
            for name in probes[0].keys() - SLOT_MASKS
            if name.endswith("token_type_ids")
        }

    def _find_row_context(self) -> None:
        """Finds out whether the processor numbers a row's images, and whether it sizes one by how many there are."""
        (alone,), pair, three = (self._expansion(TILED, (TILED.width, TILED.height), count)[0] for count in (1, 2, 3))
        self._numbers, self._counts = pair[0] != pair[1], alone != pair[0]
        self.sizes_alike = pair[0] == three[0]

    def _try_video(self) -> bool:
        token = getattr(self.processor, "video_token", None)
        if not (token and hasattr(self.processor, "video_processor")):
            return False
        if token not in self._in_template["video"]:
            self.idle_reason = "has a chat template with no place for a video"
            return False
        image_slots = self.slot_ids
        self.slot_ids |= {getattr(self.config, "video_token_id", None) or self.image_slot}
        try:
            media, markup = self.measure(PROBES["video"], 1)
            theirs = self._process([[(media, _grey(media))]], framed=True)["input_ids"][0].tolist()
            if media.tokens and theirs == self.processor.tokenizer.encode(markup, add_special_tokens=False):
                return True
        except BadRow:
            pass
        self.slot_ids = image_slots
        return False

    def with_captions(self, conversation: Conversation) -> Conversation:
        """Adds nothing, but refuses the rows that the stock model cannot take."""
        media = [item for turn in conversation.turns for item in turn.content if isinstance(item, Visual)]
        if self.takes_video and len({one.frames for one in media if one.kind == "video"}) > 1 and not self.mixes_clips:
            text = f"{self.name} takes a row's videos only if they have equally many frames; give each the same nframes"
            raise BadRow("unsupported_media", text)
        if len({one.kind for one in media}) > 1 and self._one_kind_a_row:
            raise BadRow("unsupported_media", f"{self.name} takes images or videos in a row, but not both; split it")
        return conversation

    @cached_property
    def _one_kind_a_row(self) -> bool:
        """GLM-V gives a frame the slots of an image, and then cannot tell which features go into which."""
        if not (self.takes_video and hasattr(self._skeleton.base_model, "get_video_features")):
            return False
        return self.image_slot in self._process([[self.dummy("video")]], framed=True)["input_ids"][0]

    def markers(self) -> set[str]:
        return self._markers

    # Media as text

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        return self.measure_in_row(source, detail, 0, 1)

    def measure_in_row(self, source: Visual, detail: float, number: int, count: int) -> tuple[Media, str]:
        if source.kind not in self.kinds:
            raise BadRow("unsupported_media", f"{self.name} {self.idle_reason}; give its frames as images")
        area, (smallest, largest) = source.width * source.height, self._limits[source.kind]
        wanted = min(max(area, source.min_pixels or smallest), source.max_pixels or largest or math.inf)
        scale = math.sqrt(wanted * detail / area)
        size = max(int(source.width * scale), 1), max(int(source.height * scale), 1)
        among = count if self._counts and source.kind == "image" else 1
        number = number if self._numbers else 0
        timing: dict[str, Any] = {"times": source.seconds, "rate": source.rate} if source.kind == "video" else {}
        try:
            shape = Visual(source.kind, (), *size, **timing)
            markups, tokens, grid = self._expansion(shape, size, max(among, number + 1))
        except PROCESSOR_ERRORS as error:
            text = f"the model's processor refuses this {source.kind} ({error}); resize it"
            raise BadRow("unsupported_media", text) from None
        canvas = source.width, source.height
        return Media(source, canvas, size, (1, 1, tokens), tokens, encoder_grid=grid, among=among), markups[number]

    def _expand(self, source: Visual, size: tuple[int, int], count: int) -> tuple[list[str], int, tuple[int, ...]]:
        """Returns the markups of a row with `count` such media, and the slots and patches of each."""
        kind, token = source.kind, getattr(self.processor, f"{source.kind}_token")
        media = Media(replace(source, stamps=source.times), size, size, (1, 1, 1), 0)
        processed = self._process(
            [[(media, _grey(media))] * count], framed=kind == "video", return_text_replacement_offsets=True
        )
        found = processed.get("text_replacement_offsets", [[]])[0]
        written = [(one["text"], one["replacement"]) for one in found] or [(token, token)] * count
        tokens = sum(token in self.slot_ids for token in processed["input_ids"][0].tolist()) // count
        if (grid := processed.get(f"{kind}_grid_thw")) is not None and len(grid) == count:
            grid = tuple(grid[0].tolist())
        else:
            values = sum(one.numel() for name, one in processed.items() if name.startswith("pixel_values"))
            grid = 1, 1, max(values // (3 * self._patch_side**2 * count), tokens)
        return [self._in_template[kind].replace(*one) for one in written], tokens, grid

    @cached_property
    def _patch_side(self) -> int:
        side = getattr(getattr(self.config, "vision_config", None), "patch_size", None) or 16
        return side if isinstance(side, int) else side[0]

    def _process(self, rows: Sequence[Sequence[Item]], framed: bool = False, **options: Any) -> dict[str, Any]:
        """Runs the processor on rows of nothing but these media. If `framed`, the template's text is around each."""
        words = {kind: getattr(self.processor, f"{kind}_token", "") for kind in PROBES}
        words = self._in_template if framed else words
        text = ["".join(words[media.source.kind] for media, _ in row) for row in rows]
        images = [[to_pil_image(pixels) for media, pixels in row if media.source.kind == "image"] for row in rows]
        if any(images):
            # LLaVA-OneVision takes a flat list for several rows, and GOT-OCR2 refuses a nested one.
            options["images"] = images[0] if len(images) == 1 and fixed_prompt_of(self.processor) else images
        videos = [(media.source, pixels) for row in rows for media, pixels in row if media.source.kind == "video"]
        if videos:
            options |= {"videos": [pixels for _, pixels in videos], "do_sample_frames": False, "return_metadata": True}
            options["input_data_format"] = "channels_first"
            options["video_metadata"] = [_metadata(video) for video, _ in videos]
        options |= {"add_special_tokens": False, "padding": len(rows) > 1}
        processed = dict(self.processor(text=text, return_tensors="pt", **options))
        if "video_second_per_grid" in processed:  # Qwen-Omni's processor assumes two frames a second
            processed["video_second_per_grid"] = self._step_seconds([video for video, _ in videos])
        return processed

    def _step_seconds(self, videos: Sequence[Visual]) -> Tensor:
        return torch.tensor([self.processor.video_processor.temporal_patch_size / video.rate for video in videos])

    def token_types(self, input_ids: Tensor) -> dict[str, Tensor]:
        """Returns the arguments in which the processor marks the slots."""
        rows = input_ids.tolist()
        types = {name: self.processor.create_mm_token_type_ids(rows) for name in self._mask_names}
        types |= {name: [[of.get(one, 0) for one in row] for row in rows] for name, of in self._types_by_id.items()}
        return {name: torch.tensor(values) for name, values in types.items()}

    def positions(self, row: TokenSequence) -> np.ndarray:
        rope_index = getattr(self._skeleton.base_model, "get_rope_index", None)
        if rope_index is None:
            return np.arange(len(row))
        if not row.media:
            return np.broadcast_to(np.arange(len(row)), (3, len(row)))
        input_ids = torch.from_numpy(row.input_ids.astype(np.int64))[None]
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **self.token_types(input_ids)}
        for kind in {media.source.kind for media in row.media}:
            own = [media for media in row.media if media.source.kind == kind]
            inputs[f"{kind}_grid_thw"] = torch.tensor([media.encoder_grid for media in own])
            if kind == "video":
                inputs["second_per_grids"] = self._step_seconds([media.source for media in own])
        return rope_index(**taken_by(rope_index, inputs))[0][:, 0].numpy()

    # Pixels

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        return resized if media.source.kind == "video" else resized[0]  # the processor comes later, for all at once

    def dummy(self, kind: MediaKind = "image") -> Item:
        media, _ = self.measure(PROBES[kind], detail=1)
        return media, _grey(media)

    @cached_property
    def mixes_clips(self) -> bool:  # type: ignore[override]
        longer = replace(self.dummy("video")[0], source=replace(PROBES["video"], files=("",) * 4))
        try:
            self._process([[self.dummy("video"), (longer, _grey(longer))]])
        except PROCESSOR_ERRORS:
            return False
        return True

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        """Returns the arguments of each call of the model, and the rows of their joined features that `media` are."""
        items = list(zip(media, pixels, strict=True))
        calls: list[list[list[Item]]] = []
        for kind in self.kinds_in_run:
            own = [item for item in items if item[0].source.kind == kind] or [self.dummy(kind)]
            if kind == "image":
                calls.append(self._as_rows(own))
            else:
                calls += [[own]] if self.mixes_clips else [[[item]] for item in own]
        ordered = [one for rows in calls for row in rows for one, _ in row]
        starts = dict(zip(map(id, ordered), accumulate((one.tokens for one in ordered), initial=0), strict=False))
        inputs = {
            f"call {number}": _of_media(self._process(rows)) | {"slots": sum(m.tokens for row in rows for m, _ in row)}
            for number, rows in enumerate(calls)
        }
        return inputs | {"rows": torch.cat([starts[id(one)] + torch.arange(one.tokens) for one in media])}

    def _as_rows(self, images: list[Item]) -> list[list[Item]]:
        """Returns the images in order, in rows in which each is sized as it was in its own."""
        if not self._counts:
            return [images]
        rows: list[list[Item]] = []
        for in_company, run in groupby(images, lambda item: item[0].among > 1):
            items = list(run)
            rows += [items * (2 if len(items) == 1 else 1)] if in_company else [[item] for item in items]
        return rows

    def stock_inputs(self, media: Sequence[Media], input_ids: Tensor, pixels: Sequence[Tensor]) -> dict[str, Any]:
        items, rows = list(zip(media, pixels, strict=True)), []
        for slots in torch.isin(input_ids, torch.tensor(list(self.slot_ids))).sum(1).tolist():
            count = int(np.searchsorted(np.cumsum([one.tokens for one, _ in items]), slots, side="right"))
            rows.append(items[:count])
            del items[:count]
        try:
            processed = self._process([row for row in rows if row])
        except PROCESSOR_ERRORS as error:
            raise model_error(f"its processor refuses the media of one row together ({error}).") from None
        return self._for_tokens(_of_media(processed), input_ids) | self.token_types(input_ids)

    def _for_tokens(self, inputs: dict[str, Any], input_ids: Tensor) -> dict[str, Any]:
        """Fits the processor's outputs that have an entry for each token to these tokens. Few models have any."""
        return inputs

    # The modules

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Runs the vision encoder and the projector, which only the model can tell apart."""
        features = [self.extract(model, call)[0] for name, call in inputs.items() if name != "rows"]
        return torch.cat(features).index_select(0, inputs["rows"])

    def extract(self, model: Any, call: dict[str, Any]) -> tuple[Tensor, Layout]:
        name = "get_video_features" if "pixel_values_videos" in call else "get_image_features"
        extract = getattr(model.base_model, name)
        return taken_apart(extract(**taken_by(extract, call), return_dict=True), call["slots"])

    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        return encoded

    def image_areas(self) -> ImageAreas | None:
        return ImageAreas.of(self.processor.image_processor) if self._has_areas else None

    def serving_notes(self) -> list[str]:
        notes = []
        for kind, name in (("image", "image"), ("video", "frame of a video"))[: len(self.kinds)]:
            areas = zip(("at least", "at most"), self._limits[kind], strict=True)
            if limits := " and ".join(f"{words} {area:,}" for words, area in areas if area):
                notes.append(f"Scale each {name} to {limits} pixels before you send it. The processor does not.")
        if self.takes_video:
            rate, most = self._sampling
            notes.append(
                f"Take {rate:g} frames a second from a video, at most {most}, and switch off `do_sample_frames`."
            )
        return notes


def _grey(media: Media) -> Tensor:
    frames = (media.source.frames,) if media.source.kind == "video" else ()
    return torch.full((*frames, 3, media.size[1], media.size[0]), 200, dtype=torch.uint8)


def _metadata(video: Visual) -> VideoMetadata:
    """Describes the frames as taken from a clip with one frame each millisecond, so that times come out exactly."""
    duration = round(video.frames / video.rate, 3)
    milliseconds = [round(1000 * time) for time in video.seconds]
    return VideoMetadata(round(1000 * duration), 1000, duration=duration, frames_indices=milliseconds)


def _of_media(processed: dict[str, Any]) -> dict[str, Any]:
    own = {
        name: value for name, value in processed.items() if not (name in _OF_TEXT or name.endswith("token_type_ids"))
    }
    return own | {name: value.float() for name, value in own.items() if name.startswith("pixel_values")}
