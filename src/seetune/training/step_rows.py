"""One rank's rows of a step, and the packs of the examples that a stage makes from them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from seetune.core.batch import Batch, Drawing, Prediction
from seetune.core.events import Working
from seetune.core.example import Example
from seetune.data.batching.load_balancing import Pack, Sizes, spread
from seetune.data.batching.step_loader import StepBatches, StepLoader
from seetune.data.batching.step_media import StepMedia
from seetune.inference.runner import Runner
from seetune.training.memory.planner import MemoryPlan
from seetune.training.memory.prompts import further_tokens


class PlacedRow(NamedTuple):
    """A row of a step."""

    place: int
    """Its number among the step's rows of all ranks. It does not depend on the number of ranks."""
    example_id: int
    example: Example


@dataclass(frozen=True)
class Scorer:
    """A model that scores a step's examples beside the one that trains."""

    runner: Runner
    feed: StepLoader | None = None
    """Its own, if it has other weights. It may prepare pixels in another way, and it makes other features."""
    switched: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Turns the model that trains into this one for a while."""


@dataclass(frozen=True)
class StepRows:
    """The rows stay on their rank, with their pictures. All ranks call the methods together, with or without rows."""

    step: int
    rows: list[PlacedRow]
    """Without those whose media failed to decode."""
    media: StepMedia
    feed: StepLoader
    policy: Runner
    memory: MemoryPlan
    keeps_features: bool

    def packs(self, examples: Sequence[Example]) -> list[Pack]:
        """Spreads the examples, by their numbers, over as many packs as the rank with most of them needs."""
        sizes = sizes_of_made(examples, self.policy.family.decoder.packs)
        (packs,) = spread(np.arange(len(examples)), sizes, 1, self.memory.pack_tokens)
        self.feed.report(Working("waiting for the other ranks' packs", self.step))
        return packs + [[]] * (max(self.feed.ranks.gather(len(packs))) - len(packs))

    def batches(
        self, packs: Sequence[Sequence[Example]], drawing: Drawing | None, feed: StepLoader | None = None
    ) -> Sequence[Batch]:
        """Returns a batch for each pack, for the model that trains or for the one whose `feed` is given."""
        if feed:
            return feed.lazily([feed.loader.load_now(list(pack), drawing) for pack in packs])
        known = self.media.loaded, self.media.held if self.keeps_features else None
        return self.feed.lazily([self.feed.loader.load_now(list(pack), drawing, *known) for pack in packs])

    def update(self, examples: Sequence[Example], drawing: Drawing | None, divisor: float) -> StepBatches:
        """Returns the batches of one update. `divisor` is that of the whole step, on all ranks."""
        packs = [[examples[number] for number in pack] for pack in self.packs(examples)]
        own = tuple(dict.fromkeys(example.origin for example in examples))
        tokens = sum(len(sequence) for example in examples for sequence in example.sequences)
        rows, counts = zip(*self.feed.ranks.gather((own, tokens)), strict=True)
        return StepBatches(self.batches(packs, drawing), divisor, sum(counts), list(rows))

    def log_probs(
        self, examples: Sequence[Example], drawing: Drawing | None, phase: str, scorer: Scorer | None = None
    ) -> list[np.ndarray]:
        """Returns the log-probabilities of the targets of each sequence in turn, by default under the policy."""
        scorer = scorer or Scorer(self.policy)
        packs = self.packs(examples)
        batches = self.batches([[examples[number] for number in pack] for pack in packs], drawing, scorer.feed)
        if scorer.runner is not self.policy:
            scorer.runner.model.follow_plan((), self.memory.chunk_logits)
        with scorer.switched():
            scored = [self._scored(scorer, batch, phase) for batch in batches]
        found: dict[int, list[np.ndarray]] = {}
        for pack, (prediction, batch) in zip(packs, scored, strict=True):
            values, sequences = prediction.log_probs.cpu().numpy(), batch.target_sequences.cpu().numpy()
            by_sequence = (values[sequences == number] for number in range(len(batch.sequence_rows)))
            found |= {number: [next(by_sequence) for _ in examples[number].sequences] for number in pack}
        return list(chain.from_iterable(found[number] for number in range(len(examples))))

    def _scored(self, scorer: Scorer, batch: Batch, phase: str) -> tuple[Prediction, Batch]:
        """Runs one batch, and keeps the features that it has had to make for the step's later passes."""
        keeps = self.keeps_features and not scorer.feed
        ((prediction, on_device),) = scorer.runner.score([replace(batch, wants_features=keeps)], phase, None)
        for media, features in zip(batch.media, prediction.features, strict=False):
            self.media.keep(media, features)
        return prediction._replace(features=()), on_device


def sizes_of_made(examples: Sequence[Example], shares: bool) -> Sizes:
    """Returns the sizes by the examples' numbers. Those that were made from one row share its prompt."""
    numbers: dict[object, int] = {}
    rows = np.array([numbers.setdefault(example.origin, len(numbers) + 1) for example in examples], dtype=np.int64)
    tokens = np.array([sum(map(len, example.sequences)) for example in examples], dtype=np.int64)
    prompts = (example.sequences[0].answer_start for example in examples)
    further = [further_tokens(prompt, own - prompt) for prompt, own in zip(prompts, tokens.tolist(), strict=True)]
    return Sizes(tokens, tokens, rows * shares, rows, tokens - np.array(further, dtype=np.int64))
