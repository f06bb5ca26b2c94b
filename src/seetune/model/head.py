"""Log-probabilities of the targets, without ever holding the logits of a whole batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seetune.core.batch import Drawing, Prediction
from seetune.model.products import product

CHUNK_LOGITS = 2**26
"""Logits alive at once: 256 MB in float32, or 441 tokens of Qwen's vocabulary."""


class Shaping(NamedTuple):
    """What lies between the head's product and the softmax."""

    cap: float | None
    drawing: Drawing | None


def predict(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chunk_logits: int = CHUNK_LOGITS,
    with_means: bool = False,
    cap: float | None = None,
    drawing: Drawing | None = None,
) -> Prediction:
    """Applies the head to one hidden state per target. `with_means` asks for `Prediction.mean_log_probs`.

    Matrix products run in the type of `hidden`, and the softmax in float32.
    """
    chunk = max(chunk_logits // len(weight), 1)
    shaping = Shaping(cap, drawing)
    with torch.autocast(hidden.device.type, enabled=False):
        if not torch.is_grad_enabled():
            return _without_gradients(hidden, weight.to(hidden.dtype), targets, chunk, with_means, shaping)
        log_probs, means = _ChunkedHead.apply(hidden, weight, targets, chunk, with_means, shaping)
    return Prediction(log_probs, mean_log_probs=means)


def from_logits(logits: Tensor, targets: Tensor, with_means: bool, drawing: Drawing | None = None) -> Prediction:
    """As `predict`, for a model that has applied its head itself."""
    log_softmax = (drawing.applied(logits) if drawing else logits).log_softmax(-1, dtype=torch.float32)
    log_probs = log_softmax.gather(1, targets[:, None])[:, 0]
    means = log_softmax.mean(1) if with_means else None
    if torch.is_grad_enabled():
        return Prediction(log_probs, mean_log_probs=means)
    best, likeliest = log_softmax.max(1)
    return Prediction(log_probs, hits=likeliest == targets, mean_log_probs=means, margins=best.exp() - log_probs.exp())


def _without_gradients(
    hidden: Tensor, head: Tensor, targets: Tensor, chunk: int, with_means: bool, shaping: Shaping
) -> Prediction:
    log_probs, hits, margins, means = [], [], [], []
    for some, wanted in zip(hidden.split(chunk), targets.split(chunk), strict=True):
        log_softmax = _log_softmax(some, head, shaping)[0]
        log_probs.append(log_softmax.gather(1, wanted[:, None])[:, 0])
        best, likeliest = log_softmax.max(1)
        hits.append(likeliest == wanted)
        margins.append(best.exp() - log_probs[-1].exp())
        if with_means:
            means.append(log_softmax.mean(1))
        del log_softmax
    return Prediction(
        torch.cat(log_probs),
        hits=torch.cat(hits),
        mean_log_probs=torch.cat(means) if with_means else None,
        margins=torch.cat(margins),
    )


def _log_softmax(hidden: Tensor, weight: Tensor, shaping: Shaping) -> tuple[Tensor, Tensor | float | None]:
    """Also returns the derivative of each shaped logit by the plain one, unless that is 1."""
    cap, drawing = shaping
    logits = product(hidden, weight.T)
    if cap is not None:
        logits = logits.float().div_(cap).tanh_().mul_(cap)
    log_softmax = (drawing.applied(logits) if drawing else logits).log_softmax(-1, dtype=torch.float32)
    damping = None if cap is None else logits.div_(cap).square_().neg_().add_(1)
    if drawing is None or drawing.temperature == 1:
        return log_softmax, damping
    return log_softmax, 1 / drawing.temperature if damping is None else damping.div_(drawing.temperature)


def _through_shaping(by_logits: Tensor, damping: Tensor | float | None) -> Tensor:
    return by_logits if damping is None else by_logits.mul_(damping)


def target_slope(log_softmax: Tensor, targets: Tensor) -> Tensor:
    """Returns the derivative of each target's log-probability by its logits. Overwrites its argument."""
    slope = log_softmax.exp_().neg_()
    return slope.scatter_add_(1, targets[:, None], slope.new_ones(len(targets), 1))


def add_head_gradient(by_weight: Tensor, by_logits: Tensor, hidden: Tensor) -> None:
    if by_weight.dtype == hidden.dtype:
        by_weight.addmm_(by_logits.T, hidden)
    else:
        by_weight += by_logits.T @ hidden


class _ChunkedHead(torch.autograd.Function):
    """The head and the log-softmax, a few targets at a time.

    A frozen head needs no second look at the logits: each token's derivative by its hidden state is taken at once.
    A trained head computes them again in the backward pass, except for the last chunk, which is still at hand.

    A mean log-probability is the target's log-probability plus the mean logit less the target's logit. The backward
    pass treats it as that sum, so it needs no further matrix product and no second gradient of the head. Under
    a cap that sum is not linear in the hidden state, so the logits are then computed again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, with_means: bool, shaping: Shaping
    ) -> tuple[Tensor, Tensor | None]:
        ctx.chunks = [slice(start, start + chunk) for start in range(0, len(targets), chunk)]
        hidden_trains, head_trains = ctx.needs_input_grad[:2]
        ctx.shaping, ctx.again = shaping, head_trains or (with_means and shaping.cap is not None)
        head = weight.to(hidden.dtype)
        log_probs = hidden.new_empty(len(targets), dtype=torch.float32)
        means = torch.empty_like(log_probs) if with_means else None
        by_hidden = torch.empty_like(hidden)
        for rows in ctx.chunks:
            ctx.last = None
            log_softmax, damping = _log_softmax(hidden[rows], head, shaping)
            log_probs[rows] = log_softmax.gather(1, targets[rows, None])[:, 0]
            if means is not None:
                means[rows] = log_softmax.mean(1)
            if ctx.again:
                ctx.last = log_softmax, damping
            elif hidden_trains:
                by_hidden[rows] = product(
                    _through_shaping(target_slope(log_softmax, targets[rows]), damping).to(head.dtype), head
                )
            del log_softmax, damping
        if ctx.again:
            ctx.save_for_backward(hidden, weight, targets)
        else:
            ctx.save_for_backward(by_hidden, head.mean(0) - head[targets] if with_means else None)
        return log_probs, means

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Tensor, Tensor | None, None, None, None, None]:
        upstream, of_means = upstreams[0][:, None], upstreams[1]
        if of_means is not None:
            of_means = of_means[:, None]
            upstream = upstream + of_means
        if not ctx.again:
            by_hidden, target_to_mean = ctx.saved_tensors
            gradient = by_hidden * upstream
            if of_means is not None:
                gradient.addcmul_(target_to_mean, of_means)
            return gradient.to(by_hidden.dtype), None, None, None, None, None
        hidden, weight, targets = ctx.saved_tensors
        head = weight.to(hidden.dtype)
        by_hidden, by_weight = torch.empty_like(hidden), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows in reversed(ctx.chunks):
            log_softmax, damping = ctx.last or _log_softmax(hidden[rows], head, ctx.shaping)
            ctx.last = None
            by_logits = target_slope(log_softmax, targets[rows]).mul_(upstream[rows])
            if of_means is not None:
                by_logits.add_(of_means[rows] / len(head)).scatter_add_(1, targets[rows, None], -of_means[rows])
            by_logits = _through_shaping(by_logits, damping).to(head.dtype)
            by_hidden[rows] = product(by_logits, head)
            if by_weight is not None:
                add_head_gradient(by_weight, by_logits, hidden[rows])
            del log_softmax, damping, by_logits
        return by_hidden, by_weight, None, None, None, None
