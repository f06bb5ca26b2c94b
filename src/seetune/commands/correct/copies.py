"""The names that a saved row gives its media. Copies are named by their content, so that rows share them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from seetune.config.schema import MediaSettings
from seetune.core.cache import cache_place
from seetune.core.conversation import Visual
from seetune.data.formats.media_names import medium_of
from seetune.data.media.finder import File, MediaFinder


class Copies(MediaFinder):
    """It finds each original under its new name, so that a row can be read before anything is written."""

    def __init__(self, settings: MediaSettings) -> None:
        super().__init__((), settings, lambda *_: None)
        self._originals: dict[str, File] = {}
        self.sources: dict[str, str] = {}
        """The file to copy to each name."""

    def name_of(self, visual: Visual, number: int) -> str:
        file, digest = Path(visual.files[number]).absolute(), visual.digests[number]
        if visual.times and not file.is_relative_to(cache_place("")):  # a video may be very large
            name = str(file)
        else:
            self.sources[name := digest + _suffix(file)] = str(file)
        self._originals[name] = File(str(file), digest, "")
        return name

    def find(self, source: Any, check: Callable[[str], object]) -> File:
        return self._originals.get(source) or super().find(source, check)


def _suffix(file: Path) -> str:
    """A picture's goes by its content, since a file in the cache has none."""
    with suppress(OSError), Image.open(file) as image:
        if medium_of(name := f"picture.{image.format}".lower()):
            return Path(name).suffix
    return file.suffix.lower() if medium_of(file.name) else ""
