"""Which of the reward functions that a run's folder names are the user's own, and so may be run again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from seetune.core.cache import cache_folder
from seetune.core.digests import digest_of
from seetune.core.errors import SeetuneError

CODE_KEYS = ("reward_funcs", "external_plugins")
"""The keys that may name code."""


def with_whole_paths(entries: list[str], started_in: Path) -> list[str]:
    """Returns the entries with their files as any working directory finds them."""

    def whole(entry: str) -> str:
        place, colon, name = entry.rpartition(":") if not entry.endswith(".py") else (entry, "", "")
        return f"{started_in.absolute() / Path(place).expanduser()}{colon}{name}" if place.endswith(".py") else entry

    return list(map(whole, entries))


def names_code(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("external_plugins")) or any(":" in entry for entry in settings.get("reward_funcs") or ())


def _mark(settings: Mapping[str, Any], started_in: Path) -> Path:
    named = [with_whole_paths(list(settings.get(key) or ()), started_in) for key in CODE_KEYS]
    return cache_folder("own-code") / digest_of(named)


def remember_as_own(settings: Mapping[str, Any]) -> None:
    """Call it once the user has had that code run. The mark lies in the cache, so it never travels with a folder."""
    with suppress(OSError, SeetuneError):  # with a read-only cache, `eval` asks for the key again
        _mark(settings, Path.cwd()).touch()


def is_own_code(settings: Mapping[str, Any], started_in: Path) -> bool:
    with suppress(OSError, SeetuneError):
        return _mark(settings, started_in).exists()
    return False
