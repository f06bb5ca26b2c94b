"""The problems of rows as a table in the cache. One worker writes it, and another takes a page's from it."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from seetune.core.cache import cache_folder, cache_writing
from seetune.core.digests import file_digest
from seetune.core.errors import DataError
from seetune.core.events import Reporter, Working, without_notes
from seetune.core.files import encoded, replacing
from seetune.core.findings import Problem
from seetune.data.corpus import Corpus
from seetune.data.formats.columns import known_fields
from seetune.data.sources.records import open_sources
from seetune.server.ui.data.shown import Group, Remark, field_texts

QUOTED_ROWS = 1000
"""Of each kind of error. Later rows show only their message, since all their fields would be a copy of the data."""
KEPT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Problems:
    """They are in the order of their rows."""

    table: pa.Table

    def ids(self, group: str = "") -> np.ndarray:
        """Returns the example id of each problem, or of each in that group. `error:` stands for all errors."""
        ids = self.table["id"].to_numpy()
        if not group:
            return ids
        matches = pc.starts_with if group.endswith(":") else pc.equal
        return ids[matches(self.table["group"], group).to_numpy()]

    def of_row(self, example_id: int) -> tuple[list[Remark], dict[str, str]]:
        """Returns a row's problems, and the fields of one that cannot be used."""
        start, end = np.searchsorted(self.ids(), [example_id, example_id + 1]).tolist()
        own = self.table.slice(start, end - start).to_pylist()
        remarks = [Remark(one["group"].partition(":")[0], one["message"].decode()) for one in own]
        return remarks, json.loads(next((one["fields"] for one in own if one["fields"]), "{}"))

    def groups(self) -> list[Group]:
        """Returns errors before warnings, and the commonest first."""
        counts = self.table.group_by("group").aggregate([("id", "count_distinct")]).to_pylist()
        named = ((one["group"].partition(":"), one["id_count_distinct"]) for one in counts)
        groups = [Group(severity, kind, rows) for (severity, _, kind), rows in named]
        return sorted(groups, key=lambda group: (group.severity != "error", -group.rows, group.kind))

    def store(self) -> str:
        """Returns the file, which is named by its content. Old files go, since only an open page reads one."""
        folder = cache_folder("problems")
        for old in folder.glob("*.arrow"):
            with suppress(OSError):
                if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                    old.unlink()
        with cache_writing(folder), replacing(folder / "new") as partial:
            feather.write_feather(self.table, partial, "uncompressed", chunksize=max(len(self.table), 1))
            return str(partial.replace(folder / f"{file_digest(partial)}.arrow"))


def stored_problems(file: str) -> Problems:
    try:
        return Problems(feather.read_table(file, memory_map=True))
    except (OSError, pa.ArrowException):
        raise DataError(f"{file} has left the cache. Check the data again.") from None


def problems_of(corpus: Corpus, problems: Sequence[Problem], fields: dict[tuple[str, int], str]) -> Problems:
    ids = corpus.ids_of(problems)
    table = {
        "id": pa.array(ids, pa.int64()),
        "group": pa.array([f"{one.severity}:{one.kind}" for one in problems], pa.large_string()),
        "message": pa.array([encoded(one.message) for one in problems], pa.large_binary()),
        "fields": pa.array([fields.get((one.file, one.row)) for one in problems], pa.large_string()),
    }
    return Problems(pa.table(table).filter(pa.array(ids >= 0)).sort_by("id"))


def fields_of_bad_rows(corpus: Corpus, problems: Sequence[Problem], report: Reporter) -> dict[tuple[str, int], str]:
    """Reads the files again, since the index has nothing of such a row. Returns JSON by the row's file and number."""
    by_kind: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        if problem.severity == "error" and len(by_kind[problem.kind]) < QUOTED_ROWS:
            by_kind[problem.kind].append(problem)
    wanted: dict[str, set[int]] = defaultdict(set)
    for problem in (problem for own in by_kind.values() for problem in own):
        wanted[problem.file].add(problem.row)
    config, found = corpus.config, {}
    for spec in (*config.train_sets, *config.eval_sets):
        if spec.labels or wanted.keys().isdisjoint(spec.files):
            continue
        plain = not config.stage.has_answers
        for source in open_sources(spec, known_fields(spec), config.model, without_notes(report), plain):
            rows = wanted.pop(source.name, set())
            for row, (record, _share) in enumerate(islice(source.records(), max(rows, default=0)), start=1):
                if row % 1000 == 0:
                    report(Working("reading the bad rows", done=row, total=max(rows)))
                if row in rows:
                    found[source.name, row] = json.dumps(field_texts(record))
    return found
