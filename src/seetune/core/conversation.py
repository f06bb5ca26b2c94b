"""One row of data, free of its file format and of any model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from seetune.core.change import Change

Role = Literal["system", "user", "assistant"]
MediaKind = Literal["image", "video"]
BoxFrame = Literal["pixels", "fractions", "thousandths", "model"]
Levels = tuple[float, float]
"""The values that become black and white."""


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
    pages: tuple[int, ...] = ()
    """If any is not the first image in its file, each one's number there, from 0."""
    rendered: tuple[bool, ...] = ()
    """If any file is a PDF, which ones are."""
    levels: Levels | None = None
    """For more than 8 bits, unless they are the whole range of its kind of number."""
    resized_from: tuple[int, int] | None = None
    """The file's own width and height, if the row has asked for those above."""
    clip: tuple[float, ...] = ()
    """The seconds of a video file at which the row starts and ends it. An end of 0 is the file's."""
    stamps: tuple[float, ...] = ()
    """Where frames were left out at the row's wish, the `seconds` of the others."""
    change: Change | None = None
    """What augmentation does to its pixels in one epoch. The index never has one."""

    @property
    def frames(self) -> int:
        return len(self.times or self.files) or 1

    @property
    def file_size(self) -> tuple[int, int]:
        return self.resized_from or (self.width, self.height)

    def in_pixels(self, corners: Sequence[float]) -> list[float]:
        """Turns fractions, as x and y in turn, into pixels of the file."""
        return [round(float(value) * self.file_size[number % 2], 2) for number, value in enumerate(corners)]

    @property
    def seconds(self) -> tuple[float, ...]:
        """Of each frame, from the start of the whole video."""
        in_file = tuple(time - self.times[0] for time in self.times)
        return self.stamps or in_file or tuple(number / self.rate for number in range(self.frames))


@dataclass(frozen=True)
class Box:
    """A box or a point, as x and y in turn, in fractions of its upright image."""

    image: Visual
    corners: tuple[float, ...]
    around: tuple[str, ...] = ()
    """If the row has it in plain text: that text, cut at the numbers."""

    def worded(self, by_family: str) -> str:
        """Returns the family's numbers, in the row's own text if there is one."""
        if not self.around:
            return by_family
        numbers = [*re.findall(r"\d+(?:\.\d+)?", by_family), ""]
        return "".join(text + number for text, number in zip(self.around, numbers, strict=True))


@dataclass(frozen=True)
class Label:
    """The name of what a box shows."""

    text: str


@dataclass(frozen=True)
class Object:
    """One thing in a picture: its class, and its box in fractions of the upright image."""

    label: str
    corners: tuple[float, ...]
    ignored: Literal["difficult", "crowd"] | None = None
    """Neither kind is scored. A difficult object is learned, and a crowd is not."""


@dataclass(frozen=True)
class ObjectList:
    """All objects of an image, in any order. The family writes them in its own format."""

    image: Visual
    objects: tuple[Object, ...]

    def in_reading_order(self) -> list[Object]:
        """Sorts by the upper left corner, from top to bottom and then from left to right."""

        def place(one: Object) -> tuple[float | str, ...]:
            left, top, right, bottom = self.image.in_pixels(one.corners)
            return top, left, bottom, right, one.label

        return sorted(self.objects, key=place)

    def learned(self) -> list[tuple[str, Box]]:
        """Returns the class and the box of each object that the answer holds, in reading order."""
        return [(one.label, Box(self.image, one.corners)) for one in self.in_reading_order() if one.ignored != "crowd"]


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


Content = str | Visual | Box | Label | ObjectList | Thought | Call

Warn = Callable[[str, str], None]
"""Takes the kind of a change to a row, and a message."""


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: Role
    content: tuple[Content, ...]
    learn: bool = True
    """False for an answer that the data itself keeps out of the loss."""
    given: str = ""
    """The start of an answer that belongs to the prompt, and is not learned."""


@dataclass(frozen=True)
class Written:
    """A row as its file has it, for reward functions."""

    fields: Mapping[str, Any]
    """All its columns, by their own names. Media are the paths of their files."""
    prompt: str | list[dict[str, Any]]
    """As TRL gives it: the text of a row that has one plain prompt, and else the messages before the last answer."""
    solution: Any
    """What the answer is checked against, or None if the row has nothing of that kind.

    It has its field's type. In an `Example`, its boxes are as the model writes them.
    """
    digest: int = 0
    """Of the fields, with the media known by their content."""


@dataclass(frozen=True)
class Conversation:
    """The turns of one row, with what else the row says about them."""

    origin: Origin
    turns: tuple[Turn, ...]
    tools: tuple[str, ...] = ()
    """The tools on offer, each as JSON."""
    accepted: tuple[str, ...] = ()
    """Answers that are as right as the last turn's, but are not learned."""
    group: str | None = None
    """The value of the field that `split_by` names."""
    variants: tuple["Conversation", ...] = ()
    """The same row with other answers or media, for a stage that compares them. They have no variants themselves."""
    written: Written | None = None
    """Only a row that is read as a prompt has it. Its last turn is then its solution, or stands in for one."""
    good: bool | None = None
    """For a row that is read with such a mark: whether its last answer is a good one."""
    box_frame: BoxFrame | None = None
    """The row's own, which wins over the key."""
    replaces: tuple[int, ...] = ()
    """For a correction, the hashes of the rows that give way to it."""

    @property
    def versions(self) -> tuple["Conversation", ...]:
        """The conversation and then its variants. Each becomes one sequence of tokens."""
        return (self, *self.variants)
