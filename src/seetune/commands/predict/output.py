"""The file that `predict` appends to. Each line has a stamp of all that it depends on, so a resume can check it."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from seetune.commands.predict.counting import LONGEST_LINE, lines_of, parsed_line
from seetune.commands.predict.inputs import Input
from seetune.commands.predict.lines import line_of, placed
from seetune.commands.predict.prompts import Prepared
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import check_writable, replacing

_OTHERS = ("another model", "another prompt or other settings", "another input")
"""What a difference in each part of a stamp means."""


@dataclass(frozen=True)
class Stamper:
    """The maker of stamps, from the digests of the weights and of the settings."""

    model: str
    settings: str

    def __call__(self, prepared: Prepared, failed: bool) -> str:
        """A failure's stamp leaves the media out, since a missing file may have come by the time of a resume."""
        one, prompt = prepared.input, None if failed else prepared.prompt
        # A folder may be spelled in another way, or have moved.
        name = Path(one.origin.file).name if one.is_file else line_of(one.fields, {}).decode()
        fed = prompt and [prompt.input_ids.tolist(), repr([media.identity for media in prompt.media])]
        return f"{self.model[:8]}-{self.settings[:8]}-{digest_of([name, fed])[:8]}"


@dataclass
class Resumed:
    """What the file holds of the inputs. Inputs and lines are counted from 0."""

    reached: int = 0
    """The inputs from this one on come after the file's last line."""
    again: set[int] = field(default_factory=set)
    """The inputs before that which had failed, and may now be answered."""
    outdated: set[int] = field(default_factory=set)
    """The lines with their errors, and with those of inputs that are gone."""


class PredictionFile:
    """The file, while this process alone may write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        real = path.resolve()
        self._lock = FileLock(real.with_name(f".{real.name}.lock"))
        self._held: IO[bytes] | None = None

    def lock(self, report: Reporter) -> None:
        if self.path.exists() and not self.path.is_file():
            raise ConfigError(f"--to: {self.path} is not a file. Name one, such as predictions.jsonl.")
        check_writable(self.path.resolve().parent, "--to")
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise ConfigError(
                f"--to: another seetune command is writing to {self.path}. Wait for it, or choose another file."
            ) from None
        except (OSError, NotImplementedError) as error:
            report(Note(f"{self.path} cannot be locked ({error}), so start only one command on it.", warning=True))

    def close(self) -> None:
        if self._held:
            self._held.close()
        if self._lock.is_locked:
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()
            self._lock.release()

    def resume(
        self, inputs: Iterator[Input], prepare: Callable[[Input], Prepared], stamp: Stamper, report: Reporter
    ) -> tuple[Resumed, Iterator[Input]]:
        """Checks the lines, and also returns the inputs after them. Only a torn last line is removed.

        An input that had failed may have been corrected or removed since. All others must be as they were.
        """
        found = Resumed()
        if not self.path.exists():
            return found, inputs
        one: Input | None = next(inputs)
        first, end = one, 0
        vacant = 0  # the errors just before this line whose inputs are gone; a corrected input may stand for each
        for number, written in enumerate(lines_of(self.path)):
            report(Working(f"checking {self.path.name}", done=number))
            line = parsed_line(written)
            if not written.endswith(b"\n") and line is None and len(written) < LONGEST_LINE:
                if not (number or (first and _begins_first_line(written, first))):
                    raise self._refusal("was not written by seetune predict")
                break
            own, end = self._input_part(line, number, stamp), end + len(written)
            has_failed = "error" in line and line.get("predict") is None  # a schema's dead end has left an answer
            if has_failed and not (one and own == _part_of(one, line, prepare, stamp)):
                found.outdated.add(number)
                vacant += 1
                continue
            while one and not has_failed and own != _part_of(one, line, prepare, stamp):
                if not vacant:
                    raise self._refusal(f"was written with {_OTHERS[-1]}, from line {number + 1:,}")
                found.again.add(found.reached)
                found.reached, vacant, one = found.reached + 1, vacant - 1, next(inputs, None)
            if one is None:
                raise self._refusal("has more lines than there are inputs")
            if has_failed and line["error"] != placed(prepare(one).error, one):
                found.outdated.add(number)
                found.again.add(found.reached)
            vacant = 0
            found.reached, one = found.reached + 1, next(inputs, None)
        self._end_at(end)
        return found, chain([one] if one else [], inputs)

    def _input_part(self, line: Any, number: int, stamp: Stamper) -> str:
        """Returns the last part of the line's stamp, and refuses the file unless the others are ours."""
        parts = str(line.get("stamp")).split("-") if isinstance(line, dict) else []
        if len(parts) != len(_OTHERS):
            raise self._refusal(f"has a line that seetune predict did not write, line {number + 1:,}")
        for other, part, own in zip(_OTHERS, parts, (stamp.model, stamp.settings), strict=False):
            if part != own[:8]:
                raise self._refusal(f"was written with {other}, from line {number + 1:,}")
        return parts[-1]

    def hold(self, lines: Sequence[bytes]) -> None:
        """Keeps the new lines of inputs that had failed, until `mend` puts them in their places."""
        self._held = self._held or tempfile.TemporaryFile(dir=self.path.resolve().parent)  # noqa: SIM115
        self._held.writelines(lines)

    def mend(self, found: Resumed) -> None:
        """Replaces the outdated lines. The file changes in one step, so a kill leaves the old one or the new one."""
        real = self.path.resolve()
        kept = (line for number, line in enumerate(lines_of(real)) if number not in found.outdated)
        if self._held:
            self._held.seek(0)
        held = iter(self._held or ())
        with replacing(real, real.with_name(f".{real.name}.partial")) as partial, partial.open("wb") as file:
            shutil.copymode(real, partial)
            file.writelines(next(held if number in found.again else kept) for number in range(found.reached))
            kept.close()
            file.flush()
            os.fsync(file.fileno())

    def append(self, lines: Sequence[bytes]) -> None:
        with self.path.open("ab") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())

    def _end_at(self, end: int) -> None:
        """Cuts the file after its last whole line, which may lack only its line feed."""
        with self.path.open("r+b") as file:
            if end < self.path.stat().st_size:
                file.truncate(end)
            file.seek(max(end - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")

    def _refusal(self, fault: str) -> ConfigError:
        return ConfigError(f"--to: {self.path} {fault}, so it is left as it is. Choose another file, or remove it.")


def _part_of(one: Input, line: dict[str, Any], prepare: Callable[[Input], Prepared], stamp: Stamper) -> str:
    """Returns the last part of the stamp that such a line would have for this input."""
    failed = "error" in line
    return stamp(Prepared(one) if failed else prepare(one), failed).split("-")[-1]


def _begins_first_line(written: bytes, first: Input) -> bool:
    opening = line_of(first.fields, {"predict": None}).removesuffix(b"null}\n")
    return opening.startswith(written) or written.startswith(opening)
