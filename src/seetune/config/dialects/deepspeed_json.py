"""Translates a user's DeepSpeed file to our keys. The engine writes DeepSpeed's real config itself."""

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from seetune.config.dialects.reading import Reading, lowered
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.folders import require_readable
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
    *("optimizer.params.torch_adam", "monitor_config.*"),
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
"""These settings change speed, memory or logs, never the update."""


def take_deepspeed(reading: Reading) -> None:
    """Sets the keys that the `deepspeed` file stands for, and chooses the engine."""
    if "deepspeed" not in reading.settings:
        return
    source = reading.settings["deepspeed"]
    name = "the deepspeed settings" if isinstance(source, Mapping) else str(source)
    _take_values(reading, dict(_leaves(_parse(source))), name)
    if lowered(reading.settings.get("engine", "auto")) != "auto":
        return
    if find_spec("deepspeed"):
        reading.settings["engine"] = "deepspeed"
    else:
        reading.settings["engine"] = "torch"
        reading.notes.append(Note(f"DeepSpeed is not installed, so PyTorch shards as {name} asks."))


def _take_values(reading: Reading, leaves: Mapping[str, Any], name: str) -> None:
    tuning, refused = [], []
    for place, value in leaves.items():
        written = f"{place} in {name}"
        # `auto` leaves the value to the config, and `_` starts a comment.
        if lowered(value) == "auto" or place.startswith(("scheduler.", "_")):
            continue
        if place in MEANS:
            reading.imply(written, MEANS[place], value)
        elif place == "optimizer.params.betas" and isinstance(value, list) and len(value) == 2:
            reading.imply(written, "adam_beta1", value[0])
            reading.imply(written, "adam_beta2", value[1])
        elif (place in OFFLOAD_DEVICES and value == "cpu") or (place in OFFLOAD_SWITCHES and value):
            reading.imply(written, "offload", "cpu")
        elif place == "optimizer.type" and lowered(value) in ("adam", "adamw"):
            reading.notes.append(Note(f"{name}: the optimizer is PyTorch's, as optim says, so nothing is compiled."))
        elif place == "optimizer.params.adam_w_mode":
            # Switched off, it makes the type Adam add the weight decay to the gradient. The type AdamW ignores it.
            if not value and lowered(leaves.get("optimizer.type")) == "adam":
                refused.append(f"{place}: {value}")
        elif any(fnmatchcase(place, pattern) for pattern in TUNING):
            tuning.append(place.removeprefix("zero_optimization.").split(".")[0])
        elif value not in (None, False, "none"):
            refused.append(f"{place}: {value}")
    if refused:
        raise ConfigError(
            f"deepspeed: {name} asks for what seetune cannot honour: {'; '.join(refused)}. Remove it, or write "
            '"auto" where the config decides. Supported are ZeRO stages 0 to 3 and offload to the CPU.'
        )
    if any(place.startswith("scheduler.") for place in leaves):
        reading.notes.append(Note(f"{name}: its scheduler is not used; lr_scheduler_type and the warm-up keys hold."))
    if tuning:
        keys = ", ".join(dict.fromkeys(tuning))
        reading.notes.append(Note(f"{name}: seetune picks its own buffer sizes and loss scale, in place of {keys}."))


def _parse(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    text = str(source).strip()
    if text in PRESETS:
        return {"zero_optimization": PRESETS[text]}
    if not text.startswith("{"):
        require_readable(text, "deepspeed")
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
