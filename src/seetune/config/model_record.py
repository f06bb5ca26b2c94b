"""What a result, a checkpoint or an export says about itself. It is data: nothing in it is interpolated or run."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from seetune.config.paths import with_subfolder
from seetune.config.schema import SECTION_OF, ModelSettings, RunConfig
from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.core.manifest import read_manifest
from seetune.core.source import ModelSource

FORMAT_1_DEFAULTS = {"cutoff_len": 2048, "on_overlong": "trim", "logging_steps": 500, "eval_dataset": []}
"""Format 1 does not say which of its values were defaults. A key whose default changes must stand here."""
BEFORE_THE_KEY = {"split_by": "row", "box_frame": "model", "folder_splits": False, "box_format": "list"}
"""What a run did that was stored before one of these keys existed. Other new keys do so at their default."""


class ModelRecord(BaseModel):
    """The settings and the origin that are stored with a model's weights."""

    format_version: int = files.FORMAT_VERSION
    settings: dict[str, Any]
    defaults: list[str] = []
    """The keys whose value was the default of its time."""
    working_directory: str = "."
    """Relative paths in the settings start there."""
    source: ModelSource | None = None
    """What training started from. Format 1 does not know."""
    reference: ModelSource | None = None
    """The reference model of the stage, if it was another."""
    run: dict[str, Any] = {}
    """As in run.json. An export has only the `traits` and the `task` of its rows."""

    @property
    def rests_on(self) -> ModelSource | None:
        """For an adapter, the model under it: the source without the adapter that it continued."""
        return self.source.with_first(self.merged_adapters) if self.source else None

    @property
    def merged_adapters(self) -> int:
        """How many adapters lie under this one."""
        given = len(self.settings.get("adapter_name_or_path") or ())
        return given if self.settings.get("create_new_adapter") else max(given - 1, 0)

    def with_its_defaults(self, config: RunConfig) -> RunConfig:
        """Returns the settings with the defaults of the run's time, so that a later default does not change the run."""
        changes: dict[str, Any] = {}
        for section in config.sections.values():
            kind = type(section)
            unset = (kind.model_fields.keys() - section.model_fields_set) & {*self.defaults} & self.settings.keys()
            stored = kind.model_validate(section.model_dump() | {key: self.settings[key] for key in unset})
            changes |= {key: getattr(stored, key) for key in unset if getattr(stored, key) != getattr(section, key)}
        return config.with_changes(**changes)


def keys_at_default(config: RunConfig) -> list[str]:
    return [key for key in config.flat() if not config.changed(key)]


def model_in(folder: Path, trained_with: ModelSettings) -> ModelSettings:
    """Returns the settings that name the model which a run has saved in the folder."""
    base = trained_with.without_adapters()
    if not (folder / files.ADAPTER_CONFIG).exists():
        return base.model_copy(update={"model_name_or_path": str(folder), "model_revision": "main"})
    merged = trained_with.adapter_name_or_path
    if not trained_with.create_new_adapter:  # the folder's adapter has taken the place of the last one
        merged = merged[:-1]
    below = [with_subfolder(name, trained_with.adapter_folder) for name in merged]
    return base.model_copy(update={"adapter_name_or_path": (*below, str(folder))})


def with_earlier_tokens(config: RunConfig) -> RunConfig:
    """Adds the continued adapter's tokens, which the base lacks. They come first, in the order of their rows."""
    model, settings = config.model, config.prompt
    if not (config.output.do_train and model.adapter_name_or_path):
        return config
    folder = Path(model.adapter_name_or_path[-1], model.adapter_folder or "").expanduser()
    record = read_record(folder) if folder.is_dir() else None
    stored = record.settings if record else {}
    plain, special = tuple(stored.get("add_tokens") or ()), tuple(stored.get("add_special_tokens") or ())
    earlier = {*plain, *special}
    resized = bool(stored.get("resize_vocab"))
    if not (earlier or resized):
        return config
    new_plain = tuple(token for token in settings.add_tokens if token not in earlier)
    new_special = tuple(token for token in settings.add_special_tokens if token not in earlier)
    if special and new_plain:
        raise ConfigError(
            f"add_tokens: {new_plain[0]} would take the row of {special[0]}, which {folder} has added. List it under "
            "add_special_tokens, or export that adapter and train the export."
        )
    changed = config.with_changes(
        add_tokens=plain + new_plain,
        add_special_tokens=special + new_special,
        resize_vocab=resized or settings.resize_vocab,
    )
    # A key that was not given stays unset, so that a resumed run keeps the value that it began with.
    changed.prompt.model_fields_set.intersection_update(settings.model_fields_set)
    return changed


def read_record(folder: Path) -> ModelRecord | None:
    """Reads a folder's record. It returns None for a folder that another tool wrote."""
    record = _stored_record(folder)
    if record is None:
        return None
    added = {key: value for key, value in BEFORE_THE_KEY.items() if key not in record.settings}
    return record.model_copy(update={"settings": record.settings | added, "defaults": [*record.defaults, *added]})


def _stored_record(folder: Path) -> ModelRecord | None:
    path = next((folder / n for n in (files.MODEL_FILE, files.EXPORT_FILE) if (folder / n).exists()), None)
    try:
        if path is None and files.MODEL_FILE not in read_manifest(folder):
            return _record_of_format_1(folder)
        return ModelRecord.model_validate(files.read_versioned(path or folder / files.MODEL_FILE))
    except (ValidationError, TypeError, AttributeError, KeyError):
        raise ConfigError(
            f"{path or folder / files.MODEL_FILE} is missing or damaged, so nothing says how this model was trained. "
            "Restore it, or name another checkpoint."
        ) from None


def _record_of_format_1(folder: Path) -> ModelRecord | None:
    """Reads format 1, whose settings lie once in the output folder and are those of the last run started there."""
    state = files.read_versioned(folder / files.STATE_FILE)
    if not state:
        return run_of_format_1(folder)
    record = run_of_format_1(folder.resolve().parent) or ModelRecord(format_version=1, settings={})
    if record.run.get("run_id") != state["progress"]["run_id"]:
        record = ModelRecord(format_version=1, settings={}, working_directory=record.working_directory)
    own = {key: value for key, value in state["identity"].items() if key in SECTION_OF}
    return _with_settings(record, record.settings | own)


def run_of_format_1(output: Path) -> ModelRecord | None:
    """Reads a run of format 1 from its own files or, once a later start has replaced those, from their copy."""
    copy = files.read_versioned(output / files.FORMAT_1_RUN)
    if copy:
        return ModelRecord.model_validate(copy)
    run = files.read_versioned(output / files.RUN_FILE)
    if run.get("format_version") != 1 or not (output / files.CONFIG_FILE).exists():
        return None
    record = ModelRecord(format_version=1, settings={}, working_directory=run.get("working_directory", "."), run=run)
    return _with_settings(record, _settings_of_format_1(output / files.CONFIG_FILE))


def _with_settings(record: ModelRecord, settings: dict[str, Any]) -> ModelRecord:
    defaults = [key for key, value in FORMAT_1_DEFAULTS.items() if settings.get(key) == value]
    return record.model_copy(update={"settings": settings, "defaults": defaults})


def _settings_of_format_1(path: Path) -> dict[str, Any]:
    try:
        stored = dict(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}, which says how the model was trained: {error}\nRestore it.") from None
    return {key: value.replace("\\${", "${") if isinstance(value, str) else value for key, value in stored.items()}
