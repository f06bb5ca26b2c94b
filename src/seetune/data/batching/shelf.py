"""Where a step's resized pictures wait, as bytes, until their pack's turn."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seetune.core.cache import cache_folder
from seetune.core.errors import ConfigError, ResourceError

IN_MEMORY = 128 * 2**20
"""Bytes for each step. That is 75 pictures of 768 x 768."""

Shelved = Callable[[], Tensor]


class Shelf:
    """A step's resized pictures. Those that do not fit in memory go to a temporary file, which ends with them."""

    def __init__(self, cannot_spill: Callable[[Exception], None]) -> None:
        self._room, self._cannot_spill = IN_MEMORY, cannot_spill
        self._lock = threading.Lock()
        self._file: Any = None

    def put(self, picture: Tensor) -> Shelved:
        picture = picture.contiguous()  # one layout, wherever it waits
        with self._lock:
            if picture.nbytes > self._room:
                try:
                    return partial(self._read, self._write(picture), picture.shape, picture.dtype)
                except (OSError, ConfigError) as error:
                    self._cannot_spill(error)
            self._room -= picture.nbytes
            return lambda: picture

    def _write(self, picture: Tensor) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=cache_folder("pictures"), buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, os.SEEK_END)
        rest = _bytes_of(picture)
        while rest:
            rest = rest[self._file.write(rest) :]
        return start

    def _read(self, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        picture = torch.empty(shape, dtype=dtype)
        rest = _bytes_of(picture)
        with self._lock:
            try:
                self._file.seek(start)
                while rest and (count := self._file.readinto(rest)):
                    rest = rest[count:]
                if rest:
                    raise OSError("its file is cut short")
            except OSError as error:
                raise ResourceError(f"Cannot read a picture back: {error}. Move SEETUNE_CACHE.") from None
        return picture


def _bytes_of(picture: Tensor) -> memoryview:
    return picture.flatten().view(torch.uint8).numpy().data
