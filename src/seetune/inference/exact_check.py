"""What a small float32 copy of a model shows: whether our pass is the stock one, and whether packed rows stay apart.

Independence is tested exactly. An output's gradient must be zero, not merely small, at every token that it may not see.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seetune.families.base import Family
from seetune.inference.probe_rows import Probe, batch_of, probe_row, stock_inputs
from seetune.model import attention
from seetune.model.fused import fuse
from seetune.model.small_copy import small_copy

ROUNDING = 1e-3
"""Relative, for each token. Sums in another order stay far below it, and a wrong mask or position is far above."""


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
    with torch.no_grad():
        logits, head_is_last = _stock_logits(model, family, probes[0])
        if family.decoder.packing == "kernels":
            family.decoder.adapt(model)
            model.set_attn_implementation(attention.implementation("sdpa", compiled=False))
            fuse(model, [], family.spec.fused, unsound=())
        batch = batch_of(family, probes[0])
        features = family.vision.project(model, family.vision.encode(model, _coarse(batch.encoder_inputs)), batch.media)
        hidden = family.decoder.forward(model, family.decoder.embed(model, batch, features), batch)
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


def _stock_logits(model: Any, family: Family, probe: Probe) -> tuple[Tensor, bool]:
    """Returns the stock model's logits, and whether they are exactly what its head gave.

    A high cap moves small logits by less than rounding does, so nothing at all may follow the head.
    """
    from_head = []
    with model.get_output_embeddings().register_forward_hook(lambda _, __, output: from_head.append(output.clone())):
        logits = model(**_coarse(stock_inputs(family, probe, batch_of(family, probe))), use_cache=False).logits
    return logits[0], torch.equal(logits, from_head[0])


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
            embedded = family.decoder.embed(model, batch, features[batch.slot_rows] + in_slots)
            self.hidden = family.decoder.forward(model, embedded, batch)

    def hidden_of(self, probes: list[Probe]) -> Tensor:
        """Returns the hidden states of these rows, one after the other."""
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
