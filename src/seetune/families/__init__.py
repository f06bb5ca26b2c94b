"""One file per model family. Nothing else in seetune knows a model type."""

from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from seetune.config.schema import TEXT_TEMPLATES, RunConfig
from seetune.core.errors import BadRow, ConfigError, did_you_mean, model_error
from seetune.core.events import Note, Reporter
from seetune.core.files import GGUF_FILE, IS_GGUF
from seetune.core.outside_code import forget_kernel_names, plain_linear_attention
from seetune.families.base import Family, FamilySpec
from seetune.families.chat.plain_template import prepare_for_texts
from seetune.families.chat.processors import as_chat_processor
from seetune.families.declared import DECLARED
from seetune.families.generic import GenericFamily
from seetune.families.quantized import forget_quantization, stored_quantization

FAMILIES = {
    "qwen": "qwen_vl.QWEN_VL",
    "qwen2_vl": "qwen2_vl.QWEN2_VL",
    "qwen2_5_vl": "qwen2_vl.QWEN2_5_VL",
    "qwen3_vl": "qwen3_vl.QWEN3_VL",
    "qwen3_vl_moe": "qwen3_vl.QWEN3_VL",
    "qwen3_5": "qwen3_vl.QWEN3_5",
    "qwen3_5_moe": "qwen3_vl.QWEN3_5",
    "kimi_vl": "kimi_vl.KIMI_VL",
    "idefics3": "smolvlm.SMOLVLM",
    "smolvlm": "smolvlm.SMOLVLM",
}
"""Each model type's `FamilySpec`. They are named, not imported, because each model's code takes a while to import."""


def load_family(config: RunConfig, report: Reporter, geometry_only: bool = False) -> Family:
    """Reads the model's config, tokenizer and processor, but no weights.

    With `geometry_only`, config.json is enough for a model with a family of its own. The family can then size media,
    but it cannot write text.
    """
    settings = config.model
    source = settings.base_location(with_weights=False)
    try:
        with plain_linear_attention():
            family = _load(source, config, report, geometry_only)
        if family.tokenizer is not None:
            family.renderer.check_slots(source)
        return family
    except BadRow as bad:  # of a probe, so every row would be one
        raise model_error(f"{bad.message}.") from None
    except (OSError, ValueError, ImportError) as error:
        revision = f" at {settings.model_revision}" if settings.changed("model_revision") else ""
        raise model_error(f"cannot load '{source}'{revision}. Give a model folder or a hub name.\n{error}") from None


def _load(source: str, config: RunConfig, report: Reporter, geometry_only: bool) -> Family:
    stored = PreTrainedConfig.get_config_dict(source, **config.model.hub_options)[0]
    _refuse_unusable(source, stored)
    quantization = stored_quantization(source, stored)
    spec = _import_spec(FAMILIES[stored["model_type"]]) if stored["model_type"] in FAMILIES else None
    if spec and not spec.accepts(stored):
        spec = None
    _check_template(config.prompt.template, spec, source, report)
    if spec and spec.read_published:
        model_config, processor = spec.read_published(source, config, report, geometry_only)
    else:
        hub = config.model.hub_options | {"trust_remote_code": False}
        model_config = AutoConfig.from_pretrained(source, **hub)
        if model_config.is_encoder_decoder:
            raise model_error(
                f"{source} is an encoder-decoder model ('{model_config.model_type}'). seetune trains only models that "
                "read and answer with one decoder."
            )
        processor = spec.vision.geometry_processor(model_config) if spec and geometry_only else None
        if processor is None:
            loader = AutoProcessor if _takes_images(stored["model_type"]) else AutoTokenizer
            processor = as_chat_processor(loader.from_pretrained(source, **hub))
    if processor.tokenizer is not None and not config.stage.has_answers:
        prepare_for_texts(processor, model_config, report)
    forget_kernel_names(model_config)
    forget_quantization(model_config)
    parts = source, model_config, processor, config, report
    family = Family(spec, *parts) if spec else GenericFamily(*parts)
    family.quantization = quantization
    return family


def _import_spec(path: str) -> FamilySpec:
    module, name = path.split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


def _takes_images(model_type: str) -> bool:
    return any(model_type in known for known in (FAMILIES, DECLARED, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES))


def _refuse_unusable(source: str, stored: dict[str, Any]) -> None:
    model_type = stored.get("model_type")
    if not model_type:
        is_adapter = Path(source, "adapter_config.json").exists()
        hint = " It is an adapter: name it as adapter_name_or_path." if is_adapter else ""
        if Path(source, GGUF_FILE).exists():
            hint = f" It {IS_GGUF}"
        raise model_error(f"{source} has no config.json with a model type.{hint}")
    is_known = _takes_images(model_type) or model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not is_known or (model_type == "qwen" and "visual" not in stored):
        raise model_error(
            f"{source} has the model type '{model_type}', which is no text or image-text model of transformers. "
            "Models for audio are not supported. A model's own code is never run; look for a release converted to "
            "transformers (-hf)."
        )


def _check_template(template: str | None, spec: FamilySpec | None, source: str, report: Reporter) -> None:
    name, templates = (spec.name, spec.templates) if spec else ("the generic family", ())
    if template is None or template in (templates if spec else TEXT_TEMPLATES):
        return
    # LLaMA-Factory has a name for most models, so the generic family refuses only those that are another's for sure.
    names_text_models = template in ("qwen", "chatml")
    if spec or (not names_text_models and any(template in _import_spec(one).templates for one in FAMILIES.values())):
        raise ConfigError(
            f"template: {template} is not for {name}, which {source} is. Remove the key, and the model's own "
            f"template is used.{did_you_mean(template, templates)}"
        )
    report(Note(f"template: no effect, because the checkpoint's own chat template is used in place of {template}."))
