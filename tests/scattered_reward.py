"""A reward that varies within almost any group. The process that loads it need not import torch."""


def scattered(completions, completion_ids, **columns):
    return [sum(ids) % 11 / 10 for ids in completion_ids]
