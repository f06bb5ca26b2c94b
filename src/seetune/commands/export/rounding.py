"""Chooses the type of an export's weights: half precision only if it keeps what the run has learned."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from seetune.config.runs import OpenedRun
from seetune.config.schema import ModelSettings
from seetune.core.errors import ConfigError
from seetune.core.events import Event, Note, Reporter, Working
from seetune.core.files import read_json
from seetune.families.base import Family
from seetune.families.quantized import stored_quantization
from seetune.inference.loading import stored_precision
from seetune.model import rounding
from seetune.model.loading import ModelSpec
from seetune.model.precision import asked_precision
from seetune.model.rounding import Survival
from seetune.model.stored_tensors import Stored, open_tensors
from seetune.model.weights import BaseWeights, weight_files

_MEASURING = Working("measuring what rounding would lose", slow=True)
_GGUF_HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}


def export_dtype(run: OpenedRun, family: Family, model_spec: ModelSpec, report: Reporter) -> torch.dtype:
    """Returns the type to export in: float32 if the run's would lose too much and the user has not named it."""
    dtype = (stored_precision(run, family) or asked_precision(run.config.hardware)).compute
    own = family.config.dtype or torch.float32
    named = run.config.generation.infer_dtype != "auto"
    if dtype == torch.float32 and own != dtype and not named:
        report(
            Note("The export is in float32, as the run was. infer_dtype=bfloat16 halves it, and rounds the weights.")
        )
    if dtype == torch.float16 and own != dtype and not named:
        # Training kept the vision encoder from overflowing, which the programs that load an export do not.
        dtype = own
        name = str(own).removeprefix("torch.")
        report(Note(f"The export is in the model's own {name}, since float16 can overflow. See infer_dtype."))
    if dtype == torch.float32:
        return dtype
    name = str(dtype).removeprefix("torch.")
    advice = f"So the export is in float32. Serve it in float32 too, or set infer_dtype={name} to accept the loss."
    if named:
        advice = "infer_dtype=float32 keeps all of it."
    return dtype if _keeps_enough(dtype, run, family, model_spec, advice, report) or named else torch.float32


def gguf_types(run: OpenedRun, family: Family, model_spec: ModelSpec, report: Reporter) -> tuple[torch.dtype, str]:
    """Returns the type to merge in, and the `gguf_type`: f32 if f16 would lose too much and the user has named none."""
    report(_MEASURING)
    held: list[Event] = []
    dtype = export_dtype(run, family, model_spec, held.append)
    named = run.config.export.gguf_type != "auto"
    gguf_type = run.config.export.gguf_type if named else "f16"
    if dtype != torch.float32:  # only then does what it says hold for the GGUF files too
        for event in held:
            report(event)
    elif half := _GGUF_HALVES.get(gguf_type):
        advice = "So the export is in f32. Set gguf_type=f16 to accept the loss."
        if named:
            advice = "gguf_type=f32 keeps all of it."
        if not _keeps_enough(half, run, family, model_spec, advice, report) and not named:
            return dtype, "f32"
    return dtype, gguf_type


def _keeps_enough(
    dtype: torch.dtype, run: OpenedRun, family: Family, model_spec: ModelSpec, advice: str, report: Reporter
) -> bool:
    """Says how much of the update rounding keeps, with the `advice` if that is too little."""
    report(_MEASURING)
    lora, full = Survival(dtype), Survival(dtype)
    if model_spec.continued:
        stack = [*model_spec.merged, model_spec.continued]
        rounding.survival_of_adapters(BaseWeights(model_spec.settings, family, dtype).load(), stack, lora, full)
    elif run.base and (base := _base_at_hand(run.base)):
        rounding.survival_of_model(base, weight_files(family.source, model_spec.settings), full)
    kinds = {"LoRA layers": lora.share, "fully trained weights": full.share}
    measured = {kind: share for kind, share in kinds.items() if share is not None}
    if not measured:
        return True
    shares = " and ".join(f"{share:.0%} of the update to the {kind}" for kind, share in measured.items())
    text = f"Rounding to {str(dtype).removeprefix('torch.')} keeps {shares}."
    is_enough = min(measured.values()) >= rounding.LEAST_KEPT
    report(Note(text) if is_enough else Note(f"{text} {advice}", warning=True))
    return is_enough


def _base_at_hand(settings: ModelSettings) -> dict[str, Stored]:
    """Returns the base's tensors if they are on this machine. A fully trained model does not need them."""
    source = str(Path(settings.model_name_or_path).expanduser())
    try:
        if not Path(source).is_dir():
            source = snapshot_download(source, local_files_only=True, **settings.hub_options)
        files = weight_files(source, settings.model_copy(update={"model_name_or_path": source}))
        return open_tensors(files, stored_quantization(source, read_json(Path(source, "config.json"))), torch.float32)
    except (OSError, ValueError, ConfigError):
        return {}
