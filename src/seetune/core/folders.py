"""The folders outside of which the local page, and all that it starts, neither read nor write.

The functions here are for any code that a path reaches. Unless the page has started the process, they allow all.
"""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from shlex import quote

from seetune.core.cache import cache_place
from seetune.core.errors import ConfigError

VARIABLE = "SEETUNE_FOLDERS"
"""How the page hands its folders to the processes that it starts."""
_FIX = "To use it, restart `seetune ui` with --allow"

AnyPath = str | os.PathLike[str]


class OutsideError(ConfigError):
    """A path leads out of the folders."""


@dataclass(frozen=True)
class Folders:
    """Whole paths without links."""

    home: Path
    """Relative paths start here."""
    others: tuple[Path, ...] = ()

    @property
    def all(self) -> tuple[Path, ...]:
        return (self.home, *self.others)

    def holds(self, path: AnyPath) -> bool:
        return self._found(path) is not None

    def inside(self, path: AnyPath, key: str | None = None) -> Path:
        """Returns the whole path, with its links followed. It need not exist. `key` is the setting that names it."""
        if found := self._found(path):
            return found
        raise OutsideError(self.refusal(path), key)

    def refusal(self, path: AnyPath) -> str:
        """Says why a path is outside, in words that do not depend on what lies there."""
        link = self.link_out(path)
        if link is None:
            return f"{os.fspath(path)!r:.300} is outside {self.home}. {_FIX} FOLDER."
        target = Path(os.path.realpath(link))
        if target.is_relative_to(link.parent.resolve()):
            return f"{self.name_of(link)!r:.300} is a link that leads in a circle. Correct it."
        folder = quote(str(target.parent if target.suffix else target))
        return f"{self.name_of(link)!r:.300} is a link to {target}, which is outside {self.home}. {_FIX} {folder}."

    def link_out(self, path: AnyPath) -> Path | None:
        """Returns the link within the folders by which the path leaves them."""
        whole = self.home / os.path.expanduser(path)  # noqa: PTH111 (Path raises on an unknown user)
        links = filter(os.path.islink, (*reversed(whole.parents), whole))
        return next((link for link in links if self.holds(link.parent) and not self.holds(link)), None)

    def holds_quickly(self, path: str) -> bool:
        """As `holds`, for a million files in few folders. It takes `~` for a name, as the system does."""
        folder, name = os.path.split(os.path.join(self.home, path))  # noqa: PTH118
        real = _real_folder(folder, second=int(time.monotonic()))
        whole = os.path.join(real, name)  # noqa: PTH118
        if not (real and (whole + os.sep).startswith(self._prefixes)) and name != os.pardir:
            return False
        return self.holds(self.home / path) if name == os.pardir or os.path.islink(whole) else True  # noqa: PTH114

    def name_of(self, path: Path) -> str:
        """Returns the path as a command in the home folder would name it."""
        return path.relative_to(self.home).as_posix() if path.is_relative_to(self.home) else str(path)

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(list(map(str, self.all)))}

    @cached_property
    def _prefixes(self) -> tuple[str, ...]:
        return tuple(str(folder).rstrip(os.sep) + os.sep for folder in self.all)

    def _found(self, path: AnyPath) -> Path | None:
        whole = _real(self.home / os.path.expanduser(path))  # noqa: PTH111
        return whole if whole and any(map(whole.is_relative_to, self.all)) else None


def _real(path: Path) -> Path | None:
    try:
        whole = path.resolve()
        return whole if whole.resolve() == whole else None  # after a loop, Python leaves the later links as they are
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a NUL
        return None


@lru_cache(maxsize=2**12)
def _real_folder(folder: str, second: int) -> str:
    """It is looked up anew each second, since a link may change while the page is open."""
    return str(_real(Path(folder)) or "")


def own_folders() -> Folders | None:
    """Returns the folders that this process must keep to, if the page has started it."""
    written = os.environ.get(VARIABLE)
    return _parsed(written) if written else None


def readable_folders() -> Folders | None:
    """Returns the process's own folders, with the caches of the hubs, of fetched media and of rows in memory."""
    written = os.environ.get(VARIABLE)
    return _with_caches(written) if written else None


def _parsed(written: str) -> Folders:
    home, *others = map(Path, json.loads(written))
    return Folders(home, tuple(others))


@lru_cache(maxsize=1)
def _with_caches(written: str) -> Folders:
    from huggingface_hub.constants import HF_HUB_CACHE  # only here, since few processes need it

    modelscope = os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"
    places = (HF_HUB_CACHE, modelscope, cache_place("rows"), cache_place("media"))
    caches = (Path(place).expanduser().resolve() for place in places)
    folders = _parsed(written)
    return replace(folders, others=(*folders.others, *caches))


def may_read(path: AnyPath) -> bool:
    folders = readable_folders()
    return folders is None or folders.holds_quickly(os.fspath(path)) or folders.holds(folders.home / path)


def require_readable(path: AnyPath, key: str | None = None) -> None:
    """Call it before anything looks at the path, so that no message tells what lies outside."""
    folders = readable_folders()
    if folders and not may_read(os.path.expanduser(path)):  # noqa: PTH111
        raise OutsideError(folders.refusal(path), key)


def all_readable(paths: Iterable[Path]) -> list[Path]:
    """Returns the paths, unless one of them is refused."""
    listed = list(paths)
    for path in listed if readable_folders() else ():
        require_readable(path)
    return listed


def is_in_sight(path: AnyPath) -> bool:
    """Whether to try a place that is only a guess. Behind a link it is tried, so that its refusal names the link."""
    folders = readable_folders()
    return folders is None or may_read(path) or folders.link_out(path) is not None


def require_writable(folder: AnyPath, key: str) -> None:
    """Refuses a folder that is outside, or that has a link through which a command would read or write outside."""
    if folders := own_folders():
        whole = folders.inside(folder, key)
        for entry in sorted(whole.iterdir()) if whole.is_dir() else ():
            if entry.is_symlink():
                folders.inside(entry, key)
