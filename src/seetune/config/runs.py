"""An output folder, an export or a LLaMA-Factory file, as the settings with which its model is run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from seetune.config.answer_schema import asks_for_structure
from seetune.config.dialects import swift_flags
from seetune.config.dialects.arguments import ConfigSource, merge
from seetune.config.dialects.dataset_info import names_files
from seetune.config.dialects.llamafactory import resolve
from seetune.config.model_record import ModelRecord, model_in, read_record
from seetune.config.own_code import CODE_KEYS, is_own_code, names_code, with_whole_paths
from seetune.config.paths import INPUT_KEYS, with_subfolder
from seetune.config.pushed_record import pushed_record
from seetune.config.schema import FETCHING_KEYS, HUB_KEYS, SECTION_OF, SECTIONS, STAGES, ModelSettings, RunConfig
from seetune.config.stages.base import StageSettings
from seetune.config.stored_yaml import escaped
from seetune.config.values import as_switch, as_word
from seetune.core import files
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.folders import may_read, require_readable
from seetune.core.source import last_seen_at

_PRECISION_KEYS = ("bf16", "fp16", "pure_bf16")


def _keys_of(*sections: str) -> set[str]:
    return {key for key, section in SECTION_OF.items() if section in sections}


_ANSWERING_KEYS = {
    *_keys_of("model", "prompt", "media", "generation", "export"),
    *("cutoff_len", "mask_history", "box_frame", "seed"),
    *(*_PRECISION_KEYS, "tf32", "flash_attn", "per_device_eval_batch_size", "use_cpu", "stall_timeout"),
}
"""The keys that `chat` and `export` read."""
_EVALUATING_KEYS = {
    *_ANSWERING_KEYS,
    *(_keys_of("rows", "data") - {"packing", "augment"}),
    *("stage", "loss_average", "task", "custom_metric", "memory_budget", "feature_cache_size"),
    *(key for stage in STAGES.values() for key in stage.evaluation_keys()),
}
"""The keys that `eval` reads. The others only concern training."""
_AS_TRAINED = (_keys_of("prompt", "media") | {"box_frame"}) - {"template", *FETCHING_KEYS}
"""The keys that are taken from the model's record if a YAML file leaves them open."""
NOT_RUN = "Code that a folder names is not run."
_NOT_FROM_A_FOLDER = {
    "custom_metric": NOT_RUN,
    "allow_media_hosts": "Hosts that a folder names are not contacted.",
    "use_cpu": "",
    "memory_budget": "",
}
"""A folder may be somebody else's, and from another machine."""
_PRECISIONS = {"float32": {}, "bfloat16": {"bf16": True}, "float16": {"fp16": True}}
_READING_KEYS = {
    *("dataset_dir", "media_dir", "folder_splits", "encoding", "max_samples", "data_seed", "on_bad_row"),
    *("columns", "ignore_columns", "prompt", "classes", "box_frame"),
}
"""Beside the names of the data sets, these decide which rows they give."""
DATA_NAMES = {"dataset", "eval_dataset"}
WithData = bool | Literal["all"]
"""Whether to find the rows to evaluate on. With `all`, the training rows are found too, for `audit`."""


@dataclass(frozen=True)
class OpenedRun:
    """A trained model that `eval`, `chat` or `export` has been given, with the settings to run it."""

    folder: Path | None
    """Where results belong."""
    config: RunConfig
    """Its `model` is the tuned model."""
    base: ModelSettings | None
    """None if nothing says what the model was made from."""
    notes: list[Note]
    record: ModelRecord | None
    """What the tuned model says about itself, if it is one of ours."""
    from_folder: bool = False
    """Whether the models under it are named by that record, and not by the user."""
    named_on_purpose: frozenset[str] = frozenset()
    """Those of model_name_or_path and adapter_name_or_path that replace the record's."""
    uses_own_split: bool = False
    """Whether the rows to evaluate on are those that `val_size` held out in training."""


def open_run(source: ConfigSource, overrides: Mapping[str, Any], with_data: WithData = False) -> OpenedRun:
    """Reads a model's folder, a YAML file or a mapping."""
    run = _opened(source, overrides, with_data)
    kind = (run.record.run.get("task") or {}).get("kind") if run.record else None
    learned, schema = {"classes": "a class", "text": "plain text"}.get(kind or ""), run.config.generation.json_schema
    if not (learned and schema and asks_for_structure(schema)):
        return run
    text = (
        f"json_schema asks for an object or a list, but the model was trained to answer with {learned}, so it may "
        "answer wrongly. Set json_schema=null, or train on answers that follow the schema."
    )
    return replace(run, notes=[*run.notes, Note(text, warning=True)])


def _opened(source: ConfigSource, overrides: Mapping[str, Any], with_data: WithData) -> OpenedRun:
    given = merge(None, overrides)
    _refuse_swift(given)
    if not isinstance(source, Mapping | None):
        require_readable(source)
        path = Path(source).expanduser()
        if path.is_dir():
            return _from_folder(path, given, with_data)
        if path.suffix == ".gguf":
            raise _is_gguf(path)
        if not path.exists():
            raise ConfigError(
                f"{source} does not exist. Name an output folder or a YAML file, or model_name_or_path=..."
            )
    written = merge(source, {})
    _refuse_swift(written)
    if trains(written):
        as_trained, _ = _flat(written, for_answers=False)
        return _from_folder(Path(str(written["output_dir"])).expanduser(), given, with_data, fallback=as_trained)
    return _from_settings(written, given, with_data)


def _from_settings(written: dict[str, Any], given: dict[str, Any], with_data: WithData) -> OpenedRun:
    """Opens the model that model_name_or_path and adapter_name_or_path name."""
    settings, notes = _flat(written | given)
    folder = Path(settings["output_dir"]).expanduser() if settings.get("output_dir") else None
    record = _record_of_last(settings)
    if record:
        named = {key for key, value in (written | given).items() if value is not None or key in _AS_TRAINED}
        trained = {key: value for key, value in _changed(record.settings).items() if key in _AS_TRAINED - named}
        if settings.get("enable_thinking") is None and "enable_thinking" not in named:
            settings.pop("enable_thinking", None)
        settings = trained | settings
    settings, unused = _with_overrides(settings, given, with_data)
    config, own_notes = _resolved(settings, with_data)
    base = config.model.without_adapters() if config.model.adapter_name_or_path else None
    return OpenedRun(folder, config, base, list(dict.fromkeys([*notes, *own_notes, *unused])), record)


def _refuse_swift(settings: Mapping[str, Any]) -> None:
    if signs := sorted(settings.keys() & {swift_flags.SIGN, "adapters"}):
        raise ConfigError(
            f"{signs[0]}: ms-swift's flags are read only to train, check, show and estimate. This command takes "
            "the folder of a run or an adapter first, as in `seetune export output/v0-20260101-120000 --to DIR`."
        )


def _record_of_last(settings: Mapping[str, Any]) -> ModelRecord | None:
    """Returns the record of the last adapter or, without one, of the model."""
    adapters = [Path(name, settings.get("adapter_folder") or "") for name in settings.get("adapter_name_or_path", [])]
    folder = (adapters or [Path(settings["model_name_or_path"])])[-1].expanduser()
    return read_record(folder) if folder.is_dir() else pushed_record(settings)


def trains(written: Mapping[str, Any]) -> bool:
    """Whether this is a training file. It stands for its result, since it names only the untrained model."""
    asked = {key: as_switch(key, written[key]) for key in ("do_train", "do_predict") if written.get(key) is not None}
    trains = asked.get("do_train", not asked.get("do_predict") or "eval_dataset" in written or "val_size" in written)
    return bool(written.get("output_dir") and written.get("dataset") and trains)


def _flat(settings: Mapping[str, Any], for_answers: bool = True) -> tuple[dict[str, Any], list[Note]]:
    # Only `export` pushes, and it reads those keys itself.
    settings = {**settings, **dict.fromkeys((*HUB_KEYS, "deepspeed"))}
    config, notes = resolve(settings, needs_data=False, find_data=False, for_answers=for_answers)
    return _changed(config.flat() | config.model.secrets), notes


def _changed(flat: Mapping[str, Any]) -> dict[str, Any]:
    def default(key: str) -> Any:
        value = SECTIONS[SECTION_OF[key]].model_fields[key].default
        return list(value) if isinstance(value, tuple) else value

    # For enable_thinking, null is a choice of its own.
    return {k: v for k, v in flat.items() if k in SECTION_OF and (v != default(k) or k == "enable_thinking")}


def _from_folder(
    folder: Path, given: dict[str, Any], with_data: WithData, fallback: Mapping[str, Any] | None = None
) -> OpenedRun:
    """Opens the model in a folder. `fallback` are its settings if it has no record of ours."""
    require_readable(folder)
    adapter = files.read_json(folder / files.ADAPTER_CONFIG)
    require_weights(folder)
    record = read_record(folder)
    if given.get("adapter_name_or_path") and not (adapter and record and _lie_under(record, folder, given)):
        return _with_adapters_on(folder, given, with_data)
    settings, notes = _stored_settings(folder, record, fallback or {}, given, with_data)
    if adapter and "model_name_or_path" not in settings:
        settings["model_name_or_path"] = adapter.get("base_model_name_or_path")
    if adapter and record and record.source and not given.get("model_name_or_path"):
        was_a_folder = Path(record.source.base).is_absolute()
        if was_a_folder:
            require_readable(settings["model_name_or_path"], "model_name_or_path")
        if was_a_folder and not Path(settings["model_name_or_path"]).expanduser().is_dir():
            require_readable(record.source.base, "model_name_or_path")
            raise ConfigError(
                f"{folder} was trained on {record.source.base}, which is gone. Add model_name_or_path=FOLDER with its "
                "new place."
            )
    if given.get("model_name_or_path") not in (None, settings.get("model_name_or_path")):
        settings.pop("model_revision", None)  # it is a commit of the other repository
    has_base = bool(settings.get("model_name_or_path") or given.get("model_name_or_path"))
    settings, unused = _with_overrides({"model_name_or_path": str(folder)} | settings, given, with_data)
    config, own_notes = _resolved(settings, with_data, Path(record.working_directory if record else "."))
    trained_with = config.model
    if given.get("adapter_name_or_path") and record:
        # Only the adapter that the run continued is left out, since the run's own has taken its place.
        continued = record.settings["adapter_name_or_path"][record.merged_adapters :]
        is_new = [trained_with.adapter_name_or_path[-1]] != continued
        trained_with = trained_with.model_copy(update={"create_new_adapter": is_new})
    named = {"model_name_or_path"} if given.keys() & {"model_name_or_path", "model_revision"} else set()
    return OpenedRun(
        folder,
        config.with_model(model_in(folder, trained_with)),
        trained_with.without_adapters() if has_base else None,
        [*notes, *own_notes, *unused],
        record,
        from_folder=True,
        named_on_purpose=frozenset(named | given.keys() & {"adapter_name_or_path"}),
        uses_own_split=bool(config.data.val_size) and not given.keys() & {"val_size", "split_by", "seed"},
    )


def require_weights(folder: Path) -> None:
    def newest(pattern: str) -> Path | None:
        return max(folder.glob(pattern), key=lambda path: path.stat().st_mtime, default=None)

    if files.matching(folder, files.WEIGHT_FILES):
        return
    if (folder / files.GGUF_FILE).exists():
        raise _is_gguf(folder)
    if version := newest("v[0-9]*-[0-9]*"):
        fix = f"Its runs lie in folders of their own, and the newest is {version}."
    elif checkpoint := newest("checkpoint-*"):
        fix = f"Its run has not finished; name {checkpoint}."
    else:
        fix = "Name the output_dir of a finished run."
    raise ConfigError(f"{folder} holds no trained model. {fix}")


def _is_gguf(path: Path) -> ConfigError:
    scoring = "To score the export, serve it with llama-server, and use `seetune eval RUN --endpoint URL`."
    return ConfigError(f"{path} {files.IS_GGUF} {scoring}")


def _lie_under(record: ModelRecord, folder: Path, given: dict[str, Any]) -> bool:
    """Whether the adapters that are named stand for those under the record's, which have moved or changed."""
    settings = _flat({"model_name_or_path": str(folder)} | given)[0]
    first = _record_of_last(settings | {"adapter_name_or_path": settings["adapter_name_or_path"][:1]})
    trained_on_top = first is not None and first.merged_adapters > record.merged_adapters
    return record.merged_adapters > 0 and not trained_on_top


def _with_adapters_on(folder: Path, given: dict[str, Any], with_data: WithData) -> OpenedRun:
    """Opens the folder's model with the adapters of `adapter_name_or_path` on top."""
    on_top = _flat({"model_name_or_path": str(folder)} | given)[0]
    below = _from_folder(
        folder, {k: v for k, v in given.items() if k in ("model_name_or_path", "model_revision")}, False
    )
    adapters = [with_subfolder(name, on_top.get("adapter_folder")) for name in on_top["adapter_name_or_path"]]
    model = below.config.model
    stack = {"model_name_or_path": model.model_name_or_path, "model_revision": model.model_revision}
    stack_adapters = {"adapter_name_or_path": [*model.adapter_name_or_path, *adapters]}
    rest = {key: value for key, value in given.items() if key not in ("adapter_folder", *stack, *stack_adapters)}
    return open_run(escaped(stack | stack_adapters), escaped(rest), with_data)


def _stored_settings(
    folder: Path, record: ModelRecord | None, fallback: Mapping[str, Any], given: dict[str, Any], with_data: WithData
) -> tuple[dict[str, Any], list[Note]]:
    """Returns the settings that a folder states, less those that it is not trusted with."""
    stored = record.settings if record else fallback
    started_in = Path(record.working_directory if record else ".")
    settings = _changed(stored) | {key: _found_from(started_in, stored[key]) for key in INPUT_KEYS if stored.get(key)}
    if record and record.source and (folder / files.EXPORT_FILE).exists() and not record.source.commit:
        settings["model_name_or_path"] = last_seen_at(record.source)  # an export names no folder
    settings = {key: value for key, value in settings.items() if value is not None or key == "enable_thinking"}
    notes = []
    for key, reason in _NOT_FROM_A_FOLDER.items():
        stated = settings.pop(key, None)
        if stated and reason and with_data and key in _keys_read(with_data) and key not in given:
            notes.append(Note(f"{reason} For the run's {key}, give that key again."))
    if names_code(settings) and not is_own_code(settings, started_in):
        dropped = [key for key in CODE_KEYS if settings.pop(key, None) and key not in given]
        if with_data is True:
            notes += [Note(f"{NOT_RUN} For the run's {key}, give that key again.") for key in dropped]
    settings |= {key: with_whole_paths(settings[key], started_in) for key in CODE_KEYS if settings.get(key)}
    if "reward_weights" in settings:  # they go with as many rewards as the run had
        rewards = given.get("reward_funcs", settings.get("reward_funcs"))
        count = len(_flat({"model_name_or_path": str(folder), "reward_funcs": rewards})[0].get("reward_funcs", ()))
        if count != len(settings["reward_weights"]):
            del settings["reward_weights"]
    return settings, notes


def _found_from(started_in: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_found_from(started_in, item) for item in value]
    moved = not os.path.isabs(value) and started_in.resolve() != Path.cwd()  # noqa: PTH117
    place = str(started_in / value)
    return place if moved and may_read(place) and names_files(place) else value


def absolute(value: Any, started_in: str) -> Any:
    """Returns a setting with its relative paths made absolute. Names that are no paths stay as they are."""
    if isinstance(value, list):
        return [absolute(item, started_in) for item in value]
    place = os.path.normpath(Path(started_in).absolute() / value) if isinstance(value, str) else None
    return place if place and may_read(place) and names_files(place) else value


def row_settings(flat: Mapping[str, Any], started_in: str = ".") -> dict[str, Any]:
    """Returns the keys with which `eval` finds the same evaluation rows again, for any model and from any folder."""
    keys = _changed({key: value for key, value in flat.items() if key in _READING_KEYS})
    if flat.get("eval_dataset"):
        keys = {"eval_dataset": flat["eval_dataset"]} | keys
    elif flat.get("val_size"):
        keys = {key: flat[key] for key in ("dataset", "val_size", "split_by", "seed")} | keys
    return {key: absolute(value, started_in) if key in INPUT_KEYS else value for key, value in keys.items()}


def results_folder(folder: Path) -> Path:
    """Returns the model's folder, or one beside an export: exports get published, and results hold rows."""
    return Path(f"{folder.resolve()}-evaluation") if (folder / files.EXPORT_FILE).exists() else folder


def _keys_read(with_data: WithData) -> set[str]:
    if with_data == "all":
        return _EVALUATING_KEYS - {"custom_metric", "loss_average"}
    return _EVALUATING_KEYS if with_data else _ANSWERING_KEYS


def _with_overrides(
    stored: dict[str, Any], given: dict[str, Any], with_data: WithData
) -> tuple[dict[str, Any], list[Note]]:
    """Returns the stored settings with the user's on top, less the keys that this command does not read."""
    if any(as_switch(key, given[key]) or key == "bf16" for key in _PRECISION_KEYS if given.get(key) is not None):
        replaced = {*_PRECISION_KEYS, "infer_dtype"} - given.keys()
        stored = {key: value for key, value in stored.items() if key not in replaced}
    useful = _keys_read(with_data)
    if not STAGES.get(as_word((stored | given).get("stage")), StageSettings)().has_answers:
        useful = useful | {"stage"}  # its base model may need the template without roles
    unused = [key for key in given if key in SECTION_OF and key not in useful and key != "output_dir"]
    settings = {key: value for key, value in (stored | given).items() if key in useful or key not in SECTION_OF}
    if given.keys() & {"dataset", "eval_dataset"} and "folder_splits" not in given:
        settings.pop("folder_splits", None)  # it is for the run's own folders
    if with_data == "all":
        replaced = {"mix_strategy", "interleave_probs"}  # a mix may leave rows out
        if given.keys() & {"dataset", "eval_dataset"}:
            replaced |= {"dataset", "eval_dataset", "val_size"}
        settings = {key: value for key, value in settings.items() if key in given or key not in replaced}
        if not settings.get("val_size") and settings.get("split_by") == "row":
            del settings["split_by"]
    elif "dataset" in given and not {"eval_dataset", "val_size"} & given.keys():
        settings["eval_dataset"] = settings.get("dataset")
    if settings.get("eval_dataset") and with_data != "all":
        settings |= dict.fromkeys(("dataset", "val_size", "interleave_probs"))
        if settings.get("split_by") == "row":  # a field's name stays, or that field would count as ignored
            del settings["split_by"]
    notes = [Note(f"{', '.join(unused)}: no effect on this command.")] if unused else []
    if settings.get("encoding") and "encoding" not in given and given.keys() & {"dataset", "eval_dataset"}:
        text = f"Text files are read with the run's encoding, {settings['encoding']}. For another, give that key."
        notes.append(Note(text, warning=True))
    return settings, notes


def _resolved(settings: dict[str, Any], with_data: WithData, started_in: Path = Path()) -> tuple[RunConfig, list[Note]]:
    if with_data is True and not (settings.get("eval_dataset") or settings.get("val_size")):
        raise ConfigError("The run has no held-out rows. Name some, such as eval_dataset=test.jsonl.")
    if with_data == "all" and getattr(STAGES.get(str(settings.get("stage"))), "main_measure", "loss") != "loss":
        raise ConfigError(
            f"audit looks for wrong answers by their loss, and a model of stage: {settings['stage']} has not learned "
            "the rows' solutions. Run `seetune eval`, whose report has the lowest rewards first. If the rows have "
            "whole answers, add stage=sft to audit those."
        )
    # Training rows alone are refused unless do_train is on.
    config, notes = resolve(settings | {"do_train": with_data == "all"}, needs_data=bool(with_data), for_answers=True)
    config = config.with_changes(do_train=False)
    if (dtype := config.generation.infer_dtype) != "auto":
        config = config.with_changes(**dict.fromkeys(_PRECISION_KEYS, False) | _PRECISIONS[dtype])
    sets = {
        name: tuple(spec.model_copy(update={"media_roots": (*spec.media_roots, str(started_in))}) for spec in specs)
        for name, specs in (("train_sets", config.train_sets), ("eval_sets", config.eval_sets))
    }
    return config.model_copy(update=sets), notes
