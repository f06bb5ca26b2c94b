"""A family: all that is particular to one kind of model, in three parts."""

import copy
import hashlib
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils.hub import cached_file

from seetune.config.schema import FETCHING_KEYS, MediaSettings, ModelSettings, PromptSettings, RunConfig
from seetune.core.events import Reporter
from seetune.core.files import read_json
from seetune.families.chat.thought_marks import Marks
from seetune.families.decoder import Decoder
from seetune.families.quantized import Quantization
from seetune.families.renderer import Renderer
from seetune.families.side_files import OWN_FILES, remove_local_paths, use_older_tokenizer_keys
from seetune.families.vision import Vision

QWEN_VL_NAMES = {
    **dict.fromkeys(("c_attn", "attn.c_attn"), ("q_proj", "k_proj", "v_proj")),
    **dict.fromkeys(("w1", "mlp.w1"), ("up_proj",)),
    **dict.fromkeys(("w2", "mlp.w2"), ("gate_proj",)),
    "attn.c_proj": ("o_proj",),
    "c_proj": ("o_proj", "down_proj"),
    "wte": ("embed_tokens",),
}
"""Qwen-VL's fine-tuning script names layers so, and people go on using that script's flags with later models."""


@dataclass(frozen=True)
class FamilySpec:
    """What a family's file declares, before any checkpoint is read."""

    name: str
    templates: tuple[str, ...]
    """The values of LLaMA-Factory's `template` key that mean this family."""
    vision: Any
    """A subclass of `Vision`, or a function that takes the same arguments and makes one."""
    decoder: Decoder = field(default_factory=Decoder)
    fused: tuple[str, ...] = ()
    """The stock classes that compute just what a faster form in `model/forwards.py` does."""
    accepts: Callable[[dict[str, Any]], bool] = lambda stored: True
    """Tells by its config.json whether a checkpoint of the family's model type fits. Others go to the generic one."""
    marks: Marks = field(default_factory=Marks)
    """What stands around a thought, unless the template has marks of its own."""
    generic: bool = False
    """Whether the model has no file of its own. Nothing is then assumed about its template and tokenizer."""
    extra_rows: int = 0
    """The rows of the embedding beyond `vocab_size`, for tokens that the model reads and never writes."""

    # The rest is for models that were published with code of their own, which seetune never runs.
    read_published: Callable[[str, RunConfig, Reporter, bool], tuple[Any, Any]] | None = None
    """Returns the model's config and processor from the source. The last argument is `geometry_only`."""
    model_class: Any = None
    special_tokens: Mapping[str, str] | None = None
    """Tokens by their role, if only the published code names them."""
    reads_template: bool = True
    """Whether the published code reads a chat template."""


@dataclass(frozen=True)
class Usage:
    """Which weights a model's own forward pass leaves alone."""

    never: frozenset[str] = frozenset()
    """The parameters that no loss depends on, and the linear layers that are never called."""
    seldom: frozenset[str] = frozenset()
    """The parameters that only some media reach, such as images that are large enough to be cut into tiles."""


class Family:
    """One checkpoint's config and tokenizer, with the `renderer`, `vision` and `decoder` for its kind of model.

    Callers take the part that they use and ask it for a fact. They never ask which family it is.
    """

    carried_tensors = r"rotary_emb\.inv_freq$|^(mtp|talker|token2wav|code2wav)\."
    """A pattern for the checkpoint's tensors that training has no use for. They are saved as they came."""
    usage = Usage()
    audio_paths: tuple[str, ...] = ()
    """The starts of the names of the modules that read sound. No row reaches them, so they never train."""
    quantization: Quantization | None = None
    """How the checkpoint's weights are stored, if they are not plain."""

    def __init__(
        self, spec: FamilySpec, source: str, model_config: Any, processor: Any, config: RunConfig, report: Reporter
    ) -> None:
        text_config = model_config.get_text_config()
        self.spec = spec
        self.name = spec.name
        self.source = source
        """The folder or hub name that the weights load from."""
        self.config = model_config
        self.model_class = spec.model_class or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(model_config)]
        self.stock = spec.read_published is None
        """Whether transformers loads its folders by itself."""
        self.context: int = getattr(text_config, "max_position_embeddings", None) or sys.maxsize
        """The most tokens that the model takes."""
        self.processor = processor
        self.tokenizer = processor.tokenizer
        """None if only the geometry was loaded."""
        self.new_token_ids = _add_tokens(self.tokenizer, config.prompt)
        self.vision: Vision = spec.vision(spec.name, model_config, processor, config.media, report)
        self.part_of = self.vision.part_of
        self.decoder = spec.decoder
        self._renderer = None if self.tokenizer is None else self._make_renderer(config, report)
        self.stop_id = self._renderer.stop_id if self._renderer else 0
        self.fingerprint = self._fingerprint(config.media) if self._renderer else ""
        """It changes whenever the same row would give other tokens."""

    @property
    def renderer(self) -> Renderer:
        assert self._renderer, "only the geometry was loaded"
        return self._renderer

    def _make_renderer(self, config: RunConfig, report: Reporter) -> Renderer:
        settings = config.prompt
        grows = self.new_token_ids or settings.resize_vocab
        rows = len(self.tokenizer) if grows else self.config.get_text_config().vocab_size + self.spec.extra_rows
        return Renderer(
            self.processor,
            self.vision,
            settings,
            report,
            named_template=settings.template if settings.template in self.spec.templates else None,
            rows=config.rows,
            token_settings=self._token_settings(config.model),
            marks=self.spec.marks,
            without_row=range(rows, len(self.tokenizer)),
            generic=self.spec.generic,
        )

    def _token_settings(self, settings: ModelSettings) -> list[Mapping[str, Any]]:
        """Returns the places where the checkpoint names its tokens for media, and for beginning, end and padding."""
        if self.spec.special_tokens:
            return [self.spec.special_tokens]
        found = [self.config.to_dict(), self.config.get_text_config().to_dict(), vars(self.processor)]
        with suppress(OSError):  # not every model has the file
            file = cached_file(self.source, "generation_config.json", **settings.hub_options)
            found.append(read_json(Path(file or "")))
        return found

    def _fingerprint(self, media: MediaSettings) -> str:
        """Stored runs hold this value, so neither the order nor the `repr` of its inputs may change."""
        renderer, processor = self.renderer, self.processor
        described = (
            *(self.name, renderer.framing, renderer.arranger.thinking, media.model_dump(exclude=FETCHING_KEYS)),
            *(sorted(renderer.protected), min(renderer.without_row, default=None)),
            *(processor.chat_template, processor.to_json_string(), self.tokenizer.backend_tokenizer.to_str()),
        )
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def replaced(
        self, decoder: Decoder | None = None, vision: Vision | None = None, usage: Usage | None = None
    ) -> Self:
        """Returns a family that differs from this one only in what is given."""
        family = copy.copy(self)
        family.decoder, family.vision, family.usage = (
            decoder or self.decoder,
            vision or self.vision,
            usage or self.usage,
        )
        return family

    def modules_meant(self, name: str) -> tuple[str, ...]:
        """Translates a module's name as a user wrote it into this model's names."""
        if name == "attn_pool" and self.vision.attn_pool_is_projector:
            return tuple(path for path, part in self.vision.part_paths.items() if part == "projector")
        return QWEN_VL_NAMES.get(name, (name,))

    def save_side_files(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        if self.stock:
            for name in OWN_FILES:
                if part := getattr(self.processor, name, None):
                    part.save_pretrained(folder)
            use_older_tokenizer_keys(folder, self.tokenizer.model_input_names)
        self.vision.save_limits(folder)

    def save_serving_files(self, folder: Path) -> None:
        """Saves what other programs need besides, to write a prompt as training did."""
        if self.spec.reads_template:
            self.renderer.save_template(folder)
        remove_local_paths(folder)
        self.vision.save_serving_files(folder)

    def serving_notes(self) -> list[str]:
        """Returns what the saved files cannot tell an engine, as sentences for the model card."""
        notes = self.vision.serving_notes()
        system = self.renderer.framing.default_system
        if not self.spec.reads_template and system != self.renderer.own_framing.default_system:
            notes.append(f"The model's code reads no chat template. Give it the system prompt of training, {system!r}.")
        return notes


def _add_tokens(tokenizer: Any, settings: PromptSettings) -> list[int]:
    if tokenizer is None:  # only their number matters to an estimate
        return [0] * len((*settings.add_tokens, *settings.add_special_tokens))
    size_before = len(tokenizer)
    tokenizer.add_tokens(list(settings.add_tokens))
    tokenizer.add_tokens(list(settings.add_special_tokens), special_tokens=True)
    return list(range(size_before, len(tokenizer)))
