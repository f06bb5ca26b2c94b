"""For a model that no family knows: proof that our forward pass is the stock one, and whether rows may be packed.

A small copy decides, in float32, so that neither the run's precision nor its weights play a part. Without such a copy,
rows are not packed, and the loaded model is compared as closely as its precision allows.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from seetune.core.errors import ConfigError
from seetune.core.events import Note, Working
from seetune.families.base import Family
from seetune.inference.exact_check import Verdict, exact_verdict
from seetune.inference.probe_rows import batch_of, probe_row, stock_inputs
from seetune.inference.runner import Runner
from seetune.model.attention import SAFE, stock_implementation

EXACT, ROUNDED = 1e-4, 0.1
"""Bounds on the mean difference of log-probabilities. The second allows for half precision, and so can hide a wrong
mask. It never decides alone."""
EMBEDDING_ERROR = 3e-2
"""Relative, for each token."""
ONE_BY_ONE = "calling its tower, language model and head one by one"


def packs_exactly(runner: Runner, family: Family, dtype: torch.dtype) -> bool:
    """Raises `ConfigError` if even one row alone comes out wrong. All ranks get rank 0's verdict."""
    if family.decoder.packing == "kernels":
        return True
    runner.report(Working("comparing with the stock model", slow=True))
    verdict = runner.ranks.leader_only(lambda: _verdict_or_obstacle(family))
    if isinstance(verdict, str):
        _compare_loaded_model(runner, family, dtype)
        runner.report(
            Note(
                f"This model has no family of its own, and no small copy of it could be tried ({verdict}). So each row "
                "has a pass of its own, and the stock model's results were compared only in the run's precision.",
                warning=True,
            )
        )
        family.decoder = replace(family.decoder, packing="none")
        return False
    if not verdict.is_stock:
        _refuse(family, f"{ONE_BY_ONE} gives other logits")
    if not verdict.is_causal:
        _refuse(family, "its tokens see the text after them, and so their own labels")
    family.decoder = replace(family.decoder, packing="positions" if verdict.packs else "none")
    how = "so rows are packed" if verdict.packs else "but not when rows are packed, so each has a pass of its own"
    runner.report(Note(f"This model has no family of its own. It gives the stock model's results, {how}."))
    return verdict.packs


def _verdict_or_obstacle(family: Family) -> Verdict | str:
    try:
        return exact_verdict(family)
    except Exception as error:  # a config's validators, for one, raise errors of their own
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _refuse(family: Family, reason: str) -> NoReturn:
    raise ConfigError(
        f"model_name_or_path: {family.source} cannot be trained by the generic family, because {reason}. It needs a "
        "family of its own; docs/models.md shows how."
    )


@dataclass
class _Calls:
    """Of the language model and the head: first in the stock pass, and then in ours."""

    inputs: list[list[Tensor]] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    """The head's output, and then what the stock model returns."""

    def note_inputs(self, _: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        self.inputs.append([leaf.clone() for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)])

    def have_the_same_inputs(self) -> bool:
        stock, ours = self.inputs[0], self.inputs[-1]
        return len(stock) == len(ours) and all(map(_alike, stock, ours))


def _alike(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    if one.ndim == 4:  # an additive mask
        return torch.equal(one == 0, other == 0)
    one, other = one.float(), other.float()
    return bool(((one - other).norm(dim=-1) <= EMBEDDING_ERROR * one.norm(dim=-1)).all())


def _compare_loaded_model(runner: Runner, family: Family, dtype: torch.dtype) -> None:
    calls, bound = _Calls(), EXACT if dtype == torch.float32 else ROUNDED
    try:
        stock, ours = _stock_and_ours(runner, family, calls)
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        _refuse(family, f"{ONE_BY_ONE} fails ({error})")
    difference = float((stock - ours).abs().mean())
    close = difference < EXACT or (difference < bound and calls.have_the_same_inputs())
    if not all(runner.ranks.gather(close and torch.equal(calls.logits[0], calls.logits[-1]))):
        _refuse(family, f"{ONE_BY_ONE} gives other logits")


def _stock_and_ours(runner: Runner, family: Family, calls: _Calls) -> tuple[Tensor, Tensor]:
    """A row's log-probabilities by both passes."""
    probe = probe_row(family, 0)
    batch = batch_of(family, probe)
    inputs = stock_inputs(family, probe, batch)

    def note_logits(output: Tensor) -> None:
        calls.logits.append(output[0, batch.predictors].float())

    def by_stock(model: Any) -> Tensor:
        if model.config._attn_implementation == "eager":  # so that both passes build the same masks and round alike
            model.set_attn_implementation(stock_implementation(model, SAFE, for_training=True))
        hooks.enter_context(model.get_decoder().register_forward_pre_hook(calls.note_inputs, with_kwargs=True))
        with model.get_output_embeddings().register_forward_hook(lambda _, __, output: note_logits(output)):
            placed = {name: value.to(runner.ranks.device) for name, value in inputs.items()}
            note_logits(model(**placed, use_cache=False).logits)
        return calls.logits[-1].log_softmax(-1)[torch.arange(len(batch.targets)), batch.targets]

    with ExitStack() as hooks:
        return runner.with_stock(by_stock), runner.forward(batch.to(runner.ranks.device)).log_probs
