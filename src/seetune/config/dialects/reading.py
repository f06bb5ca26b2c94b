"""Another tool's settings on their way to our keys."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from seetune.config.values import as_switch
from seetune.core.errors import ConfigError
from seetune.core.events import Note


@dataclass
class Reading:
    settings: dict[str, Any]
    written_as: dict[str, str] = field(default_factory=dict)
    """The user's own flag for a key, to name in errors."""
    notes: list[Note] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    flags: frozenset[str] = frozenset()
    """The tool's own, to suggest for a misspelled one."""

    def default(self, **values: Any) -> None:
        """A key of ours that is given beside the tool's flags wins."""
        self.settings = values | self.settings

    def put(self, flag: str, key: str, value: Any) -> None:
        if key in self.settings:
            raise ConfigError(f"--{flag} and {self.written_as.get(key, key)} mean the same. Remove one of them.")
        self.settings[key], self.written_as[key] = value, f"--{flag}"

    def rename(self, flag: str, key: str) -> None:
        if flag in self.settings and flag != key:
            self.put(flag, key, self.settings.pop(flag))

    def word(self, flag: str, default: str = "") -> str:
        """Takes the flag out of the settings, as `switch` does."""
        return str(self.settings.pop(flag, default)).strip().lower()

    def switch(self, flag: str, default: bool) -> bool:
        return as_switch(f"--{flag}", self.settings.pop(flag, default))

    def note_idle(self, reasons: Mapping[str, str]) -> None:
        idle = defaultdict(list)
        for flag in [flag for flag in self.settings if flag in reasons]:
            del self.settings[flag]
            idle[reasons[flag]].append(f"--{flag}")
        self.notes += [Note(f"{', '.join(flags)}: no effect, because {reason}.") for reason, flags in idle.items()]

    def refuse(self, flag: str, value: Any, reason: str) -> None:
        shown = " ".join(map(str, value)) if isinstance(value, list | tuple) else value
        self.refusals.append(f"--{flag} {shown} is refused: {reason}.")
