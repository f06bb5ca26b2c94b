"""Translates the command line of ms-swift's training commands, with their defaults, to our keys."""

import math
import os
import re
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from seetune.config.confinement import keep_values_inside
from seetune.config.dialects import swift_flags, swift_stages
from seetune.config.dialects.reading import Reading
from seetune.config.dialects.swift_data import take_data
from seetune.config.dialects.swift_media import model_type_of, take_media
from seetune.config.dialects.swift_variables import READ, in_file, take_variables
from seetune.config.schema import STAGES
from seetune.config.stages.base import StageSettings
from seetune.config.values import Names, as_switch, as_type
from seetune.core.errors import ConfigError
from seetune.core.events import Note
from seetune.core.findings import counted
from seetune.core.folders import require_readable
from seetune.core.hubs import SWITCHED_ON
from seetune.core.processes import FAILURE_FOLDER, is_rank
from seetune.core.text import Undecodable, read_text

DEFAULTS = {
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "per_device_train_batch_size": 1,
    "data_seed": 42,
    "logging_steps": 5,
    "logging_first_step": True,
}
STEP_ROWS = 16
"""Unless the accumulation is given, a step has at least this many."""
PRECISIONS = {"bfloat16": {"bf16": True}, "float16": {"fp16": True}, "float32": {"bf16": False}}
LOSS_SCALES = {
    "default": {},
    "last_round": {"mask_history": True},
    "all": {"train_on_prompt": True},
    "ignore_empty_think": {},
    "last_round_with_ignore_empty_think": {"mask_history": True},
}


def start_swift(settings: dict[str, Any]) -> tuple[dict[str, Any], list[Note]]:
    """Sets ms-swift's variables and picks its folder, once for all ranks. Other dialects' settings stay unchanged."""
    if settings.get(swift_flags.SIGN) is None:
        return settings, []
    keep_values_inside({"output_dir": settings.get("output_dir")})
    for name, value in in_file(settings).items():
        require_readable(os.path.expandvars(value), name)  # a variable may move a cache
        if name not in READ:  # those stay with these settings, and do not reach the process's next run
            os.environ.setdefault(name, value)
    parent = Path(str(settings.get("output_dir") or _default_folder(settings[swift_flags.SIGN]))).expanduser()
    taken = [int(found[1]) for path in parent.glob("v*") if (found := re.match(r"v([0-9]+)-", path.name))]
    # In a new folder, a job that is started again after a crash would not find its checkpoints.
    add_version = bool(taken) or not settings.get("output_dir")
    if settings.get("add_version") is not None:
        add_version = as_switch("--add_version", settings["add_version"])
    if not add_version:
        return settings | {"add_version": False}, []
    if is_rank() or os.environ.get("NNODES", "1") != "1" or "RDZV_ID" in os.environ:
        reason = "ranks that are started apart could not agree on the new folder"
        return settings, [Note(f"--add_version: no effect, because {reason}. The run goes into --output_dir itself.")]
    folder = parent / f"v{max(taken, default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}"
    return settings | {"output_dir": str(folder), "add_version": False}, []


def read_swift(given: Mapping[str, Any], ranks: int | None) -> Reading:
    """Translates ms-swift's flags. An estimate gives `ranks`; a run takes their number from its environment."""
    reading = Reading({key: value for key, value in given.items() if value is not None}, flags=swift_flags.FLAGS)
    reading.notes.append(Note("--model: the flags are read as those of ms-swift, with its defaults and variables."))
    _take_listed_flags(reading, kept=swift_stages.take_swift_stage(reading))
    keep_values_inside(reading.settings)
    variables = take_variables(reading)
    use_hf = reading.switch("use_hf", False) or variables.get("USE_HF", "").lower() in SWITCHED_ON
    _take_model(reading, use_hf)
    _take_tuner(reading)
    _take_prompts(reading)
    take_data(reading, use_hf)
    _take_step_size(reading, ranks, variables)
    _take_output(reading)
    if not use_hf and as_switch("--push_to_hub", reading.settings.get("push_to_hub", False)):
        reading.refuse("push_to_hub", "true", swift_flags.NO_PUSH_TO_MODELSCOPE)
    reading.default(**DEFAULTS)
    swift_stages.take_step_counts(reading)
    # Finding the model type may ask a hub, which is not worth the wait for flags that are refused anyway.
    model_type = "" if reading.refusals else model_type_of(reading.settings)
    take_media(reading, variables, model_type)
    if model_type.startswith("qwen3_5") and not reading.settings.get("mask_history"):
        reading.default(preserve_thinking=True)
    return reading


def _take_listed_flags(reading: Reading, kept: set[str]) -> None:
    # A key of the chosen stage keeps its own meaning, whatever ms-swift means by a flag of that name.
    own = {*STAGES.get(reading.settings.get("stage", ""), StageSettings).model_fields, *kept}
    for flag in [flag for flag in reading.settings if flag in swift_flags.REFUSED and flag not in own]:
        value, refusal = reading.settings.pop(flag), swift_flags.REFUSED[flag]
        if refusal.applies_to(value):
            reading.refuse(flag, value, refusal.reason)
    reading.note_idle({flag: why for flag, why in swift_flags.NOTED.items() if flag not in own})
    for flag, key in swift_flags.RENAMED.items():
        if flag not in own:
            reading.rename(flag, key)


def _take_model(reading: Reading, use_hf: bool) -> None:
    settings = reading.settings
    names = [settings.get(key, ".") for key in ("model_name_or_path", "ref_model", "teacher_model")]
    for key in ("adapter_name_or_path", "ref_model_adapters", "teacher_adapters"):
        names += as_type(reading.written_as.get(key, f"--{key}"), Names, settings.get(key, ()))
    if not all(Path(str(name)).expanduser().is_dir() for name in names):
        reading.default(model_hub="huggingface" if use_hf else "modelscope")
    reading.rename("hub_token", "hf_hub_token" if use_hf else "ms_hub_token")
    dtype = reading.word("torch_dtype")
    if dtype in PRECISIONS:
        reading.default(**PRECISIONS[dtype])
    elif dtype:
        reading.refuse("torch_dtype", dtype, "write bfloat16, float16 or float32")
    if reading.settings.get("attn_impl") == "eager":
        reading.rename("attn_impl", "flash_attn")
    reading.note_idle({"attn_impl": "seetune picks the fastest attention kernel that is sound"})
    if reading.settings.get("fsdp") == "fsdp2":
        del reading.settings["fsdp"]
        reading.default(engine="torch", zero_stage=3)


def _take_tuner(reading: Reading) -> None:
    tuner = reading.word("tuner_type", reading.settings.get("finetuning_type", "lora"))
    if tuner not in ("lora", "lora_llm", "full") and tuner != reading.settings.get("finetuning_type"):
        flag = reading.written_as.get("tuner_type", "tuner_type").removeprefix("--")
        reading.refuse(flag, tuner, "use lora, lora_llm or full")
    with_lora = tuner not in ("full", "freeze")
    reading.default(finetuning_type="lora" if with_lora else "full", learning_rate=1e-4 if with_lora else 1e-5)
    if with_lora:
        drops_out = tuner != "lora_llm" and swift_stages.uses_dropout(reading)
        reading.default(lora_alpha=32, lora_dropout=0.05 if drops_out else 0)
    if tuner == "lora_llm":
        reading.default(train_vision="full", train_projector="full", train_language="lora")
        for flag in ("freeze_vit", "freeze_aligner", "freeze_llm"):
            if reading.settings.pop(swift_flags.RENAMED[flag], None) is not None:
                reading.notes.append(Note(f"--{flag}: no effect, because lora_llm trains every part."))
    for flag, key, aliases in (
        ("target_modules", "lora_target", {"all-linear": "all"}),
        ("modules_to_save", "additional_target", {"all-embedding": "embed_tokens"}),
    ):
        if flag in reading.settings:
            names = as_type(f"--{flag}", Names, reading.settings.pop(flag))
            reading.put(flag, key, [aliases.get(name, name) for name in names])


def _take_prompts(reading: Reading) -> None:
    if "system" in reading.settings:
        system = str(reading.settings.pop("system"))
        text = _text_in("system", system) if system.endswith(".txt") else system.replace("\\n", "\n")
        reading.put("system", "default_system", text)
    if written := reading.settings.pop("new_special_tokens", None):
        items = map(str, written) if isinstance(written, list | tuple) else [str(written)]
        groups = [_text_in("new_special_tokens", item).split() if item.endswith(".txt") else [item] for item in items]
        reading.put("new_special_tokens", "add_special_tokens", [token for group in groups for token in group])
    scale = reading.word("loss_scale", "default")
    if set(scale.split("+")) <= LOSS_SCALES.keys():
        for part in scale.split("+"):
            reading.default(**LOSS_SCALES[part])
    else:
        reading.refuse("loss_scale", scale, "every learned token weighs the same; use default, last_round or all")
    if reading.switch("disable_ignore_empty_think", False) and "ignore_empty_think" not in scale:
        reading.default(enable_thinking=True)


def _text_in(flag: str, file: str) -> str:
    require_readable(file, f"--{flag}")
    try:
        return read_text(Path(file).expanduser())
    except OSError as error:
        raise ConfigError(f"--{flag}: cannot read {file}: {error.strerror}. A value in .txt names a file.") from None
    except Undecodable:
        raise ConfigError(f"--{flag}: {file} is not UTF-8 text. Save it as UTF-8.") from None


def _take_step_size(reading: Reading, ranks: int | None, variables: Mapping[str, str]) -> None:
    def count(name: str, place: Mapping[str, Any]) -> int:
        return as_type(name, PositiveInt, place.get(name) or 1)

    named = bool(variables.keys() & {"NPROC_PER_NODE", "NNODES"})
    batch = count("per_device_train_batch_size", reading.settings)
    asked = count("NPROC_PER_NODE", variables) * count("NNODES", variables)
    if not ranks:
        ranks = count("WORLD_SIZE", variables) if is_rank() else asked
    # Unless ranks are asked for, ms-swift is one process that spreads the model over the GPUs. Our launcher starts a
    # rank on each, which must not widen the step.
    unasked = ranks > 1 and FAILURE_FOLDER in variables and not named
    reading.default(gradient_accumulation_steps=math.ceil(STEP_ROWS / batch / (1 if unasked else ranks)))
    rows = batch * count("gradient_accumulation_steps", reading.settings) * (1 if unasked else ranks)
    if (group := swift_stages.batch_items_per_row(reading)) > 1:
        each = math.ceil(rows / group / ranks)
        reading.settings |= {"per_device_train_batch_size": each, "gradient_accumulation_steps": 1}
        text = (
            f"In ms-swift, an update has {counted(rows, 'completion')}. Here each rank takes "
            f"{counted(each, 'prompt')} with all {group} completions, which makes {each * ranks * group:,}."
        )
        reading.notes.append(Note(text, warning=each * ranks * group != rows))
    elif unasked:
        each = math.ceil(rows / ranks)
        reading.settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": each}
        text = f"Without NPROC_PER_NODE a step has {rows} rows in ms-swift. Here each of {ranks} GPUs takes {each}."
        reading.notes.append(Note(text, warning=each * ranks != rows))


def _take_output(reading: Reading) -> None:
    reading.switch("add_version", True)  # `start_swift` has acted on it
    reading.default(output_dir=_default_folder(reading.settings["model_name_or_path"]))
    if find_spec("tensorboard"):
        reading.default(report_to="tensorboard")
    reading.rename("evaluation_strategy", "eval_strategy")
    settings = reading.settings
    if not (as_type("val_size", float, settings.get("val_size", 0)) or settings.get("eval_dataset")):
        reason = "neither --val_dataset nor --split_dataset_ratio is set"
        reading.note_idle(dict.fromkeys(("eval_strategy", "eval_steps"), reason))
    else:
        settings.setdefault("eval_strategy", settings.get("save_strategy", "steps"))
        if settings["eval_strategy"] == "steps":
            settings.setdefault("eval_steps", settings.get("save_steps", 500))
    if settings.get("metric_for_best_model") in ("token_acc", "eval_token_acc"):
        settings["metric_for_best_model"] = "accuracy"
    if str(settings.get("predict_with_generate")).lower() in SWITCHED_ON and "eval_strategy" in settings:
        settings.setdefault("metric_for_best_model", "rouge-l")
    if settings.keys() & {"top_p", "top_k"} and not swift_stages.has_rollout_keys(reading):
        settings.setdefault("temperature", 0)


def _default_folder(model: Any) -> str:
    return f"output/{Path(str(model)).name}"
