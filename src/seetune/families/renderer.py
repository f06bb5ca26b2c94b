"""The part of a family that turns a conversation into tokens, and tokens back into text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from seetune.config.schema import PromptSettings
from seetune.core.conversation import Box, Content, Conversation, Label, Turn, Visual, Warn
from seetune.core.errors import BadRow, model_error
from seetune.core.events import Note, Reporter
from seetune.core.example import Exchange, Passage
from seetune.families.chat.arrangement import Arranger
from seetune.families.chat.protection import protected_tokens
from seetune.families.chat.saved_template import as_trained, own_template_of, taken_apart
from seetune.families.chat.template import Frame, Framing, probe_framing, takes_system
from seetune.families.chat.thinking import choose_thinking
from seetune.families.chat.thought_marks import Marks
from seetune.families.chat.tokens import Markup, TokenWriter
from seetune.families.chat.tools import tool_format
from seetune.families.vision import Vision

_PROBES = {"image": Visual("image", (), 112, 112), "video": Visual("video", ("", ""), 112, 112, rate=1)}


class Renderer:
    """Writes conversations as tokens, by the checkpoint's chat template. All families use this one class.

    `token_settings` are the places where the checkpoint names its special tokens. `marks` stand around a thought if the
    template has none. `without_row` are the tokens that the model has no embedding for. With `tokenizer_starts`, a row
    begins with what the tokenizer puts before a text, if the template does not write the first token itself.
    """

    def __init__(
        self,
        processor: Any,
        vision: Vision,
        settings: PromptSettings,
        report: Reporter,
        *,
        named_template: str | None,
        mask_history: bool,
        token_settings: Iterable[Mapping[str, Any]],
        marks: Marks,
        without_row: range,
        tokenizer_starts: bool,
    ) -> None:
        self._processor = processor
        self._vision = vision
        self._tokenizer_starts = tokenizer_starts
        self.tokenizer = processor.tokenizer
        self._bos: str = self.tokenizer.bos_token or ""
        self.without_row = frozenset(without_row)
        self.template = own_template_of(processor)
        self.own_framing = probe_framing(self.template, self._bos)
        """What the checkpoint's template does."""
        self.marks = self.own_framing.marks or marks
        self.protected = self._protected_tokens(token_settings, settings.add_special_tokens)
        self._writer = TokenWriter(self.tokenizer, self.protected)
        self.written_specials = self._writer.written_specials
        """The special tokens that an answer may hold."""
        _, inherited = taken_apart(processor.chat_template)
        self.framing = self._as_asked(replace(self.own_framing, **inherited), settings, report)
        """The same under the run's settings."""
        stop = self._writer.first_protected(self.framing.frames["assistant"].footer)
        self.stop_id: int = self.tokenizer.convert_tokens_to_ids(stop or self.tokenizer.eos_token)
        thinking = choose_thinking(settings, mask_history, named_template, self.marks, self.framing.thinks, report)
        self.arranger = Arranger(self.framing, thinking, tool_format(self.template, self.own_framing))

    @cached_property
    def adds_bos(self) -> bool:
        """Whether the tokenizer adds the first token, because the template does not write it."""
        if not self._tokenizer_starts or self.framing.opening.startswith(self._bos):
            return False
        return bool(self.tokenizer("a").input_ids[0] == self.tokenizer.bos_token_id)

    def _protected_tokens(self, token_settings: Iterable[Mapping[str, Any]], allowed: Sequence[str]) -> set[str]:
        """Returns the tokens that a row's text cannot become. Slots and turns' frames cannot be `allowed`."""
        markers = self._vision.markers()
        protected = protected_tokens(self.tokenizer, self.template, self.own_framing, token_settings)
        frames = "".join(frame.header + frame.footer for frame in self.own_framing.frames.values())
        slot_ids = [getattr(self._vision.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        slots = self.tokenizer.convert_ids_to_tokens([slot for slot in slot_ids if slot is not None])
        return (protected | markers) - {token for token in allowed if token not in frames and token not in slots}

    def _as_asked(self, framing: Framing, settings: PromptSettings, report: Reporter) -> Framing:
        if settings.default_system is not None:
            framing = replace(framing, default_system=settings.default_system)
        if settings.strip_text:
            framing = replace(framing, strips="texts")
        answer = framing.frames["assistant"]
        if self._writer.first_protected(answer.footer) is None:
            end = self.tokenizer.eos_token
            if end is None:
                raise model_error("no token ends an answer. Set eos_token in its tokenizer.")
            report(Note(f"The chat template ends answers with no token, so {end} is added for the model to stop at."))
            framing = replace(framing, frames=framing.frames | {"assistant": Frame(answer.header, end)})
        return framing

    def check_slots(self, source: str) -> None:
        """Refuses a tokenizer that writes no slots. transformers makes up an empty one for a folder that has none."""
        for probe in (_PROBES[kind] for kind in self._vision.kinds):
            media, markup = self._vision.measure(probe, detail=1)
            if sum(token in self._vision.slot_ids for token in self._writer.write([Markup(markup)])) != media.tokens:
                raise model_error(
                    f"the tokenizer of {source} is missing, or has another {probe.kind} "
                    "token than its config.json. Download the model again."
                )

    def arrange(self, conversation: Conversation, warn: Warn) -> Conversation:
        """Returns the row as the chat template would have it: system prompt, tools, thoughts and spacing."""
        arranged = self.arranger(conversation, warn)
        for item in (item for turn in arranged.turns for item in turn.content):
            text = item.text if isinstance(item, Label) else item
            if isinstance(text, str) and (token := self._writer.first_protected(text)):
                warn("spelled_token", f"{token} is a role or media token of this model, so here it stays plain text")
                break
        return self._vision.with_captions(arranged)

    def render(self, conversation: Conversation, detail: float = 1.0) -> tuple[Passage, list[Exchange]]:
        """Returns an arranged row's opening and exchanges. `detail` below 1 scales the media's area down."""
        turns = list(conversation.turns)
        opening, prompt = self._start()
        if turns[0].role == "system":
            *system, footer = self._framed(turns.pop(0))
            closing = str(footer).rstrip(" ")  # a space is one token with the word after it
            opening += [*prompt, *system, Markup(closing)]
            prompt = [str(footer).removeprefix(closing)]
        else:
            opening.append(Markup(self.framing.without_system))
        exchanges = []
        for turn in turns:
            if turn.role == "assistant":
                header, *body = self._framed(turn)
                given = str(header) if turn.given else self.framing.generation_prompt
                answer = [Markup(str(header).removeprefix(given)), *body]
                prompt += [Markup(given), turn.given]
                exchanges.append(Exchange(self._passage(prompt, detail), self._passage(answer, detail), turn.learn))
                prompt = []
            else:
                prompt += self._framed(turn)
        return self._passage(opening, detail), exchanges

    def _start(self) -> tuple[list[Content], list[Content]]:
        """Returns what opens the row, and what is tokenized together with its first header."""
        opening = self.framing.opening
        if not self._tokenizer_starts or (self._bos and opening.startswith(self._bos)):
            return [Markup(opening)], []
        return [Markup(self._bos if self.adds_bos else "")], [Markup(self._writer.lead + opening)]

    def _framed(self, turn: Turn) -> list[Content]:
        frame = self.framing.frames[turn.role]
        header, footer = frame.header, frame.footer
        first = turn.content[0] if turn.content else None
        if isinstance(first, Visual) and (first.kind == "image" or not self._vision.takes_video):
            header = header.removesuffix(self.framing.header_gap)
        # A template that ends each piece of text with a space writes none after images alone.
        if all(isinstance(item, Visual) for item in turn.content):
            footer = footer.removeprefix(self.framing.between_texts)
        return [Markup(header), *turn.content, Markup(footer)]

    def _passage(self, content: Iterable[Content], detail: float) -> Passage:
        pieces: list[str] = []
        media = []
        for item in content:
            match item:
                case Visual():
                    measured, markup = self._vision.measure(item, detail)
                    pieces.append(Markup(markup))
                    media.append(measured)
                case Box():
                    pieces.append(self._vision.box_text(item, detail))
                case Label():
                    pieces.append(self._vision.write_label(item.text))
                case str():
                    pieces.append(item)
        ids = self._writer.write(pieces)
        if self.without_row and (beyond := self.without_row.intersection(ids)):
            token = self.tokenizer.convert_ids_to_tokens(min(beyond))
            raise BadRow(
                "token_without_embedding",
                f"the tokenizer has {token}, but the model has no embedding for it; set resize_vocab: true to add one",
            )
        return Passage(ids, tuple(media))

    def text_of(self, ids: Sequence[int]) -> str:
        """Decodes an answer as users would write it: with its special tokens, but without those of roles and media."""
        return self._writer.read(ids)

    def text_stream(self) -> Callable[[int], str]:
        """Returns `text_of` for one token at a time. A character comes once all of its bytes have."""
        return self._writer.stream()

    def without_thought(self, answer: str) -> str:
        return answer.rpartition(self.marks.end.strip())[2].strip()

    def save_template(self, folder: Path) -> None:
        """Saves a chat template that writes prompts as training did."""
        stored = self._processor.chat_template
        own = taken_apart(stored)[0] or stored
        if isinstance(own, dict):
            own = own["default"]
        template = as_trained(own, self.own_framing, self.framing, self.arranger.thinking, takes_system(self.template))
        (folder / "chat_template.jinja").write_text(template, "utf-8")
