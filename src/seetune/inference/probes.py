"""Made-up rows on which a small copy of a model is tried."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from seetune.config.schema import RowSettings
from seetune.core.batch import Batch
from seetune.core.conversation import Content, Conversation, Origin, Turn, Visual
from seetune.core.errors import BadRow
from seetune.core.example import Example, Media, TokenSequence
from seetune.data.batching.collation import collate
from seetune.data.encoding import encode
from seetune.families.base import Family
from seetune.model.small_copy import REACH, WORDS

ANSWER = "Seven violet otters, 4096 lanterns and a quince, all of them waiting at the far end of the pier."
WIDE, TALL = Visual("image", ("wide",), 168, 112), Visual("image", ("tall",), 84, 140)
CLIPS = tuple(Visual("video", (str(frames),) * frames, 112, 84, rate=0.7) for frames in (2, 4))

Exchanges = Sequence[tuple[Content, ...]]
"""The questions of one row. Each gets the same answer."""


@dataclass(frozen=True)
class Probe:
    """A row and the pixels of its media."""

    row: TokenSequence
    pixels: list[Tensor]


def probes_for(family: Family) -> list[Probe]:
    """Returns rows with text and media in unlike places. Two begin alike, and one is shorter than any window."""
    rows: list[Exchanges] = [[("Hello.",), (WIDE, "What is here?")], [("Hello.",), (WIDE, "And why?")]]
    rows += [[("Hello.",), ("Why?",)], [("Hello.",), ("Is it?",)]]
    if "video" in family.vision.kinds_in_run:
        rows += [[(CLIPS[0], "What happens?")], [("Look.",), (WIDE, CLIPS[1], "And here?")]]
    probes = made(family, [*rows, [(TALL, WIDE, "Which?")]])
    if len(probes) < 2:  # the model takes one question about one image
        probes = made(family, [[(WIDE, "What is here?")], [(TALL, "Why?")]])
    for text in [probe.row for probe in probes if not probe.row.media][:1]:
        length = REACH * 3 // 4
        short = replace(text, input_ids=text.input_ids[-length:], learned=np.arange(length) > 0)
        probes.append(Probe(replace(short, origin=replace(text.origin, row=0)), []))
    return probes


def made(family: Family, rows: Iterable[Exchanges]) -> list[Probe]:
    """Returns those of the rows that the model takes."""
    probes = []
    for number, questions in enumerate(rows, start=1):
        turns = tuple(turn for one in questions for turn in (Turn("user", one), Turn("assistant", (ANSWER,))))
        with suppress(BadRow):
            row = family.renderer.arrange(Conversation(Origin("", "a probe", number), turns), lambda *_: None)
            example = encode(row, family.renderer.render(row), family, RowSettings(cutoff_len=2**20), lambda *_: None)
            probes.append(Probe(example.sequences[0], [_noise(media, family) for media in example.media]))
    return probes


def _noise(media: Media, family: Family) -> Tensor:
    shape = media.source.frames, media.size[1], media.size[0], 3
    frames = np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)
    return family.vision.pixels(media, list(map(Image.fromarray, frames)))


def batch_of(family: Family, *probes: Probe) -> Batch:
    """Returns the rows as a batch for a small copy, whose head has fewer rows."""
    batch = collate([Example.of(probe.row) for probe in probes], [one for p in probes for one in p.pixels], family)
    # Our own encoders round nothing, and their pixels are still bytes here.
    inputs = batch.encoder_inputs if family.vision.encodes_apart else _rounded(batch.encoder_inputs)
    return replace(batch, encoder_inputs=inputs, targets=batch.targets % WORDS)


def _rounded(value: Any, name: str = "") -> Any:
    """Rounds the pixels to half precision. A model may do so on one way only, which is no difference that matters."""
    if isinstance(value, dict):
        return {key: _rounded(inner, key) for key, inner in value.items()}
    return value.bfloat16().float() if "pixel" in name and value.is_floating_point() else value
