"""A teacher: the proof that it reads the rows as the student does, and its pass over each of the student's batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from seetune.config.schema import ModelSettings
from seetune.config.stages.base import TEACHER
from seetune.core.batch import Batch, Drawing, Teaching
from seetune.core.errors import ConfigError, DataError, NonFiniteError
from seetune.core.events import Reporter, Working, name_rows, without_notes
from seetune.core.example import Example
from seetune.core.findings import counted
from seetune.data.batching.loader import LoadedPack
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.training.rollouts import drawing_of
from seetune.training.step_rows import Scorer

KEY, PHASE = TEACHER.model, "running the teacher"
FIX = "Choose a larger model of the student's own series, or train on the teacher's answers with stage: sft."
SHOWN_TOKENS = 8


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """Makes the refusals of a model and of its adapters name the teacher's keys."""
    try:
        yield
    except ConfigError as error:
        text = str(error).replace("model_name_or_path", KEY).replace("adapter_name_or_path", TEACHER.adapters)
        renamed = ConfigError(text)
        renamed.on_all_ranks = error.on_all_ranks
        raise renamed from None


def require_same_rows(model: ModelSettings, teacher: Family, student: Family, corpus: Corpus, report: Reporter) -> None:
    """Refuses a teacher that would give any of the run's rows other tokens or media sizes than the student."""
    if teacher.new_token_ids and not model.adapter_name_or_path:
        token = teacher.tokenizer.convert_ids_to_tokens(teacher.new_token_ids[0])
        raise ConfigError(f"{teacher.source} has never learned the added token {token}, so it cannot teach it.", KEY)

    report(Working("reading the data as the teacher does", slow=True))
    unsplit = corpus.config.with_changes(val_size=0, mix_strategy="concat", interleave_probs=())
    try:  # the student's rows have given the notes
        theirs = Corpus(unsplit, teacher, without_notes(report), language_trains=True)
    except (ConfigError, DataError) as error:
        raise ConfigError(f"{teacher.source} cannot read the rows as the student does: {error}", KEY) from None
    theirs.keep_whole(corpus.held_out())
    ids = corpus.kept()
    differs = np.any([corpus.column(name)[ids] != theirs.column(name)[ids] for name in ("digest", "patches")], axis=0)
    if not differs.any():
        return
    first = int(ids[differs][0])
    if lost := theirs.keep_whole(np.array([first])).get(first):
        difference = f"cannot use it: {lost.message}"
    else:
        difference = _difference(theirs.example(first), corpus.example(first), teacher, student)
    raise ConfigError(
        f"{teacher.source} must give each row the student's tokens and media sizes, and does not for "
        f"{counted(int(differs.sum()), 'row')}. For {corpus.origin(first)}, it {difference}. {FIX}",
        KEY,
    )


def _difference(theirs: Example, own: Example, teacher: Family, student: Family) -> str:
    def sizes(example: Example) -> str:
        shown = (f"{m.size[0]} x {m.size[1]} in {m.patches:,} patches and {m.tokens:,} tokens" for m in example.media)
        return ", ".join(shown)

    if sizes(theirs) != sizes(own):
        return f"sees the media at {sizes(theirs)}, and the student at {sizes(own)}"
    one, other = ([*example.sequences[0].input_ids.tolist(), *example.label.tolist()] for example in (theirs, own))
    start = next((n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
    if start is None:
        return "cuts the row or its media in another way"
    shown = slice(start, start + SHOWN_TOKENS)
    texts = teacher.tokenizer.decode(one[shown]), student.tokenizer.decode(other[shown])
    return f"has {texts[0]!r} from token {start + 1:,} on, and the student has {texts[1]!r}"


@dataclass(frozen=True)
class Teacher:
    """The loaded teacher. It is whole on every rank, and sees one pack at a time, just before the student does."""

    scorer: Scorer
    student: Family
    student_rows: int
    """The rows of the student's head."""
    beta: float
    temperature: float
    """These two are as a `Teaching` has them."""

    @cached_property
    def vocabulary(self) -> int:
        """The number of tokens that both heads have a row for, and that mean the same to both."""
        runner = self.scorer.runner
        known = {len(family.tokenizer) for family in (runner.family, self.student)}
        return min(self.student_rows, len(runner.model.head_weight()), *(known if len(known) > 1 else ()))

    @cached_property
    def drawing(self) -> Drawing:
        """How the student samples. It also bans the tokens that the teacher has no row for, or takes for media."""
        drawing = drawing_of(self.student, self.temperature)
        media = (token for token in self.scorer.runner.family.vision.media_ids if token < self.student_rows)
        banned = {*drawing.banned.tolist(), *media, *range(self.vocabulary, self.student_rows)}
        return replace(drawing, banned=torch.tensor(sorted(banned), dtype=torch.long))

    def taught(self, batch: Batch, loaded: LoadedPack) -> Batch:
        """Returns the student's batch with its `teaching`. All ranks call it together."""
        runner, feed = self.scorer.runner, self.scorer.feed
        assert feed
        examples = [example for example in loaded.pending.examples if example.origin in batch.rows]
        # Another processor may resize in another way, though to the same size.
        decoded = loaded if runner.family.fingerprint == self.student.fingerprint else None

        def run() -> Teaching:
            own = feed.loader.expand(feed.loader.load_now(examples, None, decoded))
            # The order of the sequences in a pack depends on their positions, which are the family's own.
            order = torch.empty_like(batch.targets)
            order[batch.target_sequences.argsort(stable=True)] = own.target_sequences.argsort(stable=True)
            with runner.on_device(replace(own, predictors=own.predictors[order]), PHASE, None) as on_device:
                states, head = runner.model.before_head(on_device)
                # One look finds a fault in any state, and in any row of the head.
                if len(states) and not head(states.float().mean(0, keepdim=True).to(states.dtype)).isfinite().all():
                    raise _not_finite(batch, states.isfinite().all(1).cpu())
            return Teaching(states, head, self.vocabulary, self.beta, self.temperature)

        found: list[Teaching] = []
        runner.ranks.together(lambda: found.append(run()))
        return replace(batch, teaching=found[0])


def _not_finite(batch: Batch, finite: torch.Tensor) -> NonFiniteError:
    rows = [batch.rows[row] for row in batch.target_rows[~finite].unique()] or list(batch.rows)
    return NonFiniteError(
        f"{KEY}: the teacher's logits are not finite for {name_rows(rows)}. Check its weights, and look at those rows "
        "with `seetune show`. If the run is in float16, try bf16: true, or bf16: false for float32."
    )
