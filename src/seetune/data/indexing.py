"""Builds a data set's index in parallel, or finds that the one on disk still holds."""

import mmap
import multiprocessing
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from seetune.config.augment import MOVING
from seetune.config.datasets import DatasetSpec
from seetune.config.schema import FETCHING_KEYS, RowSettings, RunConfig
from seetune.core.cache import cache_folder, cache_writing, unwritable, written_since
from seetune.core.conversation import Conversation, Origin, Warn
from seetune.core.digests import READERS, digest_of, file_digest, remembered_digest
from seetune.core.errors import BadRow, DataError, LeftOut, ResourceError
from seetune.core.events import Alive, Reporter, Working, without_notes
from seetune.core.files import replacing
from seetune.core.findings import Severity
from seetune.core.processes import die_with_parent, usable_cores
from seetune.core.urls import without_secrets_in
from seetune.data import encoding
from seetune.data.box_frames import with_text_boxes
from seetune.data.content import content_of, only_question, own_system, question_of
from seetune.data.conversations import to_conversation
from seetune.data.formats.columns import known_fields
from seetune.data.formats.fields import Ledger
from seetune.data.formats.placeholders import placeholder_tags
from seetune.data.index import SCHEMA, Entry, Index, to_record_batch
from seetune.data.labels.rows import LabelledRow
from seetune.data.labels.sets import open_labels
from seetune.data.media.finder import NEVER_CURRENT, MediaFinder, look_at
from seetune.data.moved_boxes import at_widest, has_boxes, why_fields_fix, why_fixed, without_stale_fields
from seetune.data.prompts import encode_row, needed_length, require_room
from seetune.data.sources.limits import UNREADABLE
from seetune.data.sources.records import Source, open_sources
from seetune.data.texts import encode_text
from seetune.families.base import Family

CHUNK_ROWS = 256
CHUNK_BYTES = 8 * 2**20
LESS_MEMORY = "Lower preprocessing_num_workers, or give the job more memory."
LIBRARIES = ("transformers", "tokenizers", "pillow", "av", "pyarrow")

Chunk = list[bytes]
"""Rows as file number, row number and record. They are pickled already, which tells their size."""
_worker_encode: Callable[[Chunk], pa.RecordBatch]
"""Set in each worker process. It is inherited by the fork, since it cannot be pickled."""


def open_index(spec: DatasetSpec, family: Family, config: RunConfig, report: Reporter, not_before: float) -> Index:
    """Opens the index. The first rank to come builds it, if it is missing, outdated or older than `not_before`."""
    require_room(family, config.rows, config.stage.reserved_tokens)
    sources = _sources_of(spec, config, report)
    # num_samples draws from all rows, and max_samples then applies to the draw.
    limit = None if spec.num_samples or spec.share < 1 else config.data.max_samples
    report(Working(f"reading {spec.name}", slow=True))
    encoder = _Encoder(spec, sources, _digests(sources), family, config, not_before)
    path = cache_folder("index") / f"{_key(encoder, limit)}.arrow"
    names = [source.name for source in sources]
    lock = FileLock(path.with_suffix(".lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            report(Working(f"waiting for another process to index {spec.name}"))
        except OSError as error:
            # A read-only cache is often a copy, and the media beside it then have new stamps.
            if _is_current(path, spec, not_before, report, read_touched=True):
                return Index(path, spec.name, names)
            raise unwritable(path, error) from None
    try:
        if not _is_current(path, spec, not_before, report):
            _build(encoder, limit, path, report)
        return Index(path, spec.name, names)
    finally:
        lock.release()


def read_again(
    spec: DatasetSpec, config: RunConfig, positions: Collection[int], report: Reporter
) -> Iterator[tuple[int, Conversation | BadRow]]:
    """Yields the rows at those positions of the index as they were read, before a family has arranged them."""
    sources = _sources_of(spec, config, without_notes(report))  # the index has given them
    for position, (number, row, record) in enumerate(islice(_Rows(sources), max(positions) + 1)):
        report(Alive())
        if position in positions:
            try:
                yield position, _read_quietly(record, sources[number], row, spec, config)
            except BadRow as bad:
                yield position, bad


def read_one(
    spec: DatasetSpec, config: RunConfig, is_its_file: Callable[[str], bool], row: int, report: Reporter
) -> Conversation | None:
    """Returns the row of that number in one file, without an index. None if the data set has no such row."""
    sources = [source for source in _sources_of(spec, config, without_notes(report)) if is_its_file(source.name)]
    for number, own, record in _Rows(sources):
        report(Alive())
        if own == row:
            return _read_quietly(record, sources[number], row, spec, config)
    return None


def _read_quietly(record: Any, source: Source, row: int, spec: DatasetSpec, config: RunConfig) -> Conversation:
    origin, ledger = Origin(spec.name, source.name, row), Ledger(config.rows.ignore_columns)
    finder = MediaFinder(source.media_roots, config.media, lambda *_: None)
    return _conversation(record, origin, spec, config, finder, ledger)


def _sources_of(spec: DatasetSpec, config: RunConfig, report: Reporter) -> list[Source]:
    if spec.labels:
        return open_labels(spec, spec.labels, config.rows, report)
    return open_sources(spec, known_fields(spec), config.model, report, plain=not config.stage.has_answers)


def _conversation(
    record: Any, origin: Origin, spec: DatasetSpec, config: RunConfig, finder: MediaFinder, ledger: Ledger
) -> Conversation:
    if isinstance(record, BadRow):
        raise record
    if isinstance(record, LabelledRow):
        record = record.as_row(finder)
    how = config.stage.row_kind, config.rows, config.data.split_field, ledger, config.stage
    return to_conversation(record, origin, spec, finder, finder.warn, *how)


def _digests(sources: list[Source]) -> list[list[str]]:
    def digests(some: list[Source]) -> list[list[str]]:
        return [[look_at(file).digest for file in source.files] for source in some]

    size = len(sources) // 1000 + 1  # a labelled set has a file for each picture, and each task takes memory
    with ThreadPoolExecutor(READERS, "seetune-digest") as pool:
        return list(chain(*pool.map(digests, (sources[n : n + size] for n in range(0, len(sources), size)))))


def _key(encoder: "_Encoder", limit: int | None) -> str:
    """Returns a digest of all that an index is made from, except for the media files, which it lists itself."""
    config, family = encoder.config, encoder.family
    sections = config.prompt, config.media, config.rows
    return digest_of(
        {
            "code": _code_fingerprint(),
            "model": (family.fingerprint, family.config.to_json_string(), family.decoder.packs),
            "settings": [section.model_dump(mode="json", exclude=FETCHING_KEYS) for section in sections],
            "group": config.data.split_field,
            "moves pictures": encoder.moves_pictures,
            "stage": (config.stage.row_kind, config.stage.reserved_tokens, config.stage.reads_columns),
            "question format": config.stage.question_format,
            "tags": placeholder_tags(),
            "data set": encoder.spec.model_dump(exclude={"name", "num_samples", "share"}),
            "sources": [(source.files, source.media_roots, source.basis) for source in encoder.sources],
            "content": encoder.digests,
            "rows": limit,
        }
    )


@cache
def _code_fingerprint() -> str:
    """Returns a digest of the code, since an index is only as current as the code that wrote it."""
    package = Path(__file__).parents[1]
    sources = sorted(chain.from_iterable((package / part).rglob("*.py") for part in ("core", "data", "families")))
    return digest_of([*map(file_digest, sources), *map(version, LIBRARIES)])


def _is_current(path: Path, spec: DatasetSpec, not_before: float, report: Reporter, read_touched: bool = False) -> bool:
    """Returns whether the index still holds. It has a checksum, since a power cut or a bad copy can damage it."""
    try:
        if not written_since(path, not_before) or remembered_digest(path).encode() != _checksum(path).read_bytes():
            return False
    except OSError:
        return False
    index = Index(path, spec.name, spec.files)
    for number, unchanged in enumerate(index.media_unchanged(read_touched)):
        report(Working(f"checking the media of {index.name}", done=number * CHUNK_ROWS, total=len(index)))
        if not unchanged:
            return False
    return True


def _checksum(path: Path) -> Path:
    return path.with_suffix(".digest")


@dataclass(frozen=True)
class _Encoder:
    """The work on each row of one data set, from a record to its entry in the index."""

    spec: DatasetSpec
    sources: list[Source]
    digests: list[list[str]]
    """The digests of the sources, before they were read."""
    family: Family
    config: RunConfig
    not_before: float

    @property
    def moves_pictures(self) -> bool:
        return not MOVING.isdisjoint(self.config.data.augment)

    def __call__(self, chunk: Chunk, after_each_row: Callable[[], None]) -> pa.RecordBatch:
        entries = []
        for row in chunk:
            entries += self._entries(*pickle.loads(row))
            after_each_row()
        return to_record_batch(entries)

    def _entries(self, file_number: int, row: int, record: Any) -> list[Entry]:
        """Returns the row's entry, and for a long text those of its further pieces."""
        spec, settings = self.spec, self.config.rows
        file = self.sources[file_number].name
        warnings: dict[tuple[Severity, str, str], None] = {}  # each once, though every variant of the row has it

        def warn(kind: str, message: str) -> None:
            warnings["warning", kind, message] = None

        entry, ledger = Entry(file_number, row), Ledger(settings.ignore_columns)
        further: list[Entry] = []
        finder = MediaFinder(self.sources[file_number].media_roots, self.config.media, warn, self.not_before)
        try:
            read = _conversation(record, Origin(spec.name, file, row), spec, self.config, finder, ledger)
            entry.content, entry.place = content_of(read), content_of(read, media_by="files")
            entry.group, entry.replaces = read.group, read.replaces
            if self.config.stage.has_answers:
                self._fill(entry, read, ledger, warn, warnings)
            else:
                further = self._split(entry, read, warn)
                entry.findings = list(warnings)
        except BadRow as bad:
            entry.findings = [_finding(bad)]
            if bad.kind == UNREADABLE:  # the disk may have been at fault
                finder.looked_at |= NEVER_CURRENT
        except MemoryError:
            raise ResourceError(f"Host memory ran out at {file} row {row}. {LESS_MEMORY}") from None
        entry.looked_at, entry.fields = finder.looked_at, ledger.summary()
        return [entry, *further]

    def _split(self, entry: Entry, text: Conversation, warn: Warn) -> list[Entry]:
        """Gives the entry the first piece of its text, and returns an entry for each of the others."""
        family, settings = self.family, self.config.rows
        first, *others = encode_text(text, family, settings, warn)
        entry.example, entry.full_length = first, len(first.sequences[0])
        entry.prefix_tokens = encoding.prefix_length(first.sequences[0], family)
        pieces = enumerate(others, start=1)
        return [replace(entry, piece=n, example=one, full_length=len(one.sequences[0])) for n, one in pieces]

    def _fill(
        self,
        entry: Entry,
        read: Conversation,
        ledger: Ledger,
        warn: Warn,
        warnings: Iterable[tuple[Severity, str, str]],
    ) -> None:
        """Encodes a conversation. `warnings` are those that `warn` has been given."""
        family, settings = self.family, self.config.rows
        arranged = [family.renderer.arrange(one, warn) for one in read.versions]
        entry.asked = question_of(read)
        entry.system, entry.question = own_system(read), only_question(read)
        versions = [with_text_boxes(one, family, settings, warn) for one in arranged]
        renderings = list(map(family.renderer.render, versions))
        entry.full_length = needed_length(renderings, self.config.stage.reserved_tokens)
        if self.moves_pictures and (reason := self._why_fixed(arranged, versions, ledger)):
            entry.fixed = True
            warn("not_moved", f"augment does not flip, crop, scale or rotate this row, since {reason}")
        elif self.moves_pictures and has_boxes(versions):
            versions = [without_stale_fields(one, ledger) for one in versions]
        entry.findings = list(warnings)
        uncut = replace(entry) if entry.full_length > encoding.limit_of(family, settings) else None
        self._encode(entry, versions, renderings, settings)
        if uncut and entry.example:  # val_size may hold it out
            self._encode(uncut, versions, renderings, encoding.for_evaluation(family, settings))
            entry.whole = uncut
        if self.moves_pictures and not entry.fixed and has_boxes(versions):
            self._keep_versions(entry, versions, renderings)

    def _why_fixed(self, arranged: list[Conversation], versions: list[Conversation], ledger: Ledger) -> str:
        reason = why_fixed(arranged, versions, arranged[0].box_frame or self.config.rows.box_frame)
        return reason or (why_fields_fix(versions[0], ledger) if self.config.stage.reads_columns else "")

    def _encode(
        self, entry: Entry, versions: list[Conversation], renderings: list[encoding.Rendering], settings: RowSettings
    ) -> None:
        """Gives the entry its example, or the reason why it has none."""
        family, findings = self.family, list(entry.findings)

        def warn(kind: str, message: str) -> None:
            findings.append(("warning", kind, message))

        try:
            entry.example = encode_row(versions, renderings, family, settings, self.config.stage.reserved_tokens, warn)
        except BadRow as bad:
            entry.findings = [_finding(bad)]
        else:
            entry.prefix_tokens = encoding.prefix_length(entry.example.sequences[0], family)
            entry.shared_tokens = encoding.tokens_in_common(entry.example, family)
            entry.findings = list(dict.fromkeys(findings))

    def _keep_versions(self, entry: Entry, versions: list[Conversation], renderings: list[encoding.Rendering]) -> None:
        """Keeps a row with boxes for the loader to render again, with room for longer numbers."""
        if entry.example is None:
            return
        entry.versions, limit = versions, encoding.limit_of(self.family, self.config.rows)
        for number, sequence in enumerate(entry.example.sequences):
            widest = self.family.renderer.render(at_widest(versions[number], number))
            more = encoding.length_of(*widest) - encoding.length_of(*renderings[number])
            entry.growth += min(max(more, 0), limit - len(sequence))
        # With other numbers, the answers of a pair may part as early as their first box.
        before_boxes = entry.prefix_tokens * (len(versions) - 1)
        entry.growth += max(entry.shared_tokens - before_boxes, 0)


def _finding(bad: BadRow) -> tuple[Severity, str, str]:
    return "warning" if isinstance(bad, LeftOut) else "error", bad.kind, without_secrets_in(bad.message)


class _Rows:
    """The rows of all sources, as file number, row number and record."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self.read = 0
        self.last = 0, 1
        """The file number and row number of the latest."""
        self.expected: int | None = None
        """The number of rows, estimated from the bytes read, since a stream's rows are only known at its end."""

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        for file_number, source in enumerate(self._sources):
            for row, (record, share) in enumerate(source.records(), start=1):
                self.read += 1
                self.last = file_number, row
                self.expected = round(self.read * len(self._sources) / (file_number + share)) if share else None
                yield file_number, row, record


def _build(encoder: _Encoder, limit: int | None, path: Path, report: Reporter) -> None:
    with cache_writing(path), replacing(path, path.with_suffix(".partial")) as unfinished:
        with pa.ipc.new_file(str(unfinished), SCHEMA) as writer:
            _write(encoder, limit, writer, report)
        report(Working(f"saving the index of {encoder.spec.name}", slow=True))
        if _digests(encoder.sources) != encoder.digests:
            raise DataError(f"{encoder.spec.name} changed while it was being read. Start again once it is complete.")
        _checksum(path).write_text(file_digest(unfinished), "ascii")


def _write(encoder: _Encoder, limit: int | None, writer: pa.ipc.RecordBatchFileWriter, report: Reporter) -> None:
    name, tally = encoder.spec.name, _Rows(encoder.sources)
    rows, reached = iter(tally), tally.last
    done = 0
    # Made first, because Arrow imports pandas on its first use, and each forked worker would do so again.
    closing_batch = to_record_batch([])
    try:
        for batch in _encode_all(encoder, _chunks(islice(rows, limit)), report):
            writer.write_batch(batch)
            done += batch["piece"].to_pylist().count(0)
            reached = batch["file"][-1].as_py(), batch["row"][-1].as_py()
            total = min(filter(None, (limit, tally.expected)), default=None)
            report(Working(f"indexing {name}", done=done, total=total))
        for _ in rows:
            if tally.read % 10_000 == 0:
                report(Working(f"counting the rows of {name}", done=tally.read, total=tally.expected))
    except (BrokenProcessPool, MemoryError) as error:
        cause = "Host memory ran out" if isinstance(error, MemoryError) else "A worker crashed or was killed for memory"
        first, last = (Origin(name, encoder.sources[file].name, row) for file, row in (reached, tally.last))
        raise ResourceError(f"{cause} while indexing from {first} to {last}. {LESS_MEMORY}") from None
    writer.write_batch(closing_batch, custom_metadata={"rows_in_files": str(tally.read)})


def _chunks(rows: Iterable[tuple[int, int, Any]]) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for row in rows:
        chunk.append(pickle.dumps(row))
        size += len(chunk[-1])
        if len(chunk) == CHUNK_ROWS or size > CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_all(encoder: _Encoder, chunks: Iterator[Chunk], report: Reporter) -> Iterator[pa.RecordBatch]:
    most_workers = min(encoder.config.data.preprocessing_num_workers or usable_cores(), usable_cores())
    first = list(islice(chunks, most_workers))
    workers = len(first)
    if workers < 2 or sys.platform != "linux":  # Windows cannot fork, and on macOS it is not safe
        yield from (encoder(chunk, lambda: report(Alive())) for chunk in chain(first, chunks))
        return
    # Any worker stamps this after each row. A chunk of videos or downloads can outlast `stall_timeout`.
    last_row = memoryview(mmap.mmap(-1, 8)).cast("d")

    def stamp() -> None:
        last_row[0] = time.monotonic()

    def result(future: Future[pa.RecordBatch]) -> pa.RecordBatch:
        while True:
            before = last_row[0]
            if wait([future], timeout=1).done:
                return future.result()
            if last_row[0] != before:
                report(Alive())

    # Forked workers inherit the tokenizer, where fresh ones would each spend seconds on imports.
    encode = partial(encoder, after_each_row=stamp)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encode,)) as pool:
        # A bounded queue, since `pool.map` would read the whole file ahead.
        pending: deque[Future[pa.RecordBatch]] = deque()
        for chunk in chain(first, chunks):
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield result(pending.popleft())
        yield from map(result, pending)


def _start_worker(encode: Callable[[Chunk], pa.RecordBatch]) -> None:
    global _worker_encode
    _worker_encode = encode
    die_with_parent()


def _encode_in_worker(chunk: Chunk) -> pa.RecordBatch:
    return _worker_encode(chunk)
