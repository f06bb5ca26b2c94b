"""What other tools call our stages, and the keys and columns whose meaning depends on the stage.

A stage that no other tool has needs no entry here.
"""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from seetune.config.dialects.reading import Reading, Refusal
from seetune.config.dialects.trl import NO_REWARD_MODEL
from seetune.config.schema import SECTION_OF, SECTIONS, STAGES, RunConfig
from seetune.config.stages.base import StageSettings
from seetune.config.stages.distill import SwitchOrShare
from seetune.config.stages.grpo import GrpoSettings, LossType
from seetune.config.values import Names, as_type, as_word
from seetune.core.errors import ConfigError
from seetune.core.events import Note

OTHER_NAMES = {
    "gkd": {"stage": "distill"},
    "orpo": {"stage": "dpo", "pref_loss": "orpo"},
    "simpo": {"stage": "dpo", "pref_loss": "simpo"},
    "rloo": {"stage": "grpo", "loss_type": "rloo"},
}
"""The methods that other tools count as stages, each with the keys that choose it here."""
_WITHOUT_A_CRITIC = "to learn from rewards, use grpo, whose reward_funcs need neither a value model nor a reward model"
MISSING_STAGES = {
    "ppo": _WITHOUT_A_CRITIC,
    "rm": f"{_WITHOUT_A_CRITIC}; to learn from pairs, use dpo",
    "cpo": "simpo and orpo also learn from pairs without a reference model",
}
KEYS_OF_MISSING_STAGES = """
    ppo_buffer_size ppo_epochs ppo_score_norm ppo_target ppo_whiten_rewards
    reward_model reward_model_adapters reward_model_quantization_bit reward_model_type"""
"""LLaMA-Factory's keys for stages that seetune does not have."""
TRANSLATED = {"rlhf_type": "Sets `stage`. Both also take `gkd` for `distill`, and `orpo`, `simpo` and `rloo`."}
REFUSED_KEYS = {
    Refusal("this term of the preference loss is not supported; remove the key"): "pref_bco_weight",
    Refusal("answers' tails weigh as their starts do; remove the key", ("none", "1", "1.0")): "ld_alpha",
}
OWN_KEYS = {
    "dpo": {"beta": "pref_beta", "loss_type": "pref_loss"},
    "kto": {"beta": "pref_beta", "max_length": "cutoff_len"},
    "distill": {"beta": "distill_beta", "max_length": "cutoff_len"},
}
"""By stage, what TRL and ms-swift mean by a key that means something else here."""
MISSING_LOSSES = {
    "bnpo": "it averages within each micro-batch, so its update depends on how a step is split; dapo is the same "
    "average over the whole step",
    **dict.fromkeys(
        ("sapo", "luspo", "vespo", "real", "fipo"), f"seetune does not have it; use {', '.join(get_args(LossType))}"
    ),
}
SCALE_REWARDS = {"true": "group", "no": "none", "false": "none"}
ENTRY_KEYS = ("ranking",)
"""The keys of an entry in dataset_info.json that say which stage its rows are for."""

SWIFT_COLUMNS = {
    "rejected": "rejected_response rejected_messages",
    "rejected_images": "rejected_images",
    "rejected_videos": "rejected_videos",
    "kto_tag": "label",
}
"""The names that ms-swift reads for each of these columns."""


def check_entry(entry: Mapping[str, Any], stage: StageSettings, place: str) -> None:
    """Refuses an entry of dataset_info.json whose rows are meant for another stage."""
    if as_type(f"{place}: ranking", bool, entry.get("ranking", False)) and stage.row_kind != "pair":
        raise ConfigError(f"{place} holds preference pairs (ranking: true). Set stage: dpo to train on them.")


def take_stage(reading: Reading) -> str:
    """Sets `stage` to one of our names, from that key or from `rlhf_type`, and returns it."""
    settings = reading.settings
    names = {key: as_word(settings.pop(key)) for key in ("stage", "rlhf_type") if key in settings}
    for key, name in names.items():
        if name in MISSING_STAGES:  # at once, since its other keys would only bury this
            reading.refuse(key, name, MISSING_STAGES[name])
            raise ConfigError(reading.refusals[-1])
        for own, value in OTHER_NAMES.get(name, {"stage": name}).items():
            reading.imply(reading.named(key), own, value)
    return settings.get("stage", StageSettings.name)


def sampled_share(reading: Reading) -> float:
    """Returns the share of the steps that will sample completions, before the settings are checked."""
    stage = reading.settings.get("stage")
    if stage != "distill":
        return stage == "grpo"
    name = reading.written_as.get("distill_on_policy", "distill_on_policy")
    return as_type(name, SwitchOrShare, reading.settings.get("distill_on_policy", True))


def take_stage_keys(reading: Reading) -> None:
    settings = reading.settings
    stage = settings.get("stage", StageSettings.name)
    if "loss_type" in settings:
        settings["loss_type"] = " ".join(map(as_word, as_type("loss_type", Names, _as_text(settings["loss_type"]))))
    for key, own in OWN_KEYS.get(stage, {}).items():
        _take_as(reading, key, own)
    if "loss_type" in settings and settings["loss_type"] not in get_args(LossType):
        _take_other_loss(reading, stage)
    if "scale_rewards" in settings:
        settings["scale_rewards"] = SCALE_REWARDS.get(as_word(settings["scale_rewards"]), settings["scale_rewards"])
    if stage == "grpo" and settings.get("reward_model"):
        reading.refuse("reward_model", settings.pop("reward_model"), NO_REWARD_MODEL)


def _as_text(value: Any) -> list[str] | str:
    return [str(item) for item in value] if isinstance(value, list | tuple) else str(value)


def _take_as(reading: Reading, key: str, own: str) -> None:
    """Moves a value to the stage's own key. A stored file has both keys, and the one at its default gives way."""

    def default(key: str) -> Any:
        return SECTIONS[SECTION_OF[key]].model_fields[key].default if key in SECTION_OF else None

    settings = reading.settings
    # Typed on a command line, a default is text, and so it counts as given.
    if key not in settings or (own in settings and settings[key] == default(key)):
        return
    value = settings.pop(key)
    if own in settings and settings[own] == default(own):
        reading.notes.append(Note(f"{key}: {value} replaces {own}: {settings.pop(own)}."))
    reading.imply(reading.named(key), own, value)


def _take_other_loss(reading: Reading, stage: str) -> None:
    loss = reading.settings["loss_type"]
    if stage != "grpo":
        del reading.settings["loss_type"]
        if loss != stage and stage in STAGES:
            reading.refuse("loss_type", loss, f"stage: {stage} has only its own loss; remove it")
    elif loss in MISSING_LOSSES:
        reading.refuse("loss_type", reading.settings.pop("loss_type"), MISSING_LOSSES[loss])


def notes_on_rewards(config: RunConfig) -> Iterator[Note]:
    """Yields what a reader of other tools' settings, or of a paper, would expect to be otherwise."""
    stage = config.stage
    if not isinstance(stage, GrpoSettings):
        return
    prompts = config.schedule.per_device_train_batch_size
    yield Note(
        f"per_device_train_batch_size counts prompts. TRL and ms-swift count completions, so {prompts:,} here is "
        f"{prompts * stage.num_generations:,} there. Divide a value of theirs by num_generations."
    )
    if stage.loss_type == "dr_grpo" and stage.scale_rewards == "group" and "scale_rewards" not in stage.idle_keys():
        yield Note("loss_type: dr_grpo leaves scale_rewards at group, as in TRL. Its paper has scale_rewards: none.")
