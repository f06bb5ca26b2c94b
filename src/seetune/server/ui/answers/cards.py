"""One page of a run's rows, with their pictures. A helper process makes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seetune.config.model_record import read_record
from seetune.config.schema import MediaSettings
from seetune.core.cache import cache_place
from seetune.core.digests import file_stamp
from seetune.core.errors import BadRow
from seetune.core.events import Reporter, Working
from seetune.core.folders import Folders
from seetune.reporting.gallery import Gallery, ShownAnswers

ROWS_PER_PAGE = 24
OUTSIDE = "The picture is outside the page's folders."
GONE = "The picture is no longer there."
UNREADABLE = "The picture cannot be read."


@dataclass(frozen=True)
class Wish:
    """Which rows the address asks for."""

    only: str
    page: int


@dataclass(frozen=True)
class Cards:
    """The rows of one page, each by its place among all rows, from 0."""

    only: str
    counts: dict[str, int]
    """The number of rows for each value of `only`. The empty one stands for all."""
    page: int
    pages: int
    places: Sequence[int]
    gallery: Gallery = field(default_factory=lambda: Gallery("", "", []))
    css_classes: str = ""
    """The gallery's. Finding them opens its pictures, which the server does not."""
    lacking: dict[int, str] = field(default_factory=dict)
    """Why a row's pictures are not shown."""
    more: dict[int, Any] = field(default_factory=dict)
    """What else the tab says of each row."""

    @property
    def has_pictures_outside(self) -> bool:
        return OUTSIDE in self.lacking.values()

    @classmethod
    def chosen(cls, groups: Mapping[str, Sequence[int]], wish: Wish) -> "Cards":
        """An address may be older than the results, so it gets the nearest page that there is."""
        counts = {name: len(places) for name, places in groups.items() if places or not name}
        only = wish.only if wish.only in counts else ""
        pages = max(math.ceil(counts[only] / ROWS_PER_PAGE), 1)
        page = min(max(wish.page, 1), pages)
        return cls(only, counts, page, pages, groups[only][(page - 1) * ROWS_PER_PAGE : page * ROWS_PER_PAGE])

    def showing(self, gallery: Gallery, run: Path, folders: Folders, report: Reporter) -> "Cards":
        """Takes the rows at its places, and makes the pictures that they lack."""
        record, lacking = read_record(run), {}
        rows: list[ShownAnswers] = []
        settings = MediaSettings(pixel_range=record.settings.get("pixel_range") if record else None)
        for place, row in zip(self.places, gallery.worst, strict=True):
            report(Working("reading the pictures", done=len(rows), total=len(self.places)))
            pictures, lacking[place] = (row.pictures, "") if row.pictures else _pictures_of(row, settings, folders)
            rows.append(replace(row, pictures=pictures))
        gallery = replace(gallery, worst=rows)
        return replace(self, gallery=gallery, css_classes=gallery.css_classes, lacking=lacking)


def _pictures_of(row: ShownAnswers, settings: MediaSettings, folders: Folders) -> tuple[list[str], str]:
    """Returns them, or else why there are none. Nothing is downloaded."""
    # These import the decoders, which the server does without.
    from seetune.data.media.downloads import place_of
    from seetune.inference.thumbnails import PICTURES_PER_ROW, thumbnails_of_files

    caches = (cache_place(kind).resolve() for kind in ("media", "rows/pictures"))
    allowed, named = Folders(folders.home, (*folders.others, *caches)), row.tuned.media[:PICTURES_PER_ROW]
    paths = [place_of(name.encode()) if name.lower().startswith(("http:", "https:")) else name for name in named]
    if not all(map(allowed.holds, paths)):
        return [], OUTSIDE
    files = [str(allowed.inside(path)) for path in paths]
    if not all(map(file_stamp, files)):
        return [], GONE
    try:
        return thumbnails_of_files(files, settings, row.tuned.clips), ""
    except BadRow:
        return [], UNREADABLE
