"""A finished model, loaded whole onto one device for passes without gradients."""

import gc

import torch
from torch import nn

from seetune.config.runs import OpenedRun
from seetune.config.schema import RunConfig
from seetune.core.device import is_gpu, spec_of
from seetune.core.events import Alive, Reporter, Working, ignore
from seetune.core.memory import out_of_memory_explained
from seetune.core.protocols import Family
from seetune.distributed.ranks import Ranks
from seetune.families import load_family
from seetune.inference.runner import Runner
from seetune.model import attention, kernel_check
from seetune.model.fused import adapter_layers
from seetune.model.loading import TrainableModel, inference_spec
from seetune.model.packed import Kernels, PackedModel, blocks_of
from seetune.model.precision import Precision, asked_precision, nearest_precision


def family_of(config: RunConfig, report: Reporter) -> Family:
    report(Working("reading the model's config and tokenizer", slow=True))
    return load_family(config, ignore)


def stored_precision(run: OpenedRun, family: Family) -> Precision | None:
    """The checkpoint's own, if neither a run nor the user has named one."""
    named = run.tuned.hardware.names_precision or (run.from_folder and run.record and run.record.run)
    return None if named else Precision(family.config.dtype or torch.float32)


def precision_of(run: OpenedRun, family: Family, device: torch.device, report: Reporter) -> Precision:
    stored = stored_precision(run, family) if is_gpu(device) else None
    return nearest_precision(stored or asked_precision(run.tuned.hardware), spec_of(device), report)


def checked_kernels(
    stock: nn.Module,
    family: Family,
    skeleton: nn.Module,
    dtype: torch.dtype,
    safe: bool,
    ranks: Ranks,
    report: Reporter,
) -> Kernels:
    """The fastest that are sound on every rank. With `safe`, attention runs on the safe kernel."""
    if not family.known:
        return Kernels(attention.SAFE if safe else "sdpa")
    candidates = {} if safe else attention.fast_kernels(spec_of(ranks.device), dtype)
    kernel = kernel_check.first_sound_kernel(
        candidates, kernel_check.head_widths(skeleton), ranks.device, dtype, report
    )
    modules = [*skeleton.modules(), *adapter_layers(blocks_of(stock, family))]
    unsound = kernel_check.unsound_replacements(modules, ranks.device, dtype, report)
    slowest = max(ranks.gather(kernel), key=list(attention.KERNELS).index)
    return Kernels(slowest, frozenset().union(*ranks.gather(unsound)))


def load_runner(config: RunConfig, family: Family, precision: Precision, ranks: Ranks, report: Reporter) -> Runner:
    gc.collect()  # a model that was held before has reference cycles
    report(Working("loading the model", slow=True))
    model_spec, safe = inference_spec(config, family, report), config.hardware.safe_attention
    with out_of_memory_explained("loading the model", ranks.rank, "Use half precision, or quantize it to 4 bits."):
        tuned = TrainableModel(config, family, model_spec, ranks.device, precision.compute, report=report)
        stock = tuned.stock.requires_grad_(False)
        del tuned  # it holds the weights as they were loaded
        kernels = checked_kernels(stock, family, model_spec.skeleton, precision.compute, safe, ranks, report)
        model = PackedModel(stock, family, precision, kernels)
        model.after_each_layer(lambda: report(Alive()))
        model.place(model, ranks.device)
    return Runner(model, family, ranks, report)
