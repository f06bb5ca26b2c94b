"""Any other image-text model of transformers, through the calls that they have in common.

Nothing is taken on trust. The tokens are compared with the processor's here, and the forward pass with the stock one at
the start of a run.
"""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from seetune.config.schema import MediaSettings, RunConfig
from seetune.core.batch import Batch
from seetune.core.conversation import Visual
from seetune.core.errors import BadRow, model_error
from seetune.core.events import Note, Reporter
from seetune.core.example import Media
from seetune.core.parts import Part
from seetune.families.base import Family, FamilySpec
from seetune.families.chat.protection import Tags
from seetune.families.chat.saved_template import own_template_of
from seetune.families.chat.template import probe_framing
from seetune.families.decoder import Decoder
from seetune.families.processor_check import PROBE_SIDE, SLOT_MASKS, processor_mismatch
from seetune.families.vision import Vision

PROBE_SIZE = (PROBE_SIDE, PROBE_SIDE)
TILED_SIZE = (1536, 1024)
"""Large enough for a processor to write the markers of its tiles."""


class GenericFamily(Family):
    """A family made from what the model and its processor show. Raises `ConfigError` if they do not fit."""

    vision: "GenericVision"

    def __init__(self, source: str, model_config: Any, processor: Any, config: RunConfig, report: Reporter) -> None:
        slot_id = getattr(model_config, "image_token_id", None)
        if model_config.is_encoder_decoder or slot_id is None or getattr(processor, "image_token", None) is None:
            refuse(source, "it does not put image features in place of tokens of one decoder")
        if not hasattr(processor.tokenizer, "backend_tokenizer"):
            refuse(source, "it has no tokenizer.json")
        name = f"{model_config.model_type}, by the generic family"
        spec = FamilySpec(name, (), GenericVision, Decoder(packing="positions"), tokenizer_starts=True)
        super().__init__(spec, source, model_config, processor, config, report)
        if mismatch := processor_mismatch(self.renderer, processor, self.vision.slot_ids):
            refuse(source, mismatch)
        language_model = self.vision.skeleton.get_decoder()
        self.decoder = GenericDecoder(
            path=_path_of(self.vision.skeleton, language_model),
            layers_name=_path_of(language_model, _layers_in(language_model)),
            packing="positions",
            pad_id=self.stop_id,
            slot_masks=self.vision.slot_masks,
        )


def refuse(source: str, reason: str) -> NoReturn:
    raise model_error(
        f"{source} cannot be trained by the generic family, because {reason}. "
        "It needs a family of its own; docs/models.md shows how to add one."
    )


def _separable_skeleton(model_config: Any) -> Any:
    with torch.device("meta"):
        model = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(model_config)]._from_config(copy.deepcopy(model_config))
    encoder, language_model = model.get_encoder(modality="image"), model.get_decoder()
    if {encoder, language_model} & {model, model.base_model} or not hasattr(model.base_model, "get_image_features"):
        refuse(model_config.name_or_path, "its vision encoder and its language model cannot be called apart")
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or head.bias is not None or head in language_model.modules():
        refuse(model_config.name_or_path, "its output head is not one matrix after the language model")
    return model


def _path_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is wanted)


def _layers_in(module: nn.Module) -> nn.ModuleList:
    lists = [inner for inner in module.modules() if isinstance(inner, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=nn.ModuleList())


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in inspect.signature(function).parameters}


class GenericVision(Vision):
    """Images as the model's own processor and `get_image_features` handle them."""

    kinds = ("image",)
    separable = False  # a model may number its images, or tile one by how many the row has
    knows_box_scale = False
    attn_pool_is_projector = False
    idle_keys = tuple(key for key in MediaSettings.model_fields if key.startswith("video"))
    idle_reason = "takes no video"

    def __init__(self, name: str, model_config: Any, processor: Any, media: MediaSettings, report: Reporter) -> None:
        super().__init__(name, model_config, processor, media, report)
        if changed := media.changed("image_max_pixels", "image_min_pixels"):
            report(Note(f"{', '.join(changed)}: applied before the model's processor, and not saved with it."))
        self._min_pixels = media.image_min_pixels if media.changed("image_min_pixels") else 0
        self._max_pixels = media.image_max_pixels
        self.skeleton = _separable_skeleton(model_config)
        self._find_modules(self.skeleton)
        tokenizer = processor.tokenizer
        self._image_in_template = probe_framing(own_template_of(processor), tokenizer.bos_token or "").image
        self._mask_names = self._process([Image.new("RGB", PROBE_SIZE)]).keys() & SLOT_MASKS
        self._expansion = lru_cache(maxsize=4096)(self._expand)
        self.slot_ids = frozenset({model_config.image_token_id})
        markup_ids = tokenizer.encode(self._expansion(PROBE_SIZE)[0], add_special_tokens=False)
        added_in_markup = tokenizer.added_tokens_decoder.keys() & markup_ids
        self._markers = Tags(tokenizer).in_media(self._expansion(size)[0] for size in (PROBE_SIZE, TILED_SIZE))
        self.media_ids = self.slot_ids | added_in_markup | self._ids_of(self._markers)

    def _find_modules(self, model: Any) -> None:
        """Finds the parts. The projector is all but vision encoder and language model, and the encoder's mergers."""
        encoder = model.get_encoder(modality="image")
        path = _path_of(model, encoder)
        layers = _layers_in(encoder)
        self.layers_path = _path_of(model, layers) if layers else ""
        self.part_paths: dict[str, Part] = {
            **{f"{path}.{name}": "projector" for name, _ in encoder.named_children() if "merger" in name},
            path: "vision",
            _path_of(model, model.get_decoder()): "language",
            model.base_model_prefix: "projector",
        }

    def markers(self) -> set[str]:
        return self._markers

    def slot_masks(self, input_ids: Tensor) -> dict[str, Tensor]:
        """Returns the arguments in which the processor marks the slots."""
        return dict.fromkeys(self._mask_names, (input_ids == self.config.image_token_id).long())

    def _process(self, images: Sequence[Any], **options: Any) -> Any:
        text = self.processor.image_token * len(images)
        return self.processor(text=[text], images=list(images), add_special_tokens=False, **options)

    def _expand(self, size: tuple[int, int]) -> tuple[str, int]:
        """Returns the markup for an image of that size, and its number of slots. Only the processor knows them."""
        processed = self._process([Image.new("RGB", size)], return_text_replacement_offsets=True)
        replacements = processed.get("text_replacement_offsets", [[]])[0]
        if not replacements:
            refuse(self.config.name_or_path, "its processor does not tell what it writes for an image")
        markup = self._image_in_template.replace(self.processor.image_token, replacements[0]["replacement"])
        return markup, sum(token in self.slot_ids for token in processed["input_ids"][0])

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        if source.kind == "video":
            raise BadRow("unsupported_media", "the generic family takes no video; give its frames as images")
        area = source.width * source.height
        smallest = source.min_pixels or self._min_pixels
        largest = source.max_pixels or self._max_pixels or math.inf
        scale = math.sqrt(min(max(area, smallest), largest) * detail / area)
        size = max(int(source.width * scale), 1), max(int(source.height * scale), 1)
        try:
            markup, tokens = self._expansion(size)
        except (ValueError, RuntimeError) as error:
            raise BadRow(
                "unsupported_media", f"the model's processor refuses this image ({error}); resize it"
            ) from None
        # The vision encoder's patches are not known, so its tokens count as such.
        return Media(source, (source.width, source.height), size, (1, 1, tokens), tokens), markup

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        return resized[0]  # the processor comes later, since it may pad a batch's images alike

    def dummy(self) -> tuple[Media, Tensor]:
        media, _ = self.measure(Visual("image", (), *PROBE_SIZE), detail=1)
        return media, torch.full((3, *media.size), 200, dtype=torch.uint8)

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        processed = self._process(pixels, input_data_format="channels_first", return_tensors="pt")
        of_text = ("input_ids", "attention_mask", *SLOT_MASKS)
        return {key: value for key, value in processed.items() if key not in of_text}

    def stock_inputs(self, media: Sequence[Media], input_ids: Tensor, pixels: Sequence[Tensor]) -> dict[str, Any]:
        return self.encoder_inputs((), pixels) | self.slot_masks(input_ids)

    def encode(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Runs the vision encoder and the projector, which only the model can tell apart."""
        extract = model.base_model.get_image_features
        dtype = model.get_encoder(modality="image").dtype
        inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
        features = extract(**_taken_by(extract, inputs), return_dict=True).pooler_output
        return torch.cat([image.reshape(-1, image.shape[-1]) for image in features])

    def project(self, model: Any, encoded: Tensor, media: Sequence[Media]) -> Tensor:
        return encoded

    def unreached(self, skeleton: Any) -> set[str]:
        """Finds them by a pass without weights. LLaVA, for one, never uses its vision encoder's last layer."""
        parameters = {name: p for name, p in skeleton.named_parameters() if self.part_of(name) != "language"}
        inputs = self.encoder_inputs((), [self.dummy()[1]])
        inputs = {name: value.to("meta") if value.is_floating_point() else value for name, value in inputs.items()}
        try:
            total = self.encode(skeleton, inputs).sum()
            gradients = torch.autograd.grad(total, list(parameters.values()), allow_unused=True)
        except (RuntimeError, TypeError):  # the vision encoder looks at its values; the rehearsal will tell
            return set()
        return {name for name, gradient in zip(parameters, gradients, strict=True) if gradient is None}

    def serving_notes(self) -> list[str]:
        areas = {"at least": self._min_pixels, "at most": self._max_pixels}
        limits = " and ".join(f"{words} {area:,}" for words, area in areas.items() if area)
        if not limits:
            return []
        return [f"Scale each image to {limits} pixels before you send it. The processor has no such limit."]


@dataclass(frozen=True, kw_only=True)
class GenericDecoder(Decoder):
    """A language model that is called through the whole model, which may derive masks and positions from the ids."""

    pad_id: int
    """No token sees the padding after it. But routers count it, and a slot would be taken for an image."""
    slot_masks: Callable[[Tensor], dict[str, Tensor]]

    def forward(self, model: Any, batch: Batch, features: Tensor | None, **options: Any) -> Tensor:
        lengths = [len(batch.input_ids)] if self.packs else list(batch.segments.lengths)
        input_ids = pad_sequence(batch.input_ids.split(lengths), batch_first=True, padding_value=self.pad_id)
        places = torch.cat([torch.arange(length) + row * max(lengths) for row, length in enumerate(lengths)])
        places = places.to(input_ids.device, non_blocking=True)

        def splice(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
            if features is None:
                return embeddings
            spliced = embeddings.flatten(0, 1).index_copy(0, places[batch.media_slots], features.to(embeddings.dtype))
            return spliced.view_as(embeddings)

        options |= self.slot_masks(input_ids)
        if len(batch.media_slots):
            options |= {name: value for name, value in batch.encoder_inputs.items() if not value.is_floating_point()}
        if len(batch.segments.lengths) > len(lengths):  # transformers keeps rows apart where the positions start again
            options["position_ids"] = batch.positions[None]
        with model.get_input_embeddings().register_forward_hook(splice):
            options = _taken_by(model.base_model.forward, options)
            hidden = model.base_model(input_ids=input_ids, use_cache=False, **options).last_hidden_state
        return hidden.flatten(0, 1)[places] if len(lengths) > 1 else hidden[0]
