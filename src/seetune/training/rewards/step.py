"""The rewarded completions of one step, of all ranks, and what is logged and said about them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seetune.core.conversation import Origin
from seetune.core.events import Note, Rewarded, RewardedGroup, Sampled, Working
from seetune.inference.generation import Completion
from seetune.training.rewards.advantages import deviation, varies, weighted_sum
from seetune.training.rewards.scoring import Rewards, Scores
from seetune.training.rollouts import Group
from seetune.training.step_rows import StepRows

SHOWN_ANSWERS, SHOWN_CHARACTERS = 4, 200
STEPS_BEFORE_WARNING = 5


class SharedGroup(NamedTuple):
    """What all ranks learn of a group."""

    origin: Origin
    example_id: int
    prompt_tokens: int
    completions: list[Completion]
    extras: list[dict[str, Any]]


@dataclass(frozen=True)
class RewardedStep:
    """It is the same on every rank, but for `own`."""

    step: int
    groups: list[SharedGroup]
    own: slice
    """This rank's among them."""
    rewards: Tensor
    """As [groups, completions, functions]."""
    names: tuple[str, ...]
    weights: tuple[float, ...]
    logged: dict[str, float]

    @cached_property
    def total(self) -> Tensor:
        return weighted_sum(self.rewards, self.weights)

    @property
    def completions(self) -> list[Completion]:
        return [one for group in self.groups for one in group.completions]

    @property
    def tokens(self) -> int:
        return sum(group.prompt_tokens + len(one.token_ids) for group in self.groups for one in group.completions)

    def measures(self, remembered: dict[str, float]) -> dict[str, float]:
        """Returns those that have a value in this step, under TRL's names. It keeps the run's range of rewards."""
        total, equal = self.total, ~varies(self.total)
        found = {"reward": total.nanmean(), "reward_std": deviation(total, (0, 1))}
        for name, values in zip(self.names, self.rewards.unbind(-1), strict=True):
            found |= {f"rewards/{name}/mean": values.nanmean(), f"rewards/{name}/std": deviation(values, (0, 1))}
        found["frac_reward_zero_std"] = equal.double().mean()
        before = [remembered[name] for name in ("lowest_reward", "highest_reward") if name in remembered]
        if seen := [*total[total.isfinite()].tolist(), *before]:
            lowest, highest = remembered["lowest_reward"], remembered["highest_reward"] = min(seen), max(seen)
            if lowest == highest:  # a run that has seen one value only can go by nothing but its sign
                lowest, highest = (math.nan, highest) if highest > 0 else (lowest, math.nan)
            level = total.nan_to_num(-math.inf).amax(1)
            found["frac_reward_all_lowest"] = (equal & (level == lowest)).double().mean()
            found["frac_reward_all_highest"] = (equal & (level == highest)).double().mean()
        return self.logged | {name: float(value) for name, value in found.items() if value.isfinite()}

    def warnings(self, remembered: dict[str, float], is_last: bool) -> list[Note]:
        """Names, once in a run, each function that has not varied within any group of the first steps."""
        steps = remembered["rewarded_steps"] = remembered.get("rewarded_steps", 0) + 1
        if steps > STEPS_BEFORE_WARNING:
            return []
        remembered |= {f"varied/{self.names[n]}": 1 for n in varies(self.rewards).any(0).nonzero()[:, 0].tolist()}
        if steps < STEPS_BEFORE_WARNING and not is_last:
            return []
        text = "has not varied among the completions of any prompt so far, so it teaches nothing.\nSome answers:"
        constant = (n for n, name in enumerate(self.names) if self.weights[n] and f"varied/{name}" not in remembered)
        return [Note(f"The reward {self.names[n]} {text}\n{self.samples([n])}", warning=True) for n in constant]

    def event(self, advantages: Tensor) -> Sampled:
        def number(value: float) -> float | None:
            return None if math.isnan(value) else value

        def rewarded(
            one: Completion, extra: dict[str, Any], values: list[float], total: float, advantage: float
        ) -> Rewarded:
            by_name = dict(zip(self.names, map(number, values), strict=True))
            return Rewarded(one.text, one.token_ids, one.finish_reason, by_name, number(total), advantage, extra)

        tables = zip(self.groups, self.rewards.tolist(), self.total.tolist(), advantages.tolist(), strict=True)
        groups = (
            RewardedGroup(
                group.origin, group.example_id, tuple(map(rewarded, group.completions, group.extras, *numbers))
            )
            for group, *numbers in tables
        )
        return Sampled(self.step, tuple(groups))

    def samples(self, functions: list[int]) -> str:
        """Returns a few different answers with their rewards from those functions, a line for each."""
        lines: dict[str, str] = {}
        for number in range(self.rewards.shape[1]):
            for group, rewards in zip(self.groups, self.rewards[:, number].tolist(), strict=True):
                one = group.completions[number]
                values = ", ".join(f"{self.names[n]} {rewards[n]:g}".replace(" nan", " None") for n in functions)
                cut = ", cut at max_completion_length" if one.finish_reason == "length" else ""
                lines.setdefault(one.text, f"  {group.origin}: {one.text[:SHOWN_CHARACTERS]!r} ({values}{cut})")
        return "\n".join(list(lines.values())[:SHOWN_ANSWERS])


def reward_step(rows: StepRows, groups: list[Group], rewards: Rewards) -> RewardedStep | None:
    """Rewards this rank's groups, and shares them. Returns None if no rank has any. A fault is raised on all ranks."""
    ranks, report = rows.feed.ranks, rows.feed.report

    def score() -> tuple[list[SharedGroup], Scores]:
        report(Working("computing the rewards", rows.step, tuple(group.prompt.origin for group in groups)))
        examples = [group.row.example for group in groups for _ in group.completions]
        completions = [one for group in groups for one in group.completions]
        nothing = Scores(np.zeros((0, len(rewards.names))))
        scores = rewards.score(examples, completions, rows.step) if groups else nothing
        report(Working("waiting for the other ranks' rewards", rows.step))
        extras, own = map(scores.extra_of, range(len(completions))), []
        for group in groups:
            of_group = [next(extras) for _ in group.completions]
            own.append(
                SharedGroup(group.prompt.origin, group.row.example_id, len(group.prompt), group.completions, of_group)
            )
        return own, scores

    by_rank = ranks.together(score)
    shared = [group for theirs, _ in by_rank for group in theirs]
    if not shared:
        return None
    first = sum(len(theirs) for theirs, _ in by_rank[: ranks.rank])
    values = torch.from_numpy(np.concatenate([scores.values for _, scores in by_rank])).unflatten(0, (len(shared), -1))
    logged: dict[str, list[float]] = defaultdict(list)
    for _, scores in by_rank:
        for name, some in scores.logged.items():
            logged[name] += some
    means = {name: fmean(some) for name, some in logged.items() if some}
    own = slice(first, first + len(groups))
    return RewardedStep(rows.step, shared, own, values, rewards.names, tuple(rewards.weights), means)
