"""The rewards of a run."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from seetune.config.reward_names import name_of
from seetune.config.stages.grpo import GrpoSettings
from seetune.core.errors import ConfigError
from seetune.core.events import Alive, Reporter, name_rows
from seetune.core.example import Example
from seetune.data.batching.plan import Plan
from seetune.data.corpus import Corpus
from seetune.families.base import Family
from seetune.inference.generation import Completion
from seetune.metrics.functions import IN_PYTHON, REWARDS, pickled, place_and_name
from seetune.training.rewards.built_in import BUILT_IN, BuiltIn, Judge, Row, Turn
from seetune.training.rewards.calls import Call, Fault, Loading, Values
from seetune.training.rewards.process import RewardProcess
from seetune.training.rewards.samples import column_names, sample_of, swift_flags, trainer_state

SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Scores:
    """What the rewards make of some completions."""

    values: np.ndarray
    """As [completions, rewards], in float64. NaN stands for a reward that does not apply."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    """Further values that the functions have reported. Their means are logged under these names."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """What they have given to `log_extra`, with an entry for each completion."""

    def extra_of(self, completion: int) -> dict[str, Any]:
        return {name: values[completion] for name, values in self.columns.items()}


class Rewards:
    """The functions of `reward_funcs`. The user's own run in a helper process, until `close`."""

    def __init__(
        self,
        settings: GrpoSettings,
        corpus: Corpus,
        family: Family,
        report: Reporter = lambda _: None,
        plan: Plan | None = None,
    ) -> None:
        self._settings, self._config, self._report = settings, corpus.config, report
        self.entries, self._plan = settings.reward_funcs, plan
        self.names, self.weights = tuple(map(name_of, self.entries)), settings.weights
        self.judge = Judge(settings, corpus, family)
        self._process = self._start() if settings.runs_own_code else None
        own = self._process.styles if self._process else {}
        self.styles = tuple(own.get(entry, "built-in") for entry in self.entries)
        self.built_in = {entry: BUILT_IN[entry] for entry in self.entries if entry not in own}
        self._columns = column_names(corpus) if own else ()

    def _start(self) -> RewardProcess:
        settings = self._settings
        places = {entry: place_and_name(entry) for entry in self.entries}
        loading = Loading(
            entries=self.entries,
            objects={entry: pickled(REWARDS, name) for entry, (place, name) in places.items() if place == IN_PYTHON},
            plugins=settings.external_plugins,
            style=settings.reward_style,
            options=settings.reward_function_kwargs,
            arguments=swift_flags(self._config, settings),
            folders=list(map(str, sys.path)),
        )
        try:
            return RewardProcess(loading, settings.reward_timeout, self._report)
        except Fault as fault:
            named = ", ".join(dict.fromkeys([*settings.external_plugins, *(one for one in places if ":" in one)]))
            raise ConfigError(f"loading {named} {fault.what}.\n{fault.details}".strip(), REWARDS) from None

    def score(self, examples: Sequence[Example], completions: Sequence[Completion], step: int) -> Scores:
        """Takes each completion's row beside it. It calls no other rank, and raises only a `SeetuneError`."""
        rows = {id(example): Row(example, self.judge) for example in examples}
        turns = [rows[id(example)].turn(one) for example, one in zip(examples, completions, strict=True)]
        samples = list(map(sample_of, turns, completions)) if len(self.built_in) < len(self.entries) else []
        self._columns = tuple(dict.fromkeys([*self._columns, *(name for one in samples for name in one.fields)]))
        state = trainer_state(self._config, self._plan, step)
        scores = Scores(np.empty((len(turns), len(self.entries))))
        for number, entry in enumerate(self.entries if turns else ()):
            if entry in self.built_in:
                found = Values([self._built_in(self.built_in[entry], turn) for turn in turns])
            else:
                found = self._own(Call(entry, samples, self._columns, state), examples)
            scores.values[:, number] = np.array(found.rewards, dtype=np.float64)
            for name, values in found.metrics.items():
                scores.logged.setdefault(name, []).extend(values)
            for name, values in found.columns.items():
                scores.columns[f"{name_of(entry)}/{name}" if name in scores.columns else name] = values
        return scores

    def _built_in(self, reward: BuiltIn, turn: Turn) -> float | None:
        self._report(Alive())
        return reward.score(turn) if reward.applies(turn.row) else None

    def _call(self, call: Call) -> Values:
        assert self._process is not None
        if not self._process.is_alive:
            self._process.close()
            self._process = self._start()
        return self._process.values(call)

    def _own(self, call: Call, examples: Sequence[Example]) -> Values:
        try:
            return self._call(call)
        except Fault as raised:
            fault = raised
        where = ""
        if fault.of_rows:
            blamed = self._blamed(fault, call, examples) if fault.sample is None else [fault.sample]
            origins = {examples[number].origin for number in blamed}
            where = f", on {'one of ' * (len(origins) > 1)}{name_rows(origins)}"
            if len(texts := {call.samples[number].text for number in blamed}) == 1:
                where += f", for the completion {texts.pop()[:SHOWN_CHARACTERS]!r}"
        raise ConfigError(f"{name_of(call.entry)} {fault.what}{where}.\n{fault.details}".strip(), REWARDS)

    def _blamed(self, fault: Fault, call: Call, examples: Sequence[Example]) -> list[int]:
        """Repeats a failed call row by row, for up to one more timeout. Returns the first that fails alike, or all."""
        numbers = list(range(len(examples)))
        rows = [list(own) for _, own in groupby(numbers, key=lambda number: examples[number].origin)]
        deadline = None
        with suppress(ConfigError):  # the process has not started again
            for row in rows if len(rows) > 1 else ():
                try:
                    self._call(replace(call, samples=[call.samples[number] for number in row]))
                except Fault as again:
                    if again.what == fault.what:
                        return row
                deadline = deadline or time.monotonic() + self._settings.reward_timeout
                if time.monotonic() > deadline:
                    break
        return numbers

    def close(self) -> None:
        if self._process:
            self._process.close()
