"""LLaMA-Factory's flat keys, old ones included, to a `RunConfig`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any

from pydantic import ValidationError

from seetune.config.added_tokens import with_earlier_tokens
from seetune.config.dialects import swift_flags
from seetune.config.dialects.dataset_info import with_datasets, with_validation_splits
from seetune.config.dialects.deepspeed_json import read_deepspeed
from seetune.config.dialects.keys import NOTED, OTHER_VALUES, REFUSED, RENAMED, TRANSLATED, ZERO_IS_UNSET
from seetune.config.dialects.other_tools import refuse_other_tools
from seetune.config.dialects.reading import Reading
from seetune.config.dialects.scripts import SCRIPTS, read_script
from seetune.config.dialects.swift import read_swift
from seetune.config.dialects.swift_variables import unread_variables
from seetune.config.rules import contradictions, idle_settings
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
    settings: Mapping[str, Any], needs_data: bool = True, find_data: bool = True, ranks: int | None = None
) -> tuple[RunConfig, list[Note]]:
    """Each key is honoured, noted or refused. All refusals of one stage are reported together."""
    translation = _Translation(_read_dialect(settings, ranks))
    config = with_earlier_tokens(translation.to_config())
    if find_data:
        config = with_validation_splits(config)
    _refuse(list(contradictions(config, needs_data)))
    try:
        config, on_data = with_datasets(config) if find_data else (config, [])
    except ConfigError as error:
        if needs_data:
            raise
        on_data = [Note(f"The data cannot be measured. {error}", warning=True)]
    return config, [*translation.notes, *on_data, *idle_settings(config)]


def _read_dialect(given: Mapping[str, Any], ranks: int | None) -> Reading:
    refuse_other_tools(given)
    if given.get(swift_flags.SIGN) is not None:
        return read_swift(given, ranks)
    reading = read_script(given)
    reading.notes += unread_variables()
    return reading


def _refuse(reasons: list[str]) -> None:
    if reasons:
        raise ConfigError("\n".join(reasons))


class _Translation:
    def __init__(self, reading: Reading) -> None:
        settings, self.written_as, self.notes = reading.settings, reading.written_as, reading.notes
        if str(settings.get("template")).strip().lower().replace("-", "_") in THINKING_TEMPLATES:
            settings.setdefault("enable_thinking", True)  # null is a choice of its own
        unknown = [self._unknown(key, reading.flags) for key in settings if key not in _known_keys()]
        self.refusals = reading.refusals + unknown
        self.settings = {key: value for key, value in settings.items() if value is not None}

    def to_config(self) -> RunConfig:
        self._take_foreign_keys()
        self._take_old_keys()
        self._take_freeze_keys()
        if "dataset" not in self.settings and (self._switch("do_eval") or self._switch("do_predict")):
            self.settings.setdefault("do_train", False)  # as in LLaMA-Factory's files for evaluating and predicting
            self.settings.setdefault("do_eval", False)
        if "deepspeed" in self.settings:
            self._take_deepspeed(self.settings["deepspeed"])
        self._take_other_values()
        try:
            config = RunConfig.from_keys({key: value for key, value in self.settings.items() if key in SECTION_OF})
        except ValidationError as invalid:
            self.refusals += [self._invalid(error) for error in invalid.errors()]
        _refuse(self.refusals)
        return config

    @staticmethod
    def _unknown(key: str, own_flags: frozenset[str]) -> str:
        if ":" in key or "=" in key or "\uff1a" in key:
            return f"Cannot read '{key[:80]}'. In a file, write 'key: value', with a plain colon and a space."
        if key in swift_flags.FLAGS and not own_flags:
            return f"Unknown key '{key}'. It is a flag of ms-swift, and is read only beside --{swift_flags.SIGN}."
        flags = {flag for script in SCRIPTS for flag in script.flags}
        if key in flags:
            signs = " or ".join(f"--{script.sign}" for script in SCRIPTS if key in script.flags)
            hint = did_you_mean(key, _known_keys())
            return f"Unknown key '{key}'.{hint} It is a Qwen script's flag, and is read only beside {signs}."
        hint = did_you_mean(key, {*_known_keys(), *own_flags} - {key}) or did_you_mean(key, flags)
        return f"Unknown key '{key}'.{hint or ' Remove it.'}"

    def _invalid(self, error: Mapping[str, Any]) -> str:
        key = error["loc"][1]
        if error["type"] == "missing":
            return f"{key} is missing. Add it to the config."
        if key == "stage":
            return f"stage: {error['input']} is refused: seetune has the stages {' and '.join(STAGES)}."
        return f"{self.written_as.get(key, key)}: {error['input']!r} is not allowed. {error['msg']}."

    def _switch(self, key: str) -> bool | None:
        if key not in self.settings:
            return None
        try:
            return as_switch(self.written_as.get(key, key), self.settings[key])
        except ConfigError as error:
            self.refusals.append(str(error))
            return None

    def _imply(self, old: str, new: str, value: Any) -> None:
        if _comparable(self.settings.setdefault(new, value)) != _comparable(value):
            self.refusals.append(f"{old} means {new}: {value}, but {new} is {self.settings[new]}. Remove one of them.")
        self.written_as[new] = old

    def _take_foreign_keys(self) -> None:
        noted = defaultdict(list)
        for key, value in self.settings.items():
            if key in NOTED:
                noted[NOTED[key]].append(key)
            elif key in REFUSED and REFUSED[key].applies_to(value):
                self.refusals.append(f"{key}: {value} is refused: {REFUSED[key].reason}.")
        self.notes += [Note(f"{', '.join(keys)}: no effect, because {reason}.") for reason, keys in noted.items()]

    def _take_old_keys(self) -> None:
        for old in self.settings.keys() & RENAMED.keys():
            self._imply(old, RENAMED[old], self.settings[old])
        for kind in ("image", "video"):
            if f"{kind}_resolution" in self.settings:
                self._take_resolution(f"{kind}_resolution", f"{kind}_max_pixels")
        if self._switch("neat_packing"):
            self._imply("neat_packing", "packing", True)
        order = str(self.settings.get("train_sampling_strategy", "random")).lower()
        if order == "sequential":
            self._imply("train_sampling_strategy", "disable_shuffling", True)
        elif order != "random":
            self.refusals.append(f"train_sampling_strategy: {order} is refused: {REFUSED['group_by_length'].reason}.")
        # As in transformers, true stands for the newest checkpoint, which is resumed anyway.
        if str(self.settings.get("resume_from_checkpoint")).lower() in ("true", "false"):
            del self.settings["resume_from_checkpoint"]

    def _take_other_values(self) -> None:
        """Values that the schema has no place for, but that transformers' trainer or LLaMA-Factory takes."""
        settings = self.settings
        for key, spellings in OTHER_VALUES.items():
            word = str(settings.get(key)).strip().lower()
            if meant := next((own for pattern, own in spellings.items() if fnmatchcase(word, pattern)), None):
                settings[key] = meant
        for key in ZERO_IS_UNSET:
            if _at_most_zero(settings.get(key)):
                del settings[key]
        if _at_most_zero(settings.get("max_grad_norm")):
            settings["max_grad_norm"] = 0
        for key, strategy in (("save_steps", "save_strategy"), ("logging_steps", "logging_strategy")):
            if _at_most_zero(settings.get(key)):
                del settings[key]
                if str(settings.get(strategy, "steps")).strip().lower() == "steps":
                    settings[strategy] = "no"
        counts_epochs = self._switch("do_train") is not False and _at_most_zero(settings.get("max_steps", 0))
        if _at_most_zero(settings.get("num_train_epochs")) and not counts_epochs:
            del settings["num_train_epochs"]

    def _take_resolution(self, old: str, new: str) -> None:
        value = self.settings[old]
        if str(value).isdecimal() and int(value) <= LARGEST_OLD_SIDE:
            value = int(value) ** 2
            self.notes.append(Note(f"{old}: {math.isqrt(value)} is read as a side, so {new} is {value}."))
        self._imply(old, new, value)

    def _take_deepspeed(self, source: Any) -> None:
        file = read_deepspeed(source)
        for place, key, value in file.implied:
            self._imply(f"{place} in {file.name}", key, value)
        self.notes += file.notes
        if str(self.settings.get("engine", "auto")).lower() == "auto":
            self.settings["engine"] = "deepspeed" if find_spec("deepspeed") else "torch"
            if self.settings["engine"] == "torch":
                self.notes.append(Note(f"DeepSpeed is not installed, so PyTorch shards as {file.name} asks."))

    def _take_freeze_keys(self) -> None:
        if self._switch("train_mm_proj_only"):
            for part in FREEZE_KEY:
                self._imply("train_mm_proj_only", f"train_{part}", "full" if part == "projector" else "frozen")
        method = "lora" if str(self.settings.get("finetuning_type", "lora")).strip().lower() == "lora" else "full"
        for part, freeze_key in FREEZE_KEY.items():
            key, frozen = f"train_{part}", self._switch(freeze_key)
            if key not in self.settings:
                self.settings[key] = "frozen" if (part != "language" if frozen is None else frozen) else method
            elif frozen is not None and frozen != (str(self.settings[key]).strip().lower() == "frozen"):
                self.refusals.append(
                    f"{self.written_as.get(key, key)} makes the {part} part {self.settings[key]}, which contradicts "
                    f"{self.written_as.get(freeze_key, freeze_key)}: {str(frozen).lower()}. Remove one of them."
                )


def _comparable(value: Any) -> float | str:
    """A value from a command line is still text."""
    try:
        return float(str(value))
    except ValueError:
        return str(value).strip().lower()


def _at_most_zero(value: Any) -> bool:
    number = _comparable(value)
    return isinstance(number, float) and number <= 0


def _known_keys() -> set[str]:
    return {*SECTION_OF, *RENAMED, *TRANSLATED, *NOTED, *REFUSED}
