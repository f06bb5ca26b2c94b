"""Examples and their pixels to one packed `Batch`, which holds a prefix that rows share only once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from PIL.Image import Image, Resampling
from PIL.Image import new as new_image
from torch import Tensor

from seetune.core.batch import Batch, Segments
from seetune.core.conversation import Origin, Visual
from seetune.core.example import Example, Media, TokenSequence
from seetune.core.memory import host_memory_explained
from seetune.data.media.augment import changed_frame, changed_image
from seetune.data.media.decoder import decode_video, render_pdf_page
from seetune.data.media.finder import named_by_url, require_unchanged
from seetune.data.media.images import decode_image, fitted, on_canvas
from seetune.families.base import Family
from seetune.families.own_forward import stock_batch
from seetune.families.vision import Vision

T = TypeVar("T")
SHORTEST_SHARED = 8
"""Fewer tokens, such as a role's header, save less than gathering the keys costs."""


def decode(media: Media, timeout: float) -> list[Image]:
    """Returns an image at its own size, or a video's frames at their final size. Raises `BadRow`."""
    source = media.source
    with named_by_url(source.files, source.urls), host_memory_explained(f"decoding {source.files[0]}"):
        if source.times:
            canvas = source.resized_from or media.canvas
            frames = decode_video(source.files[0], source.times, canvas, media.size, timeout, source.levels)
        elif source.kind == "video":
            frames = [
                fitted(decode_picture(source, n, timeout), media.canvas, media.size) for n in range(source.frames)
            ]
        else:
            frames = [on_canvas(changed_image(decode_picture(source, 0, timeout), media), media.canvas, media.size)]
        require_unchanged(source)
    return [changed_frame(frame, media) for frame in frames] if source.kind == "video" else frames


def decode_picture(source: Visual, number: int, timeout: float) -> Image:
    """Returns an image, or one of a list of frames, before the model's limits apply."""
    file = source.files[number]
    page = source.pages[number] if source.pages else 0
    if source.rendered and source.rendered[number]:
        picture = render_pdf_page(file, page, timeout)
    else:
        picture = decode_image(file, page, source.levels)
    return picture.resize((source.width, source.height), Resampling.BICUBIC) if source.resized_from else picture


def blank_pixels(media: Media, vision: Vision) -> Tensor:
    return vision.pixels(media, [new_image("RGB", media.size)] * media.source.frames)


def collate(examples: Sequence[Example], pixels: Sequence[Tensor | None], family: Family) -> Batch:
    """Packs examples. `pixels` go with their `media`, and are None where the features will come from the cache.

    Without examples the batch is filler. Without fresh media the vision encoder gets a dummy that fills no slot.
    """
    return with_pixels(*outline(examples, pixels, family), family)


def with_pixels(batch: Batch, pixels: Sequence[Tensor], family: Family) -> Batch:
    """Adds the vision encoder's inputs, or all those of a stock model. `pixels` go with the batch's fresh media."""
    media, vision = batch.media[: batch.fresh], family.vision
    if not family.decoder.packs:
        inputs = stock_batch(family, batch.input_ids.split(list(batch.segments.lengths)), media, pixels)
        return replace(batch, encoder_inputs=inputs | {"places": inputs["attention_mask"].flatten().nonzero()[:, 0]})
    if not vision.kinds:
        return batch
    if not media:
        dummy, dummy_pixels = vision.dummy()
        media, pixels = (dummy,), [dummy_pixels]
    return replace(batch, encoder_inputs=vision.encoder_inputs(media, pixels))


def outline(examples: Sequence[Example], pixels: Sequence[T | None], family: Family) -> tuple[Batch, list[T]]:
    """Returns the batch without the vision encoder's inputs, and those of `pixels` that they are to be made from."""
    sequences = [sequence for example in examples for sequence in example.sequences] or [filler_row(family)]
    media = [item for sequence in sequences for item in sequence.media]
    distinct, feature_rows = _distinct(media, pixels, family.decoder.packs)
    token_inputs = [_token_inputs(sequence, feature_rows, family) for sequence in sequences]
    token_inputs = [one.astype(np.result_type(*token_inputs), copy=False) for one in token_inputs]
    order, places, new = _place_tokens(token_inputs, family.decoder.packs)
    packed = [sequences[number] for number in order]
    held = np.concatenate([token_inputs[number][-count:] for number, count in zip(order, new, strict=True)])
    slots = np.flatnonzero(held[:, 1] >= 0)
    positions = held[:, 2:].T if held.shape[1] > 3 else held[:, 2]
    learned = [np.flatnonzero(sequence.learned) for sequence in packed]
    key_places = np.concatenate(places)
    segments = Segments.of(new, map(len, packed), indices(key_places) if len(key_places) > len(held) else None)
    fresh = [own for _, own in distinct if own is not None]
    batch = Batch(
        rows=tuple(example.origin for example in examples),
        input_ids=indices(held[:, 0]),
        positions=indices(positions) if held.dtype.kind == "i" else torch.tensor(positions, dtype=torch.float32),
        segments=replace(segments, slot_runs=tuple(_slot_runs([token_inputs[number] for number in order], new))),
        media_slots=indices(slots),
        slot_rows=indices(held[slots, 1]),
        media=tuple(item for item, _ in distinct),
        fresh=len(fresh),
        encoder_inputs={},
        predictors=indices(np.concatenate([own[at - 1] for own, at in zip(places, learned, strict=True)])),
        targets=indices(np.concatenate([sequence.input_ids[sequence.learned] for sequence in packed])),
        target_sequences=indices(np.repeat(order, [len(at) for at in learned])),
        sequence_rows=indices(np.array([row for row, example in enumerate(examples) for _ in example.sequences])),
        extras={name: _joined([one.extras[name] for one in sequences], order) for name in sequences[0].extras},
    )
    return batch, fresh


def filler_row(family: Family) -> TokenSequence:
    """Returns the row of a rank that has no work, but must keep in step with the others."""
    return TokenSequence(Origin("", "", 0), np.full(2, family.stop_id), np.zeros(2, dtype=bool), ())


def runs_of(in_slots: np.ndarray, offset: int) -> list[list[int]]:
    """Returns the start and the end of each run of true values, counted from `offset`."""
    return (np.flatnonzero(np.diff(in_slots, prepend=False, append=False)) + offset).reshape(-1, 2).tolist()


def feature_starts(media: Iterable[Media]) -> Iterator[int]:
    """Yields the first row of each one's features when they are joined, and at last the number of all rows."""
    return accumulate((item.tokens for item in media), initial=0)


def _slot_runs(token_inputs: list[np.ndarray], new: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yields the runs that each row holds itself. Rows that share the first slot of a medium share all of them."""
    for number, (row, own) in enumerate(zip(token_inputs, new, strict=True)):
        yield from ((number, start, end) for start, end in runs_of(row[-own:, 1] >= 0, len(row) - own))


def _joined(extras: list[np.ndarray], order: list[int]) -> Tensor:
    """Joins single numbers in the order of the sequences, and arrays in the order in which the targets are packed."""
    if np.ndim(extras[0]) == 0:
        return torch.from_numpy(np.stack(extras))
    return torch.from_numpy(np.concatenate([extras[number] for number in order]))


def indices(*pieces: np.ndarray) -> Tensor:
    """Joins any number of arrays along their last axis."""
    joined = np.concatenate(pieces, axis=-1) if pieces else np.zeros(0)
    return torch.from_numpy(np.ascontiguousarray(joined, dtype=np.int64))


def _distinct(
    media: list[Media], pixels: Sequence[T | None], share: bool
) -> tuple[list[tuple[Media, T | None]], Iterator[np.ndarray]]:
    """Returns each image once, the fresh ones first, and for each of `media` in turn the rows of its features."""
    # A stock model takes the media of each slot in turn, so it sees every one.
    keys = [item.identity if share else number for number, item in enumerate(media)]
    once = dict(zip(keys, zip(media, pixels, strict=True), strict=True))
    once = dict(sorted(once.items(), key=lambda entry: entry[1][1] is None))
    starts = dict(zip(once, feature_starts(item for item, _ in once.values()), strict=False))
    return list(once.values()), (starts[key] + np.arange(once[key][0].tokens) for key in keys)


def _token_inputs(sequence: TokenSequence, feature_rows: Iterator[np.ndarray], family: Family) -> np.ndarray:
    """Returns all that the model gets of each token: its id, its row of features or -1, and its positions."""
    features, vision = np.full(len(sequence), -1), family.vision
    if sequence.media:
        own = [next(feature_rows) for _ in sequence.media]
        features[np.isin(sequence.input_ids, list(vision.slot_ids))] = np.concatenate(own)
    positions = vision.positions(sequence) if family.decoder.packs else np.arange(len(sequence))
    return np.vstack([sequence.input_ids, features, positions]).T


def _place_tokens(token_inputs: Sequence[np.ndarray], share: bool) -> tuple[list[int], list[np.ndarray], list[int]]:
    """Returns the order of the rows and, in that order, each row's places in the pack and its number of new tokens.

    Rows that begin alike compute that part once, since a causal model gives it the same result in each of them.
    `token_inputs` has a line for each token of each row, equal between rows exactly where the model's input is.
    """
    order = list(range(len(token_inputs)))
    if share:  # sorted, a row has most in common with the one before it
        order.sort(key=lambda row: token_inputs[row].tobytes())
    places: list[np.ndarray] = []
    new: list[int] = []
    filled = 0
    for before, row in zip([None, *order], order, strict=False):
        common = _common_start(token_inputs[before], token_inputs[row]) if share and before is not None else 0
        own = filled + np.arange(len(token_inputs[row]) - common)
        places.append(np.concatenate([places[-1][:common], own]) if common else own)
        new.append(len(own))
        filled += len(own)
    return order, places, new


def _common_start(before: np.ndarray, row: np.ndarray) -> int:
    """Counts the tokens that the row can share. It keeps its last token to itself, so that no row is empty."""
    limit = min(len(before), len(row) - 1)
    common = int(np.append((before[:limit] != row[:limit]).any(1), True).argmax())
    return common if common >= SHORTEST_SHARED else 0
