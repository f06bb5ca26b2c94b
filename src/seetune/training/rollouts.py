"""Completions that the model samples during a step, and the examples that they become."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from seetune.config.schema import GenerationSettings
from seetune.config.stages.base import RolloutKeys
from seetune.core.batch import Drawing
from seetune.core.conversation import Origin
from seetune.core.events import Working
from seetune.core.example import Example, TokenSequence
from seetune.core.memory import out_of_memory_explained
from seetune.families.base import Family
from seetune.inference.generation import Completion, Request, Sampling, prompt_of
from seetune.inference.slots import Slots
from seetune.training.step_rows import PlacedRow, StepRows

GAP_MEASURES = ("sampling/sampling_logp_difference/mean", "sampling/sampling_logp_difference/max")
"""How far the trainer's log-probability of a token is from the sampler's."""


@dataclass(frozen=True)
class Group:
    """The completions of one row's prompt."""

    row: PlacedRow
    prompt: TokenSequence
    completions: list[Completion]

    def example(self, completion: Completion, extras: Mapping[str, np.ndarray]) -> Example:
        return with_completion(self.prompt, completion, extras)


def with_completion(prompt: TokenSequence, completion: Completion, extras: Mapping[str, np.ndarray]) -> Example:
    """Returns the prompt with the very tokens that were drawn. Only those are targets."""
    ids = np.append(prompt.input_ids, np.array(completion.token_ids, dtype=prompt.input_ids.dtype))
    learned = np.arange(len(ids)) >= len(prompt)
    return Example.of(TokenSequence(prompt.origin, ids, learned, prompt.media, len(prompt), extras))


def drawing_of(family: Family, temperature: float) -> Drawing:
    """Bans every token that marks media. The model would take a drawn one for the place of a picture."""
    vocabulary = family.config.get_text_config().vocab_size
    banned = sorted(token for token in family.vision.media_ids if token < vocabulary)
    return Drawing(temperature, torch.tensor(banned, dtype=torch.long))


def sample(
    rows: StepRows, settings: RolloutKeys, count: int, drawing: Drawing | None = None, capacity: int = 0
) -> list[Group]:
    """Draws `count` completions for each of this rank's rows. All ranks call it together.

    A completion's random numbers follow from the seed, the step, its row's place and its own number. So they are the
    same for any number of ranks, and a resume needs no state. With a `capacity`, each slot starts with room for so many
    tokens.
    """
    policy, step, seed = rows.policy, rows.step, rows.feed.corpus.config.schedule.seed
    plain = GenerationSettings(max_new_tokens=settings.max_completion_length)  # the drawing decides all else
    prompts = [prompt_of(row.example.sequences[0], policy.family) for row in rows.rows]
    requests = [
        Request(prompt, Sampling(plain, int(own), with_log_probs=True))
        for row, prompt in zip(rows.rows, prompts, strict=True)
        for own in np.random.SeedSequence([seed, step, row.place]).generate_state(count, np.uint64)
    ]

    def show(origins: tuple[Origin, ...], done: int) -> None:
        policy.report(Working("sampling", step, origins))

    drawing = drawing or drawing_of(policy.family, settings.rollout_temperature)
    fix = "Lower memory_budget, max_completion_length or image_max_pixels."
    waves = rows.memory.waves
    assert waves, "A stage that samples has completion_tokens in its settings."
    with (
        out_of_memory_explained("sampling", policy.ranks.rank, fix),
        policy.gathered() if waves.gathered else nullcontext(policy) as sampler,
    ):
        slots = Slots(min(max(len(requests), 1), waves.slots))
        slots.cache.reserve(capacity)
        drawn = sampler.generate(requests, rows.media, slots, waves.prompt_tokens, show, drawing)
        slots.clear()  # the training pass needs their memory, whoever still refers to them
    policy.store_features(step)
    return [
        Group(row, prompt, drawn[number * count : (number + 1) * count])
        for number, (row, prompt) in enumerate(zip(rows.rows, prompts, strict=True))
    ]


def completion_measures(completions: list[Completion]) -> dict[str, float]:
    """Takes those of all ranks."""
    lengths = [len(one.token_ids) for one in completions]
    return {
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(one.finish_reason == "length" for one in completions),
        "entropy": sum(sum(one.entropies or ()) for one in completions) / sum(lengths),
    }
