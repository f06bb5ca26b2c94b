"""`correct`: a question with its right answer becomes a row, which is saved only once it reads back as meant."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seetune.commands.chat import opening_of, read_question
from seetune.commands.correct import store
from seetune.commands.correct.boxes import ways_to_store
from seetune.commands.correct.copies import Copies
from seetune.commands.correct.sources import Place, read_row
from seetune.commands.correct.writing import as_row
from seetune.config.datasets import DatasetSpec
from seetune.config.dialects.arguments import ConfigSource, key_of
from seetune.config.runs import DATA_NAMES, open_run
from seetune.config.schema import RowSettings, RunConfig
from seetune.core.conversation import Conversation, Turn, Warn
from seetune.core.device import CPU
from seetune.core.errors import BadRow, ConfigError, DataError
from seetune.core.example import TokenSequence
from seetune.core.files import REPLACES
from seetune.core.results import CorrectResult
from seetune.core.task import Task
from seetune.data.box_frames import with_text_boxes
from seetune.data.content import content_of
from seetune.data.conversations import to_conversation
from seetune.data.coordinates import coordinates_in
from seetune.data.detections import read_boxes
from seetune.data.encoding import encode
from seetune.data.formats.message import as_text
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference.generation import OPEN_ANSWER, PROMPT_ORIGIN, ignore_warning
from seetune.inference.loading import read_family
from seetune.inference.tasks import last_picture, trained_task
from seetune.inference.traits import with_trained_thinking
from seetune.model.pinning import pinned_run
from seetune.reporting.console import own_console

_UNCUT = RowSettings(cutoff_len=2**31)
_USUAL_NAMES = DatasetSpec(name="", files=(), media_roots=())


@dataclass(frozen=True)
class NewQuestion:
    """Without a text, it is the question from training."""

    text: str | None
    images: Sequence[Any]


def run_correct(
    source: ConfigSource, overrides: Mapping[str, Any], asked: Place | NewQuestion, answer: str, to: Path | None
) -> CorrectResult:
    is_row = isinstance(asked, Place)
    run = open_run(source, {k: v for k, v in overrides.items() if not (is_row and key_of(k) in DATA_NAMES)})
    if not (folder := to or (run.folder and store.usual_folder(run.folder))):
        raise ConfigError("This model has no folder. Name one for the rows with --to DIR.")
    task = trained_task(run.record) or Task()
    if isinstance(asked, Place):
        original = read_row(source, overrides, run, asked)
    else:
        has_system = "default_system" in map(key_of, overrides)
        system = {"system": run.config.prompt.default_system} if has_system else {}
        original = _new_row(asked, task.model_copy(update=system), run.config)
    *earlier, last = original.turns
    if not earlier:
        raise DataError(f"{asked} is a plain text, and has no answer to correct.")
    with own_console() as console:
        config = with_trained_thinking(pinned_run(run, Ranks(CPU)))
        family = read_family(config.model, config, console)
    try:
        answered = Turn("assistant", (as_text(last.given + answer),))
        meant = Conversation(original.origin, (*earlier, answered), original.tools, box_frame=original.box_frame)
        row, warnings = _Trial(meant, family, config, task, copies := Copies(config.media)).first_that_holds()
    except BadRow as bad:
        raise DataError(f"The row is not saved, since {bad.message}.") from None

    known_by = {"id": f"{content_of(replace(meant, turns=tuple(earlier))):016x}"}
    row = known_by | row
    if is_row:  # the original may be a correction itself
        hashes = (*original.replaces, content_of(original))
        row |= {store.CORRECTS: [str(asked)], REPLACES: [f"{one:x}" for one in hashes]}
    notes = [] if is_row else [note.text for note in run.notes]  # the others may be about keys for the data
    return store.save(folder, row, copies.sources, [*notes, *warnings])


def _new_row(asked: NewQuestion, task: Task, config: RunConfig) -> Conversation:
    """Its boxes are read as `chat` reads them."""
    text = task.question if asked.text is None else asked.text
    if text is None:
        raise ConfigError("The training rows had no common question. Give one with --prompt.")
    question = read_question(text, asked.images, [], config.media)
    frame = config.rows.box_frame or "model" if any(coordinates_in(text)) else None
    return Conversation(PROMPT_ORIGIN, (*opening_of(task), question, OPEN_ANSWER), box_frame=frame)


class _Trial:
    """The search for a row that gives the original's prompt and pixels, and then the answer as it was typed."""

    def __init__(self, meant: Conversation, family: Family, config: RunConfig, task: Task, copies: Copies) -> None:
        self._meant, self._family, self._config, self._task = meant, family, config, task
        self._answer, self._copies = str(meant.turns[-1].content[0]), copies
        arranged = family.renderer.arrange(meant, ignore_warning)
        unanswered = replace(arranged, turns=(*arranged.turns[:-1], OPEN_ANSWER))
        prompt = with_text_boxes(unanswered, family, config.rows, ignore_warning)
        self._wanted = self._encoded(replace(prompt, turns=(*prompt.turns[:-1], arranged.turns[-1])), ignore_warning)

    def first_that_holds(self) -> tuple[dict[str, Any], list[str]]:
        """Returns the row, and its warnings."""
        self._refuse_malformed_boxes()
        failure = BadRow(
            "invalid_row", "a copy of it would not give the same tokens and pixels; correct it in its file"
        )
        has_video = any(media.source.kind == "video" for media in self._wanted.media)
        for stored in self._candidates():
            for names_frames in (False, True)[: 1 + has_video]:
                try:
                    sequence, warnings = self._read_back(row := as_row(stored, self._copies.name_of, names_frames))
                except BadRow as bad:
                    failure = bad
                    continue
                if _fed(sequence) == _fed(self._wanted):
                    return row, warnings
        raise failure

    def _refuse_malformed_boxes(self) -> None:
        picture, vision = last_picture(self._wanted), self._family.vision
        said = self._family.renderer.without_thought(self._answer)
        if picture and self._task.kind == "boxes" and read_boxes(said, picture, vision).malformed:
            order = "y1, x1, y2, x2" if vision.boxes.y_first else "x1, y1, x2, y2"
            width, height = vision.box_scale(picture)
            fix = f"write {order}, with x from 0 to {width:g} and y from 0 to {height:g}"
            raise BadRow("invalid_box", f"a box lacks a number, has no area or lies outside the picture; {fix}")

    def _candidates(self) -> Iterator[Conversation]:
        meant, seen = self._meant, last_picture(self._wanted) or next(iter(self._wanted.media), None)
        texts = (item for turn in meant.turns[:-1] for item in turn.content if isinstance(item, str))
        frame = meant.box_frame or self._config.rows.box_frame
        of_prompt = frame if any(any(coordinates_in(text)) for text in texts) else None
        for content, own in ways_to_store(self._answer, seen, self._family.vision, frame, self._task.lists_objects):
            yield replace(meant, turns=(*meant.turns[:-1], Turn("assistant", (content,))), box_frame=own or of_prompt)

    def _read_back(self, row: dict[str, Any]) -> tuple[TokenSequence, list[str]]:
        """Takes the steps of training. Also returns the warnings that `check` would give."""
        warnings: dict[str, None] = {}

        def warn(kind: str, message: str) -> None:
            warnings[f"{message[:1].upper()}{message[1:]}."] = None

        read = to_conversation(row, self._meant.origin, _USUAL_NAMES, self._copies, warn)
        arranged = with_text_boxes(self._family.renderer.arrange(read, warn), self._family, self._config.rows, warn)
        return self._encoded(arranged, warn), list(warnings)

    def _encoded(self, arranged: Conversation, warn: Warn) -> TokenSequence:
        return encode(arranged, self._family.renderer.render(arranged), self._family, _UNCUT, warn).sequences[0]


def _fed(sequence: TokenSequence) -> tuple[Any, ...]:
    return sequence.input_ids.tolist(), sequence.learned.tolist(), [media.identity for media in sequence.media]
