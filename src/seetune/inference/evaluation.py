"""The metrics of held-out rows, for `eval` and for a run. Each row counts once, however many ranks there are."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch, Prediction
from seetune.core.conversation import Origin
from seetune.core.errors import ConfigError
from seetune.core.events import Working
from seetune.core.example import Example, Media, TokenSequence
from seetune.core.findings import Problem
from seetune.core.memory import out_of_memory_explained
from seetune.core.results import Answer
from seetune.data.batching.collation import outline
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes, spread
from seetune.data.batching.loader import decoder_pool
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.families.base import Family
from seetune.inference.generation import Completion, Request, Sampling, completion_of, prompt_of
from seetune.inference.media_supply import StreamedMedia
from seetune.inference.runner import Runner
from seetune.inference.slots import Slots
from seetune.metrics.table import Attempt, Metric, scores_of, summary

ROWS_PER_RANK = 32
"""How many rows a rank decodes at a time."""
ANSWERS_PER_SLOT = 32
"""After so many, the ranks exchange their answers and their broken rows."""
PURPOSE = "evaluation"
TEACHER_FORCED = "teacher_forced_accuracy"
Totals = dict[str, tuple[float, int]]
"""For each measure, the sum of its values and their number."""
BatchLoss = Callable[[Prediction, Batch], tuple[Tensor, dict[str, Tensor]]]
"""A stage's `batch_loss`."""


def metric_name(group: str, metric: str) -> str:
    return "_".join(filter(None, ("eval", group, metric)))


def totals_of(measures: list[dict[str, Tensor]]) -> Totals:
    joined = {name: torch.cat([one[name] for one in measures]) for name in measures[0]}
    return {name: (float(values.sum()), len(values)) for name, values in joined.items()}


def means(totals: Iterable[Totals]) -> dict[str, float]:
    parts: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for one in totals:
        for name, part in one.items():
            parts[name].append(part)
    sums = {name: (sum(total for total, _ in own), sum(count for _, count in own)) for name, own in parts.items()}
    return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


class _Loss(NamedTuple):
    """The summed loss and measures of some rows."""

    total: float
    divisor: float
    totals: list[Totals]


def _mean_loss(parts: list[_Loss]) -> dict[str, float]:
    loss, divisor = sum(part.total for part in parts), sum(part.divisor for part in parts)
    return {"loss": loss / divisor if divisor else math.nan} | means(one for part in parts for one in part.totals)


def _measured(batch_loss: BatchLoss, prediction: Prediction, batch: Batch) -> tuple[float, dict[str, Tensor]]:
    assert prediction.hits is not None
    loss, measures = batch_loss(prediction, batch)
    return float(loss), measures | {TEACHER_FORCED: prediction.hits[batch.in_first_sequence]}


def measure(
    runner: Runner, batch_loss: BatchLoss, batches: Sequence[Batch], phase: str, step: int | None
) -> tuple[float, list[Totals]]:
    """Returns the loss, summed over the batches of all ranks, and each rank's measures."""
    loss, measures = 0.0, []
    for prediction, batch in runner.score(batches, phase, step):
        own_loss, own_measures = _measured(batch_loss, prediction, batch)
        loss += own_loss
        measures.append(own_measures)
    by_rank = runner.ranks.gather((loss, totals_of(measures)))
    return sum(loss for loss, _ in by_rank), [totals for _, totals in by_rank]


def in_rounds(
    feed: StepLoader, ids: np.ndarray, sizes: Sizes, pack_tokens: int, use: CachePolicy | None
) -> Iterator[StepBatches]:
    """Yields this rank's batches of the rows, a few rows at a time."""
    at_once = ROWS_PER_RANK * feed.ranks.count
    rounds = (ids[start : start + at_once] for start in range(0, len(ids), at_once))
    return feed.load_steps((spread(some, sizes, feed.ranks.count, pack_tokens), use) for some in rounds)


def evaluation_pack_tokens(config: RunConfig, lengths: np.ndarray, limit: int | None) -> int:
    """Returns the size of a pack that holds a batch of the longest of these rows, and at most `limit`."""
    tokens = config.hardware.per_device_eval_batch_size * int(lengths.max(initial=1))
    return min(tokens, config.evaluation_tokens, limit or tokens)


@dataclass(frozen=True)
class Evaluator:
    """A model with the rows and the settings that it is evaluated on."""

    runner: Runner
    feed: StepLoader
    batch_loss: BatchLoss
    config: RunConfig
    metrics: tuple[Metric, ...]
    sizes: Sizes
    pack_tokens: int
    features_needed_later: bool = False
    """Whether another model will be given the same pictures, and may have the same vision encoder."""

    def evaluate(
        self, ids: np.ndarray, step: int = 0, *, with_loss: bool, with_answers: bool
    ) -> tuple[dict[str, float], dict[int, Answer]]:
        """Returns the rows' metrics, and their generated answers by example id."""
        metrics = self._loss_metrics(ids, step, lambda _: self.config.output.evaluates_again) if with_loss else {}
        if not with_answers:
            return metrics, {}
        answers, _ = self._answers(ids, step, scored=False, needed_later=lambda _: False)
        return metrics | summary(list(answers.values()), self.metrics), answers

    def evaluate_once(self, ids: np.ndarray, with_loss: bool) -> tuple[dict[str, float], dict[int, Answer]]:
        """As `evaluate` with answers, for a model that is not evaluated again. Nothing is computed twice.

        The loss comes from the pass that reads the prompt, so its last bits differ from those of `evaluate`.
        """
        config, corpus = self.config, self.feed.corpus
        needs_only_targets = config.stage.sequences_per_row == 1 and not self.feed.loader.with_mean_log_probs
        on_engine = self.runner.runs_on_engine(config.generation)
        scored = with_loss and needs_only_targets and on_engine
        uses = Counter(hash(media.identity) for one in ids.tolist() for media in corpus.example(one).media)

        def used_again(media: Media) -> bool:
            return self.features_needed_later or uses[hash(media.identity)] > 1

        def needed_after_loss(example_id: int) -> bool:  # the stock `generate` takes no features
            return on_engine or any(map(used_again, corpus.example(example_id).media))

        metrics = self._loss_metrics(ids, 0, needed_after_loss) if with_loss and not scored else {}
        answers, losses = self._answers(ids, 0, scored, used_again)
        if scored:
            metrics = _mean_loss([losses[one] for one in ids.tolist() if one in losses])
        return metrics | summary(list(answers.values()), self.metrics), answers

    def _loss_metrics(self, ids: np.ndarray, step: int, needed_later: Callable[[int], bool]) -> dict[str, float]:
        parts = []
        policy = CachePolicy(step, PURPOSE, needed_later)
        for share in in_rounds(self.feed, ids, self.sizes, self.pack_tokens, policy):
            loss, totals = measure(self.runner, self.batch_loss, share.batches, "evaluating", step)
            parts.append(_Loss(loss, share.divisor, totals))
        return _mean_loss(parts)

    def _answers(
        self, ids: np.ndarray, step: int, scored: bool, needed_later: Callable[[Media], bool]
    ) -> tuple[dict[int, Answer], dict[int, _Loss]]:
        """Returns the answers by example id, in file order, and their rows' losses if they are `scored`, on every rank.

        A row with broken media has neither.
        """
        runner, ranks, config = self.runner, self.runner.ranks, self.config
        answers: dict[int, Answer] = {}
        losses: dict[int, _Loss] = {}
        policy = CachePolicy(step, PURPOSE, lambda _: False)
        slots = Slots(0)

        def show(rows: tuple[Origin, ...], done: int) -> None:
            done = min(len(answers) + done * ranks.count, len(ids))
            runner.report(Working("answering", rows=rows, done=done, total=len(ids), between_steps=True))

        with decoder_pool(config.data) as pool:
            # One for all rounds, since a slot may still hold a broken picture's blank pixels from an earlier one.
            media = StreamedMedia(
                runner.family.vision, config.media.media_timeout, pool, runner.cache, policy, needed_later
            )
            for own, at_once in self._rounds(np.unique(ids), scored):
                requests = [self._request(example_id, scored) for example_id in own]
                slots = slots if slots.count == at_once else Slots(at_once)
                fix = "Lower per_device_eval_batch_size or max_new_tokens."
                with out_of_memory_explained("answering", ranks.rank, fix):
                    completions = runner.generate(requests, media, slots, self.pack_tokens, show)
                runner.store_features(step)
                failures = [_failure(request.sequence, media) for request in requests]
                self.feed.handle_failures([one for theirs in ranks.gather(failures) for one in theirs if one])
                sound = {i: one for i, one, failure in zip(own, completions, failures, strict=True) if not failure}
                for their_answers, their_losses in ranks.together(partial(self._scored, sound)):
                    answers |= their_answers
                    losses |= their_losses
        return dict(sorted(answers.items())), losses

    def _request(self, example_id: int, scored: bool) -> Request:
        sequence = self.feed.corpus.example(example_id).sequences[0]
        # Unlike its id, a row's place in its file is the same in a run and in `eval`.
        sampling = Sampling(self.config.generation, (self.config.schedule.seed << 32 | sequence.origin.row) % 2**64)
        return Request(prompt_of(sequence, self.runner.family), sampling, scored=sequence if scored else None)

    def _rounds(self, ids: np.ndarray, scored: bool) -> Iterator[tuple[list[int], int]]:
        """Yields this rank's rows of each round, and how many of them are answered at once.

        Rows about one picture follow each other, so that they can share it. The longest come first, and very long ones
        come fewer at a time, since every slot is as long as the longest. A `scored` row's label is in its slot too.
        """
        config, ranks, corpus = self.config, self.runner.ranks, self.feed.corpus
        pictures = self.sizes.first_media[ids]
        lengths = (corpus.lengths if scored else corpus.column("answer_start"))[ids].astype(np.int64)
        _, groups = np.unique(pictures, return_inverse=True)
        longest = np.zeros_like(lengths)
        np.maximum.at(longest, groups, lengths)
        lengths = np.where(pictures == 0, lengths, longest[groups])
        order = np.lexsort((pictures, -lengths))
        start = 0
        while start < len(ids):
            fitting = max(config.evaluation_tokens // int(lengths[order[start]]), 1)
            at_once = min(config.hardware.per_device_eval_batch_size, fitting, math.ceil(len(ids) / ranks.count))
            rows = ids[order[start : start + ANSWERS_PER_SLOT * at_once * ranks.count]]
            in_turn = min(at_once, math.ceil(len(rows) / ranks.count))
            yield rows[np.arange(len(rows)) // in_turn % ranks.count == ranks.rank].tolist(), at_once
            start += len(rows)

    def _scored(self, completions: dict[int, Completion]) -> tuple[dict[int, Answer], dict[int, _Loss]]:
        answers, losses = {}, {}
        for example_id, completion in completions.items():
            example = self.feed.loader.example_of(example_id)  # with the stage's extras
            answers[example_id] = _answer(example, completion, self.runner.family, self.metrics)
            if completion.scores:
                batch, _ = outline([example], [None] * len(example.media), self.runner.family)
                loss, measures = _measured(self.batch_loss, completion.scores, batch)
                losses[example_id] = _Loss(loss, self.feed.weight(batch), [totals_of([measures])])
        return answers, losses


def _failure(sequence: TokenSequence, media: StreamedMedia) -> Problem | None:
    bad = next((media.broken[item.identity] for item in sequence.media if item.identity in media.broken), None)
    return Problem(sequence.origin.file, sequence.origin.row, "error", bad.kind, bad.message) if bad else None


def _answer(example: Example, completion: Completion, family: Family, metrics: Sequence[Metric]) -> Answer:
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
