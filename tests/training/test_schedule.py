"""A share of the run becomes the number of steps that transformers' Trainer takes."""

import pytest
from transformers import TrainerState, TrainingArguments

from seetune.config.dialects.llamafactory import resolve
from seetune.training.schedule import Intervals, rate_schedule

STEPS = 10


@pytest.mark.parametrize("value", [0.01, 0.25, 0.5, 3])
def test_intervals_and_warm_up_are_the_stock_ones(tmp_path, value):
    keys = dict.fromkeys(("logging_steps", "eval_steps", "save_steps", "warmup_steps"), value)
    keys["eval_strategy"] = "steps"
    arguments, state = TrainingArguments(tmp_path, use_cpu=True, **keys), TrainerState()
    state.compute_steps(arguments, STEPS)
    config, _ = resolve(keys | {"model_name_or_path": "model"}, needs_data=False)

    intervals, steps = Intervals(config.output, STEPS, STEPS), range(1, STEPS + 1)
    firsts = [next(filter(is_due, steps)) for is_due in (intervals.logs, intervals.evaluates, intervals.saves)]
    assert firsts == [state.logging_steps, state.eval_steps, state.save_steps]
    assert max(steps, key=rate_schedule(config.schedule, 1, STEPS)) == arguments.get_warmup_steps(STEPS) + 1
