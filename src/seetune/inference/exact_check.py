"""What a small float32 copy of a model shows: whether our pass is the stock one, and whether packed rows stay apart.

Independence is tested exactly. An output's gradient must be zero, not merely small, at every token that it may not see.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from seetune.config.schema import RowSettings
from seetune.core.batch import Batch
from seetune.core.conversation import Conversation, Origin, Turn, Visual
from seetune.core.example import Example, TokenSequence
from seetune.data.batching.collation import collate
from seetune.data.encoding import encode
from seetune.families.base import Family
from seetune.model import attention
from seetune.model.fused import fuse
from seetune.model.small_copy import small_copy

ROUNDING = 1e-3
"""Relative, for each token. Sums in another order stay far below it, and a wrong mask or position is far above."""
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
    sequence, pixels = probe
    input_ids = batch.input_ids[None]
    return {"input_ids": input_ids, **family.vision.stock_inputs(sequence.media, input_ids, [pixels])}


@dataclass(frozen=True)
class Comparison:
    """The result of comparing our forward pass with the stock one."""

    is_stock: bool
    """Whether both give the same logits for one row."""
    is_causal: bool
    """Whether a row alone keeps its later text from its earlier tokens."""
    packs: bool
    """Whether each row in a pack gives what it gives alone, and depends on no other row."""


def compare_small_copy(family: Family) -> Comparison:
    """Compares both passes on a small copy of the model. It works for every family, and reads no weights."""
    model = small_copy(family.model_class, family.config)
    probes = [probe_row(family, number) for number in range(2)]
    batch = batch_of(family, probes[0])
    with torch.no_grad():
        logits, head_is_last = stock_logits(model, _coarse(stock_inputs(family, probes[0], batch)), slice(None))
        if family.decoder.packing == "kernels":
            family.decoder.adapt(model)
            model.set_attn_implementation(attention.implementation("sdpa", compiled=False))
            fuse(model, [], family.spec.fused, unsound=())
        features = family.vision.project(model, family.vision.encode(model, _coarse(batch.encoder_inputs)), batch.media)
        hidden = family.decoder.forward(model, batch, features)
        is_stock = _alike(model.get_output_embeddings()(hidden), logits) and head_is_last

    alone = [_Pass(model, family, features.shape[1:], [probe]) for probe in probes]
    is_causal = alone[1].is_independent()  # that row has text on both sides of its image
    try:
        packed = _Pass(model, family, features.shape[1:], probes)
        swapped = _Pass(model, family, features.shape[1:], probes[::-1])
        wanted = torch.cat([one.hidden for one in alone])
        same = _alike(packed.hidden_of(probes), wanted) and _alike(swapped.hidden_of(probes), wanted)
        return Comparison(is_stock, is_causal, packs=same and packed.is_independent())
    except (ValueError, TypeError, IndexError):  # it takes no positions that start again
        return Comparison(is_stock, is_causal, packs=False)


def _alike(got: Tensor, wanted: Tensor) -> bool:
    if not wanted.isfinite().all():
        raise FloatingPointError("its outputs are not finite")
    return got.shape == wanted.shape and bool(((got - wanted).norm(dim=-1) <= ROUNDING * wanted.norm(dim=-1)).all())


def _coarse(inputs: dict[str, Any]) -> dict[str, Any]:
    """Rounds the pixels to half precision. A model may do so on one way only, which is no difference that matters."""
    return {
        name: value.bfloat16().float() if "pixel" in name and value.is_floating_point() else value
        for name, value in inputs.items()
    }


def stock_logits(model: Any, inputs: dict[str, Any], places: Tensor | slice) -> tuple[Tensor, bool]:
    """Returns the stock model's logits at those places, and whether they are exactly what its head gave.

    A high cap moves small logits by less than rounding does, so nothing at all may follow the head.
    """
    from_head = []
    head = model.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, output: from_head.append(output[0, places].clone())):
        logits = model(**inputs, use_cache=False).logits[0, places].float()
    return logits, torch.equal(logits, from_head[0].float())


class _Pass:
    """Our pass over a pack. Each row has random features of its own, since the vision encoder plays no part here."""

    def __init__(self, model: Any, family: Family, feature_shape: torch.Size, probes: list[Probe]) -> None:
        batch = batch_of(family, *probes)
        self._rows = [row for row, _ in probes]
        # Collation may reorder the rows, and lets them share the tokens that they begin with.
        places = batch.segments.key_places
        if places is None:
            places = torch.arange(len(batch.input_ids))
        places_by_ids = {tuple(batch.input_ids[own].tolist()): own for own in places.split(batch.segments.key_lengths)}
        self._places = {row.origin: places_by_ids[tuple(row.input_ids.tolist())] for row in self._rows}

        seeds = {row.media[0].identity: row.origin.row for row in self._rows}
        features = torch.cat([_random((one.tokens, *feature_shape), seeds[one.identity]) for one in batch.media])
        embedding = model.get_input_embeddings()
        self._nudge = torch.zeros(len(batch.input_ids), embedding.embedding_dim, requires_grad=True)
        """Added to each token's input, so that its gradient says which of them an output depends on."""
        with torch.enable_grad(), embedding.register_forward_hook(lambda _, __, output: output + self._nudge):
            in_slots = self._nudge[batch.media_slots]
            if len(feature_shape) > 1:  # features with levels
                in_slots = in_slots[:, None]
            self.hidden = family.decoder.forward(model, batch, features[batch.slot_rows] + in_slots)

    def hidden_of(self, probes: list[Probe]) -> Tensor:
        return torch.cat([self.hidden[self._places[row.origin]] for row, _ in probes])

    def is_independent(self) -> bool:
        """Tells whether no row depends on another, and the middle of no answer on the tokens that follow."""
        for row in self._rows:
            targets = row.learned.nonzero()[0]
            for end in (targets[len(targets) // 4], targets[len(targets) * 3 // 4], len(row) - 1):
                if not self._depends_only_on(self._places[row.origin][: int(end)]):
                    return False
        return True

    def _depends_only_on(self, places: Tensor) -> bool:
        upstream = torch.zeros_like(self.hidden)
        upstream[places] = _random(upstream[places].shape, seed=0)
        (gradient,) = torch.autograd.grad(self.hidden, self._nudge, upstream, retain_graph=True)
        if not (gradient.isfinite().all() and gradient[places].any()):
            raise FloatingPointError("it gives no usable gradient")
        gradient[places] = 0
        return not gradient.any()


def _random(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
