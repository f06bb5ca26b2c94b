"""Resolves flat settings to a `RunConfig`. Other tools' flags first become LLaMA-Factory's keys, old ones included."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from seetune.config.confinement import keep_inside
from seetune.config.dialects import stage_names, swift_flags
from seetune.config.dialects.dataset_info import with_datasets, with_validation_splits
from seetune.config.dialects.deepspeed_json import take_deepspeed
from seetune.config.dialects.keys import KNOWN_KEYS, NOTED, OTHER_VALUES, REFUSED, RENAMED, ZERO_IS_UNSET, why_noted
from seetune.config.dialects.other_tools import refuse_other_tools
from seetune.config.dialects.reading import Reading, comparable, lowered
from seetune.config.dialects.sampling import with_rollout_keys
from seetune.config.dialects.scripts import SCRIPT_FLAGS, SCRIPTS, read_script
from seetune.config.dialects.swift import read_swift
from seetune.config.dialects.swift_variables import unread_variables
from seetune.config.dialects.trl import take_trl_keys
from seetune.config.model_record import with_earlier_tokens
from seetune.config.rules import contradictions, idle_settings, no_effect
from seetune.config.schema import SECTION_OF, STAGES, THINKING_TEMPLATES, RunConfig
from seetune.config.values import as_switch
from seetune.core.errors import ConfigError, did_you_mean
from seetune.core.events import Note
from seetune.core.parts import Part

FREEZE_KEY: dict[Part, str] = {
    "vision": "freeze_vision_tower",
    "projector": "freeze_multi_modal_projector",
    "language": "freeze_language_model",
}
LARGEST_OLD_SIDE = 4096
"""`image_resolution` was first a side and then an area. No real side is above this, and no real area below."""


def resolve(
    settings: Mapping[str, Any],
    needs_data: bool = True,
    find_data: bool = True,
    ranks: int | None = None,
    for_answers: bool = False,
) -> tuple[RunConfig, list[Note]]:
    """Returns the checked settings and the notes about them. Each key is honoured, noted or refused.

    One error lists all keys that are refused by themselves, and a second one all that contradict each other.
    `for_answers` is for the commands that run a trained model, to which `temperature` is that of their answers.
    """
    reading = _read_dialect(settings, ranks)
    _translate(reading)
    config = _validated(reading)
    keep_inside(config)
    config = with_earlier_tokens(config)
    if not for_answers:
        config, on_sampling = with_rollout_keys(config)
        reading.notes += [*on_sampling, *stage_names.notes_on_rewards(config)]
    if find_data:
        config = with_validation_splits(config, needs_data)
    if broken_rules := list(contradictions(config, needs_data, for_answers)):
        raise ConfigError("\n".join(broken_rules))
    on_data: list[Note] = []
    if find_data:
        try:
            config, on_data = with_datasets(config)
        except ConfigError as error:
            if needs_data:
                raise
            on_data = [Note(f"The data cannot be measured. {error}", warning=True)]
    return config, [*reading.notes, *on_data, *idle_settings(config)]


def _read_dialect(given: Mapping[str, Any], ranks: int | None) -> Reading:
    refuse_other_tools(given)
    if given.get(swift_flags.SIGN) is not None:
        return read_swift(given, ranks)
    reading = read_script(given)
    reading.notes += unread_variables()
    return reading


def _translate(reading: Reading) -> None:
    """Turns LLaMA-Factory's and transformers' keys and values into those of the schema."""
    if lowered(reading.settings.get("template")).replace("-", "_") in THINKING_TEMPLATES:
        reading.settings.setdefault("enable_thinking", True)  # null is a choice of its own
    unknown = [key for key in reading.settings if key not in KNOWN_KEYS and not why_noted(key)]
    reading.refusals += [_unknown(key, reading.flags) for key in unknown]
    reading.settings = {key: value for key, value in reading.settings.items() if value is not None}
    stage_names.take_stage(reading)
    stage_names.take_stage_keys(reading)
    _take_foreign_keys(reading)
    _take_old_keys(reading)
    take_trl_keys(reading, of_prompts=stage_names.sampled_share(reading) == 1)
    _take_hub_strategy(reading)
    _take_freeze_keys(reading)
    if "dataset" not in reading.settings and (_switch(reading, "do_eval") or _switch(reading, "do_predict")):
        reading.default(do_train=False, do_eval=False)  # as in LLaMA-Factory's files for evaluating and predicting
    take_deepspeed(reading)
    _take_other_values(reading)


def _validated(reading: Reading) -> RunConfig:
    try:
        config = RunConfig.from_keys({key: value for key, value in reading.settings.items() if key in SECTION_OF})
    except ValidationError as invalid:
        reading.refusals += [_invalid(error, reading.written_as) for error in invalid.errors()]
    if reading.refusals:
        raise ConfigError("\n".join(reading.refusals))
    return config


def _unknown(key: str, own_flags: frozenset[str]) -> str:
    if ":" in key or "=" in key or "\uff1a" in key:
        return f"Cannot read '{key[:80]}'. In a file, write 'key: value', with a plain colon and a space."
    if key == "api_key":
        return (
            "api_key is refused, since other users can read a command line. For `serve`, put the key into "
            "SEETUNE_API_KEY. For --endpoint, put it into OPENAI_API_KEY."
        )
    if key in swift_flags.FLAGS and not own_flags:
        return f"Unknown key '{key}'. It is a flag of ms-swift, and is read only beside --{swift_flags.SIGN}."
    if key in SCRIPT_FLAGS:
        signs = " or ".join(f"--{script.sign}" for script in SCRIPTS if key in script.flags)
        hint = did_you_mean(key, KNOWN_KEYS)
        return f"Unknown key '{key}'.{hint} It is a Qwen script's flag, and is read only beside {signs}."
    hint = did_you_mean(key, (KNOWN_KEYS | own_flags) - {key}) or did_you_mean(key, SCRIPT_FLAGS)
    return f"Unknown key '{key}'.{hint or ' Remove it.'}"


def _invalid(error: Mapping[str, Any], written_as: Mapping[str, str]) -> str:
    key = error["loc"][1]
    if error["type"] == "missing":
        return f"{key} is missing. Add it to the config."
    if key == "stage":
        *others, last = STAGES
        return f"stage: {error['input']} is refused: seetune has the stages {', '.join(others)} and {last}."
    reason = "Write a plain number with a point, such as 0.2" if error["type"] == "float_parsing" else error["msg"]
    return f"{written_as.get(key, key)}: {error['input']!r} is not allowed. {reason}."


def _switch(reading: Reading, key: str) -> bool | None:
    """Returns whether the key is on, or None if it is unset or refused. The key stays in the settings."""
    if key not in reading.settings:
        return None
    try:
        return as_switch(reading.written_as.get(key, key), reading.settings[key])
    except ConfigError as error:
        reading.refusals.append(str(error))
        return None


def _take_foreign_keys(reading: Reading) -> None:
    reading.notes += no_effect({key: reason for key in reading.settings if (reason := why_noted(key))})
    for key, value in reading.settings.items():
        if key in REFUSED and REFUSED[key].applies_to(value):
            reading.refusals.append(f"{key}: {value} is refused: {REFUSED[key].reason}.")


def _take_old_keys(reading: Reading) -> None:
    settings = reading.settings
    for old in settings.keys() & RENAMED.keys():
        reading.imply(old, RENAMED[old], settings[old])
    for kind in ("image", "video"):
        if f"{kind}_resolution" in settings:
            _take_resolution(reading, f"{kind}_resolution", f"{kind}_max_pixels")
    if _switch(reading, "neat_packing"):
        reading.imply("neat_packing", "packing", True)
    order = lowered(settings.get("train_sampling_strategy", "random"))
    if order == "sequential":
        reading.imply("train_sampling_strategy", "disable_shuffling", True)
    elif order != "random":
        reading.refusals.append(f"train_sampling_strategy: {order} is refused: {REFUSED['group_by_length'].reason}.")
    # As in transformers, true stands for the newest checkpoint, which is resumed anyway.
    if lowered(settings.get("resume_from_checkpoint")) in ("true", "false"):
        del settings["resume_from_checkpoint"]


def _take_hub_strategy(reading: Reading) -> None:
    strategy = lowered(reading.settings.get("hub_strategy", "end"))
    if strategy == "end":
        return
    if not _switch(reading, "push_to_hub"):
        reading.notes += no_effect({"hub_strategy": "push_to_hub is false"})
    elif strategy == "every_save":
        reading.notes += no_effect({"hub_strategy": NOTED["hub_always_push"]})
    else:
        reading.refusals.append(f"hub_strategy: {strategy} is refused: checkpoints are never pushed; write end.")


def _take_resolution(reading: Reading, old: str, new: str) -> None:
    value = reading.settings[old]
    if str(value).isdecimal() and int(value) <= LARGEST_OLD_SIDE:
        value = int(value) ** 2
        reading.notes.append(Note(f"{old}: {math.isqrt(value)} is read as a side, so {new} is {value}."))
    reading.imply(old, new, value)


def _take_freeze_keys(reading: Reading) -> None:
    settings, written_as = reading.settings, reading.written_as
    if _switch(reading, "train_mm_proj_only"):
        for part in FREEZE_KEY:
            reading.imply("train_mm_proj_only", f"train_{part}", "full" if part == "projector" else "frozen")
    method = "lora" if lowered(settings.get("finetuning_type", "lora")) == "lora" else "full"
    for part, freeze_key in FREEZE_KEY.items():
        key = f"train_{part}"
        frozen = _switch(reading, freeze_key)
        if key not in settings:
            if frozen is None:
                frozen = part != "language"
            settings[key] = "frozen" if frozen else method
        elif frozen is not None and frozen != (lowered(settings[key]) == "frozen"):
            reading.refusals.append(
                f"{written_as.get(key, key)} makes the {part} part {settings[key]}, which contradicts "
                f"{written_as.get(freeze_key, freeze_key)}: {lowered(frozen)}. Remove one of them."
            )


def _take_other_values(reading: Reading) -> None:
    """Translates values that the schema has no place for, but that transformers' trainer or LLaMA-Factory takes."""
    settings = reading.settings
    for key, spellings in OTHER_VALUES.items():
        for pattern, own in spellings.items():
            if fnmatchcase(lowered(settings.get(key)), pattern):
                settings[key] = own
    for key in ZERO_IS_UNSET:
        if _at_most_zero(settings.get(key)):
            del settings[key]
    if _at_most_zero(settings.get("max_grad_norm")):
        settings["max_grad_norm"] = 0
    for key, strategy in (("save_steps", "save_strategy"), ("logging_steps", "logging_strategy")):
        if _at_most_zero(settings.get(key)):
            del settings[key]
            if lowered(settings.get(strategy, "steps")) == "steps":
                settings[strategy] = "no"
    counts_epochs = _switch(reading, "do_train") is not False and _at_most_zero(settings.get("max_steps", 0))
    if _at_most_zero(settings.get("num_train_epochs")) and not counts_epochs:
        del settings["num_train_epochs"]


def _at_most_zero(value: Any) -> bool:
    number = comparable(value)
    return isinstance(number, float) and number <= 0
