"""Examples, turned back into text and pictures."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any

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
from seetune.data.corpus import Corpus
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
    viewer = Viewer(corpus, family, epoch)
    return (
        _shown_row(viewer.example(example_id), family, pictures, config.media.media_timeout)
        for example_id in ids.tolist()
    )


class Viewer:
    """The rows of a corpus as one epoch feeds them. Any row costs the same."""

    def __init__(self, corpus: Corpus, family: Family, epoch: int = 1) -> None:
        self.corpus, self.family = corpus, family
        self._augmenter, self._epoch = Augmenter(corpus, family), epoch
        self.trains = np.zeros(len(corpus.lengths), dtype=bool)
        """By example id."""
        self.trains[corpus.train] = True

    def example(self, example_id: int) -> Example:
        example = self.corpus.example(example_id)
        return self._augmenter.augmented(example_id, example, self._epoch - 1) if self.trains[example_id] else example


def fed_sequences(example: Example, family: Family) -> list[TokenSequence]:
    """A prompt is fed without its solution."""
    return [prompt_of(one, family) if example.written else one for one in example.sequences]


def marked_text(sequence: TokenSequence, marks: np.ndarray, family: Family) -> list[tuple[str, Any]]:
    """Returns the text in pieces whose tokens have the same mark, each with that mark."""
    runs = groupby(zip(sequence.input_ids.tolist(), marks.tolist(), strict=True), key=lambda token: token[1])
    return [(_text_of([token for token, _ in run], family), mark) for mark, run in runs]


def fed_frames(media: Media, timeout: float) -> Iterator[Image.Image]:
    """Yields a picture, or a video's frames, at the size that the model gets. Raises `BadRow`."""
    return (frame.resize(media.size, Image.Resampling.BICUBIC) for frame in decode(media, timeout))


def _text_of(ids: list[int], family: Family) -> str:
    return str(family.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _shown_row(example: Example, family: Family, folder: str | os.PathLike[str] | None, timeout: float) -> ShownRow:
    shown, last_media = [], None
    for sequence, fed in zip(example.sequences, fed_sequences(example, family), strict=True):
        pictures = []
        if folder is not None and sequence.media != last_media:
            pictures = _save_pictures(sequence, Path(folder), timeout)
        shown.append(_shown(fed, family, pictures))
        last_media = sequence.media
    if written := example.written:
        return replace(shown[0], is_prompt=True, solution=written.solution)
    return replace(row_of(shown), kto_tag=example.good)


def _shown(sequence: TokenSequence, family: Family, pictures: list[str]) -> ShownRow:
    def grids(kind: str) -> list[list[int]] | None:
        if not family.vision.shows_grid:
            return None
        return [list(media.grid) for media in sequence.media if media.source.kind == kind] or None

    ids = sequence.input_ids.tolist()
    return ShownRow(
        dataset=sequence.origin.dataset,
        file=sequence.origin.file,
        row=sequence.origin.row,
        text=_text_of(ids, family),
        input_ids=ids,
        labels=np.where(sequence.learned, sequence.input_ids, IGNORE).tolist(),
        image_grid_thw=grids("image"),
        video_grid_thw=grids("video"),
        spans=marked_text(sequence, sequence.learned, family),
        pictures=pictures,
        augmented=next((str(media.source.change) for media in sequence.media if media.source.change), None),
        media=list(map(source_of, sequence.media)),
    )


def source_of(media: Media) -> str:
    return next(iter(media.source.urls), "") or media.source.files[0]


def _stem_of(file: str) -> str:
    return re.sub(r"[^\w-]", "_", Path(file).stem)


def _save_pictures(sequence: TokenSequence, folder: Path, timeout: float) -> list[str]:
    stem = _stem_of(sequence.origin.file)
    saved = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        frames = ((media, frame) for media in sequence.media for frame in fed_frames(media, timeout))
        for number, (media, frame) in enumerate(frames, start=1):
            # A name that is taken may be another data set's, or the user's own file.
            endings = chain([""], (f"({n})" for n in count(2)))
            own = _stem_of(source_of(media))
            start = f"{stem}-row{sequence.origin.row}-{number}" + ("" if own == stem else f"-{own[-40:]}")
            names = (f"{start}{ending}.png" for ending in endings)
            path = next(folder / name for name in names if not (folder / name).exists())
            _with_boxes(frame, media).save(path)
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
