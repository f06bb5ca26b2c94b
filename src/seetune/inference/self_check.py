"""The check at the start of a run that our forward pass is the stock one, and whether rows may be packed.

A small copy decides, in float32, so that neither the run's precision nor its weights play a part. Without such a copy,
rows are not packed, and the loaded model is compared as closely as its precision allows. A family that runs on our
kernels gets the same comparison in the tests, so its runs do not wait for it.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from seetune.core.events import Note, Reporter, Working
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.families.generic import refuse
from seetune.inference import exact_check
from seetune.inference.runner import Runner
from seetune.model.attention import SAFE, stock_implementation

EXACT, ROUNDED = 1e-4, 0.1
"""Bounds on the mean difference of log-probabilities. The second allows for half precision, and so can hide a wrong
mask. It never decides alone."""
EMBEDDING_ERROR = 3e-2
"""Relative, for each token."""
ONE_BY_ONE = "calling its vision encoder, language model and head one by one"


def checked_family(family: Family, ranks: Ranks, report: Reporter) -> Family:
    """Returns the family with the packing that a small copy proves right. All ranks take rank 0's result.

    Raises `ConfigError` if even one row alone comes out wrong. Call `check_loaded_model` once the weights are loaded.
    """
    if family.decoder.packing != "kernels":
        report(Working("comparing with the stock model", slow=True))
    # Every rank joins in, since nothing has yet made sure that all of them have the same model.
    result = ranks.leader_only(lambda: _compare(family))
    if result is None:
        return family
    if isinstance(result, str):
        text = (
            f"This model has no family of its own, and no small copy of it could be tried ({result}). So each row has "
            "a pass of its own, and the stock model's results are compared only in the run's precision."
        )
        report(Note(text, warning=True))
        return family.with_packing("unknown")
    if not result.is_stock:
        refuse(family.source, f"{ONE_BY_ONE} gives other logits")
    if not result.is_causal:
        refuse(family.source, "its tokens see the text after them, and so their own labels")
    how = "so rows are packed" if result.packs else "but not when rows are packed, so each has a pass of its own"
    report(Note(f"This model has no family of its own. It gives the stock model's results, {how}."))
    return family if result.packs else family.with_packing("none")


def _compare(family: Family) -> exact_check.Comparison | str | None:
    """Returns the comparison, or what kept it from being made, or None if the family needs none."""
    if family.decoder.packing == "kernels":
        return None
    try:
        return exact_check.compare_small_copy(family)
    except Exception as error:  # a config's validators, for one, raise errors of their own
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"


def check_loaded_model(runner: Runner, dtype: torch.dtype) -> None:
    """Compares the loaded model with the stock one, if no small copy could. Raises `ConfigError` if they differ."""
    family = runner.family
    if family.decoder.packing != "unknown":
        return
    try:
        alike = _passes_agree(runner, EXACT if dtype == torch.float32 else ROUNDED)
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        refuse(family.source, f"{ONE_BY_ONE} fails ({error})")
    if not all(runner.ranks.gather(alike)):
        refuse(family.source, f"{ONE_BY_ONE} gives other logits")


def _passes_agree(runner: Runner, bound: float) -> bool:
    """Compares a row's log-probabilities by both passes. If rounding sets them apart, their inputs must agree."""
    probe = exact_check.probe_row(runner.family, 0)
    batch = exact_check.batch_of(runner.family, probe)
    inputs = {
        name: value.to(runner.ranks.device)
        for name, value in exact_check.stock_inputs(runner.family, probe, batch).items()
    }
    decoder_inputs: list[list[Tensor]] = []

    def note_inputs(_: nn.Module, *arguments: Any) -> None:
        decoder_inputs.append([leaf.clone() for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)])

    def by_stock(model: Any) -> tuple[Tensor, bool]:
        if model.config._attn_implementation == "eager":  # so that both passes build the same masks and round alike
            model.set_attn_implementation(stock_implementation(model, SAFE, for_training=True))
        hooks.enter_context(model.get_decoder().register_forward_pre_hook(note_inputs, with_kwargs=True))
        return exact_check.stock_logits(model, inputs, batch.predictors)

    with ExitStack() as hooks:
        logits, head_is_last = runner.with_stock(by_stock)
        ours = runner.forward(batch.to(runner.ranks.device)).log_probs
    stock = logits.log_softmax(-1)[torch.arange(len(batch.targets)), batch.targets]
    difference = float((stock - ours).abs().mean())
    if difference < EXACT:
        return head_is_last
    first, last = decoder_inputs[0], decoder_inputs[-1]
    return head_is_last and difference < bound and len(first) == len(last) and all(map(_alike, first, last))


def _alike(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    if one.ndim == 4:  # an additive mask
        return torch.equal(one == 0, other == 0)
    one, other = one.float(), other.float()
    return bool(((one - other).norm(dim=-1) <= EMBEDDING_ERROR * one.norm(dim=-1)).all())
