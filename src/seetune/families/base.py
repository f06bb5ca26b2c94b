"""What all families have in common. The `Family` protocol says what each method is for."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoProcessor

from seetune.config.schema import FETCHING_KEYS, RunConfig
from seetune.core.batch import Batch
from seetune.core.conversation import Box, Content, Conversation, Label, Turn, Visual, Warn
from seetune.core.errors import ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.outside_code import forget_kernel_names
from seetune.core.parts import Part
from seetune.core.sample import Exchange, Media, Passage, Sample
from seetune.families.arrangement import Arranger
from seetune.families.framing import Frame, Framing, probe_framing, takes_system
from seetune.families.saved_template import as_trained, taken_apart
from seetune.families.side_files import OWN_FILES, remove_local_paths, use_older_tokenizer_keys
from seetune.families.thinking import Marks, choose_thinking
from seetune.families.tokens import Markup, TokenWriter
from seetune.families.tools import tool_format

DEFAULT_MAX_PIXELS = 768 * 768
QWEN_VL_NAMES = {
    **dict.fromkeys(("c_attn", "attn.c_attn"), ("q_proj", "k_proj", "v_proj")),
    **dict.fromkeys(("w1", "mlp.w1"), ("up_proj",)),
    **dict.fromkeys(("w2", "mlp.w2"), ("gate_proj",)),
    "attn.c_proj": ("o_proj",),
    "c_proj": ("o_proj", "down_proj"),
    "wte": ("embed_tokens",),
}
"""Its fine-tuning script names layers so, and people go on using that script's flags with later models."""
FRAMES_AS_IMAGES = "A video was trained as one image per frame, so send its frames as images."


class BaseFamily(ABC):
    """Subclasses configure the processor first, so that it is saved with the limits that training used."""

    name: str
    templates: ClassVar[tuple[str, ...]]
    """The values of LLaMA-Factory's `template` key that mean this family."""
    part_paths: dict[str, Part]
    """Module paths, the more specific first. What none of them holds is the language model."""
    decoder_path = "model.language_model"
    tower_layers_path: str
    text_tokens: ClassVar[tuple[str, ...]] = ()
    """Special tokens that users may write."""
    marks = Marks()
    shows_grid = takes_video = False
    known = shares_prefixes = stock = True
    pads = False
    carried_tensors = r"rotary_emb\.inv_freq$|^mtp\."
    model_class: Any = None
    slot_ids: frozenset[int]

    @classmethod
    def load(cls, source: str, config: RunConfig, report: Reporter, geometry_only: bool) -> Self:
        hub = config.model.hub_options | {"trust_remote_code": False}
        model_config = AutoConfig.from_pretrained(source, **hub)
        processor = (geometry_only and cls._processor_for(model_config)) or AutoProcessor.from_pretrained(source, **hub)
        return cls(source, model_config, processor, config, report)

    @classmethod
    def _processor_for(cls, model_config: Any) -> Any:
        """One without a tokenizer that sizes media as the published one does, if config.json tells enough."""
        return None

    def __init__(self, source: str, model_config: Any, processor: Any, config: RunConfig, report: Reporter) -> None:
        self.source, self.config, self.processor = source, model_config, processor
        forget_kernel_names(model_config)
        self.model_class = self.model_class or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(model_config)]
        self.tokenizer, settings = processor.tokenizer, config.model
        if self.tokenizer is None:
            self.stop_id, self.new_token_ids = 0, [0] * len((*settings.add_tokens, *settings.add_special_tokens))
            return
        known = len(self.tokenizer)
        self.tokenizer.add_tokens(list(settings.add_tokens))
        self.tokenizer.add_tokens(list(settings.add_special_tokens), special_tokens=True)
        self.new_token_ids = list(range(known, len(self.tokenizer)))
        self._writer = TokenWriter(self.tokenizer, {*self.text_tokens, *settings.add_special_tokens})
        self.written_specials = self._writer.written_specials

        self._own_template, inherited = taken_apart(processor.chat_template)
        self._template = partial(processor.apply_chat_template, tokenize=False, chat_template=self._own_template)
        self._own_framing = probe_framing(self._template, self.tokenizer.bos_token or "")
        self._framing = self._as_asked(replace(self._own_framing, **inherited), config, report)
        self.stop_id = self._writer.first_special(self._framing.frames["assistant"].footer) or 0
        thinking = choose_thinking(config, self.marks, self._framing.thinks, report)
        self._arranger = Arranger(self._framing, thinking, tool_format(self._template, self._own_framing))
        described = (
            *(self.name, self._framing, thinking, config.media.model_dump(exclude=FETCHING_KEYS)),
            *(processor.chat_template, processor.to_json_string(), self.tokenizer.backend_tokenizer.to_str()),
        )
        self.fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()

    def _as_asked(self, framing: Framing, config: RunConfig, report: Reporter) -> Framing:
        if config.model.default_system is not None:
            framing = replace(framing, default_system=config.model.default_system)
        if config.model.strip_text:
            framing = replace(framing, strips="texts")
        answer = framing.frames["assistant"]
        if self._writer.first_special(answer.footer) is None:
            end = self.tokenizer.eos_token
            if end is None:
                raise ConfigError("model_name_or_path: no token ends an answer. Set eos_token in its tokenizer.")
            report(Note(f"The chat template ends answers with no token, so {end} is added for the model to stop at."))
            framing = replace(framing, frames=framing.frames | {"assistant": Frame(answer.header, end)})
        return framing

    def _refuse_image_size(self, config: RunConfig) -> None:
        if config.media.image_size is not None:
            raise ConfigError(
                "image_size is for Qwen-VL and SmolVLM, whose towers take one size. Use image_max_pixels."
            )

    def _note_idle(self, config: RunConfig, report: Reporter, keys: Sequence[str], reason: str) -> None:
        if idle := config.media.changed(*keys):
            report(Note(f"{', '.join(idle)}: no effect, because {self.name} {reason}."))

    # From a conversation to tokens

    @abstractmethod
    def measure(self, source: Visual, detail: float) -> tuple[Media, str]: ...

    def check_slots(self) -> None:
        """transformers makes up an empty tokenizer for a folder that has none."""
        for source in (Visual("image", (), 112, 112), *[Visual("video", ("", ""), 112, 112, rate=1)] * self.known):
            media, markup = self.measure(source, detail=1)
            if sum(token in self.slot_ids for token in self._writer.write([Markup(markup)])) != media.tokens:
                raise ConfigError(
                    f"model_name_or_path: the tokenizer of {self.source} is missing, or has another {source.kind} "
                    "token than its config.json. Download the model again."
                )

    def _ids_of(self, tokens: Iterable[str]) -> set[int]:
        added = self.tokenizer.get_added_vocab() if self.tokenizer else {}
        return {added[token] for token in tokens if token in added}

    def box_scale(self, media: Media) -> tuple[float, float]:
        return 1000, 1000

    def write_box(self, corners: list[float]) -> str:
        return str([round(value) for value in corners])

    def write_label(self, text: str) -> str:
        return text

    def arrange(self, conversation: Conversation, warn: Warn) -> Conversation:
        return self._arranger(conversation, warn)

    def render(self, conversation: Conversation, detail: float = 1.0) -> tuple[Passage, list[Exchange]]:
        turns, generation_prompt = list(conversation.turns), self._framing.generation_prompt
        opening, prompt = self._start()
        if turns[0].role == "system":
            *system, footer = self._framed(turns.pop(0))
            closing = str(footer).rstrip(" ")  # a space is one token with the word after it
            opening, prompt = [*opening, *prompt, *system, Markup(closing)], [str(footer).removeprefix(closing)]
        else:
            opening.append(Markup(self._framing.without_system))
        exchanges = []
        for turn in turns:
            if turn.role == "assistant":
                header, *body = self._framed(turn)
                answer = [Markup(str(header).removeprefix(generation_prompt)), *body]
                prompt += [Markup(generation_prompt), turn.given]
                exchanges.append(Exchange(self._passage(prompt, detail), self._passage(answer, detail), turn.learn))
                prompt = []
            else:
                prompt += self._framed(turn)
        return self._passage(opening, detail), exchanges

    def _start(self) -> tuple[list[Content], list[Content]]:
        """What opens the row, and what is tokenized together with its first header."""
        return [Markup(self._framing.opening)], []

    def _framed(self, turn: Turn) -> list[Content]:
        frame = self._framing.frames[turn.role]
        media_first = bool(turn.content) and isinstance(turn.content[0], Visual)
        header = frame.header.removesuffix(self._framing.header_gap * media_first)
        # A template that ends each piece of text with a space writes none after images alone.
        only_media = all(isinstance(item, Visual) for item in turn.content)
        footer = frame.footer.removeprefix(self._framing.between_texts * only_media)
        return [Markup(header), *turn.content, Markup(footer)]

    def _passage(self, content: Iterable[Content], detail: float) -> Passage:
        pieces: list[str] = []
        media = []
        for item in content:
            match item:
                case Visual():
                    measured, markup = self.measure(item, detail)
                    pieces.append(Markup(markup))
                    media.append(measured)
                case Box():
                    measured, _ = self.measure(item.image, detail)
                    scales = cycle(self.box_scale(measured))
                    pieces.append(item.worded(self.write_box([value * next(scales) for value in measured.place(item)])))
                case Label():
                    pieces.append(self.write_label(item.text))
                case str():
                    pieces.append(item)
        return Passage(self._writer.write(pieces), tuple(media))

    def text_of(self, ids: Sequence[int]) -> str:
        return self._writer.read(ids)

    def without_thought(self, answer: str) -> str:
        return answer.rpartition(self.marks.end.strip())[2].strip()

    def pixels(self, media: Media, frames: Sequence[Image]) -> Tensor:
        """A family writes either this, or its two halves."""
        return self.expanded(media, self.resized(media, frames))

    def resized(self, media: Media, frames: Sequence[Image]) -> Tensor:
        return self.pixels(media, frames)

    def expanded(self, media: Media, resized: Tensor) -> Tensor:
        return resized

    def positions(self, sample: Sample) -> np.ndarray:
        return np.arange(len(sample))

    # The model

    def part_of(self, name: str) -> Part:
        return next((part for path, part in self.part_paths.items() if f"{name}.".startswith(f"{path}.")), "language")

    def modules_meant(self, name: str) -> tuple[str, ...]:
        if name == "attn_pool":
            return tuple(path for path, part in self.part_paths.items() if part == "projector")
        return QWEN_VL_NAMES.get(name, (name,))

    def unreached(self, skeleton: Any) -> set[str]:
        return set()

    def split_adapter(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors

    def adapt(self, model: Any) -> None:  # noqa: B027 (most models suit as they are)
        pass

    def language_layers(self, model: Any) -> nn.ModuleList:
        return model.get_submodule(self.decoder_path).layers

    def tower_layers(self, model: Any) -> nn.ModuleList:
        return model.get_submodule(self.tower_layers_path)

    def read(self, model: Any, batch: Batch, features: Tensor | None, **options: Any) -> Tensor:
        embeddings = model.get_input_embeddings()(batch.input_ids)
        if features is not None:
            embeddings = embeddings.index_copy(0, batch.media_slots, features.to(embeddings.dtype))
        return model.get_submodule(self.decoder_path)(
            inputs_embeds=embeddings[None],
            position_ids=batch.positions.unsqueeze(-2),
            use_cache=False,
            segments=batch.segments,
            **options,
        ).last_hidden_state[0]

    def expert_shares(self, router_logits: Tensor) -> Tensor:
        return router_logits.float().softmax(-1)

    # Saving

    def save_side_files(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        for name in OWN_FILES:
            if part := getattr(self.processor, name, None):
                part.save_pretrained(folder)
        use_older_tokenizer_keys(folder, self.tokenizer.model_input_names)

    def save_serving_files(self, folder: Path) -> None:
        self._save_template(folder)
        remove_local_paths(folder)

    def _save_template(self, folder: Path) -> None:
        own = self._own_template or self.processor.chat_template
        own = own["default"] if isinstance(own, dict) else own
        thinking = self._arranger.thinking
        template = as_trained(own, self._own_framing, self._framing, thinking, takes_system(self._template))
        (folder / "chat_template.jinja").write_text(template, "utf-8")

    def save_video_sampling(self, folder: Path, saw_video: bool) -> dict[str, str]:
        return {}

    def serving_notes(self) -> list[str]:
        return []
