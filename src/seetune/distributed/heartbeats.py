"""Where ranks post their signs of life, and the first failure of a run. It needs no collective."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any, Self

from seetune.core.errors import RankError, SeetuneError, error_for


@dataclass(frozen=True)
class Beat:
    """One heartbeat: what a rank last reported about itself."""

    host: str
    pulse: int
    """Rises while the process lives."""
    progress: int
    """Rises while it gets work done."""
    position: int
    """How far it is in the steps, on a scale that all ranks share."""
    phase: str
    slow: bool
    step: int | None
    rows: str
    stack: str
    waiting: bool
    """Whether it is inside a collective."""

    def describe(self, rank: int, trouble: str) -> str:
        """Returns the rank's stack and then a summary, so that the last line names the trouble."""
        step = "outside a step" if self.step is None else f"at step {self.step}"
        summary = f"rank {rank} on {self.host} {trouble}. Phase: {self.phase}, {step}, with {self.rows}."
        return f"Stack of rank {rank}:\n{self.stack}{summary}"


@dataclass(frozen=True)
class Failure:
    """Why a run has ended, in a form that can be passed between processes."""

    message: str
    exit_code: int = RankError.exit_code
    retry_with: dict[str, float] | None = None
    """Settings with which the launcher is to start all ranks again."""

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))

    def dump(self) -> str:
        return json.dumps(asdict(self))

    def error(self) -> SeetuneError:
        return error_for(self.exit_code, self.message)


class LocalStore(dict[str, str]):
    """A key-value store for a single process. torch's own, `HashStore`, is missing on Windows."""

    def set(self, key: str, value: str) -> None:
        self[key] = value

    def compare_set(self, key: str, _: str, value: str) -> str:
        return self.setdefault(key, value)

    def check(self, keys: list[str]) -> bool:
        return all(key in self for key in keys)

    def multi_get(self, keys: list[str]) -> list[str]:
        return [self[key] for key in keys]


class Heartbeats:
    """The ranks' heartbeats, in the run's store. Its calls block while the store's host is unreachable."""

    def __init__(self, store: Any, place: str, count: int) -> None:
        """`place` names the store in messages, and `count` is the number of ranks."""
        self._store, self.place, self.count = store, place, count
        self._joined: set[int] = set()

    def publish(self, rank: int, beat: Beat) -> None:
        self._store.set(f"beat/{rank}", json.dumps(asdict(beat)))

    def beats(self) -> dict[int, Beat]:
        self._joined |= {rank for rank in set(range(self.count)) - self._joined if self._store.check([f"beat/{rank}"])}
        ranks = sorted(self._joined)
        texts = self._store.multi_get([f"beat/{rank}" for rank in ranks]) if ranks else []
        return {rank: Beat(**json.loads(text)) for rank, text in zip(ranks, texts, strict=True)}

    def post(self, failure: Failure) -> Failure:
        """Stores the failure unless another came first, and returns the stored one."""
        return Failure.parse(self._store.compare_set("failure", "", failure.dump()))

    def failure(self) -> Failure | None:
        return Failure.parse(self._store.get("failure")) if self._store.check(["failure"]) else None

    def leave(self, node: str) -> bool:
        """Counts this rank as gone. Returns whether it is its node's first, which is to print the failure."""
        first = self._store.add(f"spoken/{node}", 1) == 1
        self._store.add("gone", 1)
        return bool(first)

    def await_leaving(self) -> None:
        """Waits until all ranks are gone. If the store's host left first, they could not read the failure."""
        while self._store.add("gone", 0) < self.count:
            time.sleep(0.02)
