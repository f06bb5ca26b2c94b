"""What a run's result lacks to be published, and an export has: clean configs, a record, the licence and a card."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from seetune.commands.export.licence import copy_licence_files, licence_of
from seetune.commands.export.record import write_export_record
from seetune.config.paths import model_name_only
from seetune.config.runs import OpenedRun, open_run
from seetune.config.stored_yaml import escaped
from seetune.core import files
from seetune.core.events import Note, Reporter, ignore
from seetune.core.manifest import read_manifest
from seetune.core.source import ModelSource
from seetune.core.task import Task
from seetune.families.side_files import remove_local_paths
from seetune.inference.loading import read_family
from seetune.inference.tasks import trained_task
from seetune.reporting.card import training_described
from seetune.reporting.run_card import Loading, run_card

_QUANTIZATION = ("quantization_bit", "quantization_type", "double_quantization")


def describe_run(folder: Path, scratch: Path, name: str, of_base: Mapping[str, Any], report: Reporter) -> str:
    """Writes those files to `scratch`, except the card, whose text it returns."""
    run = open_run(folder, escaped({key: value for key, value in of_base.items() if value}))
    assert run.record
    assert run.record.source
    source = run.record.source
    _clean_configs(folder, scratch, source, report)
    _write_record(scratch, run, source)
    copy_licence_files(run, scratch, report)
    task, training = trained_task(run.record) or Task(), training_described(run.record, folder)
    return run_card(name, source, _loading(folder, run), task, licence_of(run), training)


def _clean_configs(folder: Path, scratch: Path, source: ModelSource, report: Reporter) -> None:
    for name in read_manifest(folder):
        if name.endswith("config.json") and "/" not in name:
            shutil.copyfile(folder / name, scratch / name)
    remove_local_paths(scratch)
    if adapter := files.read_json(scratch / files.ADAPTER_CONFIG):
        base = model_name_only(source.base)
        files.write_json(scratch / files.ADAPTER_CONFIG, adapter | {"base_model_name_or_path": base})
        if base != source.base:
            text = f"The adapter's base is a folder, which is not pushed. Whoever loads the adapter needs {base} too."
            report(Note(text, warning=True))


def _write_record(scratch: Path, run: OpenedRun, source: ModelSource) -> None:
    config, hardware = run.config, run.config.hardware
    half = "float16" if hardware.fp16 else "bfloat16" if hardware.bf16 or hardware.pure_bf16 else None
    write_export_record(scratch, run, source.with_first(0), half or ("float32" if hardware.bf16 is False else "auto"))
    if config.model.adapter_name_or_path:  # an export has these in its weights, and an adapter's base lacks them
        record = files.read_json(scratch / files.EXPORT_FILE)
        kept = config.changed("add_tokens", "resize_vocab", *_QUANTIZATION)
        record["settings"] |= {key: value for key, value in config.flat().items() if key in kept}
        files.write_json(scratch / files.EXPORT_FILE, record)


def _loading(folder: Path, run: OpenedRun) -> Loading:
    model = run.config.model
    family = read_family(model, run.config, ignore)
    rows = None
    if model.adapter_name_or_path:
        with safe_open(folder / "adapter_model.safetensors", "numpy") as tensors:
            names = [name for name in tensors.keys() if "embed_tokens" in name and "lora_" not in name]  # noqa: SIM118
            held = [tensors.get_slice(name).get_shape()[0] for name in names]
        rows = next((count for count in held if count > family.config.get_text_config().vocab_size), None)
    return Loading(
        is_adapter=bool(model.adapter_name_or_path),
        sees=bool(family.vision.kinds),
        model_class=family.model_class.__name__ if family.stock else None,
        embedding_rows=rows,
        keys={key: getattr(model, key) for key in model.changed(*_QUANTIZATION)},
    )
