"""The steps of an export: claim the folder, merge, verify, describe, and only then hand over the files."""

import gc
from contextlib import closing
from pathlib import Path

from seetune.commands.export.merge import note_what_is_merged, write_merged
from seetune.commands.export.record import write_card, write_export_record
from seetune.commands.export.rounding import export_dtype
from seetune.commands.export.serving import prepare_serving
from seetune.commands.export.verify import checked_error, probe_inputs, reloaded_logits
from seetune.config.rules import local_inputs
from seetune.config.runs import OpenedRun
from seetune.core.device import open_device, release_cached_memory
from seetune.core.errors import ConfigError
from seetune.core.events import Reporter
from seetune.core.files import EVALUATION_FILE, EXPORT_FILE, RUN_FILE, WEIGHT_FILES
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.memory import out_of_memory_explained
from seetune.core.output import LEDGER, OutputFolder
from seetune.core.results import ExportResult
from seetune.distributed.ranks import Ranks
from seetune.inference.loading import read_family
from seetune.inference.traits import with_trained_thinking
from seetune.model.loading import inference_spec
from seetune.model.pinning import checked_source, pinned_run
from seetune.reporting.console import own_console


def run_export(run: OpenedRun, folder: Path) -> ExportResult:
    with own_console() as console, closing(OutputFolder(folder, console, "export_dir")) as output:
        _claim(output, run)
        return _export(run, output, console)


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


def _export(run: OpenedRun, output: OutputFolder, report: Reporter) -> ExportResult:
    device = open_device(run.config.hardware.use_cpu or run.config.export.export_device == "cpu")
    for note in run.notes:
        report(note)
    run = pinned_run(run, Ranks(device))
    config = with_trained_thinking(run)
    family = read_family(config.model, config, report)
    model_spec = inference_spec(config.model, config.prompt, family, report)
    source = checked_source(run, Ranks(device), report)
    dtype = export_dtype(run, family, model_spec, report)
    note_what_is_merged(model_spec, family, report)
    probe = probe_inputs(family)
    with output.staged() as staging:
        with out_of_memory_explained("merging", 0, "Set infer_dtype=bfloat16 and export_device=cpu."):
            apart, merged = write_merged(config, family, model_spec, probe, staging, device, dtype, report)
        gc.collect()
        release_cached_memory(device)
        serving_notes = prepare_serving(run, family, staging, report)
        merge_error = checked_error("merge", merged, apart, dtype)
        reloaded = reloaded_logits(staging, probe, family, config.media, device, report)
        reload_error = checked_error("reload", reloaded, merged, dtype)
        result = ExportResult(output.path, str(dtype).removeprefix("torch."), merge_error, reload_error)
        write_export_record(staging, run, source, result.dtype)
        write_card(staging, run, source, family, result, serving_notes)
        output.commit()
    return result
