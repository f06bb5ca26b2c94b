"""Where a data set's records come from: files here, or a hub through the `datasets` package."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from seetune.config.datasets import DatasetSpec, HubSource, file_type
from seetune.config.schema import ModelSettings
from seetune.core.errors import DataError
from seetune.core.events import Note, Reporter, Working
from seetune.core.folders import require_readable
from seetune.core.hubs import from_modelscope, import_extra
from seetune.data.sources.arrow import rows_of
from seetune.data.sources.files import read_records


@dataclass(frozen=True)
class Source:
    """The records of one data set, with the files and folders that they come from."""

    name: str
    """The file that messages name for its rows."""
    files: tuple[str, ...]
    """On this machine."""
    records: Callable[[], Iterator[tuple[Any, float]]]
    """Each with the share of the source that has been read."""
    media_roots: tuple[str, ...]
    """Absolute."""
    basis: Any = None
    """What the records depend on besides the files and the settings."""


def open_sources(
    spec: DatasetSpec, known: Collection[str], access: ModelSettings, report: Reporter, plain: bool = False
) -> list[Source]:
    """Returns a source for each file. A line of a table with one of the `known` fields is its header.

    If the rows are `plain` texts, a .txt file is no table, but has one text on each line.
    """
    if spec.hub:
        report(Working(f"fetching {spec.hub.repository}", slow=True))
        return [_from_hub(spec, spec.hub, access)]
    sources = []
    for file in spec.files:
        require_readable(file)
        if file_type(file)[0] == ".xlsx" and spec.sheet is None:
            _name_other_sheets(file, known, report)
        records = partial(read_records, file, known, spec.encoding, spec.sheet, plain)
        sources.append(Source(file, (str(Path(file).resolve()),), records, roots_for(Path(file).parent, spec)))
    return first_rows(sources, spec.first_rows)


def roots_for(folder: Path, spec: DatasetSpec) -> tuple[str, ...]:
    """Returns where the relative media paths of a file in that folder may start."""
    # LLaMA-Factory never looks beside the file, so for its sets that comes last.
    roots = (*spec.media_roots, str(folder)) if spec.registered else (str(folder), *spec.media_roots)
    # Published sets often give a picture's name without its folder.
    return tuple(str(Path(root).absolute()) for root in (*roots, str(folder / "images")))


def _name_other_sheets(file: str, known: Collection[str], report: Reporter) -> None:
    from seetune.data.sources.workbooks import sheets_left_out  # only here, since openpyxl's import takes a while

    report(Working(f"opening {file}", slow=True))
    if left := sheets_left_out(Path(file), known):
        text = f"{file}: the sheets {left!r:.200} are not read, since no header names their columns."
        report(Note(f"{text} To read one, name it, as in {Path(file).name}@{left[0]}.", warning=True))


def first_rows(sources: list[Source], rows: int | None) -> list[Source]:
    """Their first rows, counted across them. They are read in order."""
    if rows is None:
        return sources
    before = [0] * (len(sources) + 1)

    def records(number: int) -> Iterator[tuple[Any, float]]:
        before[number + 1] = before[number]
        for record in islice(sources[number].records(), rows - before[number]):
            before[number + 1] += 1
            yield record

    return [replace(source, records=partial(records, number)) for number, source in enumerate(sources)]


def _from_hub(spec: DatasetSpec, hub: HubSource, access: ModelSettings) -> Source:
    datasets = import_extra("datasets", f"The hub data set {spec.name}")
    place, roots = hub.repository, tuple(str(Path(root).absolute()) for root in spec.media_roots)
    if hub.on_modelscope:
        place = from_modelscope(place, "dataset", access.cache_dir, access.ms_hub_token)
        roots = (*roots, place)
    try:
        table = datasets.load_dataset(
            place, hub.subset, hub.folder, split=hub.split, cache_dir=access.cache_dir, token=access.hf_hub_token
        )
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise DataError(
            f"Cannot load {spec.name} from {hub.repository}: {error}\nCheck its name, subset and split."
        ) from None

    def records() -> Iterator[tuple[Any, float]]:
        # As Arrow, so that images stay bytes and are not decoded.
        batches = (batch for chunk in table.with_format("arrow").iter(64) for batch in chunk.to_batches())
        rows = rows_of(batches, table.features.to_dict())
        return ((row, number / len(table)) for number, row in enumerate(rows, start=1))

    return Source(spec.files[0], tuple(file["filename"] for file in table.cache_files), records, roots)
