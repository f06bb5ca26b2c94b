"""Samples, turned back into text and pictures."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from seetune.commands.inputs import read_inputs
from seetune.config.schema import RunConfig
from seetune.core.errors import BadRow, ConfigError, DataError, system_failures_explained
from seetune.core.events import Note
from seetune.core.example import IGNORE, Media, TokenSequence
from seetune.core.results import ShownRow
from seetune.data.bad_rows import admit
from seetune.data.batching.collation import decode
from seetune.families.base import Family
from seetune.reporting.own_console import own_console


def shown_rows(
    config: RunConfig, notes: Iterable[Note], row: int | None, first_only: bool, pictures: str | os.PathLike[str] | None
) -> Iterator[ShownRow]:
    with system_failures_explained(), own_console() as console:
        family, _, corpus = read_inputs(config, notes, console)
        admit(corpus, list(corpus.problems()), config, console)
    ids = corpus.kept()
    if row is not None:
        ids = ids[corpus.column("row")[ids] == row]
        if not len(ids):
            reason = next((f" {problem}" for problem in corpus.problems() if problem.row == row), "")
            raise ConfigError(f"--row: no kept row has the number {row}. Rows count from 1 within their file.{reason}")
    if first_only:
        ids = ids[np.unique(corpus.set_numbers(ids), return_index=True)[1]]
    return (
        _shown(corpus.example(int(sample_id)).sequences, family, pictures, config.media.media_timeout)
        for sample_id in ids
    )


def _shown(
    sequences: Sequence[TokenSequence], family: Family, pictures: str | os.PathLike[str] | None, timeout: float
) -> ShownRow:
    sample, *others = sequences

    def text_of(ids: list[int]) -> str:
        return str(family.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def grids(kind: str) -> list[list[int]] | None:
        if not family.vision.shows_grid:
            return None
        return [list(media.grid) for media in sample.media if media.source.kind == kind] or None

    ids = sample.input_ids.tolist()
    runs = groupby(zip(ids, sample.learned.tolist(), strict=True), key=lambda token: token[1])
    return ShownRow(
        dataset=sample.origin.dataset,
        file=sample.origin.file,
        row=sample.origin.row,
        text=text_of(ids),
        input_ids=ids,
        labels=np.where(sample.learned, sample.input_ids, IGNORE).tolist(),
        image_grid_thw=grids("image"),
        video_grid_thw=grids("video"),
        spans=[(text_of([token for token, _ in run]), learned) for learned, run in runs],
        pictures=[] if pictures is None else _save_pictures(sample, Path(pictures), timeout),
        rejected=None
        if not others
        else _shown(others, family, None if others[0].media == sample.media else pictures, timeout),
    )


def _save_pictures(sample: TokenSequence, folder: Path, timeout: float) -> list[str]:
    stem = re.sub(r"[^\w-]", "_", Path(sample.origin.file).stem)
    saved = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        frames = ((media, frame) for media in sample.media for frame in decode(media, timeout))
        for number, (media, frame) in enumerate(frames, start=1):
            # A name that is taken may be another data set's, or the user's own file.
            names = (f"{stem}-row{sample.origin.row}-{number}{f'({n})' * (n > 1)}.png" for n in count(1))
            path = next(folder / name for name in names if not (folder / name).exists())
            _with_boxes(frame.resize(media.size, Image.Resampling.BICUBIC), media).save(path)
            saved.append(str(path))
    except BadRow as bad:
        raise DataError(f"{sample.origin}: {bad}") from None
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
    return picture
