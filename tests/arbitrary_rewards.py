"""Rewards for a toy's random answers. They run in a process of their own, so this file imports nothing."""


def scattered(completions, completion_ids, flat, **columns):
    """In float32, the mean of equal values such as 100.1 is not that value."""
    return [100.1 if same else sum(ids) % 11 / 10 for ids, same in zip(completion_ids, flat, strict=True)]


def short(completions, completion_ids, flat, **columns):
    return [None if same else -len(ids) / 7 for ids, same in zip(completion_ids, flat, strict=True)]
