"""Two made-up rows, on which our forward pass is compared with the stock one."""

import numpy as np
from PIL import Image
from torch import Tensor

from seetune.config.schema import RowSettings
from seetune.core.batch import Batch
from seetune.core.conversation import Conversation, Origin, Turn, Visual
from seetune.core.example import Example, TokenSequence
from seetune.data.batching.collation import collate
from seetune.data.encoding import encode
from seetune.families.base import Family

WIDTH, HEIGHT = 168, 112
ANSWER = "Seven violet otters, 4096 lanterns and a quince, all of them waiting at the far end of the pier."

Probe = tuple[TokenSequence, Tensor]
"""A row and its image's pixels."""


def probe_row(family: Family, number: int) -> Probe:
    """Makes row 0 or 1. They have the same exchanges in another order, so one has text where the other has an image."""
    image = Visual("image", (f"probe-{number}",), WIDTH, HEIGHT)
    greeting = Turn("user", ("Hello.",)), Turn("assistant", (ANSWER,))
    question = Turn("user", (image, "What is here?")), Turn("assistant", (ANSWER,))
    turns = (*greeting, *question) if number else (*question, *greeting)
    row = family.renderer.arrange(Conversation(Origin("", "a probe", number + 1), turns), lambda *_: None)
    example = encode(row, family.renderer.render(row), family, RowSettings(cutoff_len=2**20), lambda *_: None)
    sequence = example.sequences[0]
    noise = np.random.default_rng(number).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    return sequence, family.vision.pixels(sequence.media[0], [Image.fromarray(noise)])


def batch_of(family: Family, *probes: Probe) -> Batch:
    sequences, pixels = zip(*probes, strict=True)
    return collate(list(map(Example.of, sequences)), pixels, family)


def stock_inputs(family: Family, probe: Probe, batch: Batch) -> dict[str, Tensor]:
    """Returns the arguments of the stock forward pass, for a batch of that one probe."""
    sequence, pixels = probe
    input_ids = batch.input_ids[None]
    return {"input_ids": input_ids, **family.vision.stock_inputs(sequence.media, input_ids, [pixels])}
