"""What passes between a rank and the process that runs the user's rewards."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    """A completion with its row, as plain values."""

    text: str
    """The whole turn, with its special tokens, such as the marks of a box."""
    plain_text: str
    """Without those, as tools decode it that skip special tokens."""
    token_ids: list[int]
    finish_reason: str
    prompt_id: str
    prompt: str | list[dict[str, Any]]
    fields: dict[str, Any]
    solution: Any
    labels: list[str]
    """The solution as the model would write it, and then the other accepted answers, without their thoughts."""
    images: list[str]
    embedded: list[str]
    """Those of them that the row holds itself, and that are files only in the cache."""
    grid: tuple[int, ...] | None
    """The patches of the first image."""


@dataclass(frozen=True)
class Loading:
    """The first request. Its reply is each entry's style, or None for one that is left to the built-in rewards."""

    entries: tuple[str, ...]
    objects: dict[str, bytes]
    """The functions that were given as objects, pickled, by their entries."""
    plugins: tuple[str, ...]
    style: str
    options: dict[str, Any]
    """`reward_function_kwargs`."""
    arguments: dict[str, Any]
    """The settings, for the classes of ms-swift."""
    folders: list[str]
    """Where the rank imports from."""


@dataclass(frozen=True)
class Call:
    """A request for the values of one function."""

    entry: str
    samples: list[Sample]
    columns: tuple[str, ...]
    """Those of all data sets."""
    state: dict[str, Any]
    """For `trainer_state`."""


@dataclass(frozen=True)
class Started:
    """The worker calls the function, which starts a deadline."""

    sample: int | None
    """None if the call is for all of them."""


@dataclass
class Values:
    """What a function has made of the samples."""

    rewards: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


class Fault(Exception):
    """A function has failed. `what` goes on from its name, and `details` are whole lines."""

    def __init__(self, what: str, details: str = "", sample: int | None = None, of_rows: bool = True) -> None:
        super().__init__(what, details, sample, of_rows)
        self.what, self.details, self.sample, self.of_rows = what, details, sample, of_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Fault, (self.what, self.details, self.sample, self.of_rows)
