"""Brings a model's weights from the disk into the system's page cache, while the libraries and the data are read.

Loading then maps files that are in memory already. The thread calls no torch, holds nothing, and is never waited for.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from seetune.config.schema import ModelSettings
from seetune.core.errors import ConfigError
from seetune.core.hubs import uses_modelscope

BLOCK_BYTES = 2**27
"""After each block the thread waits for Python's lock, which takes milliseconds while another one imports."""


def weights_at_hand(settings: ModelSettings) -> list[Path]:
    """Returns the weight files that are on this machine, in a folder or in the hub's cache. It fetches nothing."""
    name = settings.model_name_or_path
    with suppress(OSError, ValueError, RuntimeError, ConfigError):  # loading explains what is wrong with the name
        folder = Path(name).expanduser()
        if not folder.is_dir() and not uses_modelscope(settings.model_hub):
            from huggingface_hub import try_to_load_from_cache  # slow, and a folder does without it

            found = try_to_load_from_cache(name, "config.json", settings.cache_dir, settings.model_revision)
            folder = Path(found).parent if isinstance(found, str) else folder
        return sorted(file for file in folder.glob("model*.safetensors") if file.is_file())
    return []


@contextmanager
def reading_ahead(settings: ModelSettings) -> Iterator[None]:
    """Reads the weights in the background until the block ends. One process of each node does so."""
    ended = threading.Event()
    if sys.platform == "linux" and os.environ.get("LOCAL_RANK", "0") == "0":
        arguments = weights_at_hand(settings), ended
        threading.Thread(target=_read, args=arguments, name="seetune-read-ahead", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _read(files: list[Path], ended: threading.Event) -> None:
    """The system sends the bytes nowhere, so none is copied, and what is in memory already takes no time."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:  # loading meets the same error, and explains it
        room = psutil.virtual_memory().available // 2  # later blocks would push the first ones out
        for path in files:
            with path.open("rb") as file:
                while room > 0 and not ended.is_set():
                    sent = os.sendfile(nowhere.fileno(), file.fileno(), None, BLOCK_BYTES)
                    if not sent:
                        break
                    room -= sent
