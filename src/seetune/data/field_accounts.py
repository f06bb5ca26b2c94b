"""What became of the fields of each data set, and whether the settings name fields that no row has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seetune.config.datasets import DatasetSpec
from seetune.config.schema import RowSettings
from seetune.core.errors import DataError, did_you_mean
from seetune.core.events import Note, Reporter
from seetune.core.findings import Account
from seetune.data.formats.fields import IGNORED, LEFT_OUT, SEEN, last_name, names_in, plain_path
from seetune.data.formats.layouts import PROMPT_KEY
from seetune.data.index import Index

MOST_NAMES = 200
"""For each use. Rows that have data for names could otherwise fill the report."""


@dataclass(frozen=True)
class _Found:
    """The fields of the sets that one `columns` applies to."""

    paths: set[str]
    complete: bool
    """False if rows beyond `max_samples` were not looked at."""


def account_for_fields(
    sets: Sequence[tuple[DatasetSpec, Index, Account]], settings: RowSettings, report: Reporter
) -> None:
    found = []
    for spec, index, account in sets:
        uses = index.field_uses()
        _fill(account, uses)
        found.append(_Found({path for path, _ in uses}, len(index.firsts) == index.rows_in_files))
        if spec.registered:
            _require(spec.columns, found[-1:], f"The entry {spec.name} of dataset_info.json", report)
    by_path = [one for one, (spec, _, _) in zip(found, sets, strict=True) if not spec.registered]
    if by_path:
        _require(settings.columns, by_path, "columns", report)
    elif settings.columns and sets:
        report(Note("columns: no effect, because each data set has its own in dataset_info.json.", warning=True))
    known = {part for one in found for path in one.paths for part in _spellings(path)}
    if known and (idle := [name for name in settings.ignore_columns if plain_path(name) not in known]):
        report(Note(f"ignore_columns: no effect for {', '.join(idle)}, which no row has filled."))
    if known and settings.prompt and not any(PROMPT_KEY in one.paths for one in found):
        report(Note("prompt: no effect, because every row has a question of its own.", warning=True))


def report_media_free(accounts: Sequence[Account], report: Reporter) -> None:
    for name in dict.fromkeys(account.dataset for account in accounts if account.kept and not account.with_media):
        report(Note(f"No row of {name} has a picture or a video. If some should, map them under columns.", True))


def _spellings(path: str) -> tuple[str, str]:
    return plain_path(path), last_name(path)


def _fill(account: Account, uses: Counter[tuple[str, str]]) -> None:
    by_use: dict[str, dict[str, int]] = {}
    for (path, use), rows in uses.items():
        by_use.setdefault(use, {})[path] = rows
    kept = {use: _commonest(paths) for use, paths in by_use.items() if use != SEEN}
    account.ignored, account.left_out = kept.pop(IGNORED, {}), list(kept.pop(LEFT_OUT, {}))
    account.fields = {column: list(paths) for column, paths in kept.items()}


def _commonest(rows_by_path: dict[str, int]) -> dict[str, int]:
    return rows_by_path if len(rows_by_path) <= MOST_NAMES else dict(Counter(rows_by_path).most_common(MOST_NAMES))


def _require(columns: Mapping[Any, str], found: list[_Found], where: str, report: Reporter) -> None:
    paths = sorted({path for one in found for path in one.paths} - {PROMPT_KEY})
    present = set(map(plain_path, paths))
    for column, names in columns.items():
        if not paths or plain_path(names) in present:
            continue
        for name in names_in(names):
            if plain_path(name) in present:
                continue
            fault = f"{where} has {column}: {name}, but no row"
            hint = did_you_mean(name, paths) or f" The rows have {', '.join(paths):.400}."
            if all(one.complete for one in found):
                raise DataError(f"{fault} has that field.{hint}")
            report(Note(f"{fault} within max_samples has that field.{hint}", warning=True))
