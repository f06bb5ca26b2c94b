"""For a model that no family knows: proof that our forward pass is the stock one, and whether rows may be packed."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from seetune.config.schema import DataSettings
from seetune.core.conversation import Conversation, Origin, Turn, Visual
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Working
from seetune.core.protocols import Family
from seetune.core.sample import Sample
from seetune.data.collation import collate
from seetune.data.encoding import encode
from seetune.model.attention import SAFE, stock_implementation
from seetune.training.passes import ForwardPasses

SIZE = (168, 112)
ANSWER = "Seven violet otters, 4096 lanterns and a quince."
"""Hard to guess, and the same in both rows: a model that saw the first would do far better on the second."""
EXACT, ROUNDED = 1e-4, 0.1
"""Bounds on the mean difference of log-probabilities. The second allows for half precision, and so can hide a wrong
mask. It never decides alone."""
EMBEDDING_ERROR = 3e-2
"""Relative, for each token."""

Probe = tuple[Sample, Tensor]
"""A row and its image's pixels."""


@dataclass
class _Calls:
    """Of the language model and the head: first in the stock pass, and then in ours."""

    inputs: list[list[Tensor]] = field(default_factory=list)
    positions: Tensor | None = None
    logits: list[Tensor] = field(default_factory=list)
    """The head's output, and then what the stock model returns."""

    def note_inputs(self, _: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        self.inputs.append([leaf.clone() for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)])
        self.positions = options.get("position_ids")

    def differ_only_by_rounding(self) -> bool:
        stock, ours = self.inputs[0], self.inputs[-1]
        return (
            len(stock) == len(ours) and all(map(_alike, stock, ours)) and torch.equal(self.logits[0], self.logits[-1])
        )

    def positions_are_consecutive(self) -> bool:
        """As a pack's are, in place of whatever the model would work out."""
        return self.positions is None or bool((self.positions.diff() == 1).all())


def _alike(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    if one.ndim == 4:  # an additive mask
        return torch.equal(one == 0, other == 0)
    one, other = one.float(), other.float()
    return bool(((one - other).norm(dim=-1) <= EMBEDDING_ERROR * one.norm(dim=-1)).all())


def packs_exactly(passes: ForwardPasses, family: Family, dtype: torch.dtype) -> bool:
    """Raises `ConfigError` if even one row alone comes out wrong. All ranks reach the same verdict."""
    if family.known:
        return True
    passes.report(Working("comparing with the stock model", slow=True))
    probes, calls = [_probe(family, number) for number in range(2)], _Calls()
    bound = EXACT if dtype == torch.float32 else ROUNDED
    try:
        stock, ours = _stock_and_ours(passes, family, probes[0], calls)
        difference = _difference(stock, ours)
        is_stock = difference < EXACT or (difference < bound and calls.differ_only_by_rounding())
        fault = "" if all(passes.ranks.gather(is_stock)) else "gives other logits"
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        fault = f"fails ({error})"
    if fault:
        raise ConfigError(
            f"model_name_or_path: {family.source} cannot be trained by the generic family, because calling its tower, "
            f"language model and head one by one {fault}. It needs a family of its own; docs/models.md shows how."
        )
    try:
        stay_apart = _rows_stay_apart(passes, family, probes, ours, bound)
        packs = all(passes.ranks.gather(stay_apart and calls.positions_are_consecutive()))
    except (ValueError, TypeError, IndexError):
        packs = False
    family.pads = not packs
    verdict = "so rows are packed" if packs else "but not when rows are packed, so each has a pass of its own"
    passes.report(Note(f"This model has no family of its own. It gives the stock model's results, {verdict}."))
    return packs


def _log_probs(passes: ForwardPasses, family: Family, *probes: Probe) -> Tensor:
    samples, pixels = zip(*probes, strict=True)
    return passes.engine.forward(collate(samples, pixels, family).to(passes.ranks.device)).log_probs


def _difference(one: Tensor, other: Tensor) -> float:
    return float((one - other).abs().mean())


def _stock_and_ours(passes: ForwardPasses, family: Family, probe: Probe, calls: _Calls) -> tuple[Tensor, Tensor]:
    """The row's log-probabilities by both passes."""
    sample, pixels = probe
    batch = collate([sample], [pixels], family)
    inputs = {"input_ids": batch.input_ids[None], **family.stock_inputs([sample], batch.input_ids[None], [pixels])}

    def note_logits(output: Tensor) -> None:
        calls.logits.append(output[0, batch.predictors].float())

    def by_stock(model: Any) -> Tensor:
        if model.config._attn_implementation == "eager":  # so that both passes build the same masks and round alike
            model.set_attn_implementation(stock_implementation(model, SAFE, for_training=True))
        hooks.enter_context(model.get_decoder().register_forward_pre_hook(calls.note_inputs, with_kwargs=True))
        with model.get_output_embeddings().register_forward_hook(lambda _, __, output: note_logits(output)):
            placed = {name: value.to(passes.ranks.device) for name, value in inputs.items()}
            note_logits(model(**placed, use_cache=False).logits)
        return calls.logits[-1].log_softmax(-1)[torch.arange(len(batch.targets)), batch.targets]

    with ExitStack() as hooks:
        return passes.engine.with_stock(by_stock), _log_probs(passes, family, probe)


def _rows_stay_apart(
    passes: ForwardPasses, family: Family, probes: list[Probe], first_alone: Tensor, bound: float
) -> bool:
    """Behind either of two equally long rows, a row meets the same rounding. So the exact bound holds between them."""
    first, second = probes
    alone = [first_alone, _log_probs(passes, family, second)]
    packed, behind_itself = (_log_probs(passes, family, before, second) for before in (first, second))
    last = slice(-len(alone[1]), None)
    return _difference(packed, torch.cat(alone)) < bound and _difference(packed[last], behind_itself[last]) < EXACT


def _probe(family: Family, number: int) -> Probe:
    """The two rows have the same exchanges in another order, so that nothing stands at the same place in both."""
    greeting = Turn("user", ("Hello.",)), Turn("assistant", ("Hi.",))
    question = Turn("user", (Visual("image", (), *SIZE), "What is here?")), Turn("assistant", (ANSWER,))
    turns = (*greeting, *question) if number else (*question, *greeting)
    row = family.arrange(Conversation(Origin("", "a probe", number + 1), turns), lambda *_: None)
    sample = encode(row, family.render(row), family, DataSettings(cutoff_len=2**20), lambda *_: None)
    noise = np.random.default_rng(number).integers(256, size=(*SIZE[::-1], 3), dtype=np.uint8)
    return sample, family.pixels(sample.media[0], [Image.fromarray(noise)])
