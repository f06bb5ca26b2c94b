"""From an input to the tokens and media of its prompt, by the steps that a training row takes."""

from dataclasses import dataclass, field, replace

from seetune.commands.predict.inputs import NO_QUESTION, Input
from seetune.config.schema import RunConfig
from seetune.config.stages.base import RowKind
from seetune.core.conversation import Conversation, Turn, Warn
from seetune.core.errors import BadRow
from seetune.core.example import TokenSequence
from seetune.core.urls import without_secrets_in
from seetune.data.box_frames import with_text_boxes
from seetune.data.conversations import asks, to_conversation
from seetune.data.formats.fields import IGNORED, Ledger
from seetune.data.formats.layouts import PROMPT_KEY
from seetune.data.media.finder import NEVER_CURRENT, MediaFinder
from seetune.families.base import Family
from seetune.inference.generation import OPEN_ANSWER, longest_prompt, prompt_before_answer


@dataclass
class Prepared:
    """An input with its prompt, or with the reason why it has none."""

    input: Input
    prompt: TokenSequence | None = None
    error: str = ""
    remarks: dict[str, str] = field(default_factory=dict)
    """What the user should know of how it was read, by kind."""


@dataclass(frozen=True)
class Prompter:
    """The writer of prompts. `config.rows.prompt` is the question for inputs that have none."""

    config: RunConfig
    family: Family
    system: str | None
    """The system prompt that nearly all training rows had."""
    prompt_is_given: bool

    def __call__(self, one: Input) -> Prepared:
        prepared = Prepared(one)

        def warn(kind: str, message: str) -> None:
            if kind == "placeholder_without_media":  # the answer would be about a picture that the model never saw
                raise BadRow(
                    kind,
                    "the question has a tag for a picture or video that the input lacks; add that, or remove the tag",
                )
            if kind != "placeholder_added":  # a question is seldom typed with its tag
                prepared.remarks[kind] = without_secrets_in(message)

        try:
            prepared.prompt = self._prompt(one, warn)
        except BadRow as bad:
            prepared.error = without_secrets_in(bad.message)
        return prepared

    def _prompt(self, one: Input, warn: Warn) -> TokenSequence:
        if isinstance(one.record, BadRow):
            raise one.record
        family, settings = self.family, self.config.rows
        if settings.prompt is None and not asks(one.record, one.origin, one.spec):
            raise BadRow("empty_question", f"the row asks nothing, and {NO_QUESTION}")
        read, ledger = self._read(one, warn)
        turns = [*read.turns[:-1], replace(OPEN_ANSWER, given=read.turns[-1].given)]
        has_own_question = PROMPT_KEY not in ledger.read_as("prompt")
        if not (has_own_question or ledger.media):
            raise BadRow("missing_media", "the row has neither a question nor a picture; fill in one of them")
        if has_own_question and self.prompt_is_given:
            warn("own_question", "the row has a question of its own, which is asked instead of --prompt")
        if not has_own_question and self.system and turns[0].role != "system":
            turns.insert(0, Turn("system", (self.system,)))
        if ignored := ledger.read_as(IGNORED):
            warn("unread_field", f"these fields are kept in the line, and not shown to the model: {ignored!r:.200}")
        arranged = family.renderer.arrange(replace(read, turns=tuple(turns), accepted=(), variants=()), warn)
        prompt = prompt_before_answer(with_text_boxes(arranged, family, settings, warn), family, warn)
        if len(prompt) > (limit := longest_prompt(family, settings)):
            excess = f"the prompt has {len(prompt):,} tokens, and the model takes {limit:,}"
            raise BadRow("overlong", f"{excess}; shorten it or lower image_max_pixels")
        return prompt

    def _read(self, one: Input, warn: Warn) -> tuple[Conversation, Ledger]:
        """Reads a row with its answer if it has a sound one, since that may hold some of its boxes and pictures."""
        finder = MediaFinder(one.media_roots, self.config.media, warn)
        stage = self.config.stage
        if stage.question_format and not (self.prompt_is_given or asks(one.record, one.origin, one.spec)):
            stage = self.config.with_changes(format_prompt=None).stage  # training's question has been through it

        def read(kind: RowKind) -> tuple[Conversation, Ledger]:
            settings, ledger = self.config.rows, Ledger(self.config.rows.ignore_columns)
            how = kind, settings, None, ledger, stage
            return to_conversation(one.record, one.origin, one.spec, finder, warn, *how), ledger

        try:
            return read(self.config.stage.row_kind if self.config.stage.has_answers else "answer")
        except BadRow:
            if NEVER_CURRENT.keys() <= finder.looked_at.keys():  # a download or a video would take its time again
                raise
        return read("question")
