"""Any other image-text model of transformers, through the calls that they have in common.

Nothing is taken on trust. The tokens are compared with the processor's here, and the forward pass with the stock one at
the start of a run.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.transforms.v2.functional import pil_to_tensor

from seetune.config.schema import RunConfig
from seetune.core.batch import Batch
from seetune.core.conversation import Content, Conversation, Origin, Thought, Turn, Visual
from seetune.core.errors import BadRow, ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.example import Media, TokenSequence
from seetune.core.parts import Part
from seetune.families.base import BaseFamily
from seetune.families.chat.template import TEMPLATE_ERRORS, message
from seetune.families.chat.thinking import Thinking
from seetune.families.chat.thought_marks import with_thought
from seetune.families.chat.tokens import Markup

SLOT_MASKS = ("token_type_ids", "mm_token_type_ids")
PROBE_SIDE = 112
ANSWER, THOUGHT = "Hi.", "A greeting."
TILED_SIZE = (1536, 1024)
"""Large enough for a processor to write the markers of its tiles."""


def _as_message(turn: Turn) -> dict[str, Any]:
    return message(turn.role, *(item if isinstance(item, str) else {"type": "image"} for item in turn.content))


def _path_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is wanted)


def _layers_in(module: nn.Module) -> nn.ModuleList:
    lists = [inner for inner in module.modules() if isinstance(inner, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=nn.ModuleList())


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in inspect.signature(function).parameters}


class Generic(BaseFamily):
    name = "the generic family"
    templates = ()
    known = shares_prefixes = False

    def __init__(self, source: str, model_config: Any, processor: Any, config: RunConfig, report: Reporter) -> None:
        self.source, self.name = source, f"{model_config.model_type}, by the generic family"
        self._refuse_image_size(config)
        slot = getattr(model_config, "image_token_id", None)
        if model_config.is_encoder_decoder or slot is None or getattr(processor, "image_token", None) is None:
            self._refuse("it does not put image features in place of tokens of one decoder")
        if not hasattr(processor.tokenizer, "backend_tokenizer"):
            self._refuse("it has no tokenizer.json")
        self.slot_ids = frozenset({slot})
        super().__init__(source, model_config, processor, config, report)
        self._find_parts()
        self._limits = (
            config.media.image_min_pixels if config.media.changed("image_min_pixels") else 0,
            config.media.image_max_pixels,
        )
        if changed := config.media.changed("image_max_pixels", "image_min_pixels"):
            report(Note(f"{', '.join(changed)}: applied before the model's processor, and not saved with it."))
        self._note_idle(
            config, report, [key for key in vars(config.media) if key.startswith("video")], "takes no video"
        )
        self._expansion = lru_cache(maxsize=4096)(self._expand)
        markup = self._writer.write([Markup(self._expansion((PROBE_SIDE, PROBE_SIDE))[0])])
        self.media_ids = self.slot_ids | frozenset(markup).intersection(self.tokenizer.added_tokens_decoder)
        self.media_ids |= self._ids_of(self._media_marks)
        self._adds_bos = self.tokenizer("a").input_ids[0] == self.tokenizer.bos_token_id
        self._adds_bos &= not self._framing.opening.startswith(self.tokenizer.bos_token or "")
        self._slot_masks: set[str] = set()
        self._compare_with_processor()

    def _refuse(self, reason: str) -> NoReturn:
        raise ConfigError(
            f"model_name_or_path: {self.source} cannot be trained by the generic family, because {reason}. "
            "It needs a family of its own; docs/models.md shows how to add one."
        )

    def _media_markup(self) -> list[str]:
        return [self._expand(size)[0] for size in ((PROBE_SIDE, PROBE_SIDE), TILED_SIZE)]

    def _find_parts(self) -> None:
        """The projector is whatever is neither tower nor language model, and the tower's own mergers."""
        with torch.device("meta"):
            model = self.model_class._from_config(copy.deepcopy(self.config))
        tower, decoder, head = model.get_encoder(modality="image"), model.get_decoder(), model.get_output_embeddings()
        if {tower, decoder} & {model, model.base_model} or not hasattr(model.base_model, "get_image_features"):
            self._refuse("its tower and its language model cannot be called apart")
        if not isinstance(head, nn.Linear) or head.bias is not None or head in decoder.modules():
            self._refuse("its output head is not one matrix after the language model")
        tower_path, self.decoder_path = _path_of(model, tower), _path_of(model, decoder)
        self.encoder_layers_path = _path_of(model, layers) if (layers := _layers_in(tower)) else ""
        self._language_layers_path: str = _path_of(model, _layers_in(decoder))
        base = model.base_model_prefix
        self.part_paths: dict[str, Part] = {
            **{f"{tower_path}.{name}": "projector" for name, _ in tower.named_children() if "merger" in name},
            tower_path: "vision",
            self.decoder_path: "language",
            base: "projector",
        }

    def _compare_with_processor(self) -> None:
        """Under the template's own rules, since the run's settings may differ from them on purpose."""
        own = self._own_framing
        thinking = Thinking(self.marks, own.thinks != "never", None, own.thinks == "always")
        arrange, picture = replace(self._arranger, framing=own, thinking=thinking), Image.new("RGB", (PROBE_SIDE,) * 2)
        for turns, text in self._samples():
            images = [picture] if any(isinstance(item, Visual) for turn in turns for item in turn.content) else None
            theirs = self.processor(text=[text], images=images, add_special_tokens=self._adds_bos)
            opening, exchanges = self.render(arrange(Conversation(Origin("", "", 0), turns), lambda *_: None))
            ours = [*opening.ids, *(token for one in exchanges for token in (*one.prompt.ids, *one.answer.ids))]
            wanted = list(theirs["input_ids"][0])
            if ours[: len(wanted)] != wanted:
                self._refuse(f"its processor writes {text!r} in other tokens than its template's pieces give")
            self._slot_masks |= theirs.keys() & SLOT_MASKS
            if any(
                list(theirs[name][0]) != [t in self.slot_ids for t in wanted] for name in theirs.keys() & SLOT_MASKS
            ):
                self._refuse("its token types mark more than the images")

    def _samples(self) -> Iterator[tuple[tuple[Turn, ...], str]]:
        """Rows, and the template's text for their prompts and for their finished answers, with and without thoughts."""
        question = Turn("user", (Visual("image", (), PROBE_SIDE, PROBE_SIDE), "What is this?"))
        why, answer = Turn("user", ("Why?",)), Turn("assistant", (ANSWER,))
        prompt, header = self._own_framing.generation_prompt, self._own_framing.frames["assistant"].header
        for turns in ((question,), (Turn("system", ("Be brief.",)), why), (why, answer, question)):
            text = self._written([*map(_as_message, turns)], add_generation_prompt=True)
            if text and (turns[0].role != "system" or "Be brief." in text):
                yield (*turns, answer), text[: text.rfind(prompt) + len(prompt)]
        asked, answered = _as_message(why), _as_message(answer)
        if text := self._written([asked, answered]):
            # Gemma 4 has its empty block in the prompt alone, and a model is trained on the prompt that it is served.
            empty = self.marks.empty if self._thinks and self.marks.empty not in text else ""
            yield (why, answer), text.replace(header + ANSWER, header + empty + ANSWER)
        thoughtful = Turn("assistant", (Thought(THOUGHT), ANSWER))
        for one in with_thought(answered, THOUGHT):
            if self._thinks and THOUGHT in (text := self._written([asked, one, asked, one])):
                yield (why, thoughtful, why, thoughtful), text

    @property
    def _thinks(self) -> bool:
        return self._own_framing.marks is not None

    def _written(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """With the end token that we add to answers, if we do. Nothing if the template refuses the messages."""
        own, ours = (framing.frames["assistant"].footer for framing in (self._own_framing, self._framing))
        try:
            return self._template(messages, **options).replace(ANSWER + own, ANSWER + ours)
        except TEMPLATE_ERRORS:
            return ""

    def serving_notes(self) -> list[str]:
        limits = [f"{word} {area:,}" for word, area in zip(("at least", "at most"), self._limits, strict=True) if area]
        if not limits:
            return []
        return [
            f"Scale each image to {' and '.join(limits)} pixels before you send it. The processor has no such limit."
        ]

    def _start(self) -> tuple[list[Content], list[Content]]:
        """Some tokenizers add the first token and a space themselves, where others leave that to the template."""
        bos, opening = self.tokenizer.bos_token or "", self._framing.opening
        if bos and opening.startswith(bos):
            return super()._start()
        return [Markup(bos * self._adds_bos)], [Markup(self._writer.lead + opening)]

    def _process(self, images: Sequence[Any], **options: Any) -> Any:
        text = self.processor.image_token * len(images)
        return self.processor(text=[text], images=list(images), add_special_tokens=False, **options)

    def _expand(self, size: tuple[int, int]) -> tuple[str, int]:
        """What stands for an image of that size, and its number of slots. Only the processor knows."""
        processed = self._process([Image.new("RGB", size)], return_text_replacement_offsets=True)
        if not (replacements := processed.get("text_replacement_offsets", [[]])[0]):
            self._refuse("its processor does not tell what it writes for an image")
        markup = self._own_framing.image.replace(self.processor.image_token, replacements[0]["replacement"])
        return markup, sum(token in self.slot_ids for token in processed["input_ids"][0])

    def measure(self, source: Visual, detail: float) -> tuple[Media, str]:
        if source.kind == "video":
            raise BadRow("unsupported_media", "the generic family takes no video; give its frames as images")
        area = source.width * source.height
        smallest, largest = source.min_pixels or self._limits[0], source.max_pixels or self._limits[1] or math.inf
        scale = math.sqrt(min(max(area, smallest), largest) * detail / area)
        size = max(int(source.width * scale), 1), max(int(source.height * scale), 1)
        try:
            markup, tokens = self._expansion(size)
        except (ValueError, RuntimeError) as error:
            raise BadRow(
                "unsupported_media", f"the model's processor refuses this image ({error}); resize it"
            ) from None
        # The tower's patches are not known, so its tokens count as such.
        return Media(source, (source.width, source.height), size, (1, 1, tokens), tokens), markup

    def pixels(self, media: Media, frames: Sequence[Image.Image]) -> Tensor:
        """The processor comes later, since it may pad a batch's images alike."""
        return pil_to_tensor(frames[0].resize(media.size, Image.Resampling.BICUBIC))

    def stand_in(self) -> tuple[Media, Tensor]:
        media, _ = self.measure(Visual("image", (), PROBE_SIDE, PROBE_SIDE), detail=1)
        return media, torch.full((3, *media.size), 200, dtype=torch.uint8)

    def encoder_inputs(self, media: Sequence[Media], pixels: Sequence[Tensor]) -> dict[str, Any]:
        processed = self._process(pixels, input_data_format="channels_first", return_tensors="pt")
        return {
            key: value for key, value in processed.items() if key not in ("input_ids", "attention_mask", *SLOT_MASKS)
        }

    def _masks(self, input_ids: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self._slot_masks, (input_ids == self.config.image_token_id).long())

    def stock_inputs(
        self, samples: Sequence[TokenSequence], input_ids: Tensor, pixels: Sequence[Tensor]
    ) -> dict[str, Any]:
        return self.encoder_inputs((), pixels) | self._masks(input_ids)

    def modules_meant(self, name: str) -> tuple[str, ...]:
        return (name,) if name == "attn_pool" else super().modules_meant(name)

    def unreached(self, skeleton: Any) -> set[str]:
        """LLaVA never uses its tower's last layer, for one. A pass without weights finds such parameters."""
        seeing = {name: p for name, p in skeleton.named_parameters() if self.part_of(name) != "language"}
        inputs = self.encoder_inputs((), [self.stand_in()[1]])
        inputs = {name: value.to("meta") if value.is_floating_point() else value for name, value in inputs.items()}
        try:
            gradients = torch.autograd.grad(self.see(skeleton, inputs).sum(), list(seeing.values()), allow_unused=True)
        except (RuntimeError, TypeError):  # the tower looks at its values; the rehearsal will tell
            return set()
        return {name for name, gradient in zip(seeing, gradients, strict=True) if gradient is None}

    def language_layers(self, model: Any) -> nn.ModuleList:
        return model.get_submodule(self._language_layers_path)

    def encoder_layers(self, model: Any) -> nn.ModuleList:
        return super().encoder_layers(model) if self.encoder_layers_path else nn.ModuleList()

    def see(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Tower and projector, which only the model can tell apart."""
        extract, dtype = model.base_model.get_image_features, model.get_encoder(modality="image").dtype
        inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
        features = extract(**_taken_by(extract, inputs), return_dict=True).pooler_output
        return torch.cat([image.reshape(-1, image.shape[-1]) for image in features])

    def project(self, model: Any, seen: Tensor, media: Sequence[Media]) -> Tensor:
        return seen

    def read(self, model: Any, batch: Batch, features: Tensor | None, **options: Any) -> Tensor:
        """The model gets the ids, from which it may derive masks and positions. The features join their embeddings."""

        lengths = list(batch.segments.lengths) if self.pads else [len(batch.input_ids)]
        input_ids = pad_sequence(batch.input_ids.split(lengths), batch_first=True, padding_value=self.stop_id)
        places = torch.cat([torch.arange(length) + row * max(lengths) for row, length in enumerate(lengths)])
        places = places.to(input_ids.device, non_blocking=True)

        def splice(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
            if features is None:
                return embeddings
            spliced = embeddings.flatten(0, 1).index_copy(0, places[batch.media_slots], features.to(embeddings.dtype))
            return spliced.view_as(embeddings)

        options = self._masks(input_ids)
        if len(batch.media_slots):
            options |= {name: value for name, value in batch.encoder_inputs.items() if not value.is_floating_point()}
        if len(batch.segments.lengths) > len(lengths):  # transformers keeps rows apart where the positions start again
            options["position_ids"] = batch.positions[None]
        with model.get_input_embeddings().register_forward_hook(splice):
            options = _taken_by(model.base_model.forward, options)
            hidden = model.base_model(input_ids=input_ids, use_cache=False, **options).last_hidden_state
        return hidden.flatten(0, 1)[places] if len(lengths) > 1 else hidden[0]
