"""One file per model family. Nothing else in seetune knows a model type."""

from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from seetune.config.schema import RunConfig
from seetune.core.errors import BadRow, ConfigError, did_you_mean
from seetune.core.events import Note, Reporter
from seetune.core.hubs import model_source
from seetune.core.protocols import Family

FAMILIES = {
    "qwen": "qwen_vl.QwenVL",
    "qwen2_vl": "qwen2_vl.Qwen2VL",
    "qwen2_5_vl": "qwen2_vl.Qwen25VL",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "qwen3_vl.Qwen3VL"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "qwen3_vl.Qwen35"),
    "kimi_vl": "kimi_vl.KimiVL",
    **dict.fromkeys(("idefics3", "smolvlm"), "smolvlm.SmolVLM"),
}
"""By model type. They are named, not imported, because each model's code takes a while to import."""
GENERIC = "generic.Generic"


def load_family(config: RunConfig, report: Reporter, geometry_only: bool = False) -> Family:
    """Reads the model's config, tokenizer and processor, but no weights.

    With `geometry_only`, config.json is enough for a known family, which can then size media but not write text.
    """
    settings = config.model
    access = *settings.modelscope_access, settings.model_revision
    name = model_source(settings.model_name_or_path, *access, with_weights=False)
    try:
        stored = PreTrainedConfig.get_config_dict(name, **settings.hub_options)[0]
        _refuse_unusable(name, stored)
        family = _family_class(_family_of(stored))
        _check_template(config.prompt.template, family, name, report)
        loaded = family.load(name, config, report, geometry_only)
        if config.media.box_tokens is not None and not hasattr(loaded, "box_tokens"):
            report(Note(f"box_tokens: no effect, because {loaded.name} has one way to write a box."))
        if loaded.tokenizer is not None:
            loaded.check_slots()
        return loaded
    except BadRow as bad:  # of a probe, so every row would be one
        raise ConfigError(f"model_name_or_path: {bad.message}.") from None
    except (OSError, ValueError, ImportError) as error:
        revision = f" at {settings.model_revision}" if settings.changed("model_revision") else ""
        raise ConfigError(
            f"model_name_or_path: cannot load '{name}'{revision}. Give a model folder or a hub name.\n{error}"
        ) from None


def _family_of(stored: dict[str, Any]) -> str:
    family, text = FAMILIES.get(stored["model_type"], GENERIC), stored.get("text_config") or {}
    # Idefics3 takes any language model, and our attention is right only for those without windows or convolutions.
    plain = text.get("model_type", "llama") in ("llama", "qwen2", "qwen3") and not text.get("use_sliding_window")
    return GENERIC if family == FAMILIES["idefics3"] and not plain else family


def _family_class(path: str) -> Any:
    module, name = path.split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


def _refuse_unusable(name: str, stored: dict[str, Any]) -> None:
    model_type = stored.get("model_type")
    if not model_type:
        hint = " It is an adapter: name it as adapter_name_or_path." * Path(name, "adapter_config.json").exists()
        raise ConfigError(f"model_name_or_path: {name} has no config.json with a model type.{hint}")
    if quantized := stored.get("quantization_config"):
        raise ConfigError(
            f"model_name_or_path: {name} is already quantized ({str(quantized.get('quant_method', 'GPTQ')).upper()}), "
            "and cannot be trained. Name the model that it was made from, and for QLoRA set quantization_bit: 4 or "
            "--q_lora, which quantize it while it loads."
        )
    sees = model_type in FAMILIES or model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if not sees or (model_type == "qwen" and "visual" not in stored):
        raise ConfigError(
            f"model_name_or_path: {name} has the model type '{model_type}', which is no image-text model of "
            "transformers. A model's own code is never run; look for a release converted to transformers (-hf)."
        )


def _check_template(template: str | None, family: Any, name: str, report: Reporter) -> None:
    if template is None or template in family.templates:
        return
    # LLaMA-Factory has a name for most models, so the generic family refuses only those that are another's for sure.
    if family.known or any(template in _family_class(other).templates for other in FAMILIES.values()):
        raise ConfigError(
            f"template: {template} is not for {family.name}, which {name} is. Remove the key, and the model's own "
            f"template is used.{did_you_mean(template, family.templates)}"
        )
    report(Note(f"template: no effect, because the checkpoint's own chat template is used in place of {template}."))
