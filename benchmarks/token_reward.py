"""The reward of the GRPO workloads. seetune and TRL both call this very function."""


def token_reward(completion_ids, varies, **_):
    """Random weights write no sense, so any number will do that differs between completions, where it is to."""
    return [sum(ids) % 101 / 100 if own else 0.0 for ids, own in zip(completion_ids, varies, strict=True)]
