"""For a model that no family knows: proof that our forward pass is the stock one, and whether rows may be packed."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from seetune.config.schema import DataSettings
from seetune.core.batch import Batch
from seetune.core.conversation import Conversation, Origin, Turn, Visual
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Working
from seetune.core.protocols import Family
from seetune.core.sample import Sample
from seetune.data.collation import collate
from seetune.data.encoding import encode
from seetune.training.passes import ForwardPasses

SIZE = (168, 112)
ANSWER = "Seven violet otters, 4096 lanterns and a quince."
"""Hard to guess, and the same in both rows: a model that saw the first would do far better on the second."""


def packs_exactly(passes: ForwardPasses, family: Family, dtype: torch.dtype) -> bool:
    """Raises `ConfigError` if even one row alone comes out wrong. All ranks reach the same verdict."""
    if family.known:
        return True
    passes.report(Working("comparing with the stock model", slow=True))
    samples, pixels = zip(*(_probe(family, number) for number in range(2)), strict=True)
    alone = [collate([sample], [image], family) for sample, image in zip(samples, pixels, strict=True)]
    input_ids, device = alone[0].input_ids[None], passes.ranks.device
    stock = {"input_ids": input_ids, **family.stock_inputs(samples[:1], input_ids, pixels[:1])}

    def by_stock(model: Any) -> Tensor:
        logits = model(**{name: value.to(device) for name, value in stock.items()}, use_cache=False).logits
        return logits[0].float().log_softmax(-1)[alone[0].predictors, alone[0].targets]

    def log_probs(batch: Batch) -> Tensor:
        return passes.engine.forward(batch.to(device)).log_probs

    def equal(one: Tensor, other: Tensor) -> bool:
        tolerance = 1e-4 if dtype == torch.float32 else 0.1
        return all(passes.ranks.gather(bool((one - other).abs().mean() < tolerance)))

    try:
        ours = [log_probs(batch) for batch in alone]
        fault = "" if equal(ours[0], passes.engine.with_stock(by_stock)) else "gives other logits"
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        fault = f"fails ({error})"
    if fault:
        raise ConfigError(
            f"model_name_or_path: {family.source} cannot be trained by the generic family, because calling its tower, "
            f"language model and head one by one {fault}. It needs a family of its own; docs/models.md shows how."
        )
    try:
        packs = equal(torch.cat(ours), log_probs(collate(samples, pixels, family)))
    except (ValueError, TypeError, IndexError):
        packs = False
    family.pads = not packs
    verdict = "so rows are packed" if packs else "but not when rows are packed, so each has a pass of its own"
    passes.report(Note(f"This model has no family of its own. It gives the stock model's results, {verdict}."))
    return packs


def _probe(family: Family, number: int) -> tuple[Sample, Tensor]:
    """The second row has an exchange before its image, so that nothing stands at the same place in both."""
    greeting = [Turn("user", ("Hello.",)), Turn("assistant", ("Hi.",))] * number
    turns = (*greeting, Turn("user", (Visual("image", (), *SIZE), "What is here?")), Turn("assistant", (ANSWER,)))
    row = family.arrange(Conversation(Origin("", "a probe", number + 1), turns), lambda *_: None)
    sample = encode(row, family.render(row), family, DataSettings(cutoff_len=2**20), lambda *_: None)
    noise = np.random.default_rng(number).integers(256, size=(*SIZE[::-1], 3), dtype=np.uint8)
    return sample, family.pixels(sample.media[0], [Image.fromarray(noise)])
