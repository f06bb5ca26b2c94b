"""A user's DeepSpeed file, read for what it asks. The engine writes DeepSpeed's real config itself."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.text import Undecodable, read_text

MEANS = {
    "zero_optimization.stage": "zero_stage",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
OFFLOAD_DEVICES = ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device")
OFFLOAD_SWITCHES = tuple(f"zero_optimization.cpu_offload{end}" for end in ("", "_param", "_params"))
PRESETS: dict[str, dict[str, Any]] = {
    **{f"zero{stage}": {"stage": stage} for stage in range(4)},
    **{f"zero{stage}_offload": {"stage": stage, "offload_optimizer": {"device": "cpu"}} for stage in (2, 3)},
}
"""ms-swift's names for the files that it ships."""
TUNING = (
    *("fp16.*", "bf16.*", "aio.*", "steps_per_print", "wall_clock_breakdown", "dump_state", "memory_breakdown"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "prescale_gradients"),
    *("flops_profiler.*", "comms_logger.*", "tensorboard.*", "wandb.*", "csv_monitor.*", "activation_checkpointing.*"),
    *("optimizer.params.torch_adam", "optimizer.params.adam_w_mode", "monitor_config.*"),
    *(
        f"zero_optimization.{key}"
        for key in (
            *("allgather_*", "reduce_*", "overlap_comm", "contiguous_gradients", "round_robin_gradients"),
            *("sub_group_size", "stage3_*", "offload_*.pin_memory", "offload_*.buffer_*", "offload_*.fast_init"),
            *("ignore_unused_parameters", "memory_efficient_linear", "use_multi_rank_bucket_allreduce"),
            # DeepSpeed's own names for the keys that begin with stage3_.
            *("gather_16bit_weights_on_model_save", "prefetch_bucket_size", "*_persistence_threshold"),
            *("max_live_parameters", "max_reuse_distance", "module_granularity_threshold"),
            *("use_all_reduce_for_fetch_params", "zero_hpz_partition_size", "load_from_fp32_weights"),
            *("cpu_offload_use_pin_memory", "offload_*.max_in_cpu", "offload_*.pipeline*", "offload_*.ratio"),
            *("offload_*.nvme_path", "leaf_module.*", "log_trace_cache_warnings"),
        )
    ),
)
"""They change speed, memory or logs, never the update."""


@dataclass
class DeepSpeedFile:
    name: str
    implied: list[tuple[str, str, Any]] = field(default_factory=list)
    """The place in the file, and the key and value of ours that it means."""
    notes: list[Note] = field(default_factory=list)


def read_deepspeed(source: Any) -> DeepSpeedFile:
    """`auto` means what the config says, which is what happens anyway."""
    file = DeepSpeedFile("the deepspeed settings" if isinstance(source, Mapping) else str(source))
    tuning, refused = [], []
    leaves = dict(_leaves(_parse(source)))
    for place, value in leaves.items():
        if str(value).strip().lower() == "auto" or place.startswith(("scheduler.", "_")):  # `_` starts a comment
            continue
        if place in MEANS:
            file.implied.append((place, MEANS[place], value))
        elif place == "optimizer.params.betas" and isinstance(value, list) and len(value) == 2:
            file.implied += [(place, "adam_beta1", value[0]), (place, "adam_beta2", value[1])]
        elif (place in OFFLOAD_DEVICES and value == "cpu") or (place in OFFLOAD_SWITCHES and value):
            file.implied.append((place, "offload", "cpu"))
        elif place == "optimizer.type" and str(value).lower() in ("adam", "adamw"):
            file.notes.append(Note(f"{file.name}: the optimizer is PyTorch's, as optim says, so nothing is compiled."))
        elif any(fnmatchcase(place, pattern) for pattern in TUNING):
            tuning.append(place.removeprefix("zero_optimization.").split(".")[0])
        elif value not in (None, False, "none"):
            refused.append(f"{place}: {value}")
    if refused:
        raise ConfigError(
            f"deepspeed: {file.name} asks for what seetune cannot honour: {'; '.join(refused)}. Remove it, or write "
            '"auto" where the config decides. Supported are ZeRO stages 0 to 3 and offload to the CPU.'
        )
    if any(place.startswith("scheduler.") for place in leaves):
        file.notes.append(Note(f"{file.name}: its scheduler is not used; lr_scheduler_type and the warm-up keys hold."))
    if tuning:
        keys = ", ".join(dict.fromkeys(tuning))
        file.notes.append(Note(f"{file.name}: seetune picks its own buffer sizes and loss scale, in place of {keys}."))
    return file


def _parse(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    text = str(source).strip()
    if text in PRESETS:
        return {"zero_optimization": PRESETS[text]}
    try:
        parsed = json.loads(text if text.startswith("{") else read_text(Path(text).expanduser()))
    except OSError as error:
        raise ConfigError(
            f"deepspeed: cannot read {source}: {error.strerror}. Fix the path, or replace the key with zero_stage: 2 "
            "or 3, which needs no file."
        ) from None
    except Undecodable:
        raise ConfigError(f"deepspeed: {source} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"deepspeed: {source} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise ConfigError(f"deepspeed: {source} must hold one JSON object.")
    return parsed


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
