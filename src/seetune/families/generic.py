"""Any model of transformers without a file of its own, through the calls that all of them have in common.

As it is made here, it takes one row per pass through the stock model. `inference/self_check.py` proves that it may be
packed, and gives it the decoder for that.
"""

import copy
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from seetune.config.schema import RunConfig
from seetune.core.errors import model_error
from seetune.core.events import Reporter
from seetune.core.parts import Part
from seetune.families.base import Family, FamilySpec
from seetune.families.declared import DECLARED, Declared
from seetune.families.own_forward import StockDecoder
from seetune.families.processor_check import processor_mismatch
from seetune.families.vision import NoVision, Vision

FUSED = ("LlamaAttention", "Qwen2Attention", "Qwen3Attention", "Gemma3Attention")


class GenericFamily(Family):
    """A family made from what the model and its processor show. Raises `ConfigError` if they do not fit."""

    decoder: Any

    def __init__(self, source: str, model_config: Any, processor: Any, config: RunConfig, report: Reporter) -> None:
        name = model_config.model_type
        declared = DECLARED.get(model_config.model_type, Declared())
        if declared.thinker:
            model_config.thinker_config.dtype = model_config.dtype or model_config.thinker_config.dtype
            model_class, model_config = getattr(transformers, declared.thinker), model_config.thinker_config
        else:
            model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(model_config), None)
        takes_images = model_class is not None
        model_class = model_class or MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
        if not hasattr(processor.tokenizer, "backend_tokenizer"):
            refuse(source, "it has no tokenizer.json")
        # Without files, transformers makes a tokenizer of special tokens alone.
        if len(processor.tokenizer) == len(processor.tokenizer.get_added_vocab()):
            raise model_error(f"{source} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it.")
        has_slots = getattr(model_config, "image_token_id", None) is not None and hasattr(processor, "image_token")
        if takes_images and not has_slots:
            refuse(source, "it has no token that stands for an image")
        with torch.device("meta"):
            skeleton = model_class._from_config(copy.deepcopy(model_config))
        if not isinstance(skeleton.get_output_embeddings(), nn.Linear):
            refuse(source, "its output head is not one linear layer")
        paths = {module: path for path, module in skeleton.named_modules()}

        def make_vision(*arguments: Any) -> Vision:
            if not takes_images:
                return NoVision(*arguments)
            vision = declared.vision(skeleton, declared.boxes, declared.max_pixels, *arguments)
            vision.part_paths, vision.layer_paths = _parts_of(skeleton, paths)
            return vision

        language_model = skeleton.get_decoder()
        layers_path = paths[_layers_in(language_model)]
        if language_model is skeleton:  # Llama 4's text model names no base
            language_model = skeleton.get_submodule(layers_path.rpartition(".")[0])
        decoder = StockDecoder(
            paths[language_model],
            layers_path.removeprefix(f"{paths[language_model]}."),
            answer_types=declared.answer_types,
        )
        fused = (*FUSED, *_common_norms(language_model))
        extra_rows = skeleton.get_input_embeddings().num_embeddings - model_config.get_text_config().vocab_size
        spec = FamilySpec(
            name, (), make_vision, decoder, fused, generic=True, extra_rows=extra_rows, model_class=model_class
        )
        super().__init__(spec, source, model_config, processor, config, report)
        self.goes_beyond_context = (config.rows.cutoff_len or 0) > self.context
        parts = skeleton.base_model.named_children()
        self.audio_paths = tuple(f"{paths[module]}." for name, module in parts if "audio" in name)
        if mismatch := processor_mismatch(self.renderer, processor, self.vision.slot_ids):
            refuse(source, mismatch)
        self._module_paths = tuple(f".{path}" for path in paths.values())

    def modules_meant(self, name: str) -> tuple[str, ...]:
        """Leaves a name alone that this model has itself, as LFM2 has `w1`."""
        is_own = any(path.endswith(f".{name}") for path in self._module_paths)
        return (name,) if is_own else super().modules_meant(name)


def refuse(source: str, reason: str) -> NoReturn:
    raise model_error(
        f"{source} cannot be trained by the generic family, because {reason}. "
        "It needs a family of its own; docs/models.md shows how to add one."
    )


def _layers_in(module: nn.Module) -> nn.ModuleList:
    lists = [inner for inner in module.modules() if isinstance(inner, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))


def _common_norms(model: nn.Module) -> set[str]:
    """Returns the classes whose code is a copy of that of Llama's norm or one of Gemma's, as that of most models is."""
    # These are slow to import, and of no use to a model with a family of its own.
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm

    def code_of(norm: type) -> list[tuple[Any, ...]]:
        codes = [getattr(norm, method).__code__ for method in ("forward", "_norm") if hasattr(norm, method)]
        return [(code.co_code, code.co_names, code.co_consts) for code in codes]

    known = list(map(code_of, (LlamaRMSNorm, GemmaRMSNorm, Gemma4RMSNorm)))
    norms = {type(module) for module in model.modules() if type(module).__name__.endswith("RMSNorm")}
    return {norm.__name__ for norm in norms if code_of(norm) in known}


def _parts_of(model: Any, paths: dict[nn.Module, str]) -> tuple[dict[str, Part], tuple[str, ...]]:
    """Returns the paths of the parts, and of the vision encoder's layers. The projector is all that lies between."""
    base, encoder = model.base_model, model.get_encoder(modality="image")
    parts: dict[str, Part] = {paths[model.get_decoder()]: "language", paths[model.get_output_embeddings()]: "language"}
    layers: list[str] = []
    if encoder not in (model, base):  # else patches go straight into the language model
        parts |= {paths[module]: "projector" for name, module in encoder.named_children() if "merger" in name}
        for module in encoder.modules():
            inside = paths[module].startswith(tuple(f"{path}." for path in (*layers, *parts)))
            if isinstance(module, GradientCheckpointingLayer) and not inside:
                layers.append(paths[module])
        parts[paths[encoder]] = "vision"
    for name, _ in (*base.named_children(), *base.named_parameters(recurse=False)):
        parts.setdefault(f"{paths[base]}.{name}".removeprefix("."), "projector")
    return parts, tuple(layers)
