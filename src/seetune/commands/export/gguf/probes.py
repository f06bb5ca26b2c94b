"""The conversations on which llama-server is compared with the merged model, each as both of them take it."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from seetune.commands.export.gguf.llama_server import Messages
from seetune.commands.export.gguf.towers import IDEFICS3, tiled_side, tower_of
from seetune.commands.export.verify import CONVERSATION, IMAGE_SIZE, QUESTION
from seetune.core.conversation import Role, Turn, Visual
from seetune.core.example import TokenSequence
from seetune.data.media.data_urls import png_url
from seetune.families.base import Family
from seetune.inference.generation import next_prompt

SIZES = {"a small picture": (100, 60), "a large picture": IMAGE_SIZE}
_FEWEST_TOKENS = 30
"""Enough for several of Qwen2.5-VL's windows, whole and cut."""


@dataclass(frozen=True)
class Probe:
    """A request's messages, with the prompt that training writes for them."""

    messages: Messages
    prompt: TokenSequence
    picture: Image.Image | None = None


def text_probe(family: Family) -> Probe:
    roles: tuple[Role, Role] = "user", "assistant"
    turns = [Turn(roles[number % 2], (text,)) for number, text in enumerate(CONVERSATION)]
    return Probe([{"role": turn.role, "content": turn.content[0]} for turn in turns], next_prompt(turns, family))


def picture_probe(family: Family, picture: Image.Image, question: str = QUESTION) -> Probe:
    parts = [{"type": "image_url", "image_url": {"url": png_url(picture)}}, {"type": "text", "text": question}]
    prompt = next_prompt([Turn("user", (Visual("image", ("a probe",), *picture.size), question))], family)
    return Probe([{"role": "user", "content": parts}], prompt, picture)


def unresized_picture(family: Family) -> Image.Image:
    """Returns a small picture that reaches the model as it is, since llama.cpp scales with filters of its own."""
    images = family.processor.image_processor
    if areas := family.vision.image_areas():
        side = math.isqrt(areas.per_token)
        rows, columns = _grid(math.ceil(areas.min_pixels / areas.per_token), areas.max_pixels // areas.per_token)
        return _pattern(columns * side, rows * side)
    if tower_of(family.config) is not IDEFICS3:
        return _pattern(images.size.width, images.size.height)
    tile = images.max_image_size["longest_edge"]
    if not (width := tiled_side(images)):
        return _pattern(tile, tile)
    # The overview is one row of tiles squeezed into one tile, which no filter does differently to stripes.
    return _pattern(1, tile).resize((math.ceil(width / tile) * tile, tile), Image.Resampling.NEAREST)


def _grid(fewest: int, most: int) -> tuple[int, int]:
    """Returns rows and columns whose product is within the limits. They differ if they can, to tell the two apart."""
    wanted = max(min(max(fewest, _FEWEST_TOKENS), most), 1)
    grids = [(rows, math.ceil(wanted / rows)) for rows in range(math.isqrt(wanted), 0, -1)]
    return min(grids, key=lambda grid: (math.prod(grid) > most, grid[0] == grid[1]))


def _pattern(width: int, height: int) -> Image.Image:
    """Patches of colour. In pure noise, all parts of a picture would look alike to the model."""
    colours = np.random.default_rng(0).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)
