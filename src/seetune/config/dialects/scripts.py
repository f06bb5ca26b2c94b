"""The flags of Qwen's two fine-tuning scripts, with their defaults, as LLaMA-Factory's keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from seetune.config.dialects.reading import Reading
from seetune.core.errors import ConfigError
from seetune.core.events import Note


@dataclass(frozen=True)
class Script:
    """A fine-tuning script whose flags are read, with their meanings and defaults."""

    name: str
    sign: str
    """The flag that only this script has."""
    renamed: dict[str, tuple[str, Any]]
    """Each flag's key, and the script's default."""
    switches: dict[str, bool]
    """Flags that decide what trains, with their defaults."""
    noted: dict[str, str]
    choose_parts: Callable[[dict[str, bool], Reading], None]

    @property
    def flags(self) -> set[str]:
        return {*self.renamed, *self.switches, *self.noted}


def _qwen_vl_parts(on: dict[str, bool], reading: Reading) -> None:
    if on["q_lora"] and not on["use_lora"]:
        raise ConfigError("--q_lora needs --use_lora. Add it, or remove --q_lora.")
    bias = reading.word("lora_bias", "none")
    if bias != "none":
        raise ConfigError(f"--lora_bias {bias} is refused: biases do not train beside LoRA. Remove the flag.")
    vision = "frozen" if on["fix_vit"] else "full"
    reading.default(train_vision=vision, train_projector=vision, finetuning_type="lora" if on["use_lora"] else "full")
    if on["q_lora"]:
        reading.default(quantization_bit=4)
    if not on["use_lora"]:
        if reading.settings["train_projector"] == "frozen":
            reading.default(additional_target="attn_pool")
        return
    if not on["fix_vit"]:
        text = "--fix_vit False: the vision encoder trains in full beside LoRA. finetune.py ignored that."
        reading.notes.append(Note(text))
    if not on["q_lora"] and "chat" not in str(reading.settings.get("model_name_or_path")).lower():
        reading.default(additional_target="embed_tokens,lm_head")
        reading.notes.append(Note("As in finetune.py, the embedding and head train too: the path has no 'chat' in it."))


def _qwen_vl_finetune_parts(on: dict[str, bool], reading: Reading) -> None:
    modes = {flag: "full" if value else "frozen" for flag, value in on.items()}
    if not any(on.values()) and not any(key.startswith("train_") for key in reading.settings):
        raise ConfigError("Nothing would train. Set --tune_mm_llm, --tune_mm_mlp, --tune_mm_vision or --lora_enable.")
    reading.default(
        train_vision=modes["tune_mm_vision"],
        train_projector=modes["tune_mm_mlp"],
        train_language="lora" if on["lora_enable"] else modes["tune_mm_llm"],
        video_pixels_per="model",
        strip_text=True,
    )
    if on["lora_enable"]:
        reading.default(lora_target="q_proj,k_proj,v_proj,o_proj")
        if beside := [f"--{flag}" for flag in ("tune_mm_vision", "tune_mm_mlp") if on[flag]]:
            reading.notes.append(Note(f"{', '.join(beside)}: trains in full beside LoRA. The script ignored that."))


_ON_DISK = "rows are read from an index on disk"
_PACKED = "rows are always packed, and never see each other"
SCRIPTS = (
    Script(
        "Qwen-VL's finetune.py",
        "data_path",
        renamed={
            "data_path": ("dataset", None),
            "eval_data_path": ("eval_dataset", None),
            "model_max_length": ("cutoff_len", 8192),
            "lora_r": ("lora_rank", 64),
            "lora_alpha": ("lora_alpha", 16),
            "lora_dropout": ("lora_dropout", 0.05),
            "lora_target_modules": ("lora_target", "c_attn,attn.c_proj,w1,w2"),
        },
        switches={"fix_vit": True, "use_lora": False, "q_lora": False},
        noted={
            "lazy_preprocess": _ON_DISK,
            "lora_weight_path": "the script never used it either; adapter_name_or_path continues an adapter",
        },
        choose_parts=_qwen_vl_parts,
    ),
    Script(
        "qwen-vl-finetune",
        "dataset_use",
        renamed={
            "dataset_use": ("dataset", None),
            "model_max_length": ("cutoff_len", 512),
            "mm_projector_lr": ("projector_learning_rate", None),
            "vision_tower_lr": ("vision_learning_rate", None),
            "max_pixels": ("image_max_pixels", 451_584),
            "min_pixels": ("image_min_pixels", 12_544),
            "video_max_frames": ("video_maxlen", 8),
            "video_min_frames": ("video_minlen", 4),
            "video_max_pixels": ("video_max_pixels", 802_816),
            "video_min_pixels": ("video_min_pixels", 200_704),
            "lora_r": ("lora_rank", 64),
            "lora_alpha": ("lora_alpha", 128),
        },
        switches=dict.fromkeys(("tune_mm_llm", "tune_mm_mlp", "tune_mm_vision", "lora_enable"), False),
        noted={"data_flatten": _PACKED, "data_packing": _PACKED, "base_interval": "video_fps decides the frames"},
        choose_parts=_qwen_vl_finetune_parts,
    ),
)
SCRIPT_FLAGS = {flag for script in SCRIPTS for flag in script.flags}


def read_script(given: Mapping[str, Any]) -> Reading:
    """Translates a script's flags. Settings that have no script's `sign` stay unchanged."""
    reading = Reading(dict(given))
    script = next((script for script in SCRIPTS if script.sign in given), None)
    if script is None:
        return reading
    reading.notes.append(Note(f"--{script.sign}: the flags are read as those of {script.name}, with its defaults."))
    reading.settings = {key: value for key, value in given.items() if value is not None}
    reading.flags = frozenset(script.flags)
    for flag, (key, _) in script.renamed.items():
        reading.rename(flag, key)
    reading.note_idle(script.noted)
    script.choose_parts({flag: reading.switch(flag, default) for flag, default in script.switches.items()}, reading)
    with_lora = "lora" in reading.settings.values()
    defaults = {key: value for key, value in script.renamed.values() if with_lora or not key.startswith("lora_")}
    reading.default(**defaults)
    return reading
