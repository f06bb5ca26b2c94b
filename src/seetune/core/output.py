"""The one owner of all writes to a run's or an export's folder."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from seetune.core import files
from seetune.core.digests import file_digest
from seetune.core.errors import ConfigError, ResourceError
from seetune.core.events import Note, Reporter
from seetune.core.manifest import MANIFEST, read_manifest, remove_listed_files, seal

LOCK = ".seetune-lock"
STAGING = ".seetune-partial"
LEDGER = "seetune_records.json"
"""The checksums of the files that we wrote beside the model. The manifest has those of the model."""
GROWING = "growing"
"""In place of the checksum of a file that is being appended to."""
_MAKE_A_MODEL = (*files.WEIGHT_FILES, "*model*.index.json", files.ADAPTER_CONFIG)
"""A loader would take any of these for part of the model."""


class OutputFolder:
    """A folder in which seetune replaces or removes only files that it wrote and that are unchanged.

    A command calls `require_free` before it starts to work. If a name is taken only later, the other file is renamed,
    since refusing then would lose the work.
    """

    def __init__(self, path: Path, report: Reporter, key: str = "output_dir") -> None:
        """`key` is the setting that names the folder. Only the process that holds the lock writes."""
        self.path, self.staging = path, path / STAGING
        self._report, self._key = report, key
        self._lock = FileLock(path / LOCK)
        self._ledger: dict[str, list[str]] = {}

    def lock(self) -> None:
        """Takes the folder's lock. The system releases it when the process ends, however it ends."""
        files.check_writable(self.path, self._key)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise ConfigError(
                f"{self._key}: another seetune command is writing to {self.path}. Wait for it, or choose another "
                f"{self._key}."
            ) from None
        except (OSError, NotImplementedError) as error:
            self._report(Note(f"{self.path} cannot be locked ({error}), so start only one command on it.", True))
        self._ledger = files.read_versioned(self.path / LEDGER).get("files") or self._written_in_format_1()
        shutil.rmtree(self.staging, ignore_errors=True)

    def close(self) -> None:
        with suppress(OSError, ResourceError):
            for name in [name for name, digests in self._ledger.items() if GROWING in digests]:
                self._note({name: [file_digest(self.path / name)] if (self.path / name).is_file() else []})
        if self._lock.is_locked:
            with suppress(OSError):
                (self.path / LOCK).unlink()
            self._lock.release()

    def is_foreign(self, name: str) -> bool:
        """Returns whether something has that name which seetune did not write, or which has changed since."""
        path = self.path / name
        if not path.exists() and not path.is_symlink():
            return False
        listed = read_manifest(self.path)
        if name == MANIFEST:
            return not listed
        if name in listed and listed[name].matches(path, quickly=True):
            return False
        digests = self._ledger.get(name, [])
        return not (digests and path.is_file() and (GROWING in digests or file_digest(path) in digests))

    def foreign(self, patterns: Iterable[str]) -> list[Path]:
        return [path for path in files.matching(self.path, tuple(patterns)) if self.is_foreign(path.name)]

    def once_wrote(self, path: Path) -> bool:
        return path.name in self._ledger or path.name in read_manifest(self.path)

    def require_free(self, patterns: Iterable[str]) -> None:
        for path in self.foreign(patterns):
            whose = (
                "which has changed since seetune wrote it" if self.once_wrote(path) else "which seetune did not write"
            )
            raise ConfigError(
                f"{self._key}: {self.path} holds {path.name}, {whose}, and this command would replace it. Move that "
                f"file away, or choose another {self._key}."
            )

    def refuse_inputs(self, inputs: Iterable[tuple[str, Path]], patterns: Iterable[str]) -> None:
        """Raises a `ConfigError` if replacing the `patterns` would replace an input. Each input comes with its key."""
        replaced = {path.resolve() for path in files.matching(self.path, tuple(patterns))}
        for key, path in inputs:
            place = path.resolve()
            # A model's folder may be made of links.
            linked = [file.resolve() for file in files.matching(place, _MAKE_A_MODEL)]
            if place == self.path.resolve() or any({one, *one.parents} & replaced for one in (place, *linked)):
                raise ConfigError(
                    f"{self._key}: writing to {self.path} would replace {path}, which this command reads as {key}. "
                    f"Choose another {self._key}."
                )

    def write(self, name: str, content: bytes) -> None:
        self._make_way(name)
        digest = xxhash.xxh3_128_hexdigest(content)
        # Both count until the file is in place, so that a crash in between leaves it ours.
        self._note({name: [*self._ledger.get(name, []), digest]})
        files.write_bytes(self.path / name, content)
        self._note({name: [digest]})

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, files.json_bytes(value))

    def append(self, name: str, content: bytes) -> None:
        """Adds all of the content or none of it, so that a full disk leaves no half line in the file."""
        path = self._growing(name)
        with files.writing(path):
            size = path.stat().st_size if path.exists() else 0
            try:
                with path.open("ab") as file:
                    file.write(content)
            except OSError:
                with suppress(OSError):
                    os.truncate(path, size)
                raise

    def truncate(self, name: str, size: int) -> None:
        with files.writing(self.path / name):
            os.truncate(self._growing(name), size)

    def remove(self, patterns: Iterable[str]) -> None:
        names = [path.name for path in files.matching(self.path, tuple(patterns)) if not self.is_foreign(path.name)]
        with files.writing(self.path):
            for name in names:
                (self.path / name).unlink()
        self._note({name: [] for name in names})

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields an empty hidden folder in which a model is put together. What is left in it is deleted."""
        with files.writing(self.staging):
            self.staging.mkdir()
        try:
            yield self.staging
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)

    def commit_as(self, name: str, digests: Mapping[Path, str]) -> None:
        """Makes the staged files a sub-folder. `digests` are those of them that are known already."""
        folder = self.path / name
        with files.writing(folder):
            seal(self.staging, digests)
            if not folder.is_symlink():
                remove_listed_files(folder)
            if folder.exists() or folder.is_symlink():
                self._set_aside(folder)
            self.staging.rename(folder)

    def commit(self) -> None:
        """Moves the staged files into the folder itself, in place of the model that is there."""
        with files.writing(self.path):
            seal(self.staging, {})
            old, new = read_manifest(self.path), read_manifest(self.staging)
            present = {path.name for path in files.matching(self.path, _MAKE_A_MODEL)}
            for name in sorted({MANIFEST, *new, *present}):
                self._make_way(name)
            leaving = [name for name in {*old, *present} - new.keys() if not self.is_foreign(name)]
            # While there is no manifest, the ledger says which files are ours.
            self._note({n: [one[n].xxh128 or "" for one in (old, new) if n in one] for n in {*old, *new}})
            for name in (MANIFEST, *leaving):
                (self.path / name).unlink(missing_ok=True)
            # Without weights the folder is no model, so it is never one with another's settings.
            weights = [path.name for path in files.matching(self.staging, (*files.WEIGHT_FILES, files.GGUF_FILE))]
            for name in weights:
                (self.path / name).unlink(missing_ok=True)
            for name in (*sorted(new.keys() - weights), *weights, MANIFEST):
                (self.path / name).parent.mkdir(exist_ok=True)
                (self.staging / name).replace(self.path / name)
        self._note({name: [] for name in {*old, *new, *present}})

    def _growing(self, name: str) -> Path:
        if GROWING not in self._ledger.get(name, []):
            self._make_way(name)
            self._note({name: [GROWING]})
        return self.path / name

    def _make_way(self, name: str) -> None:
        if self.is_foreign(name):
            with files.writing(self.path / name):
                self._set_aside(self.path / name)

    def _set_aside(self, path: Path) -> None:
        others = (path.with_name(f"{path.name}.old-{n}") for n in count(1))
        aside = next(other for other in others if not other.exists())
        path.rename(aside)
        self._report(Note(f"{path} was not as seetune had written it, or not seetune's. It is now {aside.name}.", True))

    def _note(self, digests: dict[str, list[str]]) -> None:
        self._ledger = {name: own for name, own in (self._ledger | digests).items() if own}
        if self._ledger:
            files.write_json(self.path / LEDGER, {"format_version": files.FORMAT_VERSION, "files": self._ledger})
        else:
            (self.path / LEDGER).unlink(missing_ok=True)

    def _written_in_format_1(self) -> dict[str, list[str]]:
        """Returns a ledger for format 1, which kept no checksums. Its records are taken to be unchanged."""
        patterns: list[str] = []
        run = files.read_json(self.path / files.RUN_FILE)
        if run.get("format_version") == 1 and "run_id" in run:
            patterns += [*files.RUN_RECORDS, *files.RESULT_RECORDS, files.CONFIG_FILE, files.REFERENCE_FILE]
        if files.read_json(self.path / files.EVALUATION_FILE).get("format_version") == 1:
            patterns.append(files.EVALUATION_FILE)
        return {path.name: [file_digest(path)] for path in files.matching(self.path, tuple(patterns)) if path.is_file()}
