"""The choice of each row's next token, from its own settings and its own random numbers."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from seetune.inference.generation import Sampling, decoding_options


class Sampler:
    """One row's way to choose. It draws one number for each token, on the host, so no other row changes its draws."""

    def __init__(self, sampling: Sampling) -> None:
        options = decoding_options(sampling.settings)
        self.limits = (options["temperature"], options["top_k"], options["top_p"]) if options["do_sample"] else None
        """Temperature, top_k and top_p, or None for a greedy row."""
        self.random = np.random.default_rng(sampling.seed)


def penalize(scores: Tensor, seen: Tensor, penalty: float) -> None:
    """Makes the `seen` tokens less likely in one row's scores."""
    own = scores[seen]
    scores[seen] = torch.where(own < 0, own * penalty, own / penalty)


def choose(scores: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Returns one token for each row of [rows, vocabulary]."""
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
        tokens[chosen] = below.sum(1)
    return tokens


def _warpers(temperature: float, top_k: int, top_p: float) -> LogitsProcessorList:
    warpers = LogitsProcessorList([TemperatureLogitsWarper(float(temperature))])
    if top_k:
        warpers.append(TopKLogitsWarper(top_k))
    if top_p < 1:
        warpers.append(TopPLogitsWarper(top_p))
    return warpers
