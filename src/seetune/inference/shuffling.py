"""The control on shuffled pictures: each row keeps its question, and is shown another row's picture."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from seetune.core.conversation import Visual
from seetune.core.digests import digest_of
from seetune.core.example import Example, Media, TokenSequence
from seetune.families.base import Family


def _content(media: Media) -> Hashable:
    """Is equal for one picture, at whatever size a row shows it."""
    source = media.source
    return source.kind, source.digests or source.files, source.pages


def pictures_id(example: Example) -> str | None:
    """Is equal for rows that show the same pictures, whatever their files or URLs are called. None if it has none."""
    media = example.sequences[0].media
    return digest_of(list(map(_content, media))) if media else None


class Shuffle:
    """Gives each picture or video of some prompts another one of its kind, if they have another."""

    def __init__(self, prompts: Iterable[TokenSequence], seed: int) -> None:
        distinct = {_content(media): media for prompt in prompts for media in prompt.media}
        self._others: dict[Hashable, Media] = {}
        for kind in ("image", "video"):
            own = [media for media in distinct.values() if media.source.kind == kind]
            circle = [own[number] for number in np.random.default_rng(seed).permutation(len(own))]
            if len(circle) > 1:
                self._others |= dict(zip(map(_content, circle), [*circle[1:], circle[0]], strict=True))

    def __bool__(self) -> bool:
        return bool(self._others)

    def __call__(self, prompt: TokenSequence) -> TokenSequence:
        """Returns the prompt with the other media. Its tokens stay, so each is stretched to the shape of its place."""
        return replace(prompt, media=tuple(_in_place_of(own, self._others.get(_content(own))) for own in prompt.media))


def prompt_key(prompt: TokenSequence, family: Family) -> Hashable:
    """Is equal for prompts that ask the same about the same pictures, whatever their sizes.

    Where all rows ask one question, each shuffled prompt is thus one that has been answered already.
    """
    text = prompt.input_ids[~np.isin(prompt.input_ids, list(family.vision.media_ids))]
    return xxhash.xxh3_128_digest(text.tobytes()), tuple(map(_content, prompt.media))


def _in_place_of(own: Media, other: Media | None) -> Media:
    if other is None:
        return own
    shapes = {(media.size, media.grid, media.encoder_grid, media.among) for media in (own, other)}
    if own.source.kind == "image" and len(shapes) == 1:
        return other  # whose features may be at hand
    source = _with_frames(other.source, own.source) if own.source.kind == "video" else other.source
    if (source.width, source.height) != (own.source.width, own.source.height):
        source = replace(source, width=own.source.width, height=own.source.height, resized_from=source.file_size)
    return replace(own, source=source, boxes=(), box_names=())


def _with_frames(video: Visual, like: Visual) -> Visual:
    """Returns the video with as many frames as the other has, at the other's moments."""
    picked = np.linspace(0, video.frames - 1, like.frames).round().astype(int).tolist()
    per_frame = ("times",) if video.times else ("files", "digests", "urls", "pages", "rendered")
    changes: dict[str, Any] = {
        name: tuple(values[number] for number in picked) for name in per_frame if (values := getattr(video, name))
    }
    return replace(video, **changes, rate=like.rate, stamps=like.seconds)
