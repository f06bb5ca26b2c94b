"""The part of a family that handles images and video."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers.image_utils import SizeDict

from seetune.config.schema import MediaSettings
from seetune.core.batch import Segments
from seetune.core.conversation import Box, Conversation, MediaKind, ObjectList, Visual
from seetune.core.errors import BadRow, ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.example import Media, TokenSequence
from seetune.core.parts import Part
from seetune.families.box_formats import BoxFormat
from seetune.families.chat.protection import Tags

DEFAULT_MAX_PIXELS = 768 * 768
FRAMES_AS_IMAGES = "The model takes a video as one image per frame, so send its frames as images."
AS_BYTES = {"do_rescale": False, "do_normalize": False}
"""For a processor."""
Levels = list[list[float]]
"""For each colour, the mean and the deviation of its bytes."""


@dataclass(frozen=True)
class ImageAreas:
    """The pixels that an image is scaled to have, in a family that keeps its aspect ratio."""

    min_pixels: int
    max_pixels: int
    per_token: int

    @classmethod
    def of(cls, images: Any) -> Self:
        """Reads them from an image processor like Qwen2-VL's."""
        return cls(images.size.shortest_edge, images.size.longest_edge, (images.patch_size * images.merge_size) ** 2)


@dataclass(frozen=True)
class VideoSampling:
    """The frames that a serving engine must take from a video, and the pixels of each, to get those of training."""

    fps: float
    min_frames: int
    max_frames: int
    min_pixels: int
    max_pixels: int
    samples_again: bool
    """Whether engines leave it to the saved processor to sample the frames that they have sampled already."""

    @property
    def frames(self) -> dict[str, Any]:
        """In the words of processors and engines."""
        return {"fps": self.fps, "min_frames": self.min_frames, "max_frames": self.max_frames}


class Vision(ABC):
    """How one family sizes media, writes them as tokens and turns their pixels into features.

    A subclass writes the run's limits into the processor, so that it is saved with the limits that training used.
    """

    part_paths: dict[str, Part]
    """Module paths, the more specific first. What none of them holds is the language model."""
    layers_path = ""
    """The path of the vision encoder's list of layers."""
    layer_paths: tuple[str, ...] = ()
    """Or else the path of each layer, if it has any."""
    media_tokens: ClassVar[tuple[str, ...]] = ()
    """The slots and markers that the processor writes. One with numbers stands for all of its kind."""
    slot_ids: frozenset[int]
    """The tokens that features replace."""
    media_ids: frozenset[int]
    """The slots and the markers around them. They are never targets."""
    levels: Levels
    """What `normalized` applies, in a family whose pixels travel as bytes."""

    kinds: tuple[MediaKind, ...] = ("image", "video")
    """The media that `measure` accepts."""
    kinds_in_run: tuple[MediaKind, ...] = ("image",)
    """If the model has a call for each kind, `encode` makes all of these, so that it does the same on every rank."""
    takes_video = False
    """Whether a video is a kind of its own to the model, not a series of images."""
    sizes_alike = True
    """Whether an image in company has the same size, however many others its row has."""
    encodes_apart = True
    """Whether `encode` is our own code, on our attention, and leaves the projector to `project`."""
    mixes_clips = True
    """Whether the stock model takes videos of different lengths in one call."""
    shows_grid = False
    """Whether the stock model takes `image_grid_thw`."""
    boxes = BoxFormat()
    """How the model writes boxes, under the run's settings."""
    attn_pool_is_projector = True
    """Whether `attn_pool`, Qwen-VL's name for a part of its projector, is taken to mean this model's projector."""
    takes_image_size = False
    takes_box_tokens = False
    idle_keys: tuple[str, ...] = ()
    """The media settings that have no effect on this family."""
    idle_reason = ""
    """Why they have none. It follows the family's name in a sentence."""

    def __init__(self, name: str, model_config: Any, processor: Any, media: MediaSettings, report: Reporter) -> None:
        self.name = name
        self.config = model_config
        self.processor = processor
        if media.image_size is not None and not self.takes_image_size:
            raise ConfigError(
                "image_size is for Qwen-VL and SmolVLM, whose vision encoders take one size. Use image_max_pixels."
            )
        if idle := media.changed(*self.idle_keys):
            report(Note(f"{', '.join(idle)}: no effect, because {name} {self.idle_reason}."))
        if media.box_tokens is not None and not self.takes_box_tokens:
            report(Note(f"box_tokens: no effect, because {name} has one way to write a box."))

    @classmethod
    def geometry_processor(cls, model_config: Any) -> Any:
        """Returns a processor without a tokenizer that sizes media as the published one, if config.json tells how."""
        return None

    def with_video(self) -> Self:
        """Returns the same for a run whose rows have video."""
        changed = copy.copy(self)
        changed.kinds_in_run = "image", "video"
        return changed

    def in_one_piece(self) -> Self:
        """Returns the same with a vision encoder that has no layers for engines and the memory plan."""
        changed = copy.copy(self)
        changed.layer_paths = ()
        return changed

    # Media as text

    @abstractmethod
    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        """Returns the exact size at which the model sees the source, and the markup that stands for it in the text."""

    def measure_in_row(self, source: Visual, detail: float, number: int, count: int) -> tuple[Media, str]:
        """As `measure`, for the one with that number, from 0, among a row's `count` media of its kind."""
        return self.measure(source, detail)

    def markers(self) -> set[str]:
        tokenizer = self.processor.tokenizer
        return set() if tokenizer is None else Tags(tokenizer).in_media(self.media_tokens)

    def _ids_of(self, tokens: Iterable[str]) -> set[int]:
        tokenizer = self.processor.tokenizer
        added = {} if tokenizer is None else tokenizer.get_added_vocab()
        return {added[token] for token in tokens if token in added}

    def with_captions(self, conversation: Conversation) -> Conversation:
        """Adds the plain text that the model expects around each image. Most models expect none."""
        return conversation

    def positions(self, row: TokenSequence) -> np.ndarray:
        """Returns the rotary positions of one row, with the tokens on the last axis."""
        return np.arange(len(row))

    # Boxes

    def box_scale(self, media: Media) -> tuple[float, float]:
        """Returns the coordinates that the model writes for the lower right corner of the image."""
        return self.boxes.scale, self.boxes.scale

    def box_units(self) -> str:
        """Says in words what the four numbers of a box are."""
        order = "y1, x1, y2, x2" if self.boxes.y_first else "x1, y1, x2, y2"
        return f"{order}, from 0 at the picture's upper left corner to {self.boxes.scale} at its lower right one"

    def box_text(self, box: Box, detail: float = 1.0) -> str:
        """Writes a box or a point in those coordinates, in the row's own words or else as the model writes it."""
        media, _ = self.measure(box.image, detail)
        written = self.boxes
        if box.around:  # the row's own words stay, and so does the order of numbers that they name, as in "x1": 5
            y_first = written.y_first and box.around[0].startswith(("[", "(", "<"))
            written = BoxFormat(largest=written.largest, decimals=written.decimals, y_first=y_first)
        return box.worded(written.write(self._coordinates(box, media)))

    def list_text(self, listed: ObjectList, detail: float = 1.0) -> str:
        """Writes all objects with their classes, as the model does."""
        media, _ = self.measure(listed.image, detail)
        scale = self.box_scale(media)
        return self.boxes.write_list(
            [(label, self.boxes.with_area(self._coordinates(box, media), scale)) for label, box in listed.learned()]
        )

    def _coordinates(self, box: Box, media: Media) -> list[float]:
        return [value * scale for value, scale in zip(media.place(box), cycle(self.box_scale(media)))]

    # Pixels

    def pixels(self, media: Media, frames: Sequence[Image]) -> Tensor:
        return self.expanded(media, self.resized(media, frames))

    def resized(self, media: Media, frames: Sequence[Image]) -> Tensor:
        """Returns the frames at their planned size. Media wait for their pack in this form, so it is best as bytes."""
        return torch.stack([pil_to_tensor(frame.resize(media.size, Resampling.BICUBIC)) for frame in frames])

    @abstractmethod
    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        """Lays resized frames out as the vision encoder takes them. Bytes are a quarter of the upload of floats."""

    def normalized(self, pixels: Tensor) -> Tensor:
        """Turns bytes into pixel values, on their device. Their second axis runs over the colours first."""
        if pixels.is_floating_point():
            return pixels
        values = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        for colour, (mean, deviation) in zip(values.view(len(values), 3, -1).unbind(1), self.levels, strict=True):
            colour.sub_(mean).div_(deviation)
        return values

    @abstractmethod
    def dummy(self) -> tuple[Media, Tensor]:
        """Returns the smallest input that the vision encoder accepts. It is not all zeros."""

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        """Returns the inputs of `encode`. It runs in the loader, so that the forward pass computes no indices."""
        return {"pixels": torch.cat(list(pixels))}

    def stock_inputs(self, media: Sequence[Media], input_ids: Tensor, pixels: Sequence[Tensor]) -> dict[str, Any]:
        """Returns the media arguments of the stock model's own forward pass."""
        # All as one row's, for a model that flattens them.
        return {"pixel_values": self.normalized(torch.cat(list(pixels)))[None]}

    # The modules

    @abstractmethod
    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Runs the vision encoder, and returns one row per patch."""

    @abstractmethod
    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        """Runs the projector, and returns one row per slot."""

    def layers(self, model: Any) -> nn.ModuleList:
        if self.layers_path:
            return model.get_submodule(self.layers_path)
        return nn.ModuleList(map(model.get_submodule, self.layer_paths))

    def part_of(self, name: str) -> Part:
        """Returns the part that a parameter or module belongs to, by its full path."""
        return next((part for path, part in self.part_paths.items() if f"{name}.".startswith(f"{path}.")), "language")

    # Saving. Most families need nothing beyond the saved processor.

    def save_limits(self, folder: Path) -> None:  # noqa: B027
        """Adds to the saved processor what older releases of transformers need to read its limits."""

    def save_serving_files(self, folder: Path) -> None:  # noqa: B027
        """Changes a whole saved model so that serving engines size images as training did."""

    def save_video_sampling(self, folder: Path, saw_video: bool) -> None:  # noqa: B027
        """Makes the saved processor take training's frames."""

    def tokens_of_only_tile(self) -> int | None:
        """Returns an image's tokens, if the model can cut it into tiles and the run takes it as one."""
        return None

    def image_areas(self) -> ImageAreas | None:
        """Returns the run's limits, if serving engines can be told them."""
        return None

    def video_sampling(self) -> VideoSampling | None:
        """Returns the run's sampling, if serving engines can be told it."""
        return None

    def serving_notes(self) -> list[str]:
        return []


class NoVision(Vision):
    """The part of a text model, which has no slots and no modules, and refuses all media."""

    part_paths = {}
    slot_ids = media_ids = frozenset()
    kinds = kinds_in_run = ()
    encodes_apart = False
    attn_pool_is_projector = False
    idle_keys = tuple(key for key in MediaSettings.model_fields if key.startswith(("image_m", "video")))
    idle_reason = "reads only text"

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        text = f"the model reads only text; leave the {source.kind} out, or name a vision-language model"
        raise BadRow("unsupported_media", text)

    def _without_media(self, *_: Any, **__: Any) -> NoReturn:
        raise AssertionError("`measure` lets no media through")

    expanded = dummy = encode = project = _without_media


def levels_of(processor: Any) -> Levels:
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    both = torch.stack([torch.tensor(one, dtype=torch.float32).expand(3) for one in (mean, deviation)], dim=1)
    return (both * (1 / processor.rescale_factor if processor.do_rescale else 1)).tolist()


def pixel_limits(own: Any, smallest: int, largest: int) -> Any:
    return SizeDict(shortest_edge=min(max(smallest, own.shortest_edge), largest), longest_edge=largest)


def run_block(block: nn.Module, hidden: Tensor, rotary: tuple[Tensor, Tensor], segments: Segments) -> Tensor:
    """Runs a stock block, which calls attention once per span. Given one span, it leaves the borders to our kernel."""
    return block(hidden, cu_seqlens=np.array([0, len(hidden)]), position_embeddings=rotary, segments=segments)
