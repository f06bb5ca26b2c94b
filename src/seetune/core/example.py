"""A row as one model will see it: exact tokens and media sizes, but no pixels yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from seetune.core.conversation import Box, Origin, Visual, Written
from seetune.core.results import Detection

if TYPE_CHECKING:
    import numpy as np

IGNORE = -100
"""The label of a token that has no loss."""

Identity = tuple[Any, ...]
TokenSpan = tuple[int, int, float]
"""Where a generated token starts and ends in its text, and its log-probability."""


@dataclass(frozen=True)
class Media:
    """An image or a video at the size at which one model sees it."""

    source: Visual
    canvas: tuple[int, int]
    """Width and height before resizing: the source's own, unless it is too thin and must be padded."""
    size: tuple[int, int]
    """Width and height as the model sees it."""
    grid: tuple[int, int, int]
    """Time steps (or tiles), rows and columns of the vision encoder's patches."""
    tokens: int
    boxes: tuple[tuple[float, ...], ...] = ()
    """The row's boxes and points on this image, as the model will read them, in fractions of `size`."""
    encoder_grid: tuple[int, ...] = ()
    """The patches, where only the model's processor knows them. `grid` then counts the slots."""
    among: int = 1
    """The number of images in its row, if the processor sizes an image by that."""
    box_names: tuple[str, ...] = ()
    """The class of each of the `boxes`. It is empty for a box that has none."""

    @property
    def patches(self) -> int:
        steps, rows, columns = self.encoder_grid or self.grid
        return steps * rows * columns

    @property
    def identity(self) -> Identity:
        """Equal for media that give the same pixels, whatever their files are called, and on any machine."""
        source = self.source
        plain = source.digests or source.files, source.kind, source.times, self.canvas, self.size, self.grid
        # Stored runs hold digests of the plain form.
        identity: Identity = (*plain, source.pages, source.levels) if source.pages or source.levels else plain
        identity = (*identity, "in company") if self.among > 1 else identity
        return (*identity, source.change) if source.change else identity

    def place(self, box: Box) -> tuple[float, ...]:
        """Returns the box in fractions of what the model sees, which may have been padded."""
        return tuple(value * self._shares[number % 2] for number, value in enumerate(box.corners))

    def on_source(self, corners: Sequence[float]) -> tuple[float, ...]:
        """Undoes `place`."""
        return tuple(value / self._shares[number % 2] for number, value in enumerate(corners))

    @property
    def _shares(self) -> tuple[float, float]:
        return self.source.width / self.canvas[0], self.source.height / self.canvas[1]


@dataclass(frozen=True)
class Passage:
    """Consecutive tokens, with the media whose slots they hold."""

    ids: list[int]
    media: tuple[Media, ...] = ()


@dataclass(frozen=True)
class Exchange:
    """A prompt, up to and with the assistant's header, and the answer to it with its end token."""

    prompt: Passage
    answer: Passage
    learn: bool
    ends_answer: bool = False
    """Whether the prompt's first token holds the end of the answer before it, and so is learned with that answer."""

    def __len__(self) -> int:
        return len(self.prompt.ids) + len(self.answer.ids)


@dataclass(frozen=True)
class TokenSequence:
    """The tokens of one conversation, with the media whose slots they hold."""

    origin: Origin
    input_ids: np.ndarray
    learned: np.ndarray
    """Per token, whether it is a target."""
    media: tuple[Media, ...]
    answer_start: int = 0
    """Where its last answer begins."""
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """What a stage adds for its loss: under each name one number, or an array with one entry per target.

    All sequences of a run have the same names. `Batch.extras` joins them.
    """

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(frozen=True)
class Example:
    """One row as sequences of tokens. They always stay in one batch, so that a loss can compare them."""

    sequences: tuple[TokenSequence, ...]
    """The row's own conversation, and then its variants."""
    label: np.ndarray
    """The tokens of the first sequence's last answer, with its end token. They are whole even if that was cut.

    A prompt without a solution has none, and neither has a bad answer or a plain text.
    """
    accepted: tuple[str, ...] = ()
    """Answers that are as right as the label."""
    objects: tuple[Detection, ...] | None = None
    """If the label has an object list, its exact boxes. The row then has one image."""
    written: Written | None = None
    """Only rows that are read as prompts have it."""
    good: bool | None = None
    """For a row that is read with such a mark: whether its last answer is a good one."""

    @classmethod
    def of(cls, sequence: TokenSequence) -> Example:
        """Returns the example whose only sequence is this uncut one."""
        return cls((sequence,), sequence.input_ids[sequence.answer_start :])

    @property
    def origin(self) -> Origin:
        return self.sequences[0].origin

    @property
    def media(self) -> list[Media]:
        """The media of each sequence in turn, with repeats."""
        return [media for sequence in self.sequences for media in sequence.media]
