"""Merges the adapters into the model, and writes its weights."""

from pathlib import Path

import torch
from torch import Tensor

from seetune.commands.export import reloading
from seetune.config.schema import RunConfig
from seetune.core import files
from seetune.core.errors import NonFiniteError
from seetune.core.events import Note, Reporter, Working
from seetune.families.base import Family
from seetune.model.adapters import is_adapter_weight
from seetune.model.loading import ModelSpec, TrainableModel


def note_what_is_merged(model_spec: ModelSpec, family: Family, report: Reporter) -> None:
    if bits := model_spec.settings.quantization_bit:
        report(Note(f"Merging into the {bits}-bit values of training. quantization_bit=null takes the original ones."))
    held = [name for adapter in filter(None, (*model_spec.merged, model_spec.continued)) for name in adapter.tensors]
    if parts := sorted({family.part_of(name) for name in held} - {"language"}):
        text = (
            f"The adapter changes the {' and the '.join(parts)} part. Serving engines that load adapters, such as "
            "vLLM, may ignore those layers without a word. Serve this merged folder, not the adapter."
        )
        report(Note(text, warning=True))


def write_merged(
    config: RunConfig,
    family: Family,
    model_spec: ModelSpec,
    probe: dict[str, Tensor],
    staging: Path,
    device: torch.device,
    dtype: torch.dtype,
    report: Reporter,
) -> tuple[Tensor, Tensor]:
    """Writes the merged model to `staging`. Returns the probe's logits before and after merging."""
    report(Working("loading the model"))
    model = TrainableModel(model_spec, family, device, dtype, config.schedule.seed, unpacked=True)
    for name, parameter in model.stock.named_parameters():
        # Adapters stay in float32. Merging starts from the files again, so it does not see this rounding.
        parameter.data = parameter.data.to(device, torch.float32 if is_adapter_weight(name) else dtype)
    report(Working("merging"))
    apart = reloading.probe_logits(model.stock.to(device), probe)
    model.merge()
    merged = reloading.probe_logits(model.stock, probe) if model_spec.continued else apart
    if not merged.isfinite().all():
        raise NonFiniteError(
            f"The model's logits are not finite in {dtype}, so nothing was exported. Try infer_dtype=float32."
        )
    report(Working("writing the weights"))
    with files.writing(staging):
        model.save_merged(staging, dtype, round(config.export.export_size * 10**9))
    return apart, merged
