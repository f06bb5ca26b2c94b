"""Files known by their content. The digests tell accidents apart, and are not meant to withstand forgery."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG
from typing import Any

import xxhash

from seetune.core.cache import cache_folder
from seetune.core.errors import ConfigError
from seetune.core.files import replacing

SETTLED_NS = 2 * 10**9
"""Some file systems keep times this coarsely, so a younger file can change again and keep its stamp."""
SMALL_BYTES = 2**20
"""Reading such a file costs no more than looking its digest up."""
READERS = 4


def digest_of(value: Any) -> str:
    """Returns a digest of anything that JSON can hold. The order of keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_stamp(path: str | Path) -> str:
    """Returns a stamp that changes when the file changes, appears or goes.

    Only a plain file has one, since reading a pipe could hang. Programs can set a file's mtime, as archives do, but
    not its ctime.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (called millions of times)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}" if S_ISREG(status.st_mode) else ""


def is_settled(stamp: str) -> bool:
    """Returns whether any later change of the file is sure to change this stamp."""
    return time.time_ns() - int(stamp.rpartition(":")[2] or 0) > SETTLED_NS


def file_digest(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (called millions of times)
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def remembered_digest(path: str | Path) -> str:
    """Returns the file's digest. A large file is read only once, until its stamp changes."""
    path = Path(path).resolve()
    stamp = file_stamp(path)
    if not stamp or path.stat().st_size <= SMALL_BYTES or not is_settled(stamp):
        return file_digest(path)
    return _digest_at(path, stamp)


@lru_cache(maxsize=4096)
def _digest_at(path: Path, stamp: str) -> str:
    try:
        note = cache_folder("digests") / digest_of(str(path))
    except ConfigError:  # a read-only cache only makes it slower
        return file_digest(path)
    with suppress(OSError, ValueError):
        noted_stamp, digest = note.read_text("ascii").split()
        if noted_stamp == stamp:
            return digest
    digest = file_digest(path)
    with suppress(OSError), replacing(note) as partial:
        partial.write_text(f"{stamp} {digest}", "ascii")
    return digest


def remembered_digests(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(READERS, "seetune-digest") as pool:
        return list(pool.map(remembered_digest, paths))
