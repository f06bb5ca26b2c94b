"""Where indexes, fetched media and slow results are kept between runs. All can be deleted while no run is going."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seetune.core.errors import ConfigError, ResourceError


def cache_place(kind: str) -> Path:
    """Returns the path of one kind of cache, without creating it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "seetune"
    return Path(os.environ.get("SEETUNE_CACHE") or default).expanduser().absolute() / kind


def cache_folder(kind: str) -> Path:
    folder = cache_place(kind)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot create {folder}: {error.strerror}. Set SEETUNE_CACHE to a folder you own.") from None
    return folder


def written_since(path: Path, moment: float) -> bool:
    return path.exists() and path.stat().st_mtime >= moment


@contextmanager
def cache_writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into the cache into a `ResourceError` that says what to do."""
    try:
        yield
    except OSError as error:
        raise unwritable(path, error) from None


def unwritable(path: Path, error: OSError) -> ResourceError:
    return ResourceError(f"Cannot write {path}: {error}. Set SEETUNE_CACHE to a folder that you own and that has room.")
