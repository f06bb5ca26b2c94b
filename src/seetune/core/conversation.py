"""One row of data, free of its file format and of any model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Role = Literal["system", "user", "assistant"]
MediaKind = Literal["image", "video"]


@dataclass(frozen=True)
class Origin:
    """Where a row came from. Rows count from 1 within their file."""

    dataset: str
    file: str
    row: int

    def __str__(self) -> str:
        return f"{self.file} row {self.row}"


@dataclass(frozen=True)
class Visual:
    """An image or a video. Its size is the upright one, after any rotation that the file asks for."""

    kind: MediaKind
    files: tuple[str, ...]
    """One, or one per frame."""
    width: int
    height: int
    times: tuple[float, ...] = ()
    """For a video file, the seconds at which its sampled frames are shown."""
    rate: float = 0.0
    """A video's frames per second as sampled, which may be fewer than were asked for."""
    max_pixels: int | None = None
    min_pixels: int | None = None
    """The row's own limits, in place of the run's."""
    captioned: bool = False
    """Written in Qwen-VL's own notation, in which the row supplies any text around it."""
    digests: tuple[str, ...] = ()
    """Of the content of each file. A made-up probe has none."""
    urls: tuple[str, ...] = ()
    """If any file was downloaded, each one's URL without its secrets, or else nothing. Messages name these."""

    @property
    def frames(self) -> int:
        return len(self.times or self.files) or 1


@dataclass(frozen=True)
class Box:
    """A box or a point, as x and y in turn, in fractions of its upright image."""

    image: Visual
    corners: tuple[float, ...]


@dataclass(frozen=True)
class Label:
    """The name of what a box shows."""

    text: str


@dataclass(frozen=True)
class Thought:
    """Reasoning that the row keeps apart from its answer."""

    text: str


@dataclass(frozen=True)
class Call:
    """A call of a tool."""

    name: str
    arguments: str
    """As JSON."""


Content = str | Visual | Box | Label | Thought | Call

Warn = Callable[[str, str], None]
"""Takes the kind of a change to a row, and a message."""


@dataclass(frozen=True)
class Turn:
    role: Role
    content: tuple[Content, ...]
    learn: bool = True
    """False for an answer that the data itself keeps out of the loss."""
    given: str = ""
    """The start of an answer that belongs to the prompt, and is not learned."""


@dataclass(frozen=True)
class Conversation:
    origin: Origin
    turns: tuple[Turn, ...]
    tools: tuple[str, ...] = ()
    """The tools on offer, each as JSON."""
    accepted: tuple[str, ...] = ()
    """Answers that are as right as the last turn's, but are not learned."""
    group: str | None = None
    """The value of the field that `split_by` names."""
