"""The state and the rules that the translations of all tools' settings share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from seetune.config.rules import no_effect
from seetune.config.values import as_switch
from seetune.core.errors import ConfigError
from seetune.core.events import Note

OFF = ("false", "0", "0.0", "", "none", "[]", "{}")


@dataclass(frozen=True)
class Refusal:
    """The reason why another tool's key is refused, unless its value leaves the feature off."""

    reason: str
    harmless: tuple[str, ...] = OFF
    """The values that leave the feature off."""

    def applies_to(self, value: Any) -> bool:
        return lowered(value) not in self.harmless


@dataclass
class Reading:
    """Another tool's settings while they are translated to our keys, with the notes and refusals found so far."""

    settings: dict[str, Any]
    written_as: dict[str, str] = field(default_factory=dict)
    """The user's own flag for a key, to name in errors."""
    notes: list[Note] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    flags: frozenset[str] = frozenset()
    """The tool's own flags, to suggest for a misspelled one."""

    def default(self, **values: Any) -> None:
        """Sets the keys that are not set yet. A key of ours that is given beside the tool's flags wins."""
        self.settings |= values | self.settings

    def put(self, flag: str, key: str, value: Any) -> None:
        """Sets the key that a flag stands for. It is an error if the key is set already."""
        if key in self.settings:
            raise ConfigError(f"--{flag} and {self.written_as.get(key, key)} mean the same. Remove one of them.")
        self.settings[key] = value
        self.written_as[key] = f"--{flag}"

    def imply(self, written: str, key: str, value: Any) -> None:
        """Sets a key that follows from what was written. It is refused if the key has another value already."""
        present = self.settings.setdefault(key, value)
        if comparable(present) != comparable(value):
            self.refusals.append(f"{written} means {key}: {value}, but {key} is {present}. Remove one of them.")
        self.written_as[key] = written

    def rename(self, flag: str, key: str) -> None:
        if flag in self.settings and flag != key:
            self.put(flag, key, self.settings.pop(flag))

    def word(self, flag: str, default: str = "") -> str:
        """Removes the flag from the settings, and returns its value in lower case."""
        return lowered(self.settings.pop(flag, default))

    def switch(self, flag: str, default: bool) -> bool:
        """Removes the flag from the settings, and returns whether it is on."""
        return as_switch(f"--{flag}", self.settings.pop(flag, default))

    def note_idle(self, reasons: Mapping[str, str]) -> None:
        """Removes those of the flags that are given, and notes why each has no effect."""
        given = [flag for flag in self.settings if flag in reasons]
        for flag in given:
            del self.settings[flag]
        self.notes += no_effect({f"--{flag}": reasons[flag] for flag in given})

    def refuse(self, flag: str, value: Any, reason: str) -> None:
        shown = " ".join(map(str, value)) if isinstance(value, list | tuple) else value
        self.refusals.append(f"{self.named(flag)}{'' if self.flags else ':'} {shown} is refused: {reason}.")

    def named(self, key: str) -> str:
        """Returns the key as the user knows it: as a flag, if the settings are a tool's flags."""
        return f"--{key}" if self.flags else key


def lowered(value: Any) -> str:
    return str(value).strip().lower()


def comparable(value: Any) -> float | str:
    """Returns a number, or else text in lower case. A number from a command line is still text."""
    try:
        return float(str(value))
    except ValueError:
        return lowered(value)
