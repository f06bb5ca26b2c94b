"""Rewards for a toy's random answers. They run in a process of their own, so this file imports nothing."""


def scattered(completions, completion_ids, flat=None, **columns):
    """It varies in almost any group that is not `flat`. In float32, a mean of values of 100.1 is not that value."""
    flat = flat or [False] * len(completions)
    return [100.1 if same else sum(ids) % 11 / 10 for ids, same in zip(completion_ids, flat, strict=True)]


def short(completions, completion_ids, flat, **columns):
    return [None if same else -len(ids) / 7 for ids, same in zip(completion_ids, flat, strict=True)]
