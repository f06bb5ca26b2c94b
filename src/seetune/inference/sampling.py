"""The choice of each row's next token, from its own settings and its own random numbers."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from seetune.core.batch import Drawing
from seetune.core.conversation import Origin
from seetune.core.errors import NonFiniteError
from seetune.inference.generation import Choice, Request, Sampling, decoding_options

NO_TOKEN = -1
"""What a row draws from NaN or infinite scores. The host learns of it with the tokens, so it need not wait twice."""


class Sampler:
    """One row's way to choose. It draws one number for each token, on the host, so no other row changes its draws."""

    def __init__(self, sampling: Sampling, drawn: int = 0) -> None:
        """`drawn` is the number of tokens that the answer has already."""
        options = decoding_options(sampling.settings)
        self.limits = (options["temperature"], options["top_k"], options["top_p"]) if options["do_sample"] else None
        """Temperature, top_k and top_p, or None for a greedy row."""
        self.random = np.random.default_rng(sampling.seed)
        self.random.random(drawn)


def penalize(scores: Tensor, seen: Tensor, penalty: float) -> None:
    """Makes the `seen` tokens less likely in one row's scores."""
    own = scores[seen]
    scores[seen] = torch.where(own < 0, own * penalty, own / penalty)


def choose(scores: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Returns one token for each row of [rows, vocabulary], or `NO_TOKEN`."""
    tokens = scores.argmax(1)
    alike = defaultdict(list)
    for row, sampler in enumerate(samplers):
        if sampler.limits:
            alike[sampler.limits].append(row)
    for limits, rows in alike.items():
        chosen = torch.tensor(rows).to(scores.device, non_blocking=True)
        shares = _warpers(*limits)(None, scores[chosen]).softmax(1).cumsum(1, dtype=torch.float64)
        draws = torch.tensor([[samplers[row].random.random()] for row in rows], dtype=torch.float64)
        below = shares[:, :-1] <= draws.to(scores.device, non_blocking=True) * shares[:, -1:]
        tokens[chosen] = below.sum(1).masked_fill_(shares[:, -1].isnan(), NO_TOKEN)
    return tokens


def draw(
    logits: Tensor, drawing: Drawing, samplers: Sequence[Sequence[Sampler]]
) -> tuple[list[int], list[float], list[float]]:
    """Takes the samplers that draw from each row. They give only their random numbers, and none of their limits.

    Returns for each sampler in turn its token or `NO_TOKEN`, that token's log-probability, and its row's entropy.
    """
    log_softmax = drawing.applied(logits).log_softmax(1)
    shares = log_softmax.exp()
    running = shares.cumsum(1, dtype=torch.float64)
    totals = running[:, -1:]
    counts = np.array([len(own) for own in samplers])
    is_used = np.arange(counts.max()) < counts[:, None]
    numbers = np.zeros(is_used.shape)
    numbers[is_used] = [sampler.random.random() for own in samplers for sampler in own]
    wanted = torch.from_numpy(numbers).to(logits.device, non_blocking=True) * totals
    tokens = torch.searchsorted(running, wanted, right=True).clamp_(max=logits.shape[1] - 1)
    log_probs = log_softmax.gather(1, tokens)
    # Zero times minus infinity would be NaN.
    entropies = -log_softmax.clamp_(min=torch.finfo().min).mul_(shares).sum(1, keepdim=True)
    tokens.masked_fill_(totals.isnan(), NO_TOKEN)
    found = torch.stack([one.double().expand_as(tokens) for one in (tokens, log_probs, entropies)]).cpu().numpy()
    return found[0, is_used].astype(int).tolist(), found[1, is_used].tolist(), found[2, is_used].tolist()


def choices_of(requests: Sequence[Request], tokens: Tensor, log_softmax: Tensor) -> list[Choice]:
    """Takes each row's token, and its log-probabilities as [rows, vocabulary]."""
    log_probs = log_softmax.gather(1, tokens[:, None])[:, 0].tolist()
    choices = list(map(Choice, tokens.tolist(), log_probs))
    counts = [request.sampling.alternatives for request in requests]
    if not any(counts):
        return choices
    values, ids = log_softmax.topk(min(max(counts), log_softmax.shape[1]))
    best = (tuple(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True))
    return [one._replace(most_likely=own[:count]) for one, own, count in zip(choices, best, counts, strict=True)]


def require_drawn(by_rank: Sequence[Sequence[Origin]]) -> None:
    """Takes each rank's rows that have drawn `NO_TOKEN`, and raises if there is one."""
    if undrawn := {rank: list(dict.fromkeys(rows)) for rank, rows in enumerate(by_rank) if rows}:
        rank = min(undrawn)
        error = NonFiniteError(
            f"{f'On rank {rank}: ' if rank else ''}The model's scores are NaN or infinite for {undrawn[rank][0]}, so "
            "no token can be sampled. If it runs in float16, set bf16 to true for bfloat16, or to false for float32. "
            "Otherwise use an earlier checkpoint, or raise a tiny temperature."
        )
        error.undrawn = undrawn
        raise error


def _warpers(temperature: float, top_k: int, top_p: float) -> LogitsProcessorList:
    warpers = LogitsProcessorList([TemperatureLogitsWarper(float(temperature))])
    if top_k:
        warpers.append(TopKLogitsWarper(top_k))
    if top_p < 1:
        warpers.append(TopPLogitsWarper(top_p))
    return warpers
