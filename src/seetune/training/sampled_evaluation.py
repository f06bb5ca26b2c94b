"""The loss of held-out prompts, which need no answer, on completions that the model samples for them."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np

from seetune.config.schema import GenerationSettings
from seetune.core.batch import Drawing
from seetune.core.conversation import Origin
from seetune.core.events import Working
from seetune.core.example import Example
from seetune.core.memory import out_of_memory_explained
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.loader import decoder_pool
from seetune.inference.evaluation import Evaluator, in_rounds, measure
from seetune.inference.generation import Completion, Request, Sampling, prompt_of, seed_of
from seetune.inference.media_supply import StreamedMedia
from seetune.inference.slots import Slots
from seetune.training.rollouts import with_completion


def sampled_loss(evaluator: Evaluator, ids: np.ndarray, policy: CachePolicy, drawing: Drawing) -> float:
    """A row draws the same random numbers in every evaluation, so that only the weights make a difference."""
    runner, feed = evaluator.runner, evaluator.feed
    drawn = _samples(evaluator, np.unique(ids), policy, drawing)
    tokens = feed.corpus.column("answer_start").astype(np.int64)
    tokens[list(drawn)] += [len(one.token_ids) for one in drawn.values()]

    def answered(example_id: int, example: Example) -> Example:
        return with_completion(prompt_of(example.sequences[0], runner.family), drawn[example_id], {})

    loss = divisor = 0.0
    for share in in_rounds(feed, ids, replace(evaluator.sizes, tokens=tokens), evaluator.pack_tokens, policy, answered):
        loss += measure(runner, evaluator.batch_loss, share.batches, "evaluating", policy.step)[0]
        divisor += share.divisor
    return loss / divisor if divisor else math.nan


def _samples(evaluator: Evaluator, ids: np.ndarray, policy: CachePolicy, drawing: Drawing) -> dict[int, Completion]:
    """Returns those of all ranks. A row with broken media gets one too, and the loader then leaves it out."""
    runner, config, corpus = evaluator.runner, evaluator.config, evaluator.feed.corpus
    plain = GenerationSettings(max_new_tokens=config.stage.completion_tokens)
    drawn: dict[int, Completion] = {}

    def show(rows: tuple[Origin, ...], _: int) -> None:
        runner.report(Working("sampling", rows=rows, done=len(drawn), total=len(ids), between_steps=True))

    with decoder_pool(config.data) as pool:
        timeout = config.media.media_timeout
        media = StreamedMedia(runner.family.vision, timeout, pool, runner.cache, policy, lambda _: True)
        for own, at_once in evaluator.rounds(ids, scored=False):
            prompts = (prompt_of(corpus.example(one).sequences[0], runner.family) for one in own)
            requests = [Request(prompt, Sampling(plain, seed_of(prompt, config))) for prompt in prompts]
            fix = "Lower per_device_eval_batch_size or max_completion_length."
            with out_of_memory_explained("sampling", runner.ranks.rank, fix):
                found = runner.generate(requests, media, Slots(at_once), evaluator.pack_tokens, show, drawing)
            runner.store_features(policy.step)
            drawn.update(chain(*runner.ranks.gather(list(zip(own, found, strict=True)))))
    return drawn
