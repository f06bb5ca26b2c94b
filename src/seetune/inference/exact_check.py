"""What a small float32 copy of a model shows: whether our pass is the stock one, and whether packed rows stay apart.

Independence is tested exactly. An output's gradient must be zero, not merely small, at every token that it may not see.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seetune.families.base import Family
from seetune.inference.probe_rows import Probe, batch_of, probe_row, stock_inputs
from seetune.model.small_copy import small_copy

ROUNDING = 1e-3
"""Relative, for each token. Sums in another order stay far below it, and a wrong mask or position is far above."""


@dataclass(frozen=True)
class Verdict:
    is_stock: bool
    is_causal: bool
    """Whether a row alone keeps its later text from its earlier tokens."""
    packs: bool


def exact_verdict(family: Family) -> Verdict:
    model, probes = small_copy(family.model_class, family.config), [probe_row(family, number) for number in range(2)]
    is_stock = _is_stock(model, family, probes[0])
    first, second = (_Pass(model, family, probe) for probe in probes)
    is_causal = second.is_independent()  # it has text on both sides of its image
    try:
        packed, swapped = _Pass(model, family, *probes), _Pass(model, family, *probes[::-1])
        same = _alike(packed.hidden, first.hidden, second.hidden) and _alike(
            swapped.hidden, second.hidden, first.hidden
        )
        return Verdict(is_stock, is_causal, same and packed.is_independent())
    except (ValueError, TypeError, IndexError):  # it takes no positions that start again
        return Verdict(is_stock, is_causal, packs=False)


def _alike(got: Tensor, *pieces: Tensor) -> bool:
    wanted = torch.cat(pieces).detach()
    if not wanted.isfinite().all():
        raise FloatingPointError("its outputs are not finite")
    return got.shape == wanted.shape and bool(((got - wanted).norm(dim=-1) <= ROUNDING * wanted.norm(dim=-1)).all())


@torch.no_grad()
def _is_stock(model: Any, family: Family, probe: Probe) -> bool:
    def coarse(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A model may round its pixels to half precision on one way only, which is no difference of architecture."""
        return {name: one.bfloat16().float() if one.is_floating_point() else one for name, one in inputs.items()}

    batch, head, unchanged = batch_of(family, probe), model.get_output_embeddings(), []
    with head.register_forward_hook(lambda _, __, output: unchanged.append(output.clone())):
        logits = model(**coarse(stock_inputs(family, probe, batch)), use_cache=False).logits
    features = family.vision.project(model, family.vision.encode(model, coarse(batch.encoder_inputs)), batch.media)
    # A high cap moves small logits by less than rounding does, so nothing at all may follow the head.
    return _alike(
        head(family.decoder.forward(model, family.decoder.embed(model, batch, features), batch)), logits[0]
    ) and torch.equal(logits, unchanged[0])


class _Pass:
    """Our pass over a pack. Each row has drawn features of its own, since the tower plays no part here."""

    def __init__(self, model: Any, family: Family, *probes: Probe) -> None:
        batch, embedding = batch_of(family, *probes), model.get_input_embeddings()
        self._samples, width = [sample for sample, _ in probes], embedding.embedding_dim
        features = torch.cat([_drawn((one.media[0].tokens, width), seed=one.origin.row) for one in self._samples])
        self._nudge = torch.zeros(len(batch.input_ids), width, requires_grad=True)
        """Added to each token's input, so that its gradient says which of them an output depends on."""
        with torch.enable_grad(), embedding.register_forward_hook(lambda _, __, output: output + self._nudge):
            self.hidden = family.decoder.forward(
                model, family.decoder.embed(model, batch, features + self._nudge[batch.media_slots]), batch
            )

    def is_independent(self) -> bool:
        """Of the other rows and, from the middle of each answer, of the tokens that follow."""
        for sample, start in zip(self._samples, accumulate(map(len, self._samples), initial=0), strict=False):
            targets = sample.learned.nonzero()[0]
            for end in (targets[len(targets) // 4], targets[len(targets) * 3 // 4], len(sample) - 1):
                if not self._depends_only_on(slice(start, start + int(end))):
                    return False
        return True

    def _depends_only_on(self, own: slice) -> bool:
        upstream = torch.zeros_like(self.hidden)
        upstream[own] = _drawn(upstream[own].shape, seed=0)
        (gradient,) = torch.autograd.grad(self.hidden, self._nudge, upstream, retain_graph=True)
        if not (gradient.isfinite().all() and gradient[own].any()):
            raise FloatingPointError("it gives no usable gradient")
        gradient[own] = 0
        return not gradient.any()


def _drawn(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
