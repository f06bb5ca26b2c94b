"""The packs that a stage may make from its samples. No completion exists before its step, so these are made up."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from seetune.config.schema import RunConfig
from seetune.core.example import Example, TokenSequence
from seetune.data.batching.collation import SHORTEST_SHARED
from seetune.families.base import Family
from seetune.inference.generation import prompt_of

KEYS_PER_TOKEN = 16
"""Attention copies a prompt's keys for each of its completions. A pack has room for so many of them for each token."""

MadeUp = dict[int, Example]
"""One pack, by example id. Each example has a sequence for each of its completions."""


def further_tokens(prompt: int, completion: int) -> int:
    """Returns the room that a completion takes in a pack that has its prompt already."""
    if prompt < SHORTEST_SHARED:
        return prompt + completion
    return max(completion, math.ceil(prompt / KEYS_PER_TOKEN))


def plain_tokens(family: Family, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns random tokens that any model takes as text."""
    return np.random.default_rng(seed).choice(sorted({*range(64)} - family.vision.media_ids), shape)


@dataclass(frozen=True)
class Prompts:
    """The rows that a run samples for, and how much it samples."""

    config: RunConfig
    family: Family
    example: Callable[[int], Example]
    ids: np.ndarray
    lengths: np.ndarray
    """Like the next two, it has a value for each of `ids`."""
    patches: np.ndarray
    first_media: np.ndarray

    @property
    def per_rank(self) -> int:
        """The most prompts that one rank has in a step."""
        schedule = self.config.schedule
        return min(schedule.per_device_train_batch_size * schedule.gradient_accumulation_steps, len(self.ids))

    @property
    def group_size(self) -> int:
        return self.config.stage.completions_per_row

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max())

    @property
    def shortest(self) -> int:
        """The id of the shortest prompt with media, or of the shortest of all if none has any."""
        return int(self.ids[np.lexsort((self.lengths, self.patches == 0))[0]])

    @property
    def longest_sequence(self) -> int:
        return self.longest + self.config.stage.completion_tokens

    def group_tokens(self, prompt: int) -> int:
        """Returns the room that a prompt takes with all its completions at their full length."""
        return _room(prompt, self.group_size, self.config.stage.completion_tokens)

    def most_tokens_per_rank(self) -> int:
        return sum(map(self.group_tokens, np.sort(self.lengths)[-self.per_rank :].tolist()))

    def repetition(self, pack_tokens: int) -> float:
        """Returns the factor by which the work grows if a group does not fit one pack, and so repeats its prompt."""
        prompt, completion = self.longest, self.config.stage.completion_tokens
        packs = math.ceil(self.group_size / self._fitting(prompt, completion, pack_tokens))
        return 1 + (packs - 1) * prompt / (prompt + self.group_size * completion)

    def trained_packs(self, pack_tokens: int) -> list[MadeUp]:
        """Returns the packs that may need most memory: those with most targets, and those with most completions."""
        lengths = 1, self.config.stage.completion_tokens
        shapes = (self._filled(by, pack_tokens, length) for by in self._measures for length in lengths)
        return [self._made_up(shape) for shape in dict.fromkeys(shapes)]

    def read_packs(self, pack_tokens: int) -> list[MadeUp]:
        """Returns the heaviest prompts that one pass of the sampler may read."""
        shapes = (tuple((row, 1, 1) for row in self._picked(by, pack_tokens, int)) for by in self._measures)
        return [self._made_up(shape) for shape in dict.fromkeys(shapes)]

    def completed(self, example_id: int, example: Example, count: int = 1, length: int = 1) -> Example:
        """Returns the example's prompt with so many completions of that length."""
        prompt = prompt_of(example.sequences[0], self.family)
        learned = np.arange(len(prompt) + length) >= len(prompt)
        completions = plain_tokens(self.family, (count, length), example_id).astype(prompt.input_ids.dtype)
        sequences = [
            TokenSequence(prompt.origin, np.append(prompt.input_ids, own), learned, prompt.media, len(prompt))
            for own in completions
        ]
        return replace(Example.of(sequences[0]), sequences=tuple(sequences))

    @property
    def _measures(self) -> list[np.ndarray]:
        return [measure for measure in (self.lengths, self.patches) if measure.any()]

    def _fitting(self, prompt: int, completion: int, room: int) -> int:
        """Returns how many of a group's completions fit. The first always does."""
        return min(max(room - prompt - completion, 0) // further_tokens(prompt, completion) + 1, self.group_size)

    def _picked(self, measure: np.ndarray, room: int, takes: Callable[[int], int], spare: int = 0) -> list[int]:
        """Returns the places of the largest rows that a pack holds. Each needs room for `spare` further tokens."""
        rows: list[int] = []
        left, shared = np.ones(len(self.ids), dtype=bool), np.zeros(len(self.ids), dtype=bool)
        while len(rows) < self.per_rank and (fitting := left & ((self.lengths + spare <= room) | (not rows))).any():
            # A picture that the pack has already adds nothing.
            candidates = np.flatnonzero(fitting & ~shared if (fitting & ~shared).any() else fitting)
            rows.append(row := int(candidates[measure[candidates].argmax()]))
            left &= self.ids != self.ids[row]
            shared |= (self.first_media == self.first_media[row]) & (self.first_media != 0)
            room -= takes(int(self.lengths[row]))
        return rows

    def _filled(self, measure: np.ndarray, pack_tokens: int, shortest: int) -> tuple[tuple[int, int, int], ...]:
        """Returns each row of a full pack, with the number and the length of its completions.

        The pack has as many as it can of the `shortest` length. They then grow into the room that is left.
        """
        rows = self._picked(measure, pack_tokens, lambda prompt: _room(prompt, self.group_size, shortest), shortest)
        groups, room = [], pack_tokens
        for prompt in self.lengths[rows].tolist():
            groups.append((prompt, self._fitting(prompt, shortest, room)))
            room -= _room(*groups[-1], shortest)
        lengths = range(self.config.stage.completion_tokens, shortest, -1)
        length = next((one for one in lengths if sum(_room(*group, one) for group in groups) <= pack_tokens), shortest)
        return tuple((row, count, length) for row, (_, count) in zip(rows, groups, strict=True))

    def _made_up(self, shape: tuple[tuple[int, int, int], ...]) -> MadeUp:
        by_id = {int(self.ids[row]): sizes for row, *sizes in shape}
        return {one: self.completed(one, self.example(one), *sizes) for one, sizes in by_id.items()}


def _room(prompt: int, count: int, length: int) -> int:
    return prompt + length + (count - 1) * further_tokens(prompt, length)
