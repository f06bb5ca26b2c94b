"""Generated answers to held-out rows, in batches that the ranks share out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from seetune.config.schema import RunConfig
from seetune.core.errors import BadRow, ConfigError
from seetune.core.events import Working
from seetune.core.example import Example, TokenSequence
from seetune.core.findings import Problem
from seetune.core.memory import out_of_memory_explained
from seetune.core.results import Answer
from seetune.data.batching.collation import blank_pixels, load_pixels
from seetune.data.batching.loader import decoder_pool
from seetune.data.batching.step_loader import StepLoader
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.generation import Completion, Sampling, completion_of, prompt_of
from seetune.inference.runner import Runner
from seetune.metrics.table import Attempt, Metric, scores_of


def answer_rows(
    runner: Runner, feed: StepLoader, ids: np.ndarray, config: RunConfig, metrics: Sequence[Metric]
) -> dict[int, Answer]:
    """Returns the scored answers by example id, in file order, on every rank. A row with broken media has none."""
    corpus, family, ranks = feed.corpus, runner.family, runner.ranks
    answers: dict[int, Answer] = {}

    def scored(completions: dict[int, Completion]) -> dict[int, Answer]:
        return {i: _scored(corpus.example(i), one, family, metrics) for i, one in completions.items()}

    for number, (own, counted) in enumerate(_batches(corpus, np.unique(ids), family, config, ranks)):
        prompts = [prompt_of(corpus.example(example_id).sequences[0], family) for example_id in own]
        rows = tuple(prompt.origin for prompt in prompts)
        runner.report(Working("answering", rows=rows, done=len(answers), total=len(ids), between_steps=True))
        pixels, failures = _decode_media(prompts, counted, family, feed, config)
        sampling = Sampling(config.generation, seed=config.schedule.seed + number * ranks.count + ranks.rank)
        with out_of_memory_explained("answering", ranks.rank, "Lower per_device_eval_batch_size or max_new_tokens."):
            completions = runner.generate(prompts, pixels, sampling)
        sound = {own[place]: completions[place] for place in range(counted) if not failures[place]}
        for theirs in ranks.together(partial(scored, sound)):
            answers |= theirs
    return dict(sorted(answers.items()))


def _batches(
    corpus: Corpus, ids: np.ndarray, family: Family, config: RunConfig, ranks: Ranks
) -> Iterator[tuple[list[int], int]]:
    """Yields this rank's rows of each round, and how many of them count. A rank that has none repeats another's.

    Sharded ranks must call the vision encoder equally often, so the rows of a round have the same kinds of media. They
    are also alike in length, which saves padding. Very long rows come fewer at a time.
    """
    prompt_lengths = corpus.column("answer_start")
    groups = defaultdict(list)
    for example_id in ids[np.argsort(-prompt_lengths[ids], kind="stable")].tolist():
        prompt = prompt_of(corpus.example(example_id).sequences[0], family)
        groups[frozenset(media.source.kind for media in prompt.media)].append(example_id)
    batch_size = config.hardware.per_device_eval_batch_size if config.generation.num_beams == 1 else 1
    for rows in groups.values():
        start = 0
        while start < len(rows):
            fitting = config.evaluation_tokens // int(prompt_lengths[rows[start]])
            at_once = min(batch_size, max(fitting, 1)) * ranks.count
            own = rows[start : start + at_once][ranks.rank :: ranks.count]
            yield own or [rows[-1]], len(own)
            start += at_once


def _decode_media(
    prompts: list[TokenSequence], counted: int, family: Family, feed: StepLoader, config: RunConfig
) -> tuple[list[Tensor], list[Problem | None]]:
    """Returns all pixels, and each prompt's failure. Broken media are blank, so that the ranks stay in step."""
    decoded: list[tuple[list[Tensor], Problem | None]] = []

    def decode(prompt: TokenSequence) -> tuple[list[Tensor], Problem | None]:
        try:
            return load_pixels(prompt, family.vision, config.media.media_timeout), None
        except BadRow as bad:
            problem = Problem(prompt.origin.file, prompt.origin.row, "error", bad.kind, bad.message)
            return [blank_pixels(media, family.vision) for media in prompt.media], problem

    def own_failures() -> list[Problem]:
        with decoder_pool(config.data) as pool:
            decoded.extend(pool.map(decode, prompts))
        return [failure for _, failure in decoded[:counted] if failure]

    feed.handle_failures([failure for theirs in feed.ranks.together(own_failures) for failure in theirs])
    return [tensor for pixels, _ in decoded for tensor in pixels], [failure for _, failure in decoded]


def _scored(example: Example, completion: Completion, family: Family, metrics: Sequence[Metric]) -> Answer:
    sequence, accepted = example.sequences[0], example.accepted
    origin = sequence.origin
    label = completion_of(example.label.tolist(), [family.stop_id], family).text
    said, *right = map(family.renderer.without_thought, (completion.text, label, *accepted))
    try:
        scores = scores_of(Attempt(said, right, stopped=completion.finish_reason == "stop"), metrics)
    except ConfigError as error:
        raise ConfigError(f"{error}, on {origin}.") from None
    prompt = family.renderer.text_of(sequence.input_ids[: sequence.answer_start].tolist())
    return Answer(origin.dataset, origin.file, origin.row, prompt, label, completion.text, scores, list(accepted))
