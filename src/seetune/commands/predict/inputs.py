"""The inputs of `predict` in their order, each with the record that is read as its row."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from seetune.commands.predict.job import Job
from seetune.config.datasets import DatasetSpec
from seetune.config.schema import RunConfig
from seetune.core.conversation import Origin
from seetune.core.errors import BadRow, ConfigError, DataError
from seetune.core.events import Reporter, Working
from seetune.data.conversations import asks
from seetune.data.formats.columns import Row, known_fields
from seetune.data.formats.fields import Ledger
from seetune.data.formats.media_names import medium_of
from seetune.data.formats.message import unquoted
from seetune.data.labels.rows import LabelledRow
from seetune.data.labels.sets import open_labels
from seetune.data.media.finder import MediaFinder
from seetune.data.sources.limits import UNREADABLE
from seetune.data.sources.records import Source, open_sources
from seetune.inference.generation import ignore_warning

NO_QUESTION = "the model was not trained on one question that could be asked. Give one with --prompt TEXT"
_OF_FILES = DatasetSpec(name="", files=(), media_roots=())


@dataclass(frozen=True)
class Input:
    """One picture, video or row."""

    fields: dict[str, Any]
    """What its line starts with."""
    record: Any
    """Or a `BadRow`, if it could not be read."""
    origin: Origin
    spec: DatasetSpec = _OF_FILES
    media_roots: tuple[str, ...] = (".",)

    @property
    def is_file(self) -> bool:
        return not self.spec.files


@dataclass(frozen=True)
class Inputs:
    """All inputs. Rows are read anew each time, so that none stays in memory."""

    read: Callable[[], Iterator[Input]]
    count: int


def open_inputs(job: Job, config: RunConfig, report: Reporter) -> Inputs:
    """Refuses inputs that cannot be read to their end, or that nothing would be asked about."""
    question = config.rows.prompt
    if job.files:
        if question is None:
            raise ConfigError(f"Pictures need a question, and {NO_QUESTION}.")
        return Inputs(partial(_files, job), len(job.files))
    sets = []
    for spec in config.eval_sets:
        # An image folder's metadata has fields of its own, and they stay as they are written.
        if spec.labels and spec.labels.format != "imagefolder":
            sets.append((spec, open_labels(spec, spec.labels, config.rows, report)))
        else:
            sets.append((spec, open_sources(spec, known_fields(spec), config.model, report)))

    count, present = 0, set[str]()
    for count, one in enumerate(_rows(sets, config), start=1):
        if isinstance(one.record, BadRow) and one.record.kind == UNREADABLE:
            raise DataError(f"{one.origin}: {one.record}.")
        with suppress(BadRow):
            if one.spec.columns.keys() - present:
                present.update(name for name, paths in Row(one.record, one.spec, Ledger()).mapped.items() if paths)
        if count % 100 == 0:
            report(Working("counting the rows", done=count))
    if not count:
        raise DataError("--input holds no picture and no row.")
    sets = [(_without_absent_columns(spec, present, "columns" in job.given_keys), sources) for spec, sources in sets]
    if question is None and not any(map(_asks, _rows(sets, config))):
        raise ConfigError(f"No row has a question, and {NO_QUESTION}, or name the field, as in columns={{prompt: q}}.")
    return Inputs(partial(_rows, sets, config), count)


def _asks(one: Input) -> bool:
    try:
        return asks(one.record, one.origin, one.spec)
    except BadRow:
        return False


def _without_absent_columns(spec: DatasetSpec, present: set[str], are_given: bool) -> DatasetSpec:
    """New rows may have the usual names where the run's had others. They need no answer in any case."""
    for column in spec.columns.keys() - present - {"response", "answer_index", "answer_number", "chosen", "rejected"}:
        if are_given:
            raise DataError(f"columns has {column}: {spec.columns[column]}, but no row has filled that field.")
    return spec.model_copy(update={"columns": {name: path for name, path in spec.columns.items() if name in present}})


def _files(job: Job) -> Iterator[Input]:
    for number, file in enumerate(job.files, start=1):
        kind = str(medium_of(file))
        yield Input({kind: file}, {kind: [str(Path(file).absolute())]}, Origin("", file, number))


def _rows(sets: list[tuple[DatasetSpec, list[Source]]], config: RunConfig) -> Iterator[Input]:
    for spec, sources in sets:
        brief = spec.model_copy(update={"files": spec.files[:1], "labels": None})  # it is sent to the other ranks
        for source in sources:
            for row, (record, _) in enumerate(source.records(), start=1):
                if isinstance(record, LabelledRow):
                    record = _unlabelled(record, MediaFinder(source.media_roots, config.media, ignore_warning))
                yield Input(_fields_of(record), record, Origin(spec.name, source.name, row), brief, source.media_roots)


def _unlabelled(labelled: LabelledRow, finder: MediaFinder) -> dict[str, Any] | BadRow:
    try:
        return labelled.without_answer(finder)[0]
    except BadRow as bad:
        return bad


def _fields_of(record: Any) -> dict[str, Any]:
    with suppress(BadRow):
        if isinstance(fields := unquoted(record, "a row"), dict):
            return {str(name): value for name, value in fields.items()}
    return {}
