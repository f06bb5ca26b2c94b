"""The file that `predict` appends to. Each line has a stamp of all that it depends on, so a resume can check it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from seetune.commands.predict.counting import LONGEST_LINE, lines_of, parsed_line
from seetune.commands.predict.inputs import Input
from seetune.commands.predict.lines import line_of
from seetune.commands.predict.prompts import Prepared
from seetune.core.digests import digest_of
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import check_writable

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


class PredictionFile:
    """The file, while this process alone may write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        real = path.resolve()
        self._lock = FileLock(real.with_name(f".{real.name}.lock"))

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
        if self._lock.is_locked:
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()
            self._lock.release()

    def resume(
        self, inputs: Iterator[Input], prepare: Callable[[Input], Prepared], stamp: Stamper, report: Reporter
    ) -> tuple[int, Iterator[Input]]:
        """Returns the number of the inputs that have their line, and the others. Only a torn last line is removed."""
        if not self.path.exists():
            return 0, inputs
        first = next(inputs)
        inputs = chain([first], inputs)
        done = end = 0
        for written in lines_of(self.path):
            report(Working(f"checking {self.path.name}", done=done))
            line = parsed_line(written)
            if not written.endswith(b"\n") and line is None and len(written) < LONGEST_LINE:
                if not (done or _begins_first_line(written, first)):
                    raise self._refusal("was not written by seetune predict")
                break
            parts = str(line.get("stamp")).split("-") if isinstance(line, dict) else []
            if len(parts) != len(_OTHERS):
                raise self._refusal(f"has a line that seetune predict did not write, line {done + 1:,}")
            one = next(inputs, None)
            if one is None:
                raise self._refusal("has more lines than there are inputs")
            failed = "error" in line
            wanted = stamp(Prepared(one) if failed else prepare(one), failed).split("-")
            for other, part, own in zip(_OTHERS, parts, wanted, strict=True):
                if part != own:
                    raise self._refusal(f"was written with {other}, from line {done + 1:,}")
            done, end = done + 1, end + len(written)
        self._end_at(end)
        return done, inputs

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


def _begins_first_line(written: bytes, first: Input) -> bool:
    opening = line_of(first.fields, {"predict": None}).removesuffix(b"null}\n")
    return opening.startswith(written) or written.startswith(opening)
