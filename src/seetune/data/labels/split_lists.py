"""Text files that list the pictures of one split."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath

from seetune.config.label_files import spellings_of
from seetune.core.errors import BadRow, DataError
from seetune.core.folders import require_readable
from seetune.core.text import read_text
from seetune.data.labels.labelled import LabelFile


def listed_in(listing: Path, encoding: str) -> list[str]:
    """Returns the lines of a list of one split's pictures."""
    require_readable(listing)
    try:
        lines = [line.strip() for line in read_text(listing, encoding).split("\n")]
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read the list of a split: {error}.") from None
    if bad := next((number for number, line in enumerate(lines, start=1) if "\0" in line or len(line) > 1000), None):
        raise DataError(f"Line {bad} of {listing} is no name of a picture. Write one name on each line.")
    return list(filter(None, lines))


def path_in(line: str, stems: Container[str]) -> PureWindowsPath:
    """Returns the path that a line gives, without its suffix."""
    paths = spellings_of(line)
    return next((one for one in paths if one.name in stems), paths[0])


def only_listed(files: Sequence[LabelFile], listing: Path, encoding: str) -> Iterator[LabelFile]:
    """Yields, in their own order, those of a set's label files that the list names."""
    by_stem, listed = defaultdict(list), set()
    for file in files:
        by_stem[Path(file.path).stem].append(Path(file.path))
    for line in listed_in(listing, encoding):
        path = path_in(line, by_stem)
        own = by_stem.get(path.name, [])
        # Sub-folders may use the same names.
        found = {one for one in own if len(own) == 1 or one.parent.name == path.parent.name}
        if own and len(found) != 1:
            raise DataError(f"{listing} lists {line:.200}, and several pictures have that name. Add its folder.")
        if not own:
            yield LabelFile(str(listing), partial(_missing, line), (line,), has_text=False)
        listed |= found
    yield from (file for file in files if Path(file.path) in listed)


def _missing(line: str) -> Iterator[BadRow]:
    yield BadRow("missing_media", f"the set has no picture {line:.200}; add it, or take it out of the list")
