"""KTO: learning from single answers that are marked as good or bad, with the loss as TRL defines it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from seetune.config.schema import TuningSettings
from seetune.config.stages.base import StageSettings
from seetune.config.stages.kto import KtoSettings
from seetune.core.batch import Batch, Prediction
from seetune.core.example import Example, TokenSequence
from seetune.data.batching.feature_cache import CachePolicy
from seetune.data.corpus import Corpus
from seetune.data.encoding import for_evaluation, limit_of
from seetune.families.base import Family
from seetune.inference.evaluation import Evaluator, means, totals_of
from seetune.inference.generation import prompt_of
from seetune.training.stages.base import Setup, Stage
from seetune.training.stages.reference import Sequences, reference_scores
from seetune.training.stages.sft import Supervised
from seetune.training.step_source import StepSource, StepWork

OWN, MISMATCHED = 0, 1
"""A row's two sequences: its prompt with its own answer, and with another row's."""
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class Mismatched:
    """Each row's prompt with another row's answer, from which the baseline is estimated.

    The training rows stand in a ring that the seed shuffles, and each takes the answer of the one before it. Each
    evaluation set has a ring of its own. A row that is alone in its ring keeps its answer.
    """

    def __init__(self, corpus: Corpus, family: Family) -> None:
        self._corpus, self._family = corpus, family
        rows, starts = corpus.config.rows, corpus.column("answer_start")
        self.partners = np.arange(len(starts))
        for ids in (corpus.train, *corpus.evaluation.values()):
            ring = np.random.default_rng(corpus.config.order_seed).permutation(np.unique(ids))
            self.partners[ring] = np.roll(ring, 1)
        limits = np.full(len(starts), limit_of(family, for_evaluation(family, rows)))
        limits[corpus.train] = limit_of(family, rows)
        self._room = np.minimum((corpus.lengths - starts)[self.partners], limits - starts)
        self.added = self._room + (0 if family.decoder.packs else starts)
        """By example id, about the tokens that the second sequence adds to a pass over the first."""
        digests = corpus.column("digest")
        self.digests = digests + digests[self.partners] * _SCRAMBLE + self._room.astype(np.uint64)
        """By example id, a value that changes with either sequence."""

    def sequence(self, example_id: int) -> TokenSequence:
        """Returns the row's prompt, and as much of the other answer's text as fits. That answer's media stay behind."""
        prompt = prompt_of(self._corpus.example(example_id).sequences[0], self._family)
        other = self._corpus.example(int(self.partners[example_id])).sequences[0]
        is_text = ~np.isin(other.input_ids[other.answer_start :], list(self._family.vision.media_ids))
        taken = other.answer_start + np.flatnonzero(is_text)[: self._room[example_id]]
        return replace(
            prompt,
            input_ids=np.concatenate([prompt.input_ids, other.input_ids[taken]]),
            learned=np.concatenate([prompt.learned, other.learned[taken]]),
            answer_start=len(prompt),
        )

    def with_second(self, example_id: int, example: Example) -> Example:
        """Returns the row with that sequence after its own."""
        return replace(example, sequences=(*example.sequences, self.sequence(example_id)))


class Kto(Stage):
    """The stage that makes good answers likelier than under the reference model, and bad ones less likely.

    An answer's gain in log-probability is set against a baseline: the mean gain of the step's prompts with other rows'
    answers. A pass without gradients finds it first. Each row's `extras` are then its `reference` log-probability, that
    `baseline`, and whether it is `good`.
    """

    settings: KtoSettings
    measure_names = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected", "kl")
    derived_names = ("rewards/margins",)
    _mismatched: Mismatched
    _sequences: Sequences
    _reference: np.ndarray
    """By example id, the reference model's log-probabilities of the two sequences."""

    def setup(self, run: Setup) -> None:
        self._mismatched = both = Mismatched(run.feed.corpus, run.family)
        sizes = replace(run.sizes, tokens=run.sizes.tokens + both.added, cost=run.sizes.cost + both.added)
        self._sequences = Sequences(2, sizes, both.digests, both.with_second)
        self._reference = reference_scores(run, self.row_name, self._sequences)

    def weight(self, batch: Batch) -> float:
        return len(batch.rows)

    def loss(self, prediction: Prediction, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        sums = batch.per_sequence(prediction.log_probs)
        return self.row_losses(sums, batch.per_sequence(torch.ones_like(prediction.log_probs)), **batch.extras)

    def row_losses(
        self, sums: Tensor, counts: Tensor, reference: Tensor, baseline: Tensor, good: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns what `loss` does, from one value per row. A measure is NaN for the rows of the other kind."""
        settings = self.settings
        rewards = settings.pref_beta * (sums - reference)
        lead = rewards - settings.pref_beta * baseline
        if_good = settings.kto_chosen_weight * (-lead).sigmoid() - settings.pref_ftx * sums / counts
        losses = torch.where(good, if_good, settings.kto_rejected_weight * lead.sigmoid())
        measures = {"kl": baseline}
        for name, values in (("rewards", rewards), ("logps", sums)):
            measures[f"{name}/chosen"] = values.masked_fill(~good, math.nan)
            measures[f"{name}/rejected"] = values.masked_fill(good, math.nan)
        return losses.sum(), measures

    def steps(self, source: StepSource, steps: range) -> Iterator[StepWork]:
        for rows in source.rows(steps, by_cost=True):
            ids = [row.example_id for row in rows.rows]
            mismatched = [Example.of(self._mismatched.sequence(one)) for one in ids]
            scores = rows.log_probs(mismatched, None, "scoring the mismatched answers")
            own = np.array([one.sum() for one in scores]) - self._reference[ids, MISMATCHED]
            gains = np.concatenate(rows.feed.ranks.gather(own))
            baseline = baseline_of(gains)
            examples = [Example.of(self._with_extras(row.example_id, row.example, baseline)) for row in rows.rows]
            yield StepWork.of(rows.update(examples, None, len(gains)))

    def _with_extras(self, example_id: int, example: Example, baseline: np.ndarray) -> TokenSequence:
        extras = {"reference": self._reference[example_id, OWN], "baseline": baseline, "good": np.array(example.good)}
        return replace(example.sequences[0], extras=extras)

    def set_loss(self, evaluator: Evaluator, ids: np.ndarray, policy: CachePolicy) -> dict[str, float]:
        """The whole set has one baseline. Without gradients, one pass scores both sequences and their prompt once."""
        corpus, runner = evaluator.feed.corpus, evaluator.runner
        rounds = self._sequences.scores(runner, evaluator.feed, ids, evaluator.pack_tokens, policy, "evaluating")
        found = {one: row for some in rounds for one, row in some.items()}
        ids = np.array([one for one in ids.tolist() if one in found], dtype=np.int64)
        if not len(ids):
            return {"loss": math.nan}
        scores = np.array([found[one] for one in ids.tolist()], dtype=np.float32)
        reference = self._reference[ids]
        baseline = np.full(len(ids), baseline_of((scores - reference)[:, MISMATCHED]))
        columns = scores[:, OWN], corpus.column("targets")[ids], reference[:, OWN], baseline, ~corpus.column("bad")[ids]
        loss, measures = self.row_losses(*map(torch.from_numpy, columns))
        found_means = means([totals_of([measures])])
        if not loss.isfinite():  # a NaN is then a broken row, and the others' mean could make a broken model the best
            found_means = dict.fromkeys(measures, math.nan)
        return {"loss": float(loss) / len(ids)} | found_means | self.derived(found_means)

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        has_both = {"rewards/chosen", "rewards/rejected"} <= means.keys()
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]} if has_both else {}

    def in_evaluation(self) -> Stage:
        return Supervised(StageSettings(), "token")

    def without_setup(self) -> Stage:
        return self.in_evaluation()

    def differences(self, tuning: TuningSettings) -> list[str]:
        found = ["the baseline is that of the whole step, and the seed chooses the mismatched answers"]
        if self.settings.pref_ftx:
            found.append("pref_ftx weighs each good answer the same, whatever else its batch holds")
        return found + ["lora_dropout holds in KTO too"] * (tuning.lora_dropout > 0)


def baseline_of(gains: np.ndarray) -> np.ndarray:
    """Returns their mean, or 0 if that is less. The sum is exact, so the order of the rows does not matter."""
    mean = math.fsum(gains) / max(len(gains), 1) if np.isfinite(gains).all() else math.nan
    return np.maximum(mean, 0).astype(np.float32)
