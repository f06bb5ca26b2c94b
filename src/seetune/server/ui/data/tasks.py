"""The jobs of the workers `check` and `rows`. Each imports torch itself, since the server imports this file."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seetune.config.datasets import DatasetSpec
from seetune.config.dialects.llamafactory import resolve
from seetune.config.own_code import names_code
from seetune.config.schema import RunConfig
from seetune.core.errors import SeetuneError, system_failures_explained
from seetune.core.events import Reporter, without_notes
from seetune.core.results import CheckResult
from seetune.server.ui.data.inputs import Inputs
from seetune.server.ui.data.shown import PAGE_ROWS, Checked, Page, Wish
from seetune.server.ui.draft import leaves_validation_unused

if TYPE_CHECKING:
    from seetune.server.ui.data.cards import Pages

FIRST_BYTES = 64 * 2**20
"""The first rows come from as many files as it takes to fill this, since each file is read whole for its digest."""
HELD_CHECKS = 2
_held: dict[float, "Pages"] = {}
"""The rows of the checks that were paged last, by their start."""


def check(report: Reporter, inputs: Inputs) -> Iterator[Checked]:
    """Yields what the index knows, and then all that `seetune check` finds. A refusal is a result too."""
    started = time.time()
    try:
        with system_failures_explained():
            yield from _checks(report, started, inputs.settings)
    except SeetuneError as error:
        yield Checked(started, CheckResult(str(error)))


def _checks(report: Reporter, started: float, settings: dict[str, Any]) -> Iterator[Checked]:
    """Only Start may run the code that a draft names, since opening a file must be harmless."""
    config, notes = resolve(settings)  # a refusal need not wait for the imports
    has_code, own_validation = names_code(config.flat()), leaves_validation_unused(config, settings)

    from seetune.commands.check import check_inputs
    from seetune.commands.inputs import read_inputs
    from seetune.server.ui.data.problems import fields_of_bad_rows, problems_of

    family, model_spec, corpus = read_inputs(config, notes, report)
    of_index = list(corpus.problems())
    fields = fields_of_bad_rows(corpus, of_index, report)

    def checked(result: CheckResult) -> Checked:
        problems = problems_of(corpus, result.problems, fields)
        general = [one for one in result.problems if not one.row and one.message != result.refusal]
        file, groups = problems.store(), problems.groups()
        return Checked(started, replace(result, problems=[]), file, groups, general, has_code, own_validation)

    yield checked(CheckResult(None, problems=of_index, datasets=list(corpus.accounts)))
    del of_index
    yield checked(check_inputs(family, model_spec, corpus, False, "the settings", report, tries_rewards=not has_code))


def page(report: Reporter, inputs: Inputs, started: float, problems_file: str, wish: Wish) -> Page:
    """Opens the index that the check with that start has built, and holds it for further pages."""
    from seetune.commands.inputs import read_inputs
    from seetune.server.ui.data.cards import Pages
    from seetune.server.ui.data.problems import stored_problems

    if started not in _held:
        config = resolve(inputs.settings)[0].with_changes(overwrite_cache=False)
        family, _, corpus = read_inputs(config, [], without_notes(report))
        _held[started] = Pages(corpus, family, is_whole=True)
    _held[started] = _held.pop(started)
    for old in list(_held)[:-HELD_CHECKS]:
        del _held[old]
    return _held[started].page(wish, stored_problems(problems_file), report)


def first_page(report: Reporter, inputs: Inputs, wish: Wish) -> Page:
    """Indexes only the rows up to that page. `max_samples` alone would still count all the others."""
    # One more tells whether a page follows. A refusal here need not wait for the imports.
    config = _start_of(resolve(inputs.settings)[0], max(wish.page * PAGE_ROWS, wish.row + PAGE_ROWS) + 1)

    from seetune.commands.inputs import read_inputs
    from seetune.server.ui.data.cards import Pages
    from seetune.server.ui.data.problems import fields_of_bad_rows, problems_of

    family, _, corpus = read_inputs(config, [], without_notes(report))
    found = list(corpus.problems())
    problems = problems_of(corpus, found, fields_of_bad_rows(corpus, found, report))
    return Pages(corpus, family, is_whole=False).page(wish, problems, report)


def _start_of(config: RunConfig, rows: int) -> RunConfig:
    """With a row beyond `max_samples`, a mapped field that only later rows have is no error."""

    def start(spec: DatasetSpec) -> DatasetSpec:
        first_rows = min(spec.first_rows or rows + 1, rows + 1)
        update = {"files": _first_files(spec), "first_rows": first_rows, "num_samples": None, "share": 1}
        return spec.model_copy(update=update)

    sets = {name: tuple(map(start, getattr(config, name))) for name in ("train_sets", "eval_sets")}
    most = min(config.data.max_samples or rows, rows)
    return config.with_changes(max_samples=most, val_size=0, mix_strategy="concat").model_copy(update=sets)


def _first_files(spec: DatasetSpec) -> tuple[str, ...]:
    if spec.hub or spec.labels:
        return spec.files
    sizes = accumulate(Path(file).stat().st_size for file in spec.files)
    return spec.files[: next((n for n, size in enumerate(sizes, start=1) if size > FIRST_BYTES), None)]
