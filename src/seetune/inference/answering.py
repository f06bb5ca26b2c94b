"""Answers to held-out rows, in batches that the ranks share out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from seetune.config.schema import RunConfig
from seetune.core.answers import Answer
from seetune.core.errors import BadRow, ConfigError
from seetune.core.events import Reporter, Working
from seetune.core.example import TokenSequence
from seetune.core.findings import Problem
from seetune.core.memory import out_of_memory_explained
from seetune.data.batching.collation import blank_pixels, load_pixels
from seetune.data.batching.loader import decoder_pool
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.inference.generation import Generator, Reply, prompt_of, reply_in
from seetune.inference.metrics import Metric, score


class Answerer:
    def __init__(
        self,
        generator: Generator,
        corpus: Corpus,
        config: RunConfig,
        ranks: Ranks,
        report: Reporter,
        on_failures: Callable[[list[Problem]], None],
        custom: dict[str, Metric],
    ) -> None:
        self._generator, self._family, self._corpus, self._config = generator, generator.family, corpus, config
        self._ranks, self._report, self._on_failures, self._custom = ranks, report, on_failures, custom

    def __call__(self, ids: np.ndarray) -> dict[int, Answer]:
        """By sample id and in file order, on every rank. A row whose media fail to decode has none."""
        ranks, answers = self._ranks, dict[int, Answer]()
        torch.manual_seed(self._config.schedule.seed + ranks.rank)
        for own, wanted in self._batches(np.unique(ids)):
            samples = [self._prompt(sample_id) for sample_id in own]
            self._report(Working("answering", None, tuple(s.origin for s in samples), len(answers), len(ids)))
            pixels, failures = self._decoded(samples, wanted)
            with out_of_memory_explained(
                "answering", ranks.rank, "Lower per_device_eval_batch_size or max_new_tokens."
            ):
                replies = self._generator(samples, [tensor for some in pixels for tensor in some])
            sound = {i: reply for i, reply, failed in zip(own[:wanted], replies, failures, strict=False) if not failed}
            for theirs in ranks.together(partial(self._scored, sound)):
                answers |= theirs
        return dict(sorted(answers.items()))

    def _batches(self, ids: np.ndarray) -> Iterator[tuple[list[int], int]]:
        """This rank's rows of each round, and how many of them count. A rank that has none repeats another's.

        Sharded ranks must call the tower equally often, so the rows of a round have the same kinds of media. They are
        also alike in length, which saves padding. Very long rows come fewer at a time.
        """
        groups, prompt_lengths = defaultdict(list), self._corpus.column("answer_start")
        for sample_id in ids[np.argsort(-prompt_lengths[ids], kind="stable")].tolist():
            groups[frozenset(item.source.kind for item in self._prompt(sample_id).media)].append(sample_id)
        beams = self._config.generation.num_beams
        batch_size = self._config.hardware.per_device_eval_batch_size if beams == 1 else 1
        for rows in groups.values():
            start = 0
            while start < len(rows):
                fitting = self._config.evaluation_tokens // int(prompt_lengths[rows[start]])
                at_once = min(batch_size, max(fitting, 1)) * self._ranks.count
                own = rows[start : start + at_once][self._ranks.rank :: self._ranks.count]
                yield own or [rows[-1]], len(own)
                start += at_once

    def _prompt(self, sample_id: int) -> TokenSequence:
        return prompt_of(self._corpus.example(sample_id).sequences[0], self._family)

    def _decoded(self, prompts: list[TokenSequence], wanted: int) -> tuple[list[list[Tensor]], list[Problem | None]]:
        """All ranks learn of the failures among the rows that count, and of memory that ran out."""
        found: list[tuple[list[Tensor], Problem | None]] = []

        def own_failures() -> list[Problem]:
            with decoder_pool(self._config) as pool:
                found.extend(pool.map(self._pixels, prompts))
            return [failure for _, failure in found[:wanted] if failure]

        self._on_failures([one for theirs in self._ranks.together(own_failures) for one in theirs])
        return [pixels for pixels, _ in found], [failure for _, failure in found]

    def _pixels(self, prompt: TokenSequence) -> tuple[list[Tensor], Problem | None]:
        try:
            return load_pixels(prompt, self._family, self._config.media.media_timeout), None
        except BadRow as bad:
            problem = Problem(prompt.origin.file, prompt.origin.row, "error", bad.kind, bad.message)
            return [blank_pixels(media, self._family) for media in prompt.media], problem

    def _scored(self, replies: dict[int, Reply]) -> dict[int, Answer]:
        family, answers = self._family, {}
        for sample_id, reply in replies.items():
            example = self._corpus.example(sample_id)
            sample, accepted = example.sequences[0], example.label.accepted
            ids, origin = sample.input_ids.tolist(), sample.origin
            label = reply_in(example.label.answer_ids.tolist(), [family.stop_id], family).text
            said, *right = map(family.without_thought, (reply.text, label, *accepted))
            scores = score(said, right[0], right[1:]) | {"stop_rate": float(reply.stopped)}
            try:
                for name, metric in self._custom.items():
                    best = max if self._config.output.is_best_largest(name) else min
                    scores[name] = best(metric(said, one) for one in right)
            except ConfigError as error:
                raise ConfigError(f"{error}, on {origin}.") from None
            prompt = family.text_of(ids[: sample.answer_start])
            answers[sample_id] = Answer(
                origin.dataset, origin.file, origin.row, prompt, label, reply.text, scores, list(accepted)
            )
        return answers
