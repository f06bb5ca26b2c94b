"""How many completions a rank samples at once, and the memory that this takes."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

BYTES_PER_DRAWN_LOGIT = 28
"""A slot's logits as they are made, shaped and normalized, and the sums of their probabilities in float64."""
GATHERED_SHARE = 4
"""Gathering the weights for every token is taken to cost more than sampling in so many times as many waves."""


@dataclass(frozen=True)
class Waves:
    """The way in which a step is sampled. A completion that ends leaves its slot to the next."""

    slots: int
    prompt_tokens: int
    """One pass reads so many tokens of new prompts, or one prompt."""
    gathered: bool
    """Whether sharded weights are gathered once for the whole sampling. If not, the ranks sample in lockstep."""
    store_bytes: int = 0
    """Of the keys and values."""


@dataclass(frozen=True)
class SamplingCosts:
    """What sampling needs beside the weights and the optimizer, in bytes."""

    held: int
    """What does not depend on the slots, such as the buffers that an engine keeps for gradients."""
    gathered: int | None
    """What it adds to have all weights at hand. It is None if they always are."""
    store_per_slot: int
    pass_per_slot: int
    logits_per_slot: int
    """They are drawn from when the pass is over."""
    reading: Callable[[int], int]
    """For a pass that reads so many tokens of prompts."""

    def of(self, waves: Waves) -> int:
        in_pass = waves.slots * self.pass_per_slot + self.reading(waves.prompt_tokens)
        gathered = (self.gathered or 0) * waves.gathered
        return (
            self.held + gathered + waves.slots * self.store_per_slot + max(in_pass, waves.slots * self.logits_per_slot)
        )

    def fastest_within(self, room: float, most: Waves, group_size: int) -> Waves:
        """Returns the nearest to `most` that fits or, if none does, the leanest. Slots count for more than passes."""

        def fitting(gathered: bool) -> int:
            counts = range(1, most.slots + 1)
            return bisect_right(counts, room, key=lambda slots: self.of(Waves(slots, 1, gathered)))

        gathered = self.gathered is not None and fitting(True) * GATHERED_SHARE >= max(fitting(False), 1)
        slots = max(fitting(gathered), 1)
        if slots > group_size:  # a group that starts together reads its prompt once
            slots -= slots % group_size
        waves = Waves(slots, most.prompt_tokens, gathered, slots * self.store_per_slot)
        return waves if room > 0 and self.of(waves) <= room else replace(waves, prompt_tokens=1)
