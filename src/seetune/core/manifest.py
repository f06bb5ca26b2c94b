"""The list of the files that make up a checkpoint, a result or an export, with their checksums."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from seetune.core.digests import READERS, file_digest
from seetune.core.files import FORMAT_VERSION, read_json, read_versioned, write_json

MANIFEST = "seetune_files.json"
LARGE_BYTES = 2**26


class ListedFile(BaseModel):
    """The size, checksum and time of one file in a manifest."""

    bytes: int
    xxh128: str | None = None
    """Format 1 has none."""
    mtime_ns: int | None = None

    def matches(self, path: Path, quickly: bool = False) -> bool:
        """Returns whether the file is unchanged. With `quickly`, size and time suffice for a large file."""
        try:
            status = path.stat()
            if not path.is_file() or status.st_size != self.bytes:
                return False
            if quickly and self.bytes > LARGE_BYTES and status.st_mtime_ns == self.mtime_ns:
                return True
            return self.xxh128 is None or self.xxh128 == file_digest(path)
        except OSError:
            return False


def read_manifest(folder: Path) -> dict[str, ListedFile]:
    """Returns the listed files. There are none if the manifest is missing or damaged, or names an outside file."""
    sizes_of_format_1 = {name: {"bytes": size} for name, size in read_json(folder / MANIFEST).items()}
    stored = read_versioned(folder / MANIFEST).get("files", sizes_of_format_1)
    try:
        listed = {name: ListedFile.model_validate(entry) for name, entry in stored.items()}
        inside = all((folder / name).parent.resolve().is_relative_to(folder.resolve()) for name in listed)
    except (ValidationError, AttributeError, ValueError):
        return {}
    return listed if inside else {}


def seal(folder: Path, digests: Mapping[Path, str]) -> None:
    """Writes the manifest, which comes last. `digests` are those that are known already."""
    # safetensors makes its files private. The folder's own mode shows what the umask allows.
    mode = folder.stat().st_mode & 0o666

    def listed(path: Path) -> dict[str, int | str | None]:
        with suppress(OSError):  # some file systems have no modes
            path.chmod(mode)
        # Without this, a power cut could keep the rename that follows and lose the contents.
        with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
            os.fsync(file.fileno())
        status, digest = path.stat(), digests.get(path) or file_digest(path)
        return ListedFile(bytes=status.st_size, xxh128=digest, mtime_ns=status.st_mtime_ns).model_dump()

    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    names = [path.relative_to(folder).as_posix() for path in paths]
    with ThreadPoolExecutor(READERS) as pool:
        files = dict(zip(names, pool.map(listed, paths), strict=True))
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "files": files})


def damage(folder: Path) -> str | None:
    """Returns why the folder is not as it was written, or None if it is. This reads every file."""
    listed = read_manifest(folder)
    if not listed:
        return f"{MANIFEST} is missing or damaged"
    with ThreadPoolExecutor(READERS) as pool:
        for name, whole in zip(listed, pool.map(lambda n: listed[n].matches(folder / n), listed), strict=True):
            if not whole:
                return f"{name} has changed since it was written" if (folder / name).exists() else f"{name} is missing"
    return None


def remove_listed_files(folder: Path) -> None:
    """Removes the unchanged files. The manifest goes first, so that an interrupted removal never looks whole."""
    listed = read_manifest(folder)
    if not listed:
        return
    unchanged = [name for name, entry in listed.items() if entry.matches(folder / name, quickly=True)]
    for name in (MANIFEST, *unchanged):
        (folder / name).unlink(missing_ok=True)
    for inner in sorted({parent for name in listed for parent in Path(name).parents}, reverse=True):
        with suppress(OSError):  # it holds files of someone else's
            (folder / inner).rmdir()
