"""Merging, writing and verifying an export."""

import gc
import json
import subprocess
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from seetune.commands.export.record import evaluations_of, write_export_record
from seetune.commands.export.rounding import type_that_keeps_the_update
from seetune.config.rules import local_inputs
from seetune.config.runs import OpenedRun
from seetune.core import files
from seetune.core.conversation import Turn, Visual
from seetune.core.device import open_device, release_cached_memory
from seetune.core.errors import ConfigError, NonFiniteError
from seetune.core.events import Note, Reporter, Working
from seetune.core.files import EVALUATION_FILE, EXPORT_FILE, RUN_FILE, WEIGHT_FILES
from seetune.core.manifest import MANIFEST, read_manifest
from seetune.core.memory import out_of_memory_explained
from seetune.core.output import LEDGER, OutputFolder
from seetune.core.processes import child_environment, python_command
from seetune.core.results import ExportResult
from seetune.core.source import ModelSource
from seetune.distributed.ranks import Ranks
from seetune.families.base import Family
from seetune.inference import reloading
from seetune.inference.dialogue import next_prompt
from seetune.inference.generation import stock_inputs
from seetune.inference.loading import read_family, stored_precision
from seetune.inference.prompt_check import QUESTION, differences, probe_prompts
from seetune.inference.serving import licence_of, prepare_serving, with_trained_thinking
from seetune.model.adapters import is_adapter_weight
from seetune.model.loading import ModelSpec, TrainableModel, inference_spec
from seetune.model.pinning import checked_source, pinned_run
from seetune.model.precision import asked_precision
from seetune.reporting.card import model_card
from seetune.reporting.own_console import own_console

TOLERANCES = {"merge": (1e-3, 0.2), "reload": (1e-5, 2e-2)}
"""In float32, and in half precision, where merging rounds every weight."""
RELOAD_SECONDS = 3600
PROBE_SIZE = 112, 84


def run_export(run: OpenedRun, folder: Path) -> ExportResult:
    with own_console() as console, closing(OutputFolder(folder, console, "export_dir")) as output:
        _claim(output, run)
        return _export(run, output, console)


def _claim(output: OutputFolder, run: OpenedRun) -> None:
    """The folder must be empty, or hold an export that is as we wrote it and that this one does not rest on."""
    folder = output.path
    if folder.resolve() in [path.resolve() for _, path in local_inputs(run.config)]:
        raise ConfigError(f"export_dir: {folder} is what is being exported. Choose another folder.")
    output.refuse_inputs(
        [*local_inputs(run.config), *(local_inputs(run.config.with_model(run.base)) if run.base else ())], WEIGHT_FILES
    )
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
    dtype = _export_dtype(run, family, model_spec, report)
    _remarks(run, family, model_spec, dtype, report)
    probe = _probe(family)
    with output.staged() as staging:
        with out_of_memory_explained("merging", 0, "Set infer_dtype=bfloat16 and export_device=cpu."):
            apart, merged = _write_merged(run, family, model_spec, probe, staging, device, dtype, report)
        gc.collect()
        release_cached_memory(device)
        serving = prepare_serving(run, family, staging, report)
        prompts = probe_prompts(family, config.media, staging)
        report(Working("loading the result in a fresh process"))
        reloaded = _reloaded(staging, probe, {name: p.request for name, p in prompts.items()}, device, family.stock)
        errors = _compared("merge", merged, apart, dtype), _compared("reload", reloaded["logits"], merged, dtype)
        for difference in differences(prompts, reloaded, family):
            report(Note(difference, warning=True))
        result = ExportResult(output.path, str(dtype).removeprefix("torch."), *errors)
        _describe(run, source, family, staging, result, serving)
        output.commit()
    return result


def _export_dtype(run: OpenedRun, family: Family, model_spec: ModelSpec, report: Reporter) -> torch.dtype:
    dtype = (stored_precision(run, family) or asked_precision(run.config.hardware)).compute
    own, named = family.config.dtype or torch.float32, run.config.generation.infer_dtype != "auto"
    if dtype == torch.float32 and own != dtype and not named:
        report(
            Note("The export is in float32, as the run was. infer_dtype=bfloat16 halves it, and rounds the weights.")
        )
    if dtype == torch.float16 and own != dtype and not named:
        # Training kept the vision encoder from overflowing, which the programs that load an export do not.
        name, dtype = str(own).removeprefix("torch."), own
        report(Note(f"The export is in the model's own {name}, since float16 can overflow. See infer_dtype."))
    return type_that_keeps_the_update(run, family, model_spec, dtype, report)


def _remarks(run: OpenedRun, family: Family, model_spec: ModelSpec, dtype: torch.dtype, report: Reporter) -> None:
    if bits := run.config.model.quantization_bit:
        report(Note(f"Merging into the {bits}-bit values of training. quantization_bit=null takes the original ones."))
    held = [name for adapter in filter(None, (*model_spec.merged, model_spec.continued)) for name in adapter.tensors]
    if seeing := sorted({family.part_of(name) for name in held} - {"language"}):
        text = (
            f"The adapter changes the {' and the '.join(seeing)} part. Serving engines that load adapters, such as "
            "vLLM, may ignore those layers without a word. Serve this merged folder, not the adapter."
        )
        report(Note(text, warning=True))


def _probe(family: Family) -> dict[str, Tensor]:
    width, height = PROBE_SIZE
    prompt = next_prompt([Turn("user", (Visual("image", ("a probe",), width, height), QUESTION))], family)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    return {
        name: tensor.clone()
        for name, tensor in stock_inputs([prompt], [family.vision.pixels(prompt.media[0], [noise])], family).items()
    }


def _write_merged(
    run: OpenedRun,
    family: Family,
    model_spec: ModelSpec,
    probe: dict[str, Tensor],
    staging: Path,
    device: torch.device,
    dtype: torch.dtype,
    report: Reporter,
) -> tuple[Tensor, Tensor]:
    """Returns the probe's logits before and after merging."""
    report(Working("loading the model"))
    tuned = TrainableModel(model_spec, family, device, dtype, run.config.schedule.seed, unpacked=True)
    for name, parameter in tuned.stock.named_parameters():
        # Adapters stay in float32. Merging starts from the files again, so it does not see this rounding.
        parameter.data = parameter.data.to(device, torch.float32 if is_adapter_weight(name) else dtype)
    report(Working("merging"))
    apart = reloading.probe_logits(tuned.stock.to(device), probe)
    tuned.merge()
    merged = reloading.probe_logits(tuned.stock, probe) if model_spec.continued else apart
    if not merged.isfinite().all():
        raise NonFiniteError(
            f"The model's logits are not finite in {dtype}, so nothing was exported. Try infer_dtype=float32."
        )
    report(Working("writing the weights"))
    with files.writing(staging):
        tuned.save_merged(staging, dtype, round(run.config.export.export_size * 10**9))
    return apart, merged


def _reloaded(
    folder: Path, probe: dict[str, Tensor], prompts: dict[str, Any], device: torch.device, stock: bool
) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory(prefix="seetune-") as scratch:
        save_file({name: tensor.contiguous() for name, tensor in probe.items()}, Path(scratch, "probe"))
        Path(scratch, "prompts").write_text(json.dumps(prompts))
        command = python_command(reloading.__name__, str(folder), scratch, device.type, "stock" if stock else "ours")
        run = partial(subprocess.run, env=child_environment(), stdin=subprocess.DEVNULL, capture_output=True)
        try:
            run(command, check=True, timeout=RELOAD_SECONDS)
        except subprocess.SubprocessError as error:
            said = (getattr(error, "stderr", None) or str(error).encode()).decode(errors="replace").strip()
            raise ConfigError(f"The merged model does not load again, so nothing was exported: {said[-600:]}") from None
        return {name: tensor.clone() for name, tensor in load_file(Path(scratch, "result")).items()}


def _compared(stage: str, got: Tensor, wanted: Tensor, dtype: torch.dtype) -> float:
    got, wanted = (logits - logits.mean(-1, keepdim=True) for logits in (got, wanted))
    error, tolerance = float((got - wanted).norm() / wanted.norm()), TOLERANCES[stage][dtype != torch.float32]
    if not error <= tolerance:
        raise ConfigError(
            f"After the {stage}, the logits differ by {error:.1e}, and {tolerance:g} is allowed, so nothing was "
            f"exported.{' Try infer_dtype=float32.' * (dtype != torch.float32)}"
        )
    return error


def _describe(
    run: OpenedRun, source: ModelSource, family: Family, staging: Path, result: ExportResult, serving: list[str]
) -> None:
    write_export_record(staging, run, source, result.dtype)
    base = run.base.model_name_or_path if run.base else None
    parts, evaluations = run.record.run.get("parts", []) if run.record else [], evaluations_of(run, source)
    rests_on = run.record.rests_on if run.record and source.adapters else None
    if rests_on and any(rests_on.differences(source.with_first(-1))):
        serving = [*serving, "The adapter was trained on another model than the one that it is merged into here."]
    card = model_card(
        result.folder.resolve().name,
        base,
        family.name,
        family.stock,
        result.dtype,
        parts,
        evaluations,
        serving,
        licence_of(run),
    )
    files.write_text(staging / "README.md", card)
