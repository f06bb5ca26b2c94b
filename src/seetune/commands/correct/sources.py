"""A row that `eval` or `audit` has named, read again from the run's data."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seetune.config.dialects.arguments import ConfigSource, key_of
from seetune.config.runs import DATA_NAMES, OpenedRun, open_run, results_folder, row_settings
from seetune.config.stored_yaml import escaped
from seetune.core import files
from seetune.core.conversation import Conversation, Visual
from seetune.core.errors import BadRow, ConfigError, DataError
from seetune.core.events import ignore
from seetune.core.folders import all_readable
from seetune.data.content import content_of
from seetune.data.indexing import read_one
from seetune.data.labels.questions import with_classes
from seetune.inference.tasks import trained_task

_RESULTS = (files.EVALUATION_FILE, files.AUDIT_FILE)
_WHOLE = {"eval_dataset": None, "val_size": 1, "split_by": "media", "seed": 0}
"""With a split, the training data is found as `eval` finds it. The split itself is never made."""


@dataclass(frozen=True)
class Place:
    """A row's file, and its number there."""

    file: str
    row: int

    def __str__(self) -> str:
        return f"{self.file} row {self.row}"


def read_row(source: ConfigSource, overrides: Mapping[str, Any], run: OpenedRun, place: Place) -> Conversation:
    """Looks in the data that the overrides name, or else in that of the run and of its evaluations."""
    finder = _Finder(run, place)
    is_named = not DATA_NAMES.isdisjoint(map(key_of, overrides))
    failures: list[str] = []
    for keys in [{} if "eval_dataset" in overrides else _WHOLE] if is_named else finder.data_settings():
        try:
            row = finder.find_in(open_run(source, escaped(keys) | dict(overrides), with_data=True))
        except ConfigError as error:  # another of the data sets may have the row
            failures.append(str(error))
            continue
        except BadRow as bad:
            raise DataError(f"{place}: {bad.message}") from None
        if row and (is_named or finder.is_as_scored(row)):
            return row
        if row:
            fix = "Run eval and audit again or, for the row as it is now, name its data as dataset or eval_dataset."
            failures.insert(0, f"{place} has changed since the model answered it. {fix}")
    missing = f"The run's data has no {place}. For a row of other data, name that as dataset or eval_dataset."
    raise DataError([*failures, missing][0])


class _Finder:
    def __init__(self, run: OpenedRun, place: Place) -> None:
        self._record, self._place = run.record, place
        self._started_in = run.record.working_directory if run.record else "."
        self._meant = self._spellings(place.file)
        self._evaluations: list[dict[str, Any]] = []
        self._audit: dict[str, Any] = {}
        if run.folder:
            folder = results_folder(run.folder)
            newest, self._audit = map(files.read_versioned, all_readable(folder / name for name in _RESULTS))
            self._evaluations = [newest, *newest.get("earlier", ())]
        self._suspects: list[dict[str, Any]] = self._audit.get("suspects", [])

    def data_settings(self) -> Iterator[dict[str, Any]]:
        """Yields the keys that find each set of rows. Stored keys of any other kind are left out."""
        trained = self._record.settings if self._record else {}
        scored = [one["row_settings"] for one in self._evaluations if one.get("row_settings")]
        audited = dict.fromkeys(one["dataset"] for one in self._suspects if self._is_it(one))
        named = [
            trained | keys for name in audited for keys in (_WHOLE | {"dataset": [name]}, {"eval_dataset": [name]})
        ]
        seen = []
        for flat in (*scored, trained | _WHOLE, trained, *named):
            keys = {"eval_dataset": None} | row_settings({"dataset": None, **_WHOLE} | flat, self._started_in)
            if any(map(keys.get, DATA_NAMES)) and keys not in seen:
                seen.append(keys)
                yield keys

    def find_in(self, run: OpenedRun) -> Conversation | None:
        specs = with_classes(run.config, trained_task(self._record), ignore)
        rows = (read_one(spec, run.config, self._is_its_file, self._place.row, ignore) for spec in specs)
        return next(filter(None, rows), None)

    def is_as_scored(self, row: Conversation) -> bool:
        """A number means another row once lines are added or removed above it."""
        rows = (one for evaluation in self._evaluations for one in evaluation.get("rows", ()))
        evaluated = {one["content"] for one in rows if "content" in one and self._is_it(one["tuned"])}
        listed = zip(self._suspects, self._audit.get("contents", ()), strict=False)
        audited = {content for one, content in listed if self._is_it(one)}
        if evaluated or audited:  # nothing says which of the two the user has looked at
            return all(f"{content_of(row):x}" in contents for contents in (evaluated, audited) if contents)
        # An earlier release's audit has only the names of the pictures.
        visuals = (item for turn in row.turns[:-1] for item in turn.content if isinstance(item, Visual))
        names = [Path(next(filter(None, one.urls), one.files[0])).name for one in visuals]
        shown = [[Path(file).name for file in one["media"]] for one in self._suspects if self._is_it(one)]
        return not shown or names in shown

    def _is_it(self, answer: Mapping[str, Any]) -> bool:
        return answer["row"] == self._place.row and self._is_its_file(answer["file"])

    def _is_its_file(self, name: str) -> bool:
        return not self._meant.isdisjoint(self._spellings(name))

    def _spellings(self, name: str) -> set[str]:
        """Training names its files from the folder that it was started in, and `eval` from its own."""
        return {os.path.realpath(Path(start, name)) for start in (".", self._started_in)}
