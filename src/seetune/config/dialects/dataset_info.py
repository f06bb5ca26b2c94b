"""Turns the names and paths of data sets into `DatasetSpec`s, through LLaMA-Factory's dataset_info.json."""

import json
import os
import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from seetune.config.datasets import COLUMNS, IN_MEMORY, Column, DatasetSpec, FieldNames, HubSource
from seetune.config.dialects.data_files import REGISTRY, find_files, has_training_split, is_there
from seetune.config.dialects.dataset_names import DatasetName, parse_name
from seetune.config.dialects.stage_names import ENTRY_KEYS, check_entry
from seetune.config.rules import NEED_EVALUATION_ROWS
from seetune.config.schema import RunConfig
from seetune.config.stages.base import StageSettings
from seetune.config.values import Encoding, Word
from seetune.core.errors import ConfigError, did_you_mean
from seetune.core.events import Note
from seetune.core.files import CORRECTIONS_FILE
from seetune.core.folders import OutsideError, require_readable
from seetune.core.hubs import uses_modelscope
from seetune.core.text import Undecodable, read_text

Key = Literal["dataset", "eval_dataset"]
Tag = Literal["role_tag", "content_tag", "user_tag", "assistant_tag", "system_tag", "function_tag", "observation_tag"]


class Entry(BaseModel):
    """One entry of dataset_info.json."""

    model_config = ConfigDict(extra="allow")

    file_name: str | None = Field(None, validation_alias=AliasChoices("file_name", "annotation_path"))
    data_path: str | None = None
    """The folder of its media. With `annotation_path`, an entry of qwen-vl-finetune's can be copied as it is."""
    hf_hub_url: str | None = None
    ms_hub_url: str | None = None
    om_hub_url: str | None = None
    script_url: str | None = None
    cloud_file_name: str | None = None
    formatting: Annotated[Literal["alpaca", "sharegpt", "openai"], Word] = "alpaca"
    """It is only checked, since each row's own fields tell its layout."""
    subset: str | None = None
    split: str | None = None
    folder: str | None = None
    encoding: Encoding | None = None
    file_sha1: str | None = None
    num_samples: PositiveInt | None = None
    columns: dict[Column, FieldNames | None] = {}
    tags: dict[Tag, str | None] = {}


@dataclass(frozen=True)
class _Named:
    spec: DatasetSpec
    notes: tuple[Note, ...] = ()
    validation: str | None = None
    """The name of the validation split that goes with it."""


def with_validation_splits(config: RunConfig, needs_data: bool) -> RunConfig:
    """Names the training folders' validation splits as eval_dataset, so that the run stores them like any other."""
    if config.data.eval_dataset or "val_size" in config.data.model_fields_set:
        return config
    try:
        names = tuple(dict.fromkeys(one.validation for one in _find("dataset", config) if one.validation))
    except ConfigError:
        if needs_data and config.output.changed(*NEED_EVALUATION_ROWS):
            raise  # or those keys would be blamed for the data that is not there
        return config  # `with_datasets` raises it again
    changed = config.with_changes(eval_dataset=names)
    # The key stays unset, so that a resumed run that began without evaluation rows gets none.
    changed.data.model_fields_set.discard("eval_dataset")
    return changed


def with_datasets(config: RunConfig) -> tuple[RunConfig, list[Note]]:
    """Fills in `train_sets` and `eval_sets`. A registered name wins over a path of the same spelling."""
    found = {"train_sets": _find("dataset", config), "eval_sets": _find("eval_dataset", config)}
    specs = {name: tuple(_with_row_settings(one.spec, config) for one in named) for name, named in found.items()}
    notes = dict.fromkeys(note for named in found.values() for one in named for note in one.notes)
    return config.model_copy(update=specs), list(notes)


def _with_row_settings(spec: DatasetSpec, config: RunConfig) -> DatasetSpec:
    """Corrections, and the rows that labels give, have the usual names. The key columns is for the other sets."""
    if not spec.registered and {Path(file).name for file in spec.files} == {CORRECTIONS_FILE}:
        return spec.model_copy(update={"columns": {}, "encoding": "utf-8"})
    if spec.labels is None:
        return spec
    labels = spec.labels.model_copy(update={"left_out": config.rows.ignore_columns})
    return spec.model_copy(update={"labels": labels, "columns": spec.columns if spec.registered else {}})


def names_files(written: str) -> bool:
    """Returns whether it is a path or a pattern, with or without a split, a count and a share."""
    name = re.sub(r"([#%][0-9]+)+$", "", written)
    return any(is_there(Path(path)) for path in (written, name, name.rpartition("@")[0]) if path)


def _find(key: Key, config: RunConfig) -> list[_Named]:
    data = config.data
    names: tuple[str, ...] = getattr(data, key)
    if not names:
        return []
    registry_file = _registry_file(data.dataset_dir, config.model.hf_hub_token)
    try:
        registry = {} if data.dataset_dir == "ONLINE" else _read_registry(registry_file, data.encoding)
    except OutsideError:
        if not all(names_files(os.path.expanduser(name)) for name in names):  # noqa: PTH111
            raise
        registry = {}
    except Undecodable as error:
        # The encoding is then meant for those files, and the registry only happens to lie there.
        if not all(names_files(os.path.expanduser(name)) for name in names):  # noqa: PTH111
            raise ConfigError(f"{error}. An entry may have an encoding of its own.") from None
        registry = {}
    try:
        return [_named(key, written, config, registry, registry_file) for written in names]
    except OutsideError as error:
        raise OutsideError(error.reason, key) from None


def _named(key: Key, written: str, config: RunConfig, registry: dict[str, Any], registry_file: Path) -> _Named:
    """Finds the data set of one name, whose full form is `place@split#rows%share`."""
    data, columns = config.data, config.rows.columns
    counted, share = _with_share(key, written, registry)
    rows = None if counted in registry else parse_name(counted).rows
    whole = counted.rpartition("#")[0] if rows else counted
    name, split = _with_split(whole, registry)
    roots = (str(Path(data.media_dir or data.dataset_dir).expanduser()), ".")
    reading = data.model_dump(include={"encoding", "folder_splits"})
    spec = DatasetSpec(name=whole, files=(), media_roots=roots, share=share, num_samples=rows, **reading)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises on an unknown user)
    parsed = DatasetName(name) if name in registry else parse_name(name)
    in_memory = path.name.startswith(IN_MEMORY)
    if name in registry:
        return _registered(spec, name, split, registry[name], registry_file, key, config.stage)
    if parsed.hub or (data.dataset_dir == "ONLINE" and not in_memory):
        entry = {f"{hub}_hub_url": parsed.place for hub in ([parsed.hub] if parsed.hub else ["hf", "ms"])}
        written_out = entry | {"subset": parsed.subset, "columns": columns}
        return _registered(spec, name, split, written_out, registry_file, key, config.stage)
    require_readable(path)
    if not is_there(path):
        raise ConfigError(f"{key}: {_not_found(key, whole, registry, registry_file)}")
    shown = path.stem + whole.removeprefix(name) if in_memory else whole
    return _with_files(spec.model_copy(update={"name": shown, "columns": dict(columns)}), name, path, split, key)


def _not_found(key: Key, name: str, registry: dict[str, Any], registry_file: Path) -> str:
    if Path(name).name.startswith(IN_MEMORY):
        return (
            f"these rows were given in Python, and their copy {name} is no longer in the cache. Give the rows as "
            f"{key} again, or name a file as eval_dataset."
        )
    where = f"a name in {registry_file}" if registry else f"a registered name ({registry_file} is missing)"
    if "*" in name:
        return f"'{name}' matches no file, and is not {where}."
    hint = did_you_mean(name, registry)
    if not hint and name.count("/") == 1:
        hint = " For a hub set, set dataset_dir: ONLINE."
    return f"'{name}' is neither a file or folder nor {where}.{hint}"


def _with_files(spec: DatasetSpec, name: str, path: Path, split: str | None, key: Key) -> _Named:
    found = find_files(path, split, key == "eval_dataset", spec.folder_splits, spec.encoding, mapped=bool(spec.columns))
    # The rows of a split's sub-folder may name their media from the top.
    top = (str(path),) if any(path in Path(file).parent.parents for file in found.files) else ()
    update = {
        "files": found.files,
        "sheet": found.sheet,
        "labels": found.labels,
        "media_roots": (*spec.media_roots, *top),
    }
    return _Named(spec.model_copy(update=update), found.notes, f"{name}@validation" if found.has_validation else None)


def _with_split(written: str, registry: dict[str, Any]) -> tuple[str, str | None]:
    name, _, split = written.rpartition("@")
    if not (name and split) or written in registry or is_there(Path(os.path.expanduser(written))):  # noqa: PTH111
        return written, None
    return name, split


def _with_share(key: str, written: str, registry: dict[str, Any]) -> tuple[str, float]:
    match = re.fullmatch(r"(.+)%([0-9]{1,9})", written)
    if match is None or written in registry or os.path.exists(written):  # noqa: PTH110
        return written, 1
    if not 0 < int(match[2]) <= 100:
        raise ConfigError(f"{key}: '{written}' asks for {match[2]}% of the rows. Give a share from 1 to 100.")
    return match[1], int(match[2]) / 100


def _registry_file(folder: str, token: str | None) -> Path:
    if not folder.startswith("REMOTE:"):
        return Path(folder).expanduser() / REGISTRY
    from huggingface_hub import hf_hub_download  # only here, since its import takes a while

    try:
        repository = folder.removeprefix("REMOTE:")
        return Path(hf_hub_download(repository, REGISTRY, repo_type="dataset", token=token))
    except (OSError, ValueError) as error:
        raise ConfigError(f"dataset_dir: cannot fetch {REGISTRY} from {repository}: {error}") from None


def _read_registry(file: Path, encoding: str) -> dict[str, Any]:
    require_readable(file, "dataset_dir")
    if not file.is_file():
        return {}
    try:
        registry = json.loads(read_text(file, encoding))
    except Undecodable:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {file} as JSON: {error}.") from None
    if not isinstance(registry, dict):
        raise ConfigError(f'{file} must be one object, such as {{"my_data": {{"file_name": "my_data.json"}}}}.')
    return registry


def _entry(written: Any, place: str) -> tuple[Entry, tuple[Note, ...]]:
    try:
        entry = Entry.model_validate(written)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        field = ".".join(str(step) for step in error["loc"] if step != "[key]")
        raise ConfigError(f"{place}: {field or 'the entry'} is not allowed. {error['msg']}.") from None
    unknown = [key for key in entry.model_extra or {} if key not in ENTRY_KEYS]
    for key in unknown:
        if key.lower() in (*COLUMNS, *get_args(Tag)):
            holder = "columns" if key.lower() in COLUMNS else "tags"
            raise ConfigError(f"{place}: {key} is not allowed here. Put it under {holder}.")
        if near := get_close_matches(
            key.lower(), [*Entry.model_fields, *ENTRY_KEYS, "annotation_path"], n=1, cutoff=0.75
        ):
            fix = "Give it once." if near[0] == key else f"Did you mean '{near[0]}'?"
            raise ConfigError(f"{place}: {key} is not allowed. {fix}")
    if not unknown:
        return entry, ()
    return entry, (Note(f"{place}: {', '.join(unknown)}: no effect, because entries have no such key."),)


def _registered(
    spec: DatasetSpec, name: str, split: str | None, written: Any, registry_file: Path, key: Key, stage: StageSettings
) -> _Named:
    place = f"{registry_file}, entry '{name}'"
    entry, notes = _entry(written, place)
    if split:  # the entry's count is for its own split
        entry = entry.model_copy(update={"split": split, "num_samples": None})
    check_entry(written, stage, place)
    own_roots = (str(registry_file.parent / Path(entry.data_path).expanduser()),) if entry.data_path else ()
    for root in own_roots:
        require_readable(root)
    update = {
        "media_roots": (*own_roots, *spec.media_roots),
        "registered": True,
        "encoding": entry.encoding or spec.encoding,
        "columns": {column: field for column, field in entry.columns.items() if field},
        "tags": {tag: word for tag, word in entry.tags.items() if word},
        "num_samples": spec.num_samples or entry.num_samples,
    }
    if hub := _hub_source(entry):
        for local in (hub.repository, hub.folder or ""):  # `datasets` also takes this machine's folders for them
            require_readable(local)
        files = ("/".join(filter(None, (hub.repository, hub.subset, hub.folder, hub.split))),)
        return _Named(spec.model_copy(update=update | {"hub": hub, "files": files}), notes)
    path = _local_path(entry, registry_file, place)
    split, first_rows = _local_split(entry, path, place, entry.encoding or spec.encoding)
    named = _with_files(spec.model_copy(update=update | {"first_rows": first_rows}), name, path, split, key)
    return replace(named, notes=(*notes, *named.notes), validation=None if entry.split else named.validation)


def _local_path(entry: Entry, registry_file: Path, place: str) -> Path:
    if entry.file_name is None or entry.script_url or entry.cloud_file_name:
        raise ConfigError(
            f"{place} needs file_name, hf_hub_url or ms_hub_url. Loading scripts are never run and cloud storage is "
            "not read; save such a set as JSONL or Parquet."
        )
    if entry.subset or entry.folder:
        raise ConfigError(f"{place}: subset and folder are for hub sets. Give the whole path as file_name.")
    path = registry_file.parent / Path(entry.file_name).expanduser()
    require_readable(path)
    if not is_there(path):
        raise ConfigError(f"{place}: {path} does not exist. file_name is relative to dataset_dir.")
    return path


def _local_split(entry: Entry, path: Path, place: str, encoding: str) -> tuple[str | None, int | None]:
    """Returns the name of the split, and how many of its first rows are asked for."""
    if not entry.split:
        return None, None
    match = re.fullmatch(r"([^\[\]+]+)(?:\[0?:([0-9]{1,18})\])?", entry.split.strip())
    if match is None:
        raise ConfigError(
            f"{place}: with file_name, split is a name or its first rows, as in train[:100], and not '{entry.split}'. "
            "Hold out rows with val_size, or draw some with num_samples."
        )
    # To LLaMA-Factory, files without splits are the split train.
    is_all = match[1] == "train" and not has_training_split(path, encoding)
    return None if is_all else match[1], int(match[2]) if match[2] else None


def _hub_source(entry: Entry) -> HubSource | None:
    on_modelscope = bool(entry.ms_hub_url) and (uses_modelscope() or not entry.hf_hub_url)
    repository = entry.ms_hub_url if on_modelscope else entry.hf_hub_url
    if not repository:
        return None
    place = entry.model_dump(include={"subset", "split", "folder"}, exclude_none=True)
    return HubSource(repository=repository, on_modelscope=on_modelscope, **place)
