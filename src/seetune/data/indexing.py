"""Builds a data set's index in parallel, or finds that the one on disk still holds."""

import hashlib
import mmap
import multiprocessing
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from seetune.config.datasets import DatasetSpec
from seetune.config.schema import RunConfig
from seetune.core.cache import cache_folder, cache_writing
from seetune.core.conversation import Origin
from seetune.core.errors import BadRow
from seetune.core.events import Alive, Reporter, Working
from seetune.core.processes import die_with_parent, usable_cores
from seetune.core.protocols import Family
from seetune.data.content import content_of
from seetune.data.conversations import placeholder_tags, to_conversations
from seetune.data.encoding import LeftOut, encode, encode_pair, length_of, prefix_length, shared_tokens
from seetune.data.index import SCHEMA, Entry, Index, to_record_batch
from seetune.data.media_files import MediaFinder
from seetune.data.sources import Source, open_sources

CHUNK_ROWS = 256
CHUNK_BYTES = 8 * 2**20
TOKEN_SETTINGS = {"cutoff_len", "on_overlong", "train_on_prompt", "mask_history"}

Chunk = list[bytes]
"""Rows as file number, row number and record. They are pickled already, which tells their size."""


def open_index(spec: DatasetSpec, family: Family, config: RunConfig, report: Reporter, not_before: float) -> Index:
    """An index written before the time `not_before` is built again, by whichever rank gets to it first."""
    sources = open_sources(spec, config.model, report)
    # num_samples draws from all rows, and max_samples then applies to the draw.
    limit = None if spec.num_samples or spec.share < 1 else config.data.max_samples
    key = (
        _code_fingerprint(),
        family.fingerprint,
        spec.model_dump(exclude={"name", "num_samples", "share"}),
        [source.stamp for source in sources],
        [str(Path(root).resolve()) for root in spec.media_roots],
        config.data.model_dump(include=TOKEN_SETTINGS),
        config.media.model_dump(include={"video_fps", "video_minlen", "video_maxlen"}),
        config.preference.pairs,
        placeholder_tags(),
        limit,
    )
    path = cache_folder("index") / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.arrow"
    lock = FileLock(path.with_suffix(".lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            report(Working(f"waiting for another process to index {spec.name}"))
    try:
        fresh = path.exists() and path.stat().st_mtime >= not_before
        if not fresh or not _still_holds(Index(path, spec.name, spec.files), report):
            _build(_Encoder(spec, sources, family, config), limit, path, report)
        return Index(path, spec.name, spec.files)
    finally:
        lock.release()


@cache
def _code_fingerprint() -> str:
    """An index is only as current as the code that wrote it."""
    package = Path(__file__).parents[1]
    sources = sorted(chain.from_iterable((package / part).rglob("*.py") for part in ("core", "data", "families")))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _still_holds(index: Index, report: Reporter) -> bool:
    for number, unchanged in enumerate(index.media_unchanged()):
        report(Working(f"checking the media of {index.name}", done=number * CHUNK_ROWS, total=len(index)))
        if not unchanged:
            return False
    return True


@dataclass(frozen=True)
class _Encoder:
    spec: DatasetSpec
    sources: list[Source]
    family: Family
    config: RunConfig

    def __call__(self, chunk: Chunk, after_each_row: Callable[[], None]) -> pa.RecordBatch:
        entries = []
        for row in chunk:
            entries.append(self._entry(*pickle.loads(row)))
            after_each_row()
        return to_record_batch(entries)

    def _entry(self, file_number: int, row: int, record: Any) -> Entry:
        spec, file = self.spec, self.spec.files[file_number]
        finder = MediaFinder(self.sources[file_number].media_roots, self.config.media)
        entry = Entry(file_number, row, looked_at=finder.looked_at)

        def warn(kind: str, message: str) -> None:
            if ("warning", kind, message) not in entry.findings:  # both sides of a pair have it
                entry.findings.append(("warning", kind, message))

        try:
            if isinstance(record, BadRow):
                raise record
            family, data, pairs = self.family, self.config.data, self.config.preference.pairs
            read = to_conversations(record, Origin(spec.name, file, row), spec, finder, warn, pairs)
            entry.content = content_of(read)
            sides = [family.arrange(conversation, warn) for conversation in read]
            renderings = list(map(family.render, sides))
            entry.full_length = max(length_of(*rendering) for rendering in renderings)
            if pairs:
                entry.sample = encode_pair(sides, renderings, family, data, warn)
                entry.shared_tokens = shared_tokens(*entry.sample.sequences) * family.shares_prefixes
            else:
                entry.sample = encode(sides[0], renderings[0], family, data, warn)
            entry.prefix_tokens = prefix_length(entry.sample, family)
        except BadRow as bad:
            entry.findings = [("warning" if isinstance(bad, LeftOut) else "error", bad.kind, bad.message)]
        return entry


class _Rows:
    """The rows of all sources, as file number, row number and record."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self.read = 0
        self.expected: int | None = None
        """Estimated from the bytes read, since a stream's rows are only known at its end."""

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        for file_number, source in enumerate(self._sources):
            for row, (record, share) in enumerate(source.records(), start=1):
                self.read += 1
                self.expected = round(self.read * len(self._sources) / (file_number + share)) if share else None
                yield file_number, row, record


def _build(encoder: _Encoder, limit: int | None, path: Path, report: Reporter) -> None:
    name, tally = encoder.spec.name, _Rows(encoder.sources)
    rows = iter(tally)
    partial = path.with_suffix(".partial")
    done = 0
    # Made first, because Arrow imports pandas on its first use, and each forked worker would do so again.
    closing_batch = to_record_batch([])
    with cache_writing(partial), pa.ipc.new_file(str(partial), SCHEMA) as writer:
        for batch in _encode_all(encoder, _chunks(islice(rows, limit)), report):
            writer.write_batch(batch)
            done += len(batch)
            report(
                Working(f"indexing {name}", done=done, total=min(filter(None, (limit, tally.expected)), default=None))
            )
        for _ in rows:
            if tally.read % 10_000 == 0:
                report(Working(f"counting the rows of {name}", done=tally.read, total=tally.expected))
        writer.write_batch(closing_batch, custom_metadata={"rows_in_files": str(tally.read)})
    partial.replace(path)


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
    first = list(islice(chunks, min(encoder.config.data.preprocessing_num_workers or usable_cores(), usable_cores())))
    workers = len(first)
    if workers < 2 or sys.platform != "linux":  # Windows cannot fork, and on macOS it is not safe
        yield from (encoder(chunk, lambda: report(Alive())) for chunk in chain(first, chunks))
        return
    # Any worker stamps this after each row. A chunk of videos or downloads can outlast `stall_timeout`.
    last_row = memoryview(mmap.mmap(-1, 8)).cast("d")

    def result(future: Future[pa.RecordBatch]) -> pa.RecordBatch:
        while True:
            before = last_row[0]
            if wait([future], timeout=1).done:
                return future.result()
            if last_row[0] != before:
                report(Alive())

    # Forked workers inherit the tokenizer, where fresh ones would each spend seconds on imports.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _Worker.start, (encoder, last_row)) as pool:
        # A bounded queue, since `pool.map` would read the whole file ahead.
        pending: deque[Future[pa.RecordBatch]] = deque()
        for chunk in chain(first, chunks):
            pending.append(pool.submit(_Worker.encode, chunk))
            if len(pending) > 2 * workers:
                yield result(pending.popleft())
        yield from map(result, pending)


class _Worker:
    """The state of one forked process."""

    encoder: _Encoder
    last_row: Any

    @classmethod
    def start(cls, encoder: _Encoder, last_row: Any) -> None:
        die_with_parent()
        cls.encoder, cls.last_row = encoder, last_row

    @classmethod
    def encode(cls, chunk: Chunk) -> pa.RecordBatch:
        return cls.encoder(chunk, cls._stamp)

    @classmethod
    def _stamp(cls) -> None:
        cls.last_row[0] = time.monotonic()
