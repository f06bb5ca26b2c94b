"""What happens at which step: the learning rate, and when to log, evaluate and save."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import get_scheduler

from seetune.config.schema import OutputSettings, ScheduleSettings
from seetune.config.values import in_steps
from seetune.core.errors import ConfigError

LOG_POINTS = 50
USUAL_INTERVAL = 500


def rate_schedule(schedule: ScheduleSettings, peak_rate: float, total_steps: int) -> Callable[[int], float]:
    """Returns the factor on the peak rate by step, counted from 1. It is a pure function, with no state to save."""
    warmup = math.ceil(schedule.warmup_ratio * total_steps) or in_steps(schedule.warmup_steps, total_steps)
    # transformers builds its schedules around an optimizer, from which some read the peak rate.
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak_rate)
    try:
        scheduler = get_scheduler(
            schedule.lr_scheduler_type, optimizer, warmup, total_steps, schedule.lr_scheduler_kwargs
        )
        factor = scheduler.lr_lambdas[0]
        factor(total_steps - 1)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ConfigError(
            f"lr_scheduler_kwargs do not fit the {schedule.lr_scheduler_type} schedule: {error}"
        ) from None
    return lambda step: float(factor(step - 1))


@dataclass(frozen=True)
class Intervals:
    """The steps at which a run logs, evaluates and saves."""

    settings: OutputSettings
    steps_per_epoch: int
    total_steps: int

    def _due(self, strategy: str, interval: float, step: int) -> bool:
        every = self.steps_per_epoch if strategy == "epoch" else in_steps(interval, self.total_steps)
        return strategy != "no" and (step % every == 0 or step == self.total_steps)

    def logs(self, step: int) -> bool:
        output = self.settings
        first_or_last = step == self.total_steps or (step == 1 and output.logging_first_step)
        interval = output.logging_steps or min(max(self.total_steps // LOG_POINTS, 1), USUAL_INTERVAL)
        return first_or_last or self._due(output.logging_strategy, interval, step)

    def evaluates(self, step: int) -> bool:
        output = self.settings
        reached = step / self.steps_per_epoch if output.eval_strategy == "epoch" else step
        interval = output.eval_steps or output.logging_steps or USUAL_INTERVAL
        return reached >= output.eval_delay and self._due(output.eval_strategy, interval, step)

    def saves(self, step: int) -> bool:
        return self._due(self.settings.save_strategy, self.settings.save_steps, step)
