"""What other tools call our stages, and the keys, flags and columns that belong to one stage.

A stage that no other tool has needs no entry here.
"""

from collections.abc import Mapping
from typing import Any

from seetune.config.dialects.reading import Reading, Refusal
from seetune.config.stages.base import StageSettings
from seetune.config.values import as_type
from seetune.core.errors import ConfigError

KEYS_OF_MISSING_STAGES = """
    ppo_buffer_size ppo_epochs ppo_score_norm ppo_target ppo_whiten_rewards
    reward_model reward_model_adapters reward_model_quantization_bit reward_model_type"""
"""LLaMA-Factory's keys for stages that seetune does not have."""
REFUSED_KEYS = {
    Refusal("this term of the preference loss is not supported; remove the key"): "pref_bco_weight",
    Refusal("answers' tails weigh as their starts do; remove the key", ("none", "1", "1.0")): "ld_alpha",
}
ENTRY_KEYS = ("ranking",)
"""The keys of an entry in dataset_info.json that say which stage its rows are for."""

SWIFT_RENAMED = {"beta": "pref_beta", "rpo_alpha": "pref_ftx", "label_smoothing": "dpo_label_smoothing"}
SWIFT_TRANSLATED = ("rlhf_type", "loss_type")
SWIFT_COLUMNS = {
    "rejected": "rejected_response rejected_messages",
    "rejected_images": "rejected_images",
    "rejected_videos": "rejected_videos",
}
"""The names that ms-swift reads for each of these columns."""


def check_entry(entry: Mapping[str, Any], stage: StageSettings, place: str) -> None:
    """Refuses an entry of dataset_info.json whose rows are meant for another stage."""
    if as_type(f"{place}: ranking", bool, entry.get("ranking", False)) and stage.row_kind != "pair":
        raise ConfigError(f"{place} holds preference pairs (ranking: true). Set stage: dpo to train on them.")


def take_swift_stage(reading: Reading) -> None:
    """Translates ms-swift's `--rlhf_type` and `--loss_type`."""
    kind = reading.word("rlhf_type")
    loss = reading.settings.pop("loss_type", None)
    if kind == "dpo":
        reading.default(stage="dpo", loss_scale="last_round")
        if isinstance(loss, list) and len(loss) == 1:
            loss = loss[0]
        if loss:
            reading.put("loss_type", "pref_loss", loss)
    elif kind:
        reading.refuse("rlhf_type", kind, "only dpo is read; beside it, --pref_loss may be orpo or simpo")
    elif loss:
        reading.refuse("loss_type", loss, "the loss is plain cross-entropy; remove the flag")


def swift_uses_dropout(stage: Any) -> bool:
    return stage != "dpo"
