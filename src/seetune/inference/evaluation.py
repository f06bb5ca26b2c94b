"""The metrics of held-out rows, for `eval` and for a run. Each row counts once, however many ranks there are."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch, Prediction
from seetune.core.conversation import Origin
from seetune.core.events import Working
from seetune.core.example import Media, TokenSequence
from seetune.core.findings import Problem
from seetune.core.memory import out_of_memory_explained
from seetune.core.results import Answer
from seetune.core.task import Task
from seetune.data.batching.collation import outline
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.batching.load_balancing import Sizes, spread
from seetune.data.batching.loader import Alteration, decoder_pool
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.inference.generation import Completion, Request, Sampling, prompt_of, seed_of
from seetune.inference.media_supply import StreamedMedia
from seetune.inference.runner import Runner
from seetune.inference.scoring import Scored, Scoring, answer_of, said_to
from seetune.inference.shuffling import Shuffle, prompt_key
from seetune.inference.slots import Slots
from seetune.inference.tasks import task_of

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
    joined = {name: values[~values.isnan()] for name, values in joined.items()}
    return {
        name: (float(values.max()), 1) if is_maximum(name) and len(values) else (float(values.sum()), len(values))
        for name, values in joined.items()
    }


def is_maximum(measure: str) -> bool:
    """Whether the largest of the measure's values is logged, and not their mean."""
    return measure.rpartition("/")[2] in ("max", "max_length")


def means(totals: Iterable[Totals]) -> dict[str, float]:
    """Returns the mean of each measure that has any value."""
    parts: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for one in totals:
        for name, part in one.items():
            parts[name].append(part)
    for name in filter(is_maximum, parts):
        parts[name] = [max(parts[name], key=lambda part: (part[1], part[0]))]
    sums = {name: (sum(total for total, _ in own), sum(count for _, count in own)) for name, own in parts.items()}
    return {name: total / count for name, (total, count) in sums.items() if count}


RowLosses = dict[Origin, dict[str, float]]
"""The `loss` and the `margin` of each row's own conversation, as an `Answer` has them."""


class _Loss(NamedTuple):
    """The summed loss and measures of some rows."""

    total: float
    divisor: float
    totals: list[Totals]
    rows: RowLosses


class _Answered(NamedTuple):
    """What was made of some rows, by example id."""

    answers: dict[int, Answer]
    losses: dict[int, _Loss]
    completions: dict[int, Completion]
    """Only of answers that have rewards, since a control gives them to other rows."""


def _mean_loss(parts: list[_Loss]) -> dict[str, float]:
    loss, divisor = sum(part.total for part in parts), sum(part.divisor for part in parts)
    totals = [one for part in parts for one in part.totals]
    found = {"loss": loss / divisor if divisor else math.nan} | means(totals)
    if math.isfinite(loss):
        return found
    # A NaN may now be a broken row, and a mean of the others could make a broken model the best.
    return found | {name: math.nan for one in totals for name in one if name != TEACHER_FORCED}


def _measured(batch_loss: BatchLoss, prediction: Prediction, batch: Batch) -> tuple[float, dict[str, Tensor]]:
    assert prediction.hits is not None
    loss, measures = batch_loss(prediction, batch)
    return float(loss), measures | {TEACHER_FORCED: prediction.hits[batch.in_first_sequence]}


def _row_losses(prediction: Prediction, batch: Batch) -> RowLosses:
    if not batch.rows:
        return {}
    assert prediction.margins is not None
    own = batch.in_first_sequence
    rows, empty = batch.target_rows[own].cpu(), torch.zeros(len(batch.rows))
    losses = empty.scatter_reduce(0, rows, -prediction.log_probs[own].cpu(), "mean", include_self=False)
    margins = empty.scatter_reduce(0, rows, prediction.margins[own].cpu(), "amax")
    values = zip(batch.rows, losses.tolist(), margins.tolist(), strict=True)
    return {origin: {"loss": loss, "margin": margin} for origin, loss, margin in values}


def measure(
    runner: Runner, batch_loss: BatchLoss, batches: Sequence[Batch], phase: str, step: int | None
) -> tuple[float, list[Totals], RowLosses]:
    """Returns the loss, summed over the batches of all ranks, each rank's measures, and each row's own loss."""
    loss, measures = 0.0, []
    rows: RowLosses = {}
    for prediction, batch in runner.score(batches, phase, step):
        own_loss, own_measures = _measured(batch_loss, prediction, batch)
        loss += own_loss
        measures.append(own_measures)
        rows |= _row_losses(prediction, batch)
    losses, totals, by_row = zip(*runner.ranks.gather((loss, totals_of(measures), rows)), strict=True)
    return sum(losses), list(totals), {origin: value for theirs in by_row for origin, value in theirs.items()}


def in_rounds(
    feed: StepLoader,
    ids: np.ndarray,
    sizes: Sizes,
    pack_tokens: int,
    use: CachePolicy | None,
    alter: Alteration | None = None,
) -> Iterator[StepBatches]:
    """Yields this rank's batches of the rows, a few rows at a time."""
    at_once = ROWS_PER_RANK * feed.ranks.count
    rounds = (ids[start : start + at_once] for start in range(0, len(ids), at_once))
    layouts = ((spread(some, sizes, feed.ranks.count, pack_tokens), use) for some in rounds)
    return feed.load_steps(layouts, repeat(alter))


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
    scoring: Scoring
    sizes: Sizes
    pack_tokens: int
    features_needed_later: bool = False
    """Whether another model will be given the same pictures, and may have the same vision encoder."""
    has_control: bool = False
    """Whether `shuffled` will be called."""
    derived: Callable[[Mapping[str, float]], dict[str, float]] = lambda means: {}
    set_loss: Callable[["Evaluator", np.ndarray, CachePolicy], dict[str, float]] = lambda *_: {}
    """These two are the stage's methods of the same names."""

    def loss_of_set(self, ids: np.ndarray, step: int) -> dict[str, float]:
        return self.set_loss(self, ids, CachePolicy(step, PURPOSE, lambda _: self.config.output.evaluates_again))

    def evaluate(self, ids: np.ndarray, step: int = 0, *, with_loss: bool, with_answers: bool) -> Scored:
        """Scores the rows, but for those whose answer is marked as bad. Texts get only their loss."""
        ids = self.feed.corpus.without_bad(ids)
        losses = self._losses(ids, step, lambda _: self.config.output.evaluates_again) if with_loss else None
        if not (with_answers and self.config.stage.has_answers and len(ids)):
            measured = {} if losses is None else _mean_loss(losses)
            return Scored(measured | self.derived(measured))
        task = self._task(ids)
        answered = self._answers(ids, step, task, scored=False, needed_later=lambda _: False)
        return self._with_scores(task, answered, losses, step)

    def evaluate_once(self, ids: np.ndarray, with_loss: bool) -> Scored:
        """As `evaluate` with answers, for a model that is not evaluated again. Nothing is computed twice.

        The loss comes from the pass that reads the prompt, so its last bits differ from those of `evaluate`.
        """
        if not self.config.stage.has_answers:
            return self.evaluate(ids, with_loss=True, with_answers=False)
        config, corpus, task = self.config, self.feed.corpus, self._task(ids)
        needs_only_targets = config.stage.sequences_per_row == 1 and not self.feed.loader.with_mean_log_probs
        on_engine = self.runner.runs_on_engine(config.generation)
        scored = with_loss and needs_only_targets and on_engine
        uses = Counter(hash(media.identity) for one in ids.tolist() for media in corpus.example(one).media)
        is_shuffled_later = self.has_control and task.question is None and len(uses) > 1

        def used_again(media: Media) -> bool:
            return self.features_needed_later or is_shuffled_later or uses[hash(media.identity)] > 1

        def needed_after_loss(example_id: int) -> bool:  # the stock `generate` takes no features
            return on_engine or any(map(used_again, corpus.example(example_id).media))

        losses = self._losses(ids, 0, needed_after_loss) if with_loss and not scored else None
        answered = self._answers(ids, 0, task, scored, used_again)
        if scored:
            losses = [answered.losses[one] for one in ids.tolist() if one in answered.losses]
        return self._with_scores(task, answered, losses, 0)

    def shuffled(self, tuned: Scored) -> dict[int, Answer]:
        """Returns the model's answers to the same rows with other rows' pictures, if there are any others."""
        family, answers = self.runner.family, tuned.answers
        shuffle = Shuffle(map(self._prompt, answers), self.config.schedule.seed)
        if not shuffle:
            return {}
        known = {prompt_key(self._prompt(one), family): one for one in answers}
        wanted = {one: known.get(prompt_key(shuffle(self._prompt(one)), family)) for one in answers}
        missing = np.array([one for one, other in wanted.items() if other is None], dtype=np.int64)
        uses = Counter(hash(media.identity) for one in missing.tolist() for media in shuffle(self._prompt(one)).media)
        fresh = self._answers(missing, 0, tuned.task, False, lambda media: uses[hash(media.identity)] > 1, shuffle)
        others = {one: other for one, other in wanted.items() if other is not None}
        found = fresh.answers | {one: said_to(answers[one], answers[other]) for one, other in others.items()}
        if not self.scoring.rewarder:
            return found
        said = fresh.completions | {one: tuned.completions[other] for one, other in others.items()}
        return self._rewarded(found, said, tuned.step)

    def _rewarded(self, answers: dict[int, Answer], said: dict[int, Completion], step: int) -> dict[int, Answer]:
        """Each rank rewards a share, and a reward's fault is raised on all of them."""
        if not self.scoring.rewarder:
            return answers
        ranks = self.runner.ranks
        self.runner.report(Working("computing the rewards", slow=True, between_steps=True))
        own = {key: answers[key] for key in list(answers)[ranks.rank :: ranks.count]}
        shares = ranks.together(partial(self.scoring.rewarded, own, said, step))
        return answers | {key: answer for share in shares for key, answer in share.items()}

    def _task(self, ids: np.ndarray) -> Task:
        return task_of(self.feed.corpus, ids, self.runner.family, self.scoring.trained)

    def _with_scores(self, task: Task, answered: _Answered, losses: list[_Loss] | None, step: int) -> Scored:
        answers = self._rewarded(answered.answers, answered.completions, step)
        of_rows: dict[Origin, Any] = {origin: own for part in losses or () for origin, own in part.rows.items()}
        answers = {one: replace(own, **of_rows.get(self.feed.corpus.origin(one), {})) for one, own in answers.items()}
        self.runner.report(Working("scoring the answers", slow=True, between_steps=True))
        scored = self.scoring.scored(task, answers, self.runner.ranks)
        scored = replace(scored, completions=answered.completions, step=step)
        return scored if losses is None else replace(scored, metrics=_mean_loss(losses) | scored.metrics)

    def _losses(self, ids: np.ndarray, step: int, needed_later: Callable[[int], bool]) -> list[_Loss]:
        parts = []
        policy = CachePolicy(step, PURPOSE, needed_later)
        for share in in_rounds(self.feed, ids, self.sizes, self.pack_tokens, policy):
            loss, totals, rows = measure(self.runner, self.batch_loss, share.batches, "evaluating", step)
            parts.append(_Loss(loss, share.divisor, totals, rows))
        return parts

    def _answers(
        self,
        ids: np.ndarray,
        step: int,
        task: Task,
        scored: bool,
        needed_later: Callable[[Media], bool],
        shuffle: Shuffle | None = None,
    ) -> _Answered:
        """Returns the answers by example id, in file order, and their rows' losses if they are `scored`, on every rank.

        A row with broken media has neither.
        """
        runner, ranks, config = self.runner, self.runner.ranks, self.config
        answers: dict[int, Answer] = {}
        losses: dict[int, _Loss] = {}
        said: dict[int, Completion] = {}
        policy = CachePolicy(step, PURPOSE, lambda _: False)
        slots, phase = Slots(0), "answering with shuffled pictures" if shuffle else "answering"

        def show(rows: tuple[Origin, ...], done: int) -> None:
            done = min(len(answers) + done * ranks.count, len(ids))
            runner.report(Working(phase, rows=rows, done=done, total=len(ids), between_steps=True))

        with decoder_pool(config.data) as pool:
            # One for all rounds, since a slot may still hold a broken picture's blank pixels from an earlier one.
            media = StreamedMedia(
                runner.family.vision, config.media.media_timeout, pool, runner.cache, policy, needed_later
            )
            for own, at_once in self.rounds(np.unique(ids), scored):
                requests = [self._request(example_id, scored, shuffle) for example_id in own]
                slots = slots if slots.count == at_once else Slots(at_once)
                fix = "Lower per_device_eval_batch_size or max_new_tokens."
                with out_of_memory_explained("answering", ranks.rank, fix):
                    completions = runner.generate(requests, media, slots, self.pack_tokens, show)
                runner.store_features(step)
                failures = [_failure(request.sequence, media) for request in requests]
                self.feed.handle_failures([one for theirs in ranks.gather(failures) for one in theirs if one])
                sound = {i: one for i, one, failure in zip(own, completions, failures, strict=True) if not failure}
                for theirs in ranks.together(partial(self._read, sound, task)):
                    answers |= theirs.answers
                    losses |= theirs.losses
                    said |= theirs.completions
        return _Answered(dict(sorted(answers.items())), losses, said)

    def _prompt(self, example_id: int) -> TokenSequence:
        return prompt_of(self.feed.corpus.example(example_id).sequences[0], self.runner.family)

    def _request(self, example_id: int, scored: bool, shuffle: Shuffle | None) -> Request:
        sequence = self.feed.corpus.example(example_id).sequences[0]
        prompt = prompt_of(sequence, self.runner.family)
        sampling = Sampling(self.config.generation, seed_of(prompt, self.config), with_log_probs=True)
        renderer = self.runner.family.renderer
        thinks = renderer.marks.end.strip() in renderer.text_of(sequence.input_ids[len(prompt) :].tolist())
        return Request(shuffle(prompt) if shuffle else prompt, sampling, None, sequence if scored else None, thinks)

    def rounds(self, ids: np.ndarray, scored: bool) -> Iterator[tuple[list[int], int]]:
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

    def _read(self, completions: dict[int, Completion], task: Task) -> _Answered:
        family, answers, losses = self.runner.family, {}, {}
        for example_id, completion in completions.items():
            example = self.feed.loader.example_of(example_id)  # with the stage's extras
            answers[example_id] = answer_of(example, completion, family, self.scoring.reads_boxes(task))
            if completion.scores:
                batch, _ = outline([example], [None] * len(example.media), family)
                loss, measures = _measured(self.batch_loss, completion.scores, batch)
                own = _row_losses(completion.scores, batch)
                losses[example_id] = _Loss(loss, self.feed.weight(batch), [totals_of([measures])], own)
        return _Answered(answers, losses, completions if self.scoring.rewarder else {})


def _failure(sequence: TokenSequence, media: StreamedMedia) -> Problem | None:
    bad = media.failure_in(sequence.media)
    return Problem(sequence.origin.file, sequence.origin.row, "error", bad.kind, bad.message) if bad else None
