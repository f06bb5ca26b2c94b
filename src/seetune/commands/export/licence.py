"""The base model's licence, which every model that is made from it carries: its card's keys, and its files."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, hf_hub_download, metadata_load, try_to_load_from_cache
from transformers.utils.hub import cached_file

from seetune.config.model_record import read_record
from seetune.config.runs import OpenedRun
from seetune.config.schema import ModelSettings
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter, ignore
from seetune.core.files import MODEL_FILE, writing
from seetune.core.hubs import is_licence_file

LISTING_SECONDS = 30


def licence_of(run: OpenedRun) -> dict[str, Any]:
    """Returns the licence keys of the base's model card. A base without a readable card has none."""
    settings = _licensor(run)
    stated = None
    with suppress(OSError, ValueError, yaml.YAMLError, ConfigError):
        source = settings.base_location(with_weights=False)
        stated = metadata_load(cached_file(source, "README.md", **settings.hub_options) or "")
    if not stated or not stated.get("license"):
        return {}
    link = str(stated.get("license_link") or "").removeprefix("./")
    if link and not link.startswith("https://") and link not in [file.name for file in _files(settings, ignore)]:
        del stated["license_link"]  # it names a file beside the base that is not carried
    return {key: stated[key] for key in ("license", "license_name", "license_link") if stated.get(key)}


def copy_licence_files(run: OpenedRun, folder: Path, report: Reporter) -> None:
    for file in _files(_licensor(run), report):
        with writing(folder / file.name):
            shutil.copyfile(file, folder / file.name)


def _licensor(run: OpenedRun) -> ModelSettings:
    """Returns the base. The result of an earlier run has no licence of its own, so it stands for that run's base."""
    settings, seen = run.base or run.config.model, set()
    while (folder := Path(settings.model_name_or_path).expanduser()) not in seen and (folder / MODEL_FILE).is_file():
        seen.add(folder)
        if (record := read_record(folder)) and (source := record.source):
            names = {"model_name_or_path": source.base, "model_revision": source.commit or source.revision}
            settings = settings.model_copy(update=names)
    return settings


def _files(settings: ModelSettings, report: Reporter) -> list[Path]:
    name, revision = settings.model_name_or_path, settings.model_revision
    try:
        source = settings.base_location(with_weights=False)
        if Path(source).is_dir():
            return _files_in(Path(source))
        listing = HfApi().model_info(source, revision=revision, timeout=LISTING_SECONDS, token=settings.hf_hub_token)
        names = [file.rfilename for file in listing.siblings or () if is_licence_file(file.rfilename)]
        return [Path(hf_hub_download(source, name, **settings.hub_options)) for name in names]
    except Exception:  # the errors of the hub's client and of its connections share no other base class
        cached = None
        with suppress(ValueError):
            cached = try_to_load_from_cache(name, "config.json", settings.cache_dir, revision)
        found = _files_in(Path(cached).parent) if isinstance(cached, str) else []
        if not found:
            report(Note(f"{name} cannot be reached. If it has LICENSE or NOTICE files, they are not copied.", True))
        return found


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file() and is_licence_file(file.name))
