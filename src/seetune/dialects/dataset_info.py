"""Data set names and paths to `DatasetSpec`s, through LLaMA-Factory's dataset_info.json."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from seetune.config.datasets import DatasetSpec, HubSource
from seetune.config.schema import RunConfig
from seetune.config.values import Column, FieldNames, Word
from seetune.core.errors import ConfigError, did_you_mean
from seetune.core.hubs import uses_modelscope

REGISTRY = "dataset_info.json"
DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv")
# Written beside the data by `datasets.save_to_disk`.
NOT_DATA = (REGISTRY, "state.json", "dataset_dict.json")

Tag = Literal["role_tag", "content_tag", "user_tag", "assistant_tag", "system_tag", "function_tag", "observation_tag"]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file_name: str | None = Field(None, validation_alias=AliasChoices("file_name", "annotation_path"))
    data_path: str | None = None
    """The folder of its media. With `annotation_path`, an entry of qwen-vl-finetune's can be copied as it is."""
    hf_hub_url: str | None = None
    ms_hub_url: str | None = None
    om_hub_url: str | None = None
    script_url: str | None = None
    cloud_file_name: str | None = None
    formatting: Annotated[Literal["alpaca", "sharegpt", "openai"], Word] = "alpaca"
    """Only checked: each row's own fields tell its layout."""
    ranking: bool = False
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    file_sha1: str | None = None
    num_samples: PositiveInt | None = None
    columns: dict[Column, FieldNames | None] = {}
    tags: dict[Tag, str | None] = {}


def find_datasets(key: Literal["dataset", "eval_dataset"], config: RunConfig) -> tuple[DatasetSpec, ...]:
    """A registered name wins over a path of the same spelling."""
    data = config.data
    names: tuple[str, ...] = getattr(data, key)
    registry_file = _registry_file(config) if names else Path()
    registry = _read_registry(registry_file)
    if data.dataset_dir == "ONLINE":
        registry = {name: {"hf_hub_url": name, "ms_hub_url": name} for name in names}
    roots = (str(Path(data.media_dir or data.dataset_dir).expanduser()), ".")
    specs = []
    for written in names:
        name, share = _with_share(key, written, registry)
        if name in registry:
            spec = _registered(name, registry[name], registry_file, roots, config.preference.pairs)
        elif os.path.exists(path := Path(name).expanduser()):  # noqa: PTH110 (Path raises on long text)
            spec = DatasetSpec(name=name, files=_files(path), media_roots=roots, columns={**data.columns})
        else:
            where = f"a name in {registry_file}" if registry else f"a registered name ({registry_file} is missing)"
            hint = did_you_mean(name, registry) or " For a hub set, set dataset_dir: ONLINE." * (name.count("/") == 1)
            raise ConfigError(f"{key}: '{name}' is neither a file or folder nor {where}.{hint}")
        specs.append(spec.model_copy(update={"share": share}))
    return tuple(specs)


def _with_share(key: str, written: str, registry: dict[str, Any]) -> tuple[str, float]:
    match = re.fullmatch(r"(.+)%([0-9]{1,9})", written)
    if match is None or written in registry or os.path.exists(written):  # noqa: PTH110
        return written, 1
    if not 0 < int(match[2]) <= 100:
        raise ConfigError(f"{key}: '{written}' asks for {match[2]}% of the rows. Give a share from 1 to 100.")
    return match[1], int(match[2]) / 100


def _registry_file(config: RunConfig) -> Path:
    folder = config.data.dataset_dir
    if not folder.startswith("REMOTE:"):
        return Path(folder).expanduser() / REGISTRY
    from huggingface_hub import hf_hub_download  # only here, since its import takes a while

    try:
        repository = folder.removeprefix("REMOTE:")
        return Path(hf_hub_download(repository, REGISTRY, repo_type="dataset", token=config.model.hf_hub_token))
    except (OSError, ValueError) as error:
        raise ConfigError(f"dataset_dir: cannot fetch {REGISTRY} from {repository}: {error}") from None


def _read_registry(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        registry = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {file} as UTF-8 JSON: {error}.") from None
    if not isinstance(registry, dict):
        raise ConfigError(f'{file} must be one object, such as {{"my_data": {{"file_name": "my_data.json"}}}}.')
    return registry


def _registered(name: str, written: Any, registry_file: Path, roots: tuple[str, ...], pairs: bool) -> DatasetSpec:
    place = f"{registry_file}, entry '{name}'"
    try:
        entry = Entry.model_validate(written)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        field = ".".join(str(step) for step in error["loc"] if step != "[key]")
        hint = did_you_mean(field, Entry.model_fields) if error["type"] == "extra_forbidden" else ""
        raise ConfigError(f"{place}: {field or 'the entry'} is not allowed. {error['msg']}.{hint}") from None
    if entry.ranking and not pairs:
        raise ConfigError(f"{place} holds preference pairs (ranking: true). Set stage: dpo to train on them.")
    hub = _hub_source(entry)
    if hub:
        files: tuple[str, ...] = ("/".join(filter(None, (hub.repository, hub.subset, hub.folder, hub.split))),)
    elif entry.file_name is None or entry.script_url or entry.cloud_file_name:
        raise ConfigError(
            f"{place} needs file_name, hf_hub_url or ms_hub_url. Loading scripts are never run and cloud storage is "
            "not read; save such a set as JSONL or Parquet."
        )
    elif (path := registry_file.parent / Path(entry.file_name).expanduser()).exists():
        files = _files(path)
    else:
        raise ConfigError(f"{place}: {path} does not exist. file_name is relative to dataset_dir.")
    return DatasetSpec(
        name=name,
        files=files,
        hub=hub,
        media_roots=(str(registry_file.parent / Path(entry.data_path).expanduser()), *roots)
        if entry.data_path
        else roots,
        registered=True,
        columns={column: field for column, field in entry.columns.items() if field},
        tags={tag: word for tag, word in entry.tags.items() if word},
        num_samples=entry.num_samples,
    )


def _hub_source(entry: Entry) -> HubSource | None:
    on_modelscope = bool(entry.ms_hub_url) and (uses_modelscope() or not entry.hf_hub_url)
    if repository := entry.ms_hub_url if on_modelscope else entry.hf_hub_url:
        place = entry.model_dump(include={"subset", "split", "folder"})
        return HubSource(repository=repository, on_modelscope=on_modelscope, **place)
    return None


def _files(path: Path) -> tuple[str, ...]:
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    files = tuple(
        str(file)
        for file in candidates
        if file.suffix.lower() in DATA_SUFFIXES
        and (file == path or not (file.name in NOT_DATA or file.name.startswith(".")))
    )
    if not files:
        raise ConfigError(f"{path} is not a data file or a folder of them. Use one of {', '.join(DATA_SUFFIXES)}.")
    return files
