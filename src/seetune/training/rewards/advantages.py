"""From the rewards of a step to each completion's advantage.

Rewards come as [groups, completions, functions]. NaN stands for a function that does not apply.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seetune.config.stages.grpo import GrpoSettings

SMALLEST_DEVIATION = 1e-4
"""It is added to each standard deviation, as TRL does."""


def weighted_sum(rewards: Tensor, weights: Sequence[float]) -> Tensor:
    """Returns [groups, completions], with NaN for a completion that no function applies to."""
    return (rewards * rewards.new_tensor(weights)).nansum(-1).masked_fill(rewards.isnan().all(-1), torch.nan)


def deviation(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Returns the sample standard deviation of the values that are not NaN, and keeps the dimension."""
    squares = (values - values.nanmean(dim, keepdim=True)).square()
    count = values.isfinite().sum(dim, keepdim=True)
    return (squares.nansum(dim, keepdim=True) / (count - 1)).sqrt()


def varies(values: Tensor) -> Tensor:
    """Returns whether the values differ within each group. A deviation would not do: rounding leaves it above 0."""
    return values.nan_to_num(-torch.inf).amax(1) > values.nan_to_num(torch.inf).amin(1)


def has_signal(rewards: Tensor, weights: Sequence[float], settings: GrpoSettings) -> Tensor:
    """Returns for each group whether any of its completions is better than another."""
    if _normalizes_each(settings):
        return (varies(rewards) & (rewards.new_tensor(weights) != 0)).any(-1)
    return varies(weighted_sum(rewards, weights))


def advantages(rewards: Tensor, weights: Sequence[float], settings: GrpoSettings) -> Tensor:
    """Returns [groups, completions]. A completion without any reward has 0."""
    if _normalizes_each(settings):
        each = _standardized(rewards, 1).nan_to_num(0).masked_fill(rewards.isnan(), torch.nan)
        return _standardized(weighted_sum(each, weights), (0, 1)).nan_to_num(0)
    total = weighted_sum(rewards, weights)
    if settings.loss_type == "rloo":
        return leave_one_out(total)
    centred = total - total.nanmean(1, keepdim=True)
    if settings.scale_rewards != "none":
        centred = centred / (deviation(total, 1 if settings.scale_rewards == "group" else (0, 1)) + SMALLEST_DEVIATION)
    return centred.nan_to_num(0)


def leave_one_out(total: Tensor) -> Tensor:
    """Returns each reward less the mean of the others in its group."""
    count = total.isfinite().sum(1, keepdim=True)
    return ((total - total.nanmean(1, keepdim=True)) * count / (count - 1)).nan_to_num(0)


def _normalizes_each(settings: GrpoSettings) -> bool:
    return settings.multi_objective_aggregation == "normalize_then_sum" and settings.loss_type != "rloo"


def _standardized(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return (values - values.nanmean(dim, keepdim=True)) / (deviation(values, dim) + SMALLEST_DEVIATION)
