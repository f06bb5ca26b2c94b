"""Loads a model, for training or as a `Runner`."""

import gc
from dataclasses import replace

import torch
from torch import nn

from seetune.config.runs import OpenedRun
from seetune.config.schema import ModelSettings, RunConfig
from seetune.core.device import is_gpu, open_device, spec_of
from seetune.core.events import Alive, Note, Reporter, Working, ignore
from seetune.core.memory import out_of_memory_explained
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.families import load_family
from seetune.families.base import Family
from seetune.families.chat.plain_template import require_roles
from seetune.inference.answering_check import for_answers
from seetune.inference.constraints import vocabulary_of
from seetune.inference.generation import seeded
from seetune.inference.runner import Runner
from seetune.inference.self_check import checked_family, checked_for_video
from seetune.inference.traits import with_trained_thinking
from seetune.model import attention, gpu_kernel_check, kernel_check, linear_attention_check
from seetune.model.adapter_use import merge_where_exact
from seetune.model.fused import adapter_layers
from seetune.model.loading import ModelSpec, TrainableModel, inference_spec, training_spec
from seetune.model.packed import Collect, Kernels, PackedModel, blocks_of
from seetune.model.pinning import checked_source, pinned_run
from seetune.model.precision import Precision, asked_precision, nearest_precision


def read_family(model: ModelSettings, config: RunConfig, report: Reporter) -> Family:
    """Reads a model's config and tokenizer. They write prompts and size media as `config` says."""
    report(Working("reading the model's config and tokenizer", slow=True))
    return load_family(config.with_model(model), ignore)


def read_model(config: RunConfig, ranks: Ranks, report: Reporter) -> tuple[Family, ModelSpec]:
    """Returns the model's family, once it has proved itself, and what is to train. It reads no weights."""
    report(Working("reading the model's config and tokenizer", slow=True))
    family = checked_family(load_family(config, report), ranks, report)
    if config.output.do_train and config.stage.has_answers:
        require_roles(family.processor)
    return family, training_spec(config, family, report)


def with_video(
    family: Family, model_spec: ModelSpec, corpus: Corpus, ranks: Ranks, report: Reporter
) -> tuple[Family, ModelSpec]:
    """Returns both again, now that the rows are known. Video may reach weights that images do not."""
    checked = checked_for_video(family, corpus.has_video(), ranks, report)
    if checked.usage.never != family.usage.never:
        report(Note("The rows have video, which uses more of the model, so what trains is chosen again."))
        model_spec = training_spec(corpus.config, checked, report)
    return checked, model_spec


def stored_precision(run: OpenedRun, family: Family) -> Precision | None:
    """Returns the checkpoint's own precision, if neither a run nor the user has named one."""
    named = run.config.hardware.names_precision or (run.from_folder and run.record and run.record.run)
    return None if named else Precision(family.config.dtype or torch.float32)


def precision_of(run: OpenedRun, family: Family, device: torch.device, report: Reporter) -> Precision:
    stored = stored_precision(run, family) if is_gpu(device) else None
    return nearest_precision(stored or asked_precision(run.config.hardware), spec_of(device), report)


def _checked_kernels(
    stock: nn.Module,
    family: Family,
    skeleton: nn.Module,
    dtype: torch.dtype,
    safe: bool,
    ranks: Ranks,
    report: Reporter,
) -> Kernels:
    """Returns the fastest kernels that are sound on every rank. `safe` asks for the safe attention."""
    if not family.decoder.packs:
        return Kernels(attention.SAFE if safe else "sdpa")
    candidates = {} if safe else attention.fast_kernels(spec_of(ranks.device), dtype)
    on_our_attention = skeleton if family.vision.encodes_apart else family.decoder.layers(skeleton)
    widths = kernel_check.head_widths(on_our_attention)
    windowed = bool(getattr(family.config.get_text_config(), "sliding_window", None))
    kernel = kernel_check.first_sound_kernel(candidates, widths, ranks.device, dtype, report, windowed)
    modules = [*skeleton.modules(), *adapter_layers(blocks_of(stock, family))]
    unsound = kernel_check.unsound_replacements(modules, family.spec.fused, ranks.device, dtype, report)
    slowest = max(ranks.gather(kernel), key=list(attention.KERNELS).index)
    on_gpu = gpu_kernel_check.choose(stock, family.spec.fused, ranks.device, dtype, report)
    return Kernels(slowest, frozenset().union(*ranks.gather(unsound)), on_gpu.intersection(*ranks.gather(on_gpu)))


def load_model(
    model_spec: ModelSpec,
    family: Family,
    config: RunConfig,
    precision: Precision,
    ranks: Ranks,
    report: Reporter,
    safe_kernel: bool = False,
    always_encode: bool = False,
    collect: Collect | None = None,
) -> tuple[TrainableModel, PackedModel]:
    """Loads the weights, and chooses their kernels. The caller puts them on the device, or shards them."""
    if config.generation.json_schema:
        vocabulary_of(family.renderer)  # it refuses a tokenizer that llguidance cannot read
    dtype = precision.compute
    weights = TrainableModel(model_spec, family, ranks.device, dtype, config.schedule.seed, report=report)
    if not model_spec.trains:
        weights.stock.requires_grad_(False)
    safe = safe_kernel or config.hardware.safe_attention
    kernels = _checked_kernels(weights.stock, family, model_spec.skeleton, dtype, safe, ranks, report)
    if model_spec.trains and family.decoder.packs:  # generation would wait for kernels that it never calls
        linear = linear_attention_check.choose(model_spec.skeleton, ranks.device, dtype, report)
        kernels = replace(kernels, linear=linear.intersection(*ranks.gather(linear)))
    balance_weight = config.optimizer.moe_aux_loss_coef if model_spec.trains else 0
    model = PackedModel(
        weights.stock,
        family,
        precision,
        kernels,
        balance_weight,
        always_encode=always_encode,
        compiled=model_spec.trains and config.hardware.torch_compile,
        collect=collect,
        on_layer=lambda: report(Alive()),
    )
    return weights, model


def load_runner(
    model: ModelSettings, family: Family, config: RunConfig, precision: Precision, ranks: Ranks, report: Reporter
) -> Runner:
    gc.collect()  # a model that was held before has reference cycles
    report(Working("loading the model", slow=True))
    model_spec = inference_spec(model, config.prompt, family, report)
    fix = "Use half precision, or quantize it to 4 bits."
    with out_of_memory_explained("loading the model", ranks.rank, fix), seeded(config.schedule.seed, ranks.device):
        # The other half is dropped at once, since it holds the weights as they were before placing.
        packed = load_model(model_spec, family, config, precision, ranks, report)[1]
        packed.place(packed, ranks.device)
    return Runner(packed, family, ranks, report)


def open_to_answer(run: OpenedRun, report: Reporter) -> tuple[OpenedRun, RunConfig, Family, Ranks]:
    """Returns the pinned and checked run, with the settings, family and one device that answer as in training."""
    ranks = Ranks(open_device(run.config.hardware.use_cpu, tf32=run.config.hardware.tf32))
    for note in run.notes:
        report(note)
    run = pinned_run(run, ranks)
    config = with_trained_thinking(run)
    family = read_family(config.model, config, report)
    if config.model.adapter_name_or_path or run.record:
        checked_source(run, ranks, report)
    return run, config, family, ranks


def load_to_answer(
    run: OpenedRun, config: RunConfig, family: Family, ranks: Ranks, report: Reporter, merged: bool = True
) -> Runner:
    """Loads the run's model for a command that only generates. Unless `merged`, its adapter can be switched off."""
    precision = precision_of(run, family, ranks.device, report)
    family = for_answers(family, ranks, report, with_video=family.vision.takes_video)
    runner = load_runner(config.model, family, config, precision, ranks, report)
    if merged:
        merge_where_exact(runner.module)
    return runner
