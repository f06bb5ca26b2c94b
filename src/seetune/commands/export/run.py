"""The steps of an export: claim the folder, merge, verify, describe, and only then hand over the files."""

import gc
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from seetune.commands.export.engines import Engines, GgufEngines, StockEngines, context_for
from seetune.commands.export.gguf.language import context_of
from seetune.commands.export.gguf.run import convert, refuse_unconvertible
from seetune.commands.export.licence import copy_licence_files
from seetune.commands.export.record import decoding_notes, prepare_serving, write_card, write_export_record
from seetune.commands.export.reloading import probe_logits
from seetune.commands.export.rounding import export_dtype, gguf_types
from seetune.commands.export.verify import checked_error, probe_inputs, reloaded_logits
from seetune.config.rules import local_inputs
from seetune.config.runs import OpenedRun
from seetune.core.device import open_device, release_cached_memory
from seetune.core.errors import ConfigError, NonFiniteError
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import EVALUATION_FILE, EXPORT_FILE, RUN_FILE, WEIGHT_FILES, read_json, writing
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.memory import out_of_memory_explained
from seetune.core.output import LEDGER, OutputFolder
from seetune.core.results import ExportFormat, ExportResult
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.families.quantized import FourBits
from seetune.inference.loading import read_family
from seetune.inference.traits import with_trained_thinking
from seetune.model.adapters import is_adapter_weight
from seetune.model.loading import ModelSpec, TrainableModel, inference_spec
from seetune.model.pinning import checked_source, pinned_run
from seetune.reporting.console import own_console


def run_export(run: OpenedRun, folder: Path, format: ExportFormat) -> ExportResult:
    with own_console() as report, closing(OutputFolder(folder, report, "export_dir")) as output:
        _claim(output, run)
        device = open_device(run.config.hardware.use_cpu or run.config.export.export_device == "cpu")
        for note in run.notes:
            report(note)
        run = pinned_run(run, Ranks(device))
        config = with_trained_thinking(run)
        family = read_family(config.model, config, report)
        if format == "gguf":
            refuse_unconvertible(family, config)
        idle = ["export_size"] if format == "gguf" else ["gguf_type", "gguf_check_seconds"]
        for key in config.export.changed(*idle):
            report(Note(f"{key}: no effect {'with' if format == 'gguf' else 'without'} --format gguf.", warning=True))
        model_spec = inference_spec(config.model, config.prompt, family, report)
        source = checked_source(run, Ranks(device), report)
        if format == "gguf":
            dtype, gguf_type = gguf_types(run, family, model_spec, report)
            run = replace(run, config=run.config.with_changes(gguf_type=gguf_type))
        else:
            dtype = export_dtype(run, family, model_spec, report)
        _note_what_is_merged(model_spec, family, report)
        probe = probe_inputs(family)
        with output.staged() as staging:
            stock = staging / "merged" if format == "gguf" else staging
            with out_of_memory_explained("merging", 0, "Set infer_dtype=bfloat16 and export_device=cpu."):
                report(Working("loading the model"))
                model = TrainableModel(model_spec, family, device, dtype, config.schedule.seed, unpacked=True)
                apart, merged = _merge(model, probe, device, dtype, report)
                report(Working("writing the weights"))
                with writing(staging):
                    model.save_merged(stock, dtype, round(config.export.export_size * 10**9))
            del model  # the fresh process needs its memory
            gc.collect()
            release_cached_memory(device)
            serving_notes = prepare_serving(run, family, stock)
            merge_error = checked_error("merge", merged, apart, dtype)
            reloaded = reloaded_logits(stock, probe, family, config.media, device, report)
            reload_error = checked_error("reload", reloaded, merged, dtype)
            result = ExportResult(output.path, str(dtype).removeprefix("torch."), merge_error, reload_error)
            write_export_record(staging, run, source, result.dtype)
            if format == "gguf":
                converted = convert(stock, staging, run, family, report)
                shutil.rmtree(stock)
                result = replace(result, dtype=gguf_type, format=format, verified=converted.verified)
                result = replace(result, server_check=converted.server_check)
                serving_notes = [*decoding_notes(config.generation), *converted.notes]
            engines = _engines(staging, run, family, result)
            write_card(staging, run, source, family, result, engines, serving_notes)
            copy_licence_files(run, staging, report)
            output.commit()
        for sentence in engines.notes():
            report(Note(sentence))
        return replace(result, commands=engines.commands(result.folder))


def _engines(staging: Path, run: OpenedRun, family: Family, result: ExportResult) -> Engines:
    if result.format == "gguf":
        return GgufEngines(family, context_for(run, context_of(family.config)[0]))
    try:
        refuse_unconvertible(family, run.config.with_changes(gguf_type="auto"))
        has_gguf = True
    except ConfigError:
        has_gguf = False
    return StockEngines(family, read_json(staging / "config.json")["model_type"], result.dtype, has_gguf)


def _claim(output: OutputFolder, run: OpenedRun) -> None:
    """Locks the folder. It must be empty, or hold an unchanged export that this one is not made from."""
    folder = output.path
    if folder.resolve() in [path.resolve() for _, path in local_inputs(run.config)]:
        raise ConfigError(f"export_dir: {folder} is what is being exported. Choose another folder.")
    base_inputs = local_inputs(run.config.with_model(run.base)) if run.base else ()
    output.refuse_inputs([*local_inputs(run.config), *base_inputs], WEIGHT_FILES)
    output.lock()
    earlier = {Path(name).parts[0] for name in read_manifest(folder)} if (folder / EXPORT_FILE).exists() else set()
    # An export that was killed while its files were moved in has no manifest yet.
    interrupted = not any(
        (folder / name).exists() for name in (MANIFEST, RUN_FILE, EVALUATION_FILE, "all_results.json")
    )
    half_moved = {path.name for path in folder.iterdir() if interrupted and not output.is_foreign(path.name)}
    if others := sorted({path.name for path in folder.glob("[!.]*")} - earlier - {MANIFEST, LEDGER} - half_moved):
        raise ConfigError(f"export_dir: {folder} holds {others[0]}, which no export wrote. Choose an empty folder.")
    output.require_free([*earlier, MANIFEST])


def _note_what_is_merged(model_spec: ModelSpec, family: Family, report: Reporter) -> None:
    if family.quantization:
        report(Note("The base is stored quantized. The export has its values as plain floats, and so is larger."))
    if not isinstance(family.quantization, FourBits) and (bits := model_spec.settings.quantization_bit):
        report(Note(f"Merging into the {bits}-bit values of training. quantization_bit=null takes the original ones."))
    held = [name for adapter in filter(None, (*model_spec.merged, model_spec.continued)) for name in adapter.tensors]
    if parts := sorted({family.part_of(name) for name in held} - {"language"}):
        text = (
            f"The adapter changes the {' and the '.join(parts)} part. Serving engines that load adapters, such as "
            "vLLM, may ignore those layers without a word. Serve this merged folder, not the adapter."
        )
        report(Note(text, warning=True))


def _merge(
    model: TrainableModel, probe: dict[str, Tensor], device: torch.device, dtype: torch.dtype, report: Reporter
) -> tuple[Tensor, Tensor]:
    """Merges the last adapter. Returns the probe's logits before and after."""
    for name, parameter in model.stock.named_parameters():
        # Adapters stay in float32. Merging starts from the files again, so it does not see this rounding.
        parameter.data = parameter.data.to(device, torch.float32 if is_adapter_weight(name) else dtype)
    report(Working("merging"))
    apart = probe_logits(model.stock.to(device), probe)
    has_adapter = model.adapter_config is not None
    model.merge()
    merged = probe_logits(model.stock, probe) if has_adapter else apart
    if not merged.isfinite().all():
        raise NonFiniteError(
            f"The model's logits are not finite in {dtype}, so nothing was exported. Try infer_dtype=float32."
        )
    return apart, merged
