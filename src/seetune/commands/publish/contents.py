"""What a push sends: the model's own files, by an allow-list, and without this machine's folders."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from seetune.config.model_record import ModelRecord, read_record
from seetune.config.runs import require_weights
from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.hubs import is_licence_file
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.text import Undecodable, read_text
from seetune.reporting.run_card import with_download

CARD = "README.md"
LOADED_FILES = (
    *("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "*model*.index.json", "model.gguf", "mmproj.gguf"),
    *("config.json", "*processor_config.json", "adapter_config.json", "generation_config.json", "chat_template.*"),
    *("tokenizer*.json", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("additional_chat_templates/*.jinja", "Modelfile", files.EXPORT_FILE),
)
"""Loaders look for these by name, so those of two models must not lie side by side."""
_NAMED_BY_CONFIGS = ("*.model", "*.tiktoken", "*.ttf", "spk_dict.pt")
_RUN_RECORDS = (files.MODEL_FILE, files.ROWS_FILE, files.TRAINER_STATE, files.STATE_FILE)
STACKED = (
    "the adapter works only on top of other adapters, which a push would leave behind. Push the merged model, with "
    "`seetune export RUN --to DIR export_hub_model_id=NAME`."
)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def record_of(folder: Path) -> ModelRecord:
    """Returns the record of a folder that can be pushed, and refuses any other."""
    if not folder.is_dir():
        raise ConfigError(f"{folder} is no folder. Name a run, a checkpoint or an export.")
    if not (folder / files.EXPORT_FILE).exists():
        require_weights(folder)
    record = read_record(folder)
    if not (record and read_manifest(folder) and (record.source or (folder / files.EXPORT_FILE).exists())):
        raise ConfigError(
            f"{folder} does not say which files make its model, or what that was made from. Push an export of it, "
            "with `seetune export RUN --to DIR export_hub_model_id=NAME`."
        )
    if record.merged_adapters and (folder / files.ADAPTER_CONFIG).exists():
        raise ConfigError(f"{folder}: {STACKED}")
    return record


def gather(folder: Path, scratch: Path, name: str, of_base: Mapping[str, Any], report: Reporter) -> dict[str, Path]:
    """Returns the file to send under each name. Those that differ from the folder's are written to `scratch`.

    `name` is the model's on the hub, and `of_base` are the settings that reach its base.
    """
    own = _own_files(folder, report)
    if (folder / files.EXPORT_FILE).exists():
        card = _card_of_export(folder, name)
    else:
        from seetune.commands.publish.describing import describe_run  # it imports torch

        card = describe_run(folder, scratch, name, of_base, report)
    files.write_text(scratch / CARD, card)
    return own | {file.name: file for file in scratch.iterdir()}


def _own_files(folder: Path, report: Reporter) -> dict[str, Path]:
    own, left_out, manifest = {}, [], read_manifest(folder)
    code = _models_code(folder, [name for name in manifest if name.endswith("config.json")])
    for name, listed in manifest.items():
        if name == CARD:  # people add to it before they publish
            continue
        if matches(name, (*LOADED_FILES, *_NAMED_BY_CONFIGS)) or is_licence_file(name) or name in code:
            if not listed.matches(folder / name):
                raise ConfigError(
                    f"{folder / name} is missing, or is not as {MANIFEST} lists it, so nothing was pushed. Put it back."
                )
            own[name] = folder / name
        elif name not in _RUN_RECORDS and "/" not in name:
            left_out.append(name)
    if left_out:
        report(Note(f"{', '.join(left_out)}: not pushed, because the model is loaded without."))
    return own


def _models_code(folder: Path, configs: list[str]) -> set[str]:
    """Returns the modules that the configs name, and those that these import. A base's folder may hold others too."""
    named = " ".join(str(files.read_json(folder / name).get("auto_map")) for name in configs)
    pending, found = re.findall(r"(\w+)\.\w+", named), set()
    while pending:
        file = folder / f"{pending.pop()}.py"
        if file.name not in found and file.is_file():
            found.add(file.name)
            pending += re.findall(r"(?m)^\s*from \.(\w+) import", file.read_text("utf-8", "replace"))
    return found


def _card_of_export(folder: Path, name: str) -> str:
    """The card's commands name the export's folder, so it says how to get that."""
    try:
        return with_download(read_text(folder / CARD), name, folder.resolve().name)
    except Undecodable:
        raise ConfigError(f"{folder / CARD} is not UTF-8 text. Save it as UTF-8.") from None
