"""What all families have in common. The `Family` protocol says what each method is for."""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoProcessor
from transformers.utils.hub import cached_file

from seetune.config.schema import FETCHING_KEYS, RunConfig
from seetune.core.batch import Batch
from seetune.core.conversation import Box, Content, Conversation, Label, Turn, Visual, Warn
from seetune.core.errors import BadRow, ConfigError
from seetune.core.events import Note, Reporter
from seetune.core.example import Exchange, Media, Passage, TokenSequence
from seetune.core.files import read_json
from seetune.core.outside_code import forget_kernel_names
from seetune.core.parts import Part
from seetune.families.chat.arrangement import Arranger
from seetune.families.chat.protection import Tags, protected_tokens
from seetune.families.chat.saved_template import as_trained, taken_apart
from seetune.families.chat.template import Frame, Framing, probe_framing, takes_system
from seetune.families.chat.thinking import choose_thinking
from seetune.families.chat.thought_marks import Marks
from seetune.families.chat.tokens import Markup, TokenWriter
from seetune.families.chat.tools import tool_format
from seetune.families.side_files import OWN_FILES, remove_local_paths, use_older_tokenizer_keys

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
    encoder_layers_path: str
    media_tokens: ClassVar[tuple[str, ...]] = ()
    """The slots and markers that the processor writes. One with numbers stands for all of its kind."""
    marks = Marks()
    """Around a thought, unless the template has its own."""
    shows_grid = takes_video = False
    known = shares_prefixes = stock = True
    pads = False
    carried_tensors = r"rotary_emb\.inv_freq$|^mtp\."
    model_class: Any = None
    slot_ids: frozenset[int]
    _media_marks: Set[str] = frozenset()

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
        self.context = getattr(model_config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        forget_kernel_names(model_config)
        self.model_class = self.model_class or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(model_config)]
        self.tokenizer, settings = processor.tokenizer, config.prompt
        if self.tokenizer is None:
            self.stop_id, self.new_token_ids = 0, [0] * len((*settings.add_tokens, *settings.add_special_tokens))
            return
        known = len(self.tokenizer)
        self.tokenizer.add_tokens(list(settings.add_tokens))
        self.tokenizer.add_tokens(list(settings.add_special_tokens), special_tokens=True)
        self.new_token_ids = list(range(known, len(self.tokenizer)))
        rows, grows = model_config.get_text_config().vocab_size, self.new_token_ids or settings.resize_vocab
        self._without_row = frozenset(() if grows else range(rows, known))

        self._own_template, inherited = taken_apart(processor.chat_template)
        self._template = partial(processor.apply_chat_template, tokenize=False, chat_template=self._own_template)
        self._own_framing = probe_framing(self._template, self.tokenizer.bos_token or "")
        self.marks = self._own_framing.marks or self.marks
        self._media_marks = Tags(self.tokenizer).in_media(self._media_markup())
        protected = self._protected(config)
        self._writer = TokenWriter(self.tokenizer, protected)
        self.written_specials = self._writer.written_specials
        self._framing = self._as_asked(replace(self._own_framing, **inherited), config, report)
        stop = self._writer.first_protected(self._framing.frames["assistant"].footer)
        self.stop_id = self.tokenizer.convert_tokens_to_ids(stop or self.tokenizer.eos_token)
        named = settings.template if self.known else None
        thinking = choose_thinking(config, named, self.marks, self._framing.thinks, report)
        self._arranger = Arranger(self._framing, thinking, tool_format(self._template, self._own_framing))
        described = (
            *(self.name, self._framing, thinking, config.media.model_dump(exclude=FETCHING_KEYS)),
            *(sorted(protected), min(self._without_row, default=None)),
            *(processor.chat_template, processor.to_json_string(), self.tokenizer.backend_tokenizer.to_str()),
        )
        self.fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()

    def _media_markup(self) -> Iterable[str]:
        return self.media_tokens

    def _token_settings(self, config: RunConfig) -> list[dict[str, Any]]:
        """The places where a checkpoint names the tokens that begin, end and pad a sequence, and those of media."""
        found = [self.config.to_dict(), self.config.get_text_config().to_dict(), vars(self.processor)]
        with suppress(OSError):  # not every model has the file
            file = cached_file(self.source, "generation_config.json", **config.model.hub_options)
            found.append(read_json(Path(file or "")))
        return found

    def _protected(self, config: RunConfig) -> set[str]:
        """`add_special_tokens` lets any token into the text, but for the slots and those that frame a turn."""
        framing = self._own_framing
        protected = protected_tokens(self.tokenizer, self._template, framing, self._token_settings(config))
        frames = "".join(frame.header + frame.footer for frame in framing.frames.values())
        slots = [getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        slots = self.tokenizer.convert_ids_to_tokens([slot for slot in slots if slot is not None])
        wanted = {token for token in config.prompt.add_special_tokens if token not in frames and token not in slots}
        return (protected | self._media_marks) - wanted

    def _as_asked(self, framing: Framing, config: RunConfig, report: Reporter) -> Framing:
        if config.prompt.default_system is not None:
            framing = replace(framing, default_system=config.prompt.default_system)
        if config.prompt.strip_text:
            framing = replace(framing, strips="texts")
        answer = framing.frames["assistant"]
        if self._writer.first_protected(answer.footer) is None:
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

    def box_text(self, box: Box, detail: float = 1.0) -> str:
        media, _ = self.measure(box.image, detail)
        scales = cycle(self.box_scale(media))
        return box.worded(self.write_box([value * next(scales) for value in media.place(box)]))

    def write_box(self, corners: list[float]) -> str:
        """A box or a point in the coordinates of `box_scale`, as the model writes it."""
        return str([round(value) for value in corners])

    def write_label(self, text: str) -> str:
        return text

    def arrange(self, conversation: Conversation, warn: Warn) -> Conversation:
        arranged = self._arranger(conversation, warn)
        for turn in arranged.turns:
            for item in turn.content:
                text = item.text if isinstance(item, Label) else item
                if isinstance(text, str) and (token := self._writer.first_protected(text)):
                    warn(
                        "spelled_token", f"{token} is a role or media token of this model, so here it stays plain text"
                    )
                    return arranged
        return arranged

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
                given = str(header) if turn.given else generation_prompt
                answer = [Markup(str(header).removeprefix(given)), *body]
                prompt += [Markup(given), turn.given]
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
        first = turn.content[0] if turn.content else None
        image_first = isinstance(first, Visual) and (first.kind == "image" or not self.takes_video)
        header = frame.header.removesuffix(self._framing.header_gap * image_first)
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
                    pieces.append(self.box_text(item, detail))
                case Label():
                    pieces.append(self.write_label(item.text))
                case str():
                    pieces.append(item)
        ids = self._writer.write(pieces)
        if self._without_row and (beyond := self._without_row.intersection(ids)):
            token = self.tokenizer.convert_ids_to_tokens(min(beyond))
            raise BadRow(
                "token_without_embedding",
                f"the tokenizer has {token}, but the model has no embedding for it; set resize_vocab: true to add one",
            )
        return Passage(ids, tuple(media))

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

    def positions(self, sample: TokenSequence) -> np.ndarray:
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

    def encoder_layers(self, model: Any) -> nn.ModuleList:
        return model.get_submodule(self.encoder_layers_path)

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
