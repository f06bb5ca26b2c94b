"""Each target's divergence from a teacher over the whole vocabulary, without holding the logits of a whole batch."""

import math
from typing import Any

import torch
from torch import Tensor

from seetune.core.batch import Batch, Prediction, Teaching
from seetune.model.head import add_head_gradient, from_logits, predict, target_slope
from seetune.model.products import product

SMALLER_CHUNKS = 4
"""Up to four times as many tensors of a chunk's size are alive as in `head.py`, whose memory the planner counts."""


def predict_taught(
    states: Tensor, weight: Tensor | None, batch: Batch, chunk_logits: int, cap: float | None = None
) -> Prediction:
    """As `head.predict`, with `Prediction.divergences`. Without the head's `weight`, `states` are the logits."""
    vocabulary = states.shape[1] if weight is None else len(weight)
    chunk = max(chunk_logits // SMALLER_CHUNKS // vocabulary, 1)
    with torch.autocast(states.device.type, enabled=False):
        log_probs, divergences = _ChunkedDivergence.apply(states, weight, batch, chunk, cap)
    if torch.is_grad_enabled():
        return Prediction(log_probs, divergences=divergences)
    if weight is None:
        plain = from_logits(states, batch.targets, False, batch.drawing)
    else:
        plain = predict(states, weight, batch.targets, chunk_logits, False, cap, batch.drawing)
    return plain._replace(divergences=divergences)


def _logits(states: Tensor, head: Tensor | None, cap: float | None) -> Tensor:
    """Returns them in float32. They may be the very `states`, so nothing overwrites them."""
    logits = (states if head is None else product(states, head.T)).float()
    return logits if cap is None else (logits / cap).tanh_().mul_(cap)


def _through_cap(by_logits: Tensor, logits: Tensor, cap: float | None) -> Tensor:
    return by_logits if cap is None else by_logits.mul_((logits / cap).square_().neg_().add_(1))


def _log_softmax(logits: Tensor, batch: Batch) -> Tensor:
    return (batch.drawing.applied(logits) if batch.drawing else logits).log_softmax(-1)


def _divergence(logits: Tensor, teaching: Teaching, rows: slice) -> tuple[Tensor, Tensor]:
    """Returns each row's divergence, and its derivative by the logits."""
    beta, temperature, shared = teaching.beta, teaching.temperature, teaching.vocabulary
    teacher = (teaching.head(teaching.states[rows])[:, :shared] / temperature).log_softmax(-1)
    student = (logits[:, :shared] / temperature).log_softmax(-1)
    if beta == 0:
        wanted = teacher.exp()
        value, slope = teacher.sub_(student).mul_(wanted).sum(1), student.exp_().sub_(wanted)
    else:
        other, teachers_term = teacher, student.new_zeros(())
        if beta < 1:
            other = (student + math.log1p(-beta)).logaddexp(teacher + math.log(beta))
            teachers_term = beta * (teacher - other).mul_(teacher.exp_()).sum(1)
        own_share = 1 if beta == 1 else 1 - beta
        lead = other.neg_().add_(student)
        chances = student.exp_()
        own_term = (chances * lead).sum(1)
        value = teachers_term + own_share * own_term
        slope = lead.sub_(own_term[:, None]).mul_(chances).mul_(own_share)
    spare = logits.shape[1] - shared
    return value, (torch.nn.functional.pad(slope, (0, spare)) if spare else slope).div_(temperature)


class _ChunkedDivergence(torch.autograd.Function):
    """Both heads, the targets' log-probabilities and their divergences, a few targets at a time.

    With a frozen head, each divergence's derivative by its hidden state is taken at once. For any other gradient, the
    backward pass computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor | None, batch: Batch, chunk: int, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        assert batch.teaching
        ctx.chunks = [slice(start, start + chunk) for start in range(0, len(states), chunk)]
        ctx.batch, ctx.cap = batch, cap
        ctx.set_materialize_grads(False)  # most losses have no use for the log-probabilities
        head = None if weight is None else weight.to(states.dtype)
        states_train, head_trains = ctx.needs_input_grad[:2]
        by_states = torch.empty_like(states) if head is not None and states_train and not head_trains else None
        log_probs, divergences = (states.new_empty(len(states), dtype=torch.float32) for _ in range(2))
        for rows in ctx.chunks:
            logits = _logits(states[rows], head, cap)
            log_probs[rows] = _log_softmax(logits, batch).gather(1, batch.targets[rows, None])[:, 0]
            divergences[rows], slope = _divergence(logits, batch.teaching, rows)
            if by_states is not None and head is not None:
                by_states[rows] = product(_through_cap(slope, logits, cap).to(head.dtype), head)
            del logits, slope
        ctx.save_for_backward(states, weight, by_states)
        return log_probs, divergences

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Tensor, Tensor | None, None, None, None]:
        (of_log_probs, of_divergences), (states, weight, at_once) = upstreams, ctx.saved_tensors
        batch = ctx.batch
        if at_once is not None and of_log_probs is None:
            return (at_once * of_divergences[:, None]).to(states.dtype), None, None, None, None
        head = None if weight is None else weight.to(states.dtype)
        by_states, by_weight = torch.empty_like(states), torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        temperature = batch.drawing.temperature if batch.drawing else 1
        for rows in ctx.chunks:
            logits = _logits(states[rows], head, ctx.cap)
            if of_divergences is None:
                by_logits = torch.zeros_like(logits)
            else:
                by_logits = _divergence(logits, batch.teaching, rows)[1].mul_(of_divergences[rows, None])
            if of_log_probs is not None:
                slope = target_slope(_log_softmax(logits, batch), batch.targets[rows])
                by_logits.addcmul_(slope, of_log_probs[rows, None] / temperature)
                del slope
            by_logits = _through_cap(by_logits, logits, ctx.cap).to(states.dtype)
            by_states[rows] = by_logits if head is None else product(by_logits, head)
            if by_weight is not None:
                add_head_gradient(by_weight, by_logits, states[rows])
            del logits, by_logits
        return by_states, by_weight, None, None, None
