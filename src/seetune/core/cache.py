"""Where indexes and fetched media are kept between runs. All of it can be deleted while no run is going."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seetune.core.errors import ConfigError, ResourceError


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "seetune"
    folder = Path(os.environ.get("SEETUNE_CACHE") or default).expanduser().absolute() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot create {folder}: {error.strerror}. Set SEETUNE_CACHE to a folder you own.") from None
    return folder


@contextmanager
def cache_writing(partial: Path) -> Iterator[None]:
    """Removes the unfinished file if writing it fails."""
    try:
        yield
    except BaseException as error:
        partial.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise ResourceError(f"Cannot write {partial}: {error}. Free some space, or move SEETUNE_CACHE.") from None
        raise
