"""One data set's examples on disk, with one entry per row read. It is memory-mapped, so its size costs no RAM."""

import io
import json
import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from seetune.core.conversation import Conversation, Origin, Visual
from seetune.core.example import Example, Media, TokenSequence
from seetune.core.findings import Problem, Severity
from seetune.core.folders import own_folders
from seetune.data.media.finder import Sighting, is_as_seen, is_as_seen_inside

SCHEMA = pa.schema(
    [
        ("file", pa.int32()),
        ("row", pa.int64()),
        ("piece", pa.int32()),  # a long text has an entry for each of its pieces, which count from 0
        ("length", pa.int32()),  # to compute, of all its sequences; 0 for a row that was left out
        ("full_length", pa.int32()),
        ("media_tokens", pa.int32()),
        ("patches", pa.int32()),
        ("videos", pa.int32()),
        ("targets", pa.int32()),
        ("label_tokens", pa.int32()),  # 0 for a prompt without a solution
        ("marked", pa.bool_()),  # whether the row says if its answer is good
        ("bad", pa.bool_()),
        # Of the tokens, and the media's shapes and content. It is equal on machines that keep the files elsewhere.
        ("digest", pa.uint64()),
        ("uncut_digest", pa.uint64()),  # a cut can make rows equal or different; a prompt's columns do not count
        ("content", pa.uint64()),  # of the row as written, for any model and settings; 0 if it could not be read
        ("place", pa.uint64()),  # the same, with the paths of its media for their content
        ("asked", pa.uint64()),  # as content, but without the last answer; 0 for a preference pair
        ("replaces", pa.list_(pa.uint64())),  # for a correction, the content of the rows that give way to it
        ("group", pa.uint64()),  # of the value that split_by names; 0 if the row has none
        ("pictures", pa.list_(pa.uint64())),  # of the content of each media file, also of those that were cut off
        ("first_media", pa.uint64()),
        ("prefix", pa.uint64()),
        ("prefix_tokens", pa.int32()),
        ("answer_start", pa.int32()),  # of the first sequence
        ("sequences", pa.large_string()),  # for each, its length, the start of its answer and its media
        ("input_ids", pa.large_binary()),  # of each sequence in turn
        ("learned", pa.large_binary()),
        ("label", pa.large_binary()),
        ("accepted", pa.list_(pa.large_string())),
        ("objects", pa.large_string()),
        ("written", pa.large_binary()),  # for a prompt, what rewards get of its row
        ("system", pa.large_string()),  # the row's own system prompt
        ("question", pa.large_string()),  # in a row with only one
        ("whole", pa.large_binary()),  # for a row that was cut or shrunk, its entry for evaluation
        ("versions", pa.large_binary()),  # the conversations, if augmentation moves boxes in them
        ("growth", pa.int32()),  # the most tokens that this can add to the length
        ("fixed", pa.bool_()),  # whether the row has coordinates that cannot follow a change
        ("fields", pa.large_string()),  # the paths in the row, each with the use that was made of it
        ("findings", pa.large_string()),
        ("looked_at", pa.large_string()),
    ]
)


@dataclass
class Entry:
    """What indexing has found out about one row."""

    file: int
    row: int
    piece: int = 0
    example: Example | None = None
    content: int = 0
    place: int = 0
    asked: int = 0
    replaces: Sequence[int] = ()
    group: str | None = None
    system: str | None = None
    question: str | None = None
    whole: "Entry | None" = None
    full_length: int = 0
    prefix_tokens: int = 0
    """The tokens up to the end of its first image or video."""
    shared_tokens: int = 0
    """The tokens that its variants take over from its first sequence."""
    versions: Sequence[Conversation] = ()
    """The row and its variants, ready to be rendered. They are kept only if augmentation moves boxes in them."""
    growth: int = 0
    fixed: bool = False
    fields: tuple[tuple[str, str], ...] = ()
    findings: list[tuple[Severity, str, str]] = field(default_factory=list)
    """Severity, kind and message. If the row was left out, the last one says why."""
    looked_at: dict[str, Sighting] = field(default_factory=dict)


def _computed_media(example: Example) -> list[Media]:
    """Returns the media of the first sequence, and those of the variants that it does not have."""
    first, *variants = example.sequences
    if not variants:
        return list(first.media)
    shown = {media.identity for media in first.media}
    return [*first.media, *(media for one in variants for media in one.media if media.identity not in shown)]


_dumps_once = lru_cache(maxsize=256)(json.dumps)


def picture_id(digest: str) -> int:
    return xxhash.xxh3_64_intdigest(digest.encode())


def to_record_batch(entries: Sequence[Entry]) -> pa.RecordBatch:
    rows = []
    for entry in entries:
        example = entry.example
        sequences = example.sequences if example else ()
        media = _computed_media(example) if example else []
        ids = b"".join(one.input_ids.tobytes() for one in sequences)
        learned = b"".join(one.learned.tobytes() for one in sequences)
        identities = repr([item.identity for one in sequences for item in one.media]).encode()
        whole = to_record_batch([entry.whole]) if entry.whole else None
        written = example.written if example else None
        # A prompt's sequence may have only the start of its solution.
        solution = example.label.tobytes() if example and written else b""
        good = example.good if example else None
        # The ends of two texts are often alike, and are no repeated rows.
        marks = f"{entry.content} {entry.piece}" * bool(entry.piece) + "bad" * (good is False)
        digest = xxhash.xxh3_64_intdigest(ids + learned + identities + solution + marks.encode())
        uncut = _computed_media(entry.whole.example) if entry.whole and entry.whole.example else media
        rows.append(
            {
                "file": entry.file,
                "row": entry.row,
                "piece": entry.piece,
                "marked": good is not None,
                "bad": good is False,
                "length": len(learned) - entry.shared_tokens,
                "full_length": entry.full_length,
                "media_tokens": sum(item.tokens for item in media),
                "patches": sum(item.patches for item in media),
                "videos": sum(item.source.kind == "video" for item in media),
                "digest": xxhash.xxh3_64_intdigest(f"{digest} {written.digest}".encode()) if written else digest,
                "uncut_digest": whole["uncut_digest"][0].as_py() if whole and whole["length"][0].as_py() else digest,
                "content": entry.content,
                "place": entry.place,
                "asked": entry.asked,
                "replaces": entry.replaces,
                "group": 0 if entry.group is None else xxhash.xxh3_64_intdigest(ascii(entry.group).encode()),
                "pictures": [picture_id(digest) for item in uncut for digest in item.source.digests],
                "targets": learned.count(1),
                "label_tokens": len(example.label) if example else 0,
                "first_media": xxhash.xxh3_64_intdigest(repr(media[0].identity).encode()) if media else 0,
                "prefix": xxhash.xxh3_64_intdigest(ids[: 4 * entry.prefix_tokens]),
                "prefix_tokens": entry.prefix_tokens,
                "answer_start": sequences[0].answer_start if example else 0,
                "sequences": json.dumps([(len(one), one.answer_start, one.media) for one in sequences], default=vars),
                "input_ids": ids,
                "learned": learned,
                "label": example.label.tobytes() if example else b"",
                "accepted": example.accepted if example else (),
                "objects": json.dumps(example.objects) if example and example.objects is not None else None,
                "written": pickle.dumps(written) if written else None,
                "system": entry.system,
                "question": entry.question,
                "whole": whole.serialize().to_pybytes() if whole else None,
                "versions": pickle.dumps(entry.versions) if entry.versions else None,
                "growth": entry.growth,
                "fixed": entry.fixed,
                "fields": _dumps_once(entry.fields),
                "findings": json.dumps(entry.findings) if entry.findings else None,
                "looked_at": json.dumps(entry.looked_at) if entry.looked_at else None,
            }
        )
    return pa.RecordBatch.from_pylist(rows, schema=SCHEMA)


def _media(stored: dict[str, Any]) -> Media:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    source = Visual(**{name: frozen(value) for name, value in stored.pop("source").items()})
    return Media(source, **{name: frozen(value) for name, value in stored.items()})


class _ConversationReader(pickle.Unpickler):
    """Pickle keeps which picture a box is on. A cache may be someone's copy, so only plain data is made from it."""

    def find_class(self, module: str, name: str) -> type:
        found = getattr(sys.modules.get(module), name, None) if module.startswith("seetune.") else None
        if isinstance(found, type) and (issubclass(found, str) or found.__module__ == Conversation.__module__):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a conversation")


class Index:
    """The index file of one data set, open for reading. An entry is named by its position."""

    def __init__(self, path: Path, name: str, files: Sequence[str]) -> None:
        self.name = name
        self._files = files
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._table = reader.read_all()
        last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        self.rows_in_files = int(last.custom_metadata[b"rows_in_files"])
        """The number of rows, also of those beyond `max_samples`, which have no entry."""
        self.firsts = np.flatnonzero(self._table["piece"].to_numpy() == 0)
        """The position of each row. Those of a text's further pieces follow it."""
        self._whole: dict[int, int] = {}
        """For the positions that evaluation has taken uncut, their place in `_whole_table`."""
        self._whole_table = self._table.slice(0, 0)

    def __len__(self) -> int:
        return len(self._table)

    def with_pieces(self, rows: np.ndarray) -> np.ndarray:
        """Returns the positions of all entries of the rows with those numbers, in their order."""
        counts = np.diff(self.firsts, append=len(self))[rows]
        return np.repeat(self.firsts[rows] - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())

    def column(self, name: str) -> np.ndarray:
        values = self._table[name].to_numpy()
        if self._whole:
            values = values.copy()
            values[list(self._whole)] = self._whole_table[name].to_numpy()
        return values

    def keep_whole(self, positions: np.ndarray) -> None:
        """Switches those entries to their uncut rows. One that is beyond the model's context has the length 0."""
        is_cut = self._table["whole"].is_valid().to_numpy()
        if cut := sorted({*self._whole, *positions[is_cut[positions]].tolist()}):
            stored = (pa.py_buffer(self._table["whole"][position].as_py()) for position in cut)
            self._whole_table = pa.Table.from_batches(pa.ipc.read_record_batch(one, SCHEMA) for one in stored)
            self._whole = {position: place for place, position in enumerate(cut)}

    def items(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns one position and one value for each item in a column of lists."""
        lists = self._table[name]
        return pc.list_parent_indices(lists).to_numpy(), pc.list_flatten(lists).to_numpy()

    def field_uses(self) -> Counter[tuple[str, str]]:
        """Counts the rows that have each path with each use."""
        uses: Counter[tuple[str, str]] = Counter()
        for alike in pc.value_counts(self._table["fields"]).to_pylist():
            uses.update(dict.fromkeys(map(tuple, json.loads(alike["values"])), alike["counts"]))
        return uses

    def counts(self, name: str, positions: np.ndarray) -> Counter[Any]:
        """Counts the values that those entries have in a column."""
        counted = pc.value_counts(self._table[name].take(positions)).to_pylist()
        return Counter({alike["values"]: alike["counts"] for alike in counted})

    def _value(self, name: str, position: int) -> Any:
        if position in self._whole:
            return self._whole_table[name][self._whole[position]].as_py()
        return self._table[name][position].as_py()

    def origin(self, position: int) -> Origin:
        file, row = (self._table[name][position].as_py() for name in ("file", "row"))
        return Origin(self.name, self._files[file], row)

    def positions_of(self, places: Sequence[tuple[str, int]]) -> np.ndarray:
        """Returns the position of each row that is given by its file and its number there, or else -1."""
        numbers = {file: number for number, file in enumerate(self._files)}
        wanted = np.array([numbers.get(file, -1) << 40 | row for file, row in places], dtype=np.int64)
        own = self._table["file"].to_numpy().astype(np.int64) << 40 | self._table["row"].to_numpy()
        return np.where(np.isin(wanted, own), np.searchsorted(own, wanted), -1)

    def example(self, position: int) -> Example:
        origin = self.origin(position)
        ids = np.frombuffer(self._value("input_ids", position), dtype=np.int32)
        learned = np.frombuffer(self._value("learned", position), dtype=np.bool_)
        sequences, start = [], 0
        for length, answer_start, media in json.loads(self._value("sequences", position)):
            own = slice(start, start + length)
            sequences.append(TokenSequence(origin, ids[own], learned[own], tuple(map(_media, media)), answer_start))
            start += length
        label = np.frombuffer(self._value("label", position), dtype=np.int32)
        stored = self._value("objects", position)
        objects = None if stored is None else tuple(json.loads(stored))
        accepted, written = tuple(self._value("accepted", position)), self._unpickled("written", position)
        good = not self._value("bad", position) if self._value("marked", position) else None
        return Example(tuple(sequences), label, accepted, objects, written, good)

    def versions(self, position: int) -> Sequence[Conversation]:
        return self._unpickled("versions", position) or ()

    def _unpickled(self, name: str, position: int) -> Any:
        stored = self._value(name, position)
        return _ConversationReader(io.BytesIO(stored)).load() if stored else None

    def problems(self) -> Iterator[tuple[int, list[Problem]]]:
        """Yields the positions that have findings, each with its findings."""
        start = 0
        for batch in self._table.select(["file", "row", "findings"]).to_batches():
            if batch["findings"].null_count < len(batch):
                for position, entry in enumerate(batch.to_pylist(), start):
                    findings = self._value("findings", position) if position in self._whole else entry["findings"]
                    if findings:
                        place = self._files[entry["file"]], entry["row"]
                        yield position, [Problem(*place, *finding) for finding in json.loads(findings)]
            start += len(batch)

    def media_unchanged(self, read_touched: bool = False) -> Iterator[bool]:
        """Yields one answer per chunk of rows, so that the caller can show progress."""
        holds = is_as_seen_inside if own_folders() else is_as_seen
        for chunk in self._table["looked_at"].chunks:
            rows = json.loads(f"[{','.join(chunk.drop_null().to_pylist())}]")
            distinct = {(path, *seen) for row in rows for path, seen in row.items()}
            yield all(holds(path, Sighting(*seen), read_touched) for path, *seen in distinct)
