"""Examples, turned back into text and pictures."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain, count, groupby
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from seetune.commands.inputs import read_inputs
from seetune.config.schema import RunConfig
from seetune.core.errors import BadRow, ConfigError, DataError, system_failures_explained
from seetune.core.events import Note
from seetune.core.example import IGNORE, Example, Media, TokenSequence
from seetune.core.results import ShownRow, row_of
from seetune.data.augmenter import Augmenter
from seetune.data.bad_rows import admit
from seetune.data.batching.collation import decode
from seetune.families.base import Family
from seetune.inference.generation import prompt_of
from seetune.reporting.console import own_console

_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "DejaVuSans.ttf", "arial.ttf")
"""Pillow's own font has few letters beyond English, so one of the system's is preferred."""


def shown_rows(
    config: RunConfig,
    notes: Iterable[Note],
    row: int | None,
    first_only: bool,
    pictures: str | os.PathLike[str] | None,
    epoch: int,
) -> Iterator[ShownRow]:
    with system_failures_explained(), own_console() as console:
        family, _, corpus = read_inputs(config, notes, console)
        admit(corpus, console)
    ids = corpus.kept()
    if row is not None:
        ids = ids[corpus.column("row")[ids] == row]
        if not len(ids):
            reason = next((f" {problem}" for problem in corpus.problems() if problem.row == row), "")
            raise ConfigError(f"--row: no kept row has the number {row}. Rows count from 1 within their file.{reason}")
    if first_only:
        ids = ids[np.unique(corpus.set_numbers(ids), return_index=True)[1]]
    augmenter = Augmenter(corpus, family)

    def shown(example_id: int, trains: bool) -> ShownRow:
        example = corpus.example(example_id)
        if trains:
            example = augmenter.augmented(example_id, example, epoch - 1)
        return _shown_row(example, family, pictures, config.media.media_timeout)

    return map(shown, ids.tolist(), np.isin(ids, corpus.train).tolist())


def _shown_row(example: Example, family: Family, folder: str | os.PathLike[str] | None, timeout: float) -> ShownRow:
    shown, last_media = [], None
    for sequence in example.sequences:
        pictures = []
        if folder is not None and sequence.media != last_media:
            pictures = _save_pictures(sequence, Path(folder), timeout)
        shown.append(_shown(prompt_of(sequence, family) if example.written else sequence, family, pictures))
        last_media = sequence.media
    if written := example.written:
        return replace(shown[0], is_prompt=True, solution=written.solution)
    return replace(row_of(shown), kto_tag=example.good)


def _shown(sequence: TokenSequence, family: Family, pictures: list[str]) -> ShownRow:
    def text_of(ids: list[int]) -> str:
        return str(family.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def grids(kind: str) -> list[list[int]] | None:
        if not family.vision.shows_grid:
            return None
        return [list(media.grid) for media in sequence.media if media.source.kind == kind] or None

    ids = sequence.input_ids.tolist()
    runs = groupby(zip(ids, sequence.learned.tolist(), strict=True), key=lambda token: token[1])
    return ShownRow(
        dataset=sequence.origin.dataset,
        file=sequence.origin.file,
        row=sequence.origin.row,
        text=text_of(ids),
        input_ids=ids,
        labels=np.where(sequence.learned, sequence.input_ids, IGNORE).tolist(),
        image_grid_thw=grids("image"),
        video_grid_thw=grids("video"),
        spans=[(text_of([token for token, _ in run]), learned) for learned, run in runs],
        pictures=pictures,
        augmented=next((str(media.source.change) for media in sequence.media if media.source.change), None),
        media=list(map(_source_of, sequence.media)),
    )


def _source_of(media: Media) -> str:
    return next(iter(media.source.urls), "") or media.source.files[0]


def _stem_of(file: str) -> str:
    return re.sub(r"[^\w-]", "_", Path(file).stem)


def _save_pictures(sequence: TokenSequence, folder: Path, timeout: float) -> list[str]:
    stem = _stem_of(sequence.origin.file)
    saved = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        frames = ((media, frame) for media in sequence.media for frame in decode(media, timeout))
        for number, (media, frame) in enumerate(frames, start=1):
            # A name that is taken may be another data set's, or the user's own file.
            endings = chain([""], (f"({n})" for n in count(2)))
            own = _stem_of(_source_of(media))
            start = f"{stem}-row{sequence.origin.row}-{number}" + ("" if own == stem else f"-{own[-40:]}")
            names = (f"{start}{ending}.png" for ending in endings)
            path = next(folder / name for name in names if not (folder / name).exists())
            _with_boxes(frame.resize(media.size, Image.Resampling.BICUBIC), media).save(path)
            saved.append(str(path))
    except BadRow as bad:
        raise DataError(f"{sequence.origin}: {bad}") from None
    except OSError as error:
        raise ConfigError(f"--pictures: cannot write to {folder}: {error.strerror}.") from None
    return saved


def _with_boxes(picture: Image.Image, media: Media) -> Image.Image:
    draw = ImageDraw.Draw(picture)
    for box in media.boxes:
        corners = [value * media.size[number % 2] for number, value in enumerate(box)]
        if len(corners) == 2:
            draw.circle(corners, radius=3, fill="red")
        else:
            draw.rectangle(corners, outline="red", width=2)
    font = _font(max(12, min(picture.size) // 50))
    # After all boxes, so that no line crosses a name.
    for box, name in zip(media.boxes, media.box_names, strict=True):
        if name := " ".join(name.split())[:60]:
            _, _, width, height = draw.textbbox((0, 0), name, font)
            left = max(min(box[0] * picture.width, picture.width - width - 2), 0)
            top = max(box[1] * picture.height - height - 1, 0)
            draw.rectangle((left, top, left + width + 2, top + height + 1), fill="red")
            draw.text((left + 1, top), name, "white", font)
    return picture


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
