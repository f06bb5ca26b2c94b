"""What a run tells the outside. Events are plain data, and the only way to the screen or a log."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seetune.core.conversation import Origin
from seetune.core.findings import Account
from seetune.core.parts import Part


@dataclass(frozen=True)
class Note:
    """A message for the user, which may be a warning."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Working:
    """What this rank is about to do. It also tells the watchdog that the rank makes progress."""

    phase: str
    step: int | None = None
    rows: tuple[Origin, ...] = ()
    done: int | None = None
    total: int | None = None
    slow: bool = False
    """It may take long without another sign of life, as loading and saving do."""
    between_steps: bool = False
    """Training waits for it, as for an evaluation or a checkpoint. The progress bar then names the phase."""


@dataclass(frozen=True)
class Alive:
    """A layer or a row is done. A whole batch of them can take longer than `stall_timeout`."""


@dataclass(frozen=True)
class DataCounted:
    """The data has been read, with these counts for each data set."""

    accounts: tuple[Account, ...]


@dataclass(frozen=True)
class PartSummary:
    """How one part of the model is trained, and how many parameters it has."""

    part: Part
    how: str
    parameters: int
    trainable: int
    learning_rate: float | None


@dataclass(frozen=True)
class Planned:
    """Everything is decided, and the first step is next."""

    run_id: str
    """A resumed run keeps it."""
    settings: dict[str, Any]
    facts: dict[str, str]
    parts: tuple[PartSummary, ...]
    steps_done: int
    total_steps: int
    history: list[dict[str, Any]]
    """What was logged before the checkpoint that this run resumes."""


@dataclass(frozen=True)
class StepDone:
    """An optimizer step has ended."""

    step: int
    loss: float
    tokens: int
    measures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Rewarded:
    """One sampled completion with its rewards."""

    text: str
    token_ids: list[int]
    finish_reason: str
    rewards: dict[str, float | None]
    """By function. None stands for one that does not apply."""
    reward: float | None
    """Their weighted sum."""
    advantage: float
    extra: dict[str, Any] = field(default_factory=dict)
    """What the functions have given to `log_extra` for it."""


@dataclass(frozen=True)
class RewardedGroup:
    """The completions of one prompt."""

    origin: Origin
    example_id: int
    completions: tuple[Rewarded, ...]


@dataclass(frozen=True)
class Sampled:
    """A step's completions, of all ranks, have been rewarded."""

    step: int
    groups: tuple[RewardedGroup, ...]


@dataclass(frozen=True)
class Logged:
    """One entry of the run's history, under the field names of transformers' `log_history`."""

    entry: dict[str, Any]


@dataclass(frozen=True)
class Finished:
    """The run has ended, and its result is in the folder."""

    folder: Path


@dataclass(frozen=True)
class CalledOff:
    """The run is asked to stop while it has no step to save. The watchdog then ends all ranks with this error."""

    message: str
    exit_code: int


Event = Note | Working | Alive | DataCounted | Planned | Sampled | StepDone | Logged | Finished | CalledOff

Reporter = Callable[[Event], None]
"""Observes events. It cannot steer the run."""


def ignore(_: Event) -> None:
    """Drops the event. It is the reporter for work that should say nothing."""


def broadcast(reporters: Iterable[Reporter]) -> Reporter:
    """Returns a reporter that passes each event to all of these."""
    listeners = list(reporters)

    def report(event: Event) -> None:
        for listener in listeners:
            listener(event)

    return report


def without_notes(report: Reporter) -> Reporter:
    """Returns a reporter that passes on every event but a note."""
    return lambda event: None if isinstance(event, Note) else report(event)


def name_rows(rows: Iterable[Origin]) -> str:
    """Names the rows by file, as in "a.jsonl rows 1, 2"."""
    files: dict[str, set[int]] = defaultdict(set)
    for origin in rows:
        files[origin.file].add(origin.row)
    named = []
    for file, numbers in files.items():
        noun = "rows" if len(numbers) > 1 else "row"
        named.append(f"{file} {noun} {', '.join(map(str, sorted(numbers)))}")
    return "; ".join(named) or "no rows"
