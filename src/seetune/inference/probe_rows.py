"""Two made-up rows, on which a model that no family knows is tried."""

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

SIZE = (168, 112)
ANSWER = "Seven violet otters, 4096 lanterns and a quince, all of them waiting at the far end of the pier."

Probe = tuple[TokenSequence, Tensor]
"""A row and its image's pixels."""


def probe_row(family: Family, number: int) -> Probe:
    """The two have the same exchanges in another order, so that one has text where the other has its image."""
    greeting = Turn("user", ("Hello.",)), Turn("assistant", (ANSWER,))
    question = Turn("user", (Visual("image", (), *SIZE), "What is here?")), Turn("assistant", (ANSWER,))
    turns = (*greeting, *question) if number else (*question, *greeting)
    row = family.renderer.arrange(Conversation(Origin("", "a probe", number + 1), turns), lambda *_: None)
    sample = encode(row, family.renderer.render(row), family, RowSettings(cutoff_len=2**20), lambda *_: None).sequences[
        0
    ]
    noise = np.random.default_rng(number).integers(256, size=(*SIZE[::-1], 3), dtype=np.uint8)
    return sample, family.vision.pixels(sample.media[0], [Image.fromarray(noise)])


def batch_of(family: Family, *probes: Probe) -> Batch:
    samples, pixels = zip(*probes, strict=True)
    return collate(list(map(Example.of, samples)), pixels, family)


def stock_inputs(family: Family, probe: Probe, batch: Batch) -> dict[str, Tensor]:
    sample, pixels = probe
    return {"input_ids": batch.input_ids[None], **family.vision.stock_inputs([sample], batch.input_ids[None], [pixels])}
