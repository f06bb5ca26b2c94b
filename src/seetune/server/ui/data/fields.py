"""The fields of the first rows with what each is read as, and how the draft maps one. It needs no model."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from pydantic import TypeAdapter, ValidationError

from seetune.config.datasets import COLUMNS, Columns, DatasetSpec
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import RunConfig
from seetune.core.conversation import Origin
from seetune.core.errors import BadRow, ConfigError, DataError
from seetune.core.events import Alive, Reporter, without_notes
from seetune.data.formats.fields import IGNORED, LEFT_OUT, SEEN, Ledger
from seetune.server.ui.data.inputs import Inputs, names_in
from seetune.server.ui.data.shown import MOST_FIELDS, field_texts
from seetune.server.ui.draft import settings_of, with_key

LOOKED_AT_ROWS = 24
_COLUMNS: TypeAdapter[dict[str, str]] = TypeAdapter(Columns)


@dataclass
class Survey:
    examples: dict[str, str] = field(default_factory=dict)
    """A value of each field."""
    uses: dict[str, str] = field(default_factory=dict)
    """What the fields that are read are read as."""
    is_stuck: bool = False
    """Whether some data set has rows, and none of them can be read."""
    takes_prompt: bool = False


def survey(report: Reporter, inputs: Inputs) -> Survey:
    """Data that cannot be found has no fields, and the check says why."""
    found = Survey()
    with suppress(ConfigError, DataError):
        config = resolve(inputs.settings | ({} if inputs.has_model else {"model_name_or_path": "none"}))[0]
        for spec in (*config.train_sets, *config.eval_sets):
            if spec.labels:
                found.takes_prompt = True
            else:
                _look_at(spec, config, found, without_notes(report))
    return found


def _look_at(spec: DatasetSpec, config: RunConfig, found: Survey, report: Reporter) -> None:
    # Only here, since the server has no use for the readers and their libraries.
    from seetune.data.conversations import to_conversation
    from seetune.data.media.finder import MediaFinder

    def warn(kind: str, _message: str) -> None:
        found.takes_prompt |= kind == "no_question"

    rows, sound = list(islice(_records(spec, config, report), LOOKED_AT_ROWS)), 0
    for origin, roots, record in rows:
        report(Alive())
        ledger, finder = Ledger(config.rows.ignore_columns), MediaFinder(roots, config.media, warn)
        how = config.stage.row_kind, config.rows, config.data.split_field, ledger, config.stage
        with suppress(BadRow):
            to_conversation(record, origin, spec, finder, warn, *how)
            sound += 1
        nested = {path: "" for path, use in ledger.uses if use == IGNORED}
        for name, text in chain(field_texts(record).items(), nested.items()):
            if name in found.examples or len(found.examples) < MOST_FIELDS:
                found.examples[name] = found.examples.get(name) or text
        found.uses |= {path: use for path, use in ledger.uses if use not in (IGNORED, LEFT_OUT, SEEN)}
    found.is_stuck |= bool(rows) and not sound


def _records(spec: DatasetSpec, config: RunConfig, report: Reporter) -> Iterator[tuple[Origin, tuple[str, ...], Any]]:
    """A table is read even if no name in its header is known."""
    from seetune.data.formats.columns import known_fields
    from seetune.data.sources.files import unknown_header
    from seetune.data.sources.records import open_sources

    known, plain = known_fields(spec), not config.stage.has_answers
    if not spec.hub and not (plain and spec.files[0].lower().endswith(".txt")):
        known |= {name.strip().casefold() for name in unknown_header(spec.files[0], known, spec.encoding, spec.sheet)}
    for source in open_sources(spec, known, config.model, report, plain):
        for row, (record, _share) in enumerate(islice(source.records(), LOOKED_AT_ROWS), start=1):
            if not isinstance(record, BadRow):
                yield Origin(spec.name, source.name, row), source.media_roots, record


def chosen_uses(settings: dict[str, Any], known: Collection[str] = ()) -> dict[str, str]:
    """Returns the column of each field that the settings map, or `LEFT_OUT`. A `known` name may hold commas."""
    uses = {name: column for column, names in _columns_of(settings).items() for name in _split(names, known)}
    return uses | dict.fromkeys(names_in(settings, "ignore_columns"), LEFT_OUT)


def _columns_of(settings: dict[str, Any]) -> dict[str, str]:
    """A value that is refused has none, and the check says why."""
    with suppress(ValidationError):
        return _COLUMNS.validate_python(settings.get("columns") or {})
    return {}


def _split(names: str, known: Collection[str]) -> list[str]:
    return [names] if names in known else [name.strip() for name in names.split(",")]


def without_uses(draft: str) -> str:
    return with_key(with_key(draft, "columns", None), "ignore_columns", None)


def with_use(draft: str, name: str, use: str) -> str:
    """Returns the draft in which that field is read as a column, is `LEFT_OUT`, or else is read by its name."""
    if use not in (*COLUMNS, LEFT_OUT, ""):
        raise ConfigError(f"there is no column {use!r:.40}.", "columns")
    settings = settings_of(draft)
    before = chosen_uses(settings, [name])
    by_use: dict[str, list[str]] = {}
    for own, chosen in (before | {name: use}).items():
        by_use.setdefault(chosen, []).append(own)
    # A column that this does not touch stays as it is written, since its field's name may hold a comma.
    columns = _columns_of(settings)
    for column in {before.get(name, ""), use} & {*COLUMNS}:
        columns[column] = ",".join(by_use.get(column, ()))
    columns = {column: names for column, names in columns.items() if names}
    return with_key(with_key(draft, "columns", columns or None), "ignore_columns", by_use.get(LEFT_OUT))
