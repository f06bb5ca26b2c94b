"""An output folder, an export or a LLaMA-Factory file, as the settings with which its model is run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seetune.config.schema import SECTION_OF, SECTIONS, RunConfig
from seetune.config.values import as_switch
from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.dialects.arguments import ConfigSource, merge
from seetune.dialects.llamafactory import resolve

_PRECISION_KEYS = ("bf16", "fp16", "pure_bf16")
DATA_KEYS = {*SECTIONS["data"].model_fields} - {"cutoff_len", "mask_history", "packing"}
KEPT_KEYS = {
    *(key for key, section in SECTION_OF.items() if section in ("model", "media", "data", "generation", "export")),
    *(*_PRECISION_KEYS, "tf32", "flash_attn", "per_device_eval_batch_size", "use_cpu", "stall_timeout"),
    *("stage", "loss_average", "seed", "custom_metric"),
} - {"packing"}
"""The others only concern training."""
_PATH_KEYS = ("model_name_or_path", "adapter_name_or_path", "dataset", "eval_dataset", "dataset_dir", "media_dir")
_PRECISIONS = {"float32": {}, "bfloat16": {"bf16": True}, "float16": {"fp16": True}}


@dataclass(frozen=True)
class OpenedRun:
    folder: Path | None
    """Where results belong."""
    tuned: RunConfig
    base: RunConfig | None
    """None if nothing says what the model was made from."""
    notes: list[Note]
    record: dict[str, Any]
    """Its run.json, if it has one."""


def open_run(source: ConfigSource, overrides: Mapping[str, Any], with_data: bool = False) -> OpenedRun:
    given = merge(None, overrides)
    if not isinstance(source, Mapping | None) and (path := Path(source).expanduser()).is_dir():
        return _from_folder(path, given, with_data)
    if not isinstance(source, Mapping | None) and not path.exists():
        raise ConfigError(f"{source} does not exist. Name an output folder or a YAML file, or model_name_or_path=...")
    written = merge(source, {})
    if _trains(written):
        return _from_folder(Path(str(written["output_dir"])).expanduser(), given, with_data, fallback=_flat(written)[0])
    settings, notes = _flat(written | given)
    folder = Path(settings["output_dir"]).expanduser() if settings.get("output_dir") else None
    settings, unused = _with_overrides(settings, given, with_data)
    tuned, own_notes = _resolved(settings, with_data)
    base = tuned.with_changes(adapter_name_or_path=()) if tuned.model.adapter_name_or_path else None
    return OpenedRun(folder, tuned, base, list(dict.fromkeys([*notes, *own_notes, *unused])), {})


def _trains(written: Mapping[str, Any]) -> bool:
    """A training file stands for its result, since its model_name_or_path is the untrained model."""
    asked = {key: as_switch(key, written[key]) for key in ("do_train", "do_predict") if written.get(key) is not None}
    trains = asked.get("do_train", not asked.get("do_predict") or "eval_dataset" in written or "val_size" in written)
    return bool(written.get("output_dir") and written.get("dataset") and trains)


def _flat(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[Note]]:
    """In our own keys, less those at their default."""
    config, notes = resolve({**settings, "deepspeed": None}, for_real=False, find_data=False)
    return _changed(config.flat() | config.model.secrets), notes


def _changed(flat: Mapping[str, Any]) -> dict[str, Any]:
    def default(key: str) -> Any:
        value = SECTIONS[SECTION_OF[key]].model_fields[key].default
        return list(value) if isinstance(value, tuple) else value

    # For enable_thinking, null is a choice of its own.
    return {k: v for k, v in flat.items() if k in SECTION_OF and (v != default(k) or k == "enable_thinking")}


def _from_folder(
    folder: Path, given: dict[str, Any], with_data: bool, fallback: Mapping[str, Any] | None = None
) -> OpenedRun:
    adapter = files.read_json(folder / "adapter_config.json")
    if not adapter and not any(any(folder.glob(kind)) for kind in files.WEIGHT_FILES):
        newest = max(folder.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime, default=None)
        fix = f"Its run has not finished; name {newest}." if newest else "Name the output_dir of a finished run."
        raise ConfigError(f"{folder} holds no trained model. {fix}")
    home = files.records_of(folder)
    record, notes = files.read_versioned(home / files.RUN_FILE), []
    if (home / files.CONFIG_FILE).exists():
        stored = merge(home / files.CONFIG_FILE, {})
    else:
        stored = files.read_versioned(folder / files.EXPORT_FILE).get("settings") or dict(fallback or {})
        stored = stored or files.read_versioned(folder / files.STATE_FILE).get("identity", {})
    started_in = Path(record.get("working_directory", "."))
    settings = _changed(stored) | {key: _found_from(started_in, stored[key]) for key in _PATH_KEYS if stored.get(key)}
    settings.pop("use_cpu", None)
    if settings.pop("custom_metric", None) and with_data and "custom_metric" not in given:
        notes.append(Note("Code that a folder names is not run. For the run's custom_metric, give that key again."))
    if adapter:
        settings.setdefault("model_name_or_path", adapter.get("base_model_name_or_path"))
    has_base = bool(settings.get("model_name_or_path") or given.get("model_name_or_path"))
    settings, unused = _with_overrides({"model_name_or_path": str(folder)} | settings, given, with_data)
    config, own_notes = _resolved(settings, with_data, started_in)

    base = config.with_changes(adapter_name_or_path=(), adapter_folder=None, create_new_adapter=False)
    model = config.model
    if adapter:
        merged = model.adapter_name_or_path[: None if model.create_new_adapter else -1]
        below = [str(Path(name, model.adapter_folder or "")) for name in merged]
        tuned = base.with_changes(adapter_name_or_path=(*below, str(folder)))
    else:
        tuned = base.with_changes(model_name_or_path=str(folder))
    return OpenedRun(folder, tuned, base if has_base else None, [*notes, *own_notes, *unused], record)


def _found_from(started_in: Path, value: Any) -> Any:
    """Relative paths were meant from where the run started."""
    if isinstance(value, list):
        return [_found_from(started_in, item) for item in value]
    moved = not os.path.isabs(value) and started_in.resolve() != Path.cwd()  # noqa: PTH117
    return str(started_in / value) if moved and os.path.exists(started_in / value.partition("%")[0]) else value  # noqa: PTH110


def _with_overrides(
    stored: dict[str, Any], given: dict[str, Any], with_data: bool
) -> tuple[dict[str, Any], list[Note]]:
    if any(as_switch(key, given[key]) or key == "bf16" for key in _PRECISION_KEYS if given.get(key) is not None):
        replaced = {*_PRECISION_KEYS, "infer_dtype"} - given.keys()
        stored = {key: value for key, value in stored.items() if key not in replaced}
    useful = KEPT_KEYS if with_data else KEPT_KEYS - DATA_KEYS - {"stage", "loss_average", "custom_metric"}
    unused = [key for key in given if key in SECTION_OF and key not in useful and key != "output_dir"]
    settings = {key: value for key, value in (stored | given).items() if key in useful or key not in SECTION_OF}
    if "dataset" in given and not {"eval_dataset", "val_size"} & given.keys():
        settings["eval_dataset"] = settings.get("dataset")
    if settings.get("eval_dataset"):
        settings |= dict.fromkeys(("dataset", "val_size", "interleave_probs"))
    return settings, [Note(f"{', '.join(unused)}: no effect on this command.")] * bool(unused)


def _resolved(settings: dict[str, Any], with_data: bool, started_in: Path = Path()) -> tuple[RunConfig, list[Note]]:
    if with_data and not (settings.get("eval_dataset") or settings.get("val_size")):
        raise ConfigError("The run has no held-out rows. Name some, such as eval_dataset=test.jsonl.")
    config, notes = resolve(settings | {"do_train": False}, for_real=with_data)
    if (dtype := config.generation.infer_dtype) != "auto":
        config = config.with_changes(**dict.fromkeys(_PRECISION_KEYS, False) | _PRECISIONS[dtype])
    sets = {
        name: tuple(spec.model_copy(update={"media_roots": (*spec.media_roots, str(started_in))}) for spec in specs)
        for name, specs in (("train_sets", config.train_sets), ("eval_sets", config.eval_sets))
    }
    return config.model_copy(update=sets), notes
