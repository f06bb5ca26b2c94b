"""Rules that span several settings. Those of one stage are in `stages`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

from seetune.config.schema import (
    SECTION_OF,
    DataSettings,
    HardwareSettings,
    ModelSettings,
    OutputSettings,
    RowSettings,
    RunConfig,
    TuningSettings,
)
from seetune.config.stages.base import ReferenceSettings
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.folders import require_writable
from seetune.metrics.functions import own_names

NEED_EVALUATION_ROWS = ("eval_strategy", "eval_on_start", "do_predict")
_LORA_KEYS = "lora_target lora_rank lora_alpha lora_dropout use_rslora use_dora loraplus_lr_ratio"
_FREEZE_KEYS = "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules"
_HUB_KEYS = "hub_model_id hub_private_repo hub_revision hub_token hub_overwrite hub_timeout commit_message"
_TRACKER_KEYS = "run_name project logging_dir swanlab_workspace swanlab_mode"


def contradictions(config: RunConfig, needs_data: bool, for_answers: bool = False) -> Iterator[str]:
    """Yields an error message for each rule that the settings break.

    Without `needs_data`, as for an estimate, neither the data nor optional packages have to be there.
    """
    data = config.data
    if needs_data and not data.dataset and not data.eval_dataset:
        yield "dataset is missing. Give a name from dataset_info.json, or the path of a data file."
    yield from _about_tuning(config.tuning, config.model)
    yield from _about_data(data, config.rows)
    if config.rows.cutoff_len and config.rows.cutoff_len <= (room := config.stage.reserved_tokens):
        yield (
            f"cutoff_len: {config.rows.cutoff_len} counts a prompt with its completion, and max_completion_length is "
            f"{room}, so no prompt fits. Raise or remove cutoff_len, or lower max_completion_length."
        )
    yield from _about_hardware(config.hardware, needs_data)
    yield from _about_few_bits(config, needs_data)
    role = config.stage.reference_role
    if role.stands_alone and not config.changed(role.model) and not for_answers:
        yield f"{role.model} is missing. With stage: {config.stage.name}, give the folder or hub name of {role.name}."
    if needs_data and config.output.do_train and not for_answers:
        yield from config.stage.faults_in_training()
    refused = config.stage.refused_keys()
    yield from (refused[key] for key in config.changed(*refused))
    if config.stage.main_measure != "loss" and config.stage.main_measure in own_names(config.output.custom_metric):
        yield f"custom_metric: the run has a {config.stage.main_measure} already. Give your function another name."
    yield from _about_output(config.output, evaluates=bool(data.val_size or data.eval_dataset) or not needs_data)


def _about_tuning(tuning: TuningSettings, model: ModelSettings) -> Iterator[str]:
    named_modules = tuning.additional_target or (tuning.finetuning_type == "freeze" and tuning.freeze_extra_modules)
    if set(tuning.modes.values()) == {"frozen"} and not named_modules:
        yield (
            "Everything is frozen, so nothing would train. Set freeze_language_model, freeze_vision_tower or "
            "freeze_multi_modal_projector to false, or train_language, train_vision or train_projector to lora or full."
        )
    if model.adapter_name_or_path and not tuning.uses_lora:
        yield "adapter_name_or_path needs a part that trains with LoRA. Set finetuning_type: lora, or remove the key."


def _about_data(data: DataSettings, rows: RowSettings) -> Iterator[str]:
    if rows.train_on_prompt and rows.mask_history:
        yield "train_on_prompt and mask_history exclude each other. Remove one."
    if data.group_by_media and data.packing:
        yield "group_by_media and packing both decide which rows share a step. Remove packing."
    if data.val_size and data.eval_dataset:
        yield "val_size and eval_dataset exclude each other. Remove one."
    if data.val_size > 1 and data.val_size % 1:
        yield f"val_size: {data.val_size} is neither a fraction below 1 nor a whole number of rows."
    if data.interleave_probs and data.mix_strategy == "concat":
        yield "interleave_probs needs a mix_strategy that interleaves, such as interleave_over."
    if data.interleave_probs and data.dataset and len(data.interleave_probs) != len(data.dataset):
        yield f"interleave_probs has {len(data.interleave_probs)} values for {len(data.dataset)} data sets."


def _about_hardware(hardware: HardwareSettings, needs_data: bool) -> Iterator[str]:
    if hardware.fp16 and (hardware.bf16 or hardware.pure_bf16):
        yield "fp16 and bf16 exclude each other. Set one of them to false; bf16 is the safer where the GPU has it."
    if hardware.offload == "cpu" and hardware.zero_stage == 0:
        yield "offload: cpu moves what is sharded, and zero_stage is 0. Set zero_stage to 2 or 3."
    if needs_data and hardware.engine == "deepspeed" and not find_spec("deepspeed"):
        yield "engine: deepspeed is not installed. Run `pip install 'seetune[deepspeed]'`, or set engine: torch."


def _about_output(output: OutputSettings, evaluates: bool) -> Iterator[str]:
    for key in output.changed(*NEED_EVALUATION_ROWS):
        if not evaluates:
            yield f"{key} needs rows to evaluate on. Set val_size or eval_dataset, or remove it."
    for key in output.changed("load_best_model_at_end", "early_stopping_steps"):
        if output.eval_strategy == "no":
            yield f"{key} needs evaluations during training. Set eval_strategy: steps and eval_steps."
    if output.load_best_model_at_end and output.save_strategy == "no":
        yield "load_best_model_at_end needs checkpoints. Set save_strategy to steps or epoch."
    if output.do_predict and output.load_best_model_at_end and output.save_only_model:
        yield "do_predict cannot go back to the best weights with save_only_model. Remove one, or run `seetune eval`."
    if not output.do_train and not (evaluates and (output.do_eval or output.do_predict)):
        yield "do_train is false and there is nothing to evaluate. Remove do_train, or set eval_dataset."


def _about_few_bits(config: RunConfig, needs_data: bool) -> Iterator[str]:
    model, hardware = config.model, config.hardware
    keys = config.changed("quantization_bit", *[config.stage.reference_role.bits] * config.stage.needs_reference)
    keys += ["optim"] * config.optimizer.eight_bit
    if needs_data and keys and not find_spec("bitsandbytes"):
        yield f"{keys[0]} needs bitsandbytes. Run `pip install 'seetune[bitsandbytes]'`."
    if config.optimizer.eight_bit and hardware.zero_stage:
        yield f"optim: {config.optimizer.optim} cannot be sharded. Use adamw_torch, or zero_stage 0."
    if model.quantization_bit is None:
        return
    if model.quantization_method not in ("bnb", "bitsandbytes"):
        yield f"quantization_method: {model.quantization_method} is not supported. Use bnb."
    if not config.tuning.uses_lora or config.tuning.train_language == "full":
        yield "quantization_bit holds frozen weights under LoRA. Set finetuning_type: lora, or remove the key."
    shards_weights = hardware.zero_stage == 3 or (
        hardware.engine != "deepspeed" and (hardware.zero_stage == 2 or hardware.offload == "cpu")
    )
    if model.quantization_bit == 8 and shards_weights:
        yield "quantization_bit: 8 cannot be sharded. Use 4 bits, or zero_stage 0 or 1 without offload."


def idle_settings(config: RunConfig) -> Iterator[Note]:
    """Yields a note for the settings that were given, but that this run has no use for."""
    model, tuning, schedule, output = config.model, config.tuning, config.schedule, config.output
    data, trackers, generation = config.data, config.trackers, config.generation
    sampling_keys = "top_p top_k temperature" if generation.temperature else "top_p top_k"
    evaluates = data.val_size or data.eval_dataset
    yield from _idle_in_this_stage(config)
    cases = [
        (not generation.samples, sampling_keys, "answers are greedy"),
        (generation.num_beams == 1, "length_penalty", "num_beams is 1"),
        (not data.val_size, "split_by", "val_size is not set"),
        (not output.do_train, "augment", "do_train is false"),
        (not tuning.uses_lora, _LORA_KEYS, "no part trains with LoRA"),
        (tuning.finetuning_type != "freeze", _FREEZE_KEYS, "finetuning_type is not freeze"),
        (config.optimizer.optim == "sgd", "adam_beta1 adam_beta2 adam_epsilon", "optim is sgd"),
        (not model.quantization_bit, "quantization_method", "quantization_bit is not set"),
        (model.quantization_bit != 4, "quantization_type double_quantization", "quantization_bit is not 4"),
        (schedule.max_steps > 0, "num_train_epochs", "max_steps wins"),
        (schedule.warmup_ratio > 0, "warmup_steps", "warmup_ratio wins"),
        (
            schedule.lr_scheduler_type == "constant",
            "warmup_steps warmup_ratio lr_scheduler_kwargs",
            "the constant schedule has no warm-up or options; constant_with_warmup warms up",
        ),
        (not evaluates, "predict_with_generate compute_accuracy custom_metric", "there are no rows to evaluate on"),
        (not (trackers.report_to or trackers.use_swanlab), _TRACKER_KEYS, "report_to names no tracker"),
        (output.eval_strategy != "steps", "eval_steps", "eval_strategy is not steps"),
        (output.save_strategy != "steps", "save_steps", "save_strategy is not steps"),
        (not model.adapter_name_or_path, "create_new_adapter adapter_folder", "adapter_name_or_path is not set"),
        (not config.hub.push_to_hub, _HUB_KEYS, "push_to_hub is false"),
        (not output.do_train, "push_to_hub", "do_train is false"),
        (True, "export_hub_model_id", "only `seetune export` reads it"),
    ]
    for applies, keys, reason in cases:
        given = config.changed(*keys.split())
        if applies:
            yield from no_effect(dict.fromkeys(given, reason))
    if config.optimizer.optim.startswith("paged"):
        yield from no_effect({"the paging of optim": "its state is allocated before the first step"})


def _idle_in_this_stage(config: RunConfig) -> Iterator[Note]:
    chosen = config.stage
    readers = defaultdict(list)
    for stage in config.stages.values():
        for key in type(stage).model_fields.keys() - type(chosen).model_fields.keys():
            readers[key].append(stage.name)
    reasons = {key: f"stage is not {' or '.join(readers[key])}" for key in SECTION_OF if key in readers}
    if not chosen.needs_reference:
        reasons |= dict.fromkeys(ReferenceSettings.model_fields, f"stage: {chosen.name} has no reference model")
    reasons |= chosen.idle_keys()
    yield from no_effect({key: reasons[key] for key in config.changed(*reasons)})


def no_effect(reasons: Mapping[str, str]) -> list[Note]:
    """Returns one note for each reason, with all the keys that have no effect for that reason."""
    keys = defaultdict(list)
    for key, reason in reasons.items():
        keys[reason].append(key)
    return [Note(f"{', '.join(names)}: no effect, because {reason}.") for reason, names in keys.items()]


def output_folder(config: RunConfig) -> Path:
    """Returns the folder to train into. Commands that only read need none, so the schema does not demand it."""
    if config.output.output_dir is None:
        raise ConfigError("output_dir is missing. Name the folder for the result, such as output_dir: saves/my-run.")
    folder = Path(config.output.output_dir).expanduser()
    require_writable(folder, "output_dir")
    if folder.resolve() in [path.resolve() for _, path in local_inputs(config)]:
        raise ConfigError(f"output_dir is {folder}, which the run also starts from. Choose another folder.")
    return folder


def local_inputs(config: RunConfig) -> Iterator[tuple[str, Path]]:
    """Yields the models and data files on this machine that the settings name, each with its key."""
    model, settings, role = config.model, config.flat(), config.stage.reference_role
    named = {
        "model_name_or_path": [model.model_name_or_path],
        "adapter_name_or_path": [f"{name}/{model.adapter_folder or ''}" for name in model.adapter_name_or_path],
        role.model: [settings[role.model]] if settings[role.model] else [],
        role.adapters: settings[role.adapters],
        "dataset": [file for spec in config.train_sets for file in spec.inputs],
        "eval_dataset": [file for spec in config.eval_sets for file in spec.inputs],
    }
    for key, names in named.items():
        paths = (Path(name).expanduser() for name in names)
        yield from ((key, path) for path in paths if path.exists())
