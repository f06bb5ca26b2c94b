"""The commands' refusals and notes, each with the setting and the line of the YAML that it is about."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from seetune.config.dialects.arguments import key_of
from seetune.config.schema import SECTION_OF
from seetune.core.errors import DataError, SeetuneError
from seetune.core.events import Note
from seetune.server.ui.yaml_text import entries

_LEADING = re.compile(r"(?:Unknown key|Cannot read) '([^']+)'|(?:--)?([a-z][\w-]*|ENV)(?=[:, ])")
_NAMED = re.compile(r"\b[a-z0-9]+(?:_[a-z0-9]+)+\b")
_MARK = re.compile(r'\s+in "<unicode string>", line (\d+), column \d+(?::\n.*\n *\^)?')


@dataclass(frozen=True)
class Remark:
    """Without a key and a line, it is about the whole run."""

    text: str
    tone: str = "error"
    key: str = ""
    line: int = 0
    button: str = ""
    changes: dict[str, str] = field(default_factory=dict)
    """What the button sets. An empty value removes its key."""
    link: tuple[str, str] | None = None
    """Its words and its address."""


class Places:
    """Finds what a message is about. The commands start each line of a refusal with its key."""

    def __init__(self, draft: str) -> None:
        self.lines = {entry.key: entry.line for entry in entries(draft)}

    def of_error(self, error: SeetuneError) -> list[Remark]:
        text = str(error)
        if lines := _MARK.findall(text):
            # The parser names where it has begun, and where it has given up. An open quote lies at the former.
            line = lines[0 if re.search("while scanning|flow", text) else -1]
            return [Remark(_MARK.sub("", text), line=int(line))]
        if isinstance(error, DataError):
            return [self._remark(text, "error", self._leading(text) or "dataset")]
        return self.of_refusal(text)

    def of_refusal(self, text: str) -> list[Remark]:
        """A line that starts with no key goes on from the one before."""
        pieces: list[str] = []
        for line in text.splitlines():
            if self._leading(line) or not pieces:
                pieces.append(line)
            else:
                pieces[-1] += f"\n{line}"
        return [self._remark(piece, "error", self._leading(piece) or self._named(piece)) for piece in pieces]

    def of_notes(self, notes: Iterable[Note]) -> list[Remark]:
        toned = {note.text: "warning" if note.warning else "" for note in notes}
        return [self._remark(text, tone, self._leading(text)) for text, tone in toned.items()]

    def _remark(self, text: str, tone: str, key: str) -> Remark:
        return Remark(text, tone, key, self.lines.get(key, 0))

    def _leading(self, text: str) -> str:
        found = _LEADING.match(text)
        key = key_of(found[1] or found[2]) if found else ""
        return key if key in self.lines or key in SECTION_OF else ""

    def _named(self, text: str) -> str:
        """Returns the first of the written keys that it names. One without an underscore might be a plain word."""
        return next((key for key in _NAMED.findall(text) if key in self.lines), "")
