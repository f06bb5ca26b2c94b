"""A frozen vision encoder's output, kept on disk for the steps and evaluations that need it again.

Whether a row's features come from here depends only on the step, never on timing, so a resumed run repeats the unbroken
one bit for bit.
"""

import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from seetune.core.batch import Batch
from seetune.core.cache import cache_place
from seetune.core.device import synchronize
from seetune.core.digests import digest_of
from seetune.core.events import Note, Reporter
from seetune.core.example import Media
from seetune.distributed.ranks import Ranks

ABANDONED_SECONDS = 3600
"""Another run's features are removed once it has not used them for this long."""
IN_MEMORY = 64 * 2**20
"""The bytes of new features that a step may hold beside those of one pack."""
_OWN_FOLDER = re.compile("seetune-[0-9a-f]{32}")
_OWN_FILE = re.compile(r"[0-9a-f]{32}((\.\d+)?\.partial)?")


@dataclass(frozen=True)
class CachePolicy:
    """What a batch is loaded for, which decides the features that it reads and keeps."""

    step: int
    purpose: str
    """Training and evaluation keep theirs apart, so that evaluating cannot change the weights' last bits."""
    needed_later: Callable[[int], bool]
    """Whether a later step needs the features of the example with this id."""


class FeatureCache:
    """One run's folder of image features, with one file for each image or video."""

    def __init__(self, key: str, limit: float, ranks: Ranks, report: Reporter, resumable: bool = True) -> None:
        """`key` stands for the run, the weights and the settings. Unless it is `resumable`, steps play no part."""
        self._resumable = resumable
        self._folder = cache_place("features") / f"seetune-{digest_of(key)}"
        self._ranks, self._report = ranks, report
        self._promised: dict[str, int] = {}
        self._collected: dict[str, Tensor] = {}
        self._new: dict[str, int] = {}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(beside=self._folder)
            held = sum(file.stat().st_size for file in os.scandir(self._folder))
            room = min(limit - held, shutil.disk_usage(self._folder).free / 2)
        except OSError as error:
            report(Note(f"Images are encoded each time, since {self._folder} cannot be used: {error.strerror}."))
            room = 0
        self._room = min(ranks.gather(room))

    def name(self, media: Media, policy: CachePolicy) -> str:
        return xxhash.xxh3_128_hexdigest(repr((policy.purpose, media.identity)).encode())

    def expects(self, name: str, step: int) -> bool:
        """Guesses `holds` for a step that is loaded ahead. The step before it may still be computing the features."""
        return self._promised.get(name, step) < step or (self._folder / name).exists()

    def promise(self, name: str, step: int) -> None:
        self._promised.setdefault(name, step)

    def holds(self, name: str, step: int) -> bool:
        """Returns whether an earlier step wrote them. What this or a later step wrote before a resume is ignored."""
        try:
            with safe_open(self._folder / name, "pt") as file:
                return int(file.metadata()["step"]) < step or not self._resumable
        except (OSError, SafetensorError):
            return False

    def read(self, name: str) -> Tensor | None:
        return _read(self._folder / name)

    def has_by_now(self, name: str, step: int) -> bool:
        """As `holds`, but what this step has stored counts too, and so does what this rank has yet to store."""
        return name in self._collected or name in self._new or self.holds(name, step + 1)

    def read_by_now(self, name: str, step: int) -> Tensor | None:
        if name in self._collected:
            return self._collected[name]
        if name in self._new:
            return _read(self._partial(name))
        return self.read(name) if self.holds(name, step + 1) else None

    def collect(self, batch: Batch, features: list[Tensor]) -> None:
        """Takes one tensor for each of the batch's fresh media, and keeps those that are needed later."""
        for name, tensor in zip(batch.keep_as, features, strict=False):
            if name:
                self.keep(name, tensor)

    def keep(self, name: str, features: Tensor) -> None:
        if self._room > 0:
            self._collected[name] = features.detach().to("cpu", non_blocking=True, copy=True)

    def set_aside(self, step: int) -> None:
        """Moves the collected features to disk until the step's end, if they are many. Call it between two packs."""
        if sum(tensor.nbytes for tensor in self._collected.values()) > IN_MEMORY:
            synchronize(self._ranks.device)  # they must have reached the host
            self._write_collected(step)

    def flush(self, step: int) -> None:
        """Stores the step's features, each from the first rank that has it. All ranks call it, with idle devices."""
        self._write_collected(step)
        new, self._new = self._new, {}
        writers: dict[str, int] = {}
        for rank, sizes in enumerate(self._ranks.gather(new)):
            for name, size in sizes.items():
                if name not in writers and self._take(size):
                    writers[name] = rank
        for name in new:
            with suppress(OSError):  # they were not written, and are computed again
                if writers.get(name) == self._ranks.rank:
                    self._partial(name).replace(self._folder / name)
                else:
                    self._partial(name).unlink()
            self._promised.pop(name, None)
        with suppress(OSError):
            os.utime(self._folder)

    def _take(self, size: int) -> bool:
        if 0 < self._room < size:
            text = "The feature cache is full, so further images are encoded each time. See feature_cache_size."
            self._report(Note(text))
        self._room = self._room - size if size <= self._room else 0
        return self._room > 0

    def _partial(self, name: str) -> Path:
        return self._folder / f"{name}.{self._ranks.rank}.partial"

    def _write_collected(self, step: int) -> None:
        """Writes them under temporary names. A retry of the step replaces the earlier files."""
        collected, self._collected = self._collected, {}
        for name, tensor in collected.items():
            if (self._folder / name).exists():
                self._promised.pop(name, None)
                continue
            has_room = name in self._new or sum(self._new.values()) < self._room
            self._new[name] = tensor.nbytes
            partial = self._partial(name)
            try:
                self._folder.mkdir(parents=True, exist_ok=True)  # another run may have taken it for abandoned
                partial.unlink(missing_ok=True)
                if has_room and tensor.isfinite().all():  # `save_file` would ignore the umask
                    partial.write_bytes(save({"features": tensor.contiguous()}, metadata={"step": str(step)}))
            except (OSError, SafetensorError):
                with suppress(OSError):
                    partial.unlink()

    def remove(self) -> None:
        _remove(self._folder)


def _read(path: Path) -> Tensor | None:
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensor("features")
    except (OSError, SafetensorError):
        return None


def _remove_abandoned(beside: Path) -> None:
    for other in beside.parent.iterdir():
        with suppress(OSError):  # another rank is removing it too
            is_ours = _OWN_FOLDER.fullmatch(other.name) and not other.is_symlink()
            if is_ours and other != beside and time.time() - other.stat().st_mtime > ABANDONED_SECONDS:
                _remove(other)


def _remove(folder: Path) -> None:
    """Removes our files. The folder stays if it holds anything that we did not write."""
    with suppress(OSError):
        for file in folder.iterdir():
            if _OWN_FILE.fullmatch(file.name):
                file.unlink(missing_ok=True)
        folder.rmdir()
