"""The part of a family that turns a conversation into tokens, and tokens back into text."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from seetune.config.schema import TEXT_TEMPLATES, PromptSettings, RowSettings
from seetune.core.conversation import Box, Conversation, Label, ObjectList, Turn, Visual, Warn
from seetune.core.errors import BadRow, ConfigError, model_error
from seetune.core.events import Note, Reporter
from seetune.core.example import Exchange, Media, Passage, TokenSpan
from seetune.families.chat.arrangement import Arranger
from seetune.families.chat.calling import own_source_of, own_template_of, plain_roles
from seetune.families.chat.layout import Item, Layout, Pieces, Placed, ThroughTemplate
from seetune.families.chat.processors import fixed_prompt_of
from seetune.families.chat.protection import protected_tokens
from seetune.families.chat.saved_template import as_trained, taken_apart
from seetune.families.chat.template import Frame, Framing, message, probe_framing
from seetune.families.chat.thinking import choose_thinking
from seetune.families.chat.thought_marks import Marks
from seetune.families.chat.tokens import Markup, TokenWriter
from seetune.families.chat.tools import tool_format
from seetune.families.vision import Vision

_PROBES = {"image": Visual("image", (), 112, 112), "video": Visual("video", ("", ""), 112, 112, rate=1)}


class Renderer:
    """Writes conversations as tokens, by the checkpoint's chat template. All families use this one class.

    `token_settings` are the places where the checkpoint names its special tokens. `marks` stand around a thought if the
    template has none. `without_row` are the tokens that the model has no embedding for. For a `generic` model,
    every row goes through the template, and begins with what the tokenizer puts before a text, unless the template
    writes the first token itself.
    """

    def __init__(
        self,
        processor: Any,
        vision: Vision,
        settings: PromptSettings,
        report: Reporter,
        *,
        named_template: str | None,
        rows: RowSettings,
        token_settings: Iterable[Mapping[str, Any]],
        marks: Marks,
        without_row: range,
        generic: bool,
    ) -> None:
        self._processor = processor
        self._vision = vision
        self.fixed_prompt = fixed_prompt_of(processor)
        """What the processor writes for a model without a chat template."""
        self._tokenizer_starts = generic and not self.fixed_prompt
        self.tokenizer = processor.tokenizer
        self._bos: str = self.tokenizer.bos_token or ""
        self.without_row = frozenset(without_row)
        self.template = own_template_of(processor)
        self.own_framing = probe_framing(self.template, self._bos)
        """What the checkpoint's template does."""
        self._refuse_unwritable(settings, rows)
        self.marks = self.own_framing.marks or marks
        self.protected = self._protected_tokens(token_settings, settings.add_special_tokens)
        self._writer = TokenWriter(self.tokenizer, self.protected)
        self.written_specials = self._writer.written_specials
        """The special tokens that an answer may hold."""
        _, inherited = taken_apart(processor.chat_template)
        own = Pieces(self.own_framing, vision.takes_video)
        self._pieces_fit = ThroughTemplate(self.template, self.own_framing, own, self._writer.marked).agrees()
        self.through_template = generic or not self._pieces_fit
        """Whether rows go through the template. Putting them together from its pieces is faster."""
        if not self._pieces_fit and not self.fixed_prompt:
            report(Note("The chat template writes a turn by what else the row has, so each row goes through it whole."))
        self.framing = self._as_asked(replace(self.own_framing, **inherited), settings, report)
        """The same under the run's settings."""
        stop = self._writer.first_protected(self.framing.frames["assistant"].footer)
        self.stop_id: int = self.tokenizer.convert_tokens_to_ids(stop or self.tokenizer.eos_token)
        self._lay_out = self._layout()
        if generic and settings.template in TEXT_TEMPLATES:
            named_template = settings.template
        thinking = choose_thinking(settings, rows.mask_history, named_template, self.marks, self.framing.thinks, report)
        self.arranger = Arranger(self.framing, thinking, tool_format(self.template, self.own_framing))

    @cached_property
    def adds_bos(self) -> bool:
        """Whether the tokenizer adds the first token, because the template does not write it."""
        start = self.framing.opening or self.framing.frames["user"].header
        if not self._tokenizer_starts or start.startswith(self._bos):
            return False
        return self._writes_bos

    @cached_property
    def _writes_bos(self) -> bool:
        return bool(self.tokenizer("a").input_ids[0] == self.tokenizer.bos_token_id)

    def _refuse_unwritable(self, settings: PromptSettings, rows: RowSettings) -> None:
        if self._vision.kinds and not self.own_framing.image:
            raise model_error(
                "the model's chat template leaves images out. "
                "Copy chat_template.json or chat_template.jinja from the family's Instruct model into its folder."
            )
        if settings.default_system and (self.fixed_prompt or self.own_framing.drops_system):
            raise ConfigError(
                "default_system: this model's answered rows have no place for a system prompt. "
                "Remove the key, and put its text into the questions."
            )
        system = self.own_framing.frames.get("system", Frame("", ""))
        is_fixed = system.header and not self.own_framing.default_system
        if settings.default_system == "" and is_fixed and system.header in self.template([message("user")]):
            raise ConfigError("default_system: this model's chat template always writes a system turn. Remove the key.")
        if rows.train_on_prompt and self.fixed_prompt and self.fixed_prompt.sees_itself:
            raise ConfigError("train_on_prompt: this model sees its whole prompt at once. Remove the key.")

    def _layout(self) -> Callable[[Sequence[Turn]], Layout]:
        pieces = Pieces(self.framing, self._vision.takes_video)
        if not self.through_template:
            return pieces
        whole = ThroughTemplate(self.template, self.own_framing, pieces, self._writer.marked)
        return whole.or_from_pieces if self._pieces_fit else whole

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
        if settings.strip_text or framing.strips != self.own_framing.strips or not self.through_template:
            framing = replace(framing, strips_of={})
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
        if self.fixed_prompt:
            conversation = self.fixed_prompt.fitted(conversation, warn)
        arranged = self.arranger(conversation, warn)
        self._warn_of_spelled_tokens(arranged, warn)
        return self._vision.with_captions(arranged)

    def _warn_of_spelled_tokens(self, row: Conversation, warn: Warn) -> None:
        for item in (item for turn in row.turns for item in turn.content):
            text = item.text if isinstance(item, Label) else item
            if isinstance(item, ObjectList):
                text = " ".join(one.label for one in item.objects)
            if isinstance(text, str) and (token := self._writer.first_protected(text)):
                warn("spelled_token", f"{token} is a role or media token of this model, so here it stays plain text")
                break

    def render_text(self, row: Conversation, warn: Warn) -> tuple[Passage, Passage]:
        """Returns the start token, if the tokenizer writes one, and a row's only turn with the end token."""
        self._warn_of_spelled_tokens(row, warn)
        (turn,) = self._vision.with_captions(row).turns
        text = self._passage([self._writer.lead, *turn.content], self._measurer([turn.content], detail=1), detail=1)
        end = self.stop_id if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id
        return Passage([self.tokenizer.bos_token_id] * self._writes_bos), replace(text, ids=[*text.ids, end])

    def render(self, conversation: Conversation, detail: float = 1.0) -> tuple[Passage, list[Exchange]]:
        """Returns an arranged row's opening and exchanges. `detail` below 1 scales the media's area down."""
        opening, steps = self._lay_out(conversation.turns)
        opening, space = self._started(opening)
        runs = [opening, *(run for step in steps for run in (step.prompt, step.answer))]
        runs[1] = [space, *runs[1]]
        measure = self._measurer(runs, detail)
        first, *rest = (self._passage(run, measure, detail) for run in runs)
        return first, [
            Exchange(prompt, answer, step.learn, step.ends_answer)
            for step, prompt, answer in zip(steps, rest[::2], rest[1::2], strict=True)
        ]

    def _measurer(self, runs: Iterable[Iterable[Item]], detail: float) -> Callable[[Visual], tuple[Media, str]]:
        """Returns a function that takes the row's media in their order, and gives each one's size and markup."""
        media = (item.visual if isinstance(item, Placed) else item for run in runs for item in run)
        counts = Counter(item.kind for item in media if isinstance(item, Visual))
        seen: Counter[str] = Counter()

        def measure(visual: Visual) -> tuple[Media, str]:
            seen[visual.kind] += 1
            return self._vision.measure_in_row(visual, detail, seen[visual.kind] - 1, counts[visual.kind])

        return measure

    def prompt_text(self, arranged: Conversation) -> str:
        """Returns a row of plain text up to its last answer, before it becomes tokens."""
        opening, (*earlier, last) = self._lay_out(arranged.turns)
        items = [*opening, *(item for step in earlier for item in (*step.prompt, *step.answer)), *last.prompt]
        return "".join(map(str, items))

    def _started(self, opening: list[Item]) -> tuple[list[Item], str]:
        """Returns all that opens the row, and apart from it any last space, which is one token with the next word."""
        opening = [item for item in opening if item != ""]
        has_bos = self._bos and opening and str(opening[0]).startswith(self._bos)
        if self._tokenizer_starts and not has_bos:
            opening = [Markup(self._bos if self.adds_bos else ""), self._writer.lead, *opening]
        last = opening[-1] if opening else None
        if not isinstance(last, str):
            return opening, ""
        kept = type(last)(last.rstrip(" "))
        return [*opening[:-1], kept], last.removeprefix(kept)

    def _passage(
        self, content: Iterable[Item], measure: Callable[[Visual], tuple[Media, str]], detail: float
    ) -> Passage:
        pieces: list[str] = []
        media = []
        for item in content:
            match item:
                case Visual():
                    measured, markup = measure(item)
                    pieces.append(Markup(markup))
                    media.append(measured)
                case Placed():
                    measured, markup = measure(item.visual)
                    pieces.append(Markup(markup.removeprefix(item.before).removesuffix(item.after)))
                    media.append(measured)
                case Box():
                    pieces.append(self._vision.box_text(item, detail))
                case Label():
                    pieces.append(self._vision.boxes.label.format(item.text))
                case ObjectList():
                    pieces.append(self._vision.list_text(item, detail))
                case str():
                    pieces.append(item)
        ids = self._writer.write(pieces)
        if self.without_row and (beyond := self.without_row.intersection(ids)):
            token = self.tokenizer.convert_ids_to_tokens(min(beyond))
            raise BadRow(
                "token_without_embedding",
                f"the model has no embedding for the token '{token}'; set resize_vocab: true to add all that it lacks",
            )
        return Passage(ids, tuple(media))

    def forget_texts(self) -> None:
        """Drops the short texts whose tokens were remembered."""
        self._writer.forget()

    def text_of(self, ids: Sequence[int]) -> str:
        """Decodes an answer as users would write it: with its special tokens, but without those of roles and media."""
        return self._writer.read(ids)

    def text_stream(self) -> Callable[[int], str]:
        """Returns `text_of` for one token at a time. A character comes once all of its bytes have."""
        return self._writer.stream()

    def token_spans(self, ids: Sequence[int], log_probs: Sequence[float], text: str) -> list[TokenSpan]:
        """Returns each token's place in `text`, which is the tokens' `text_of`, whole or without its thought."""
        start = -max(self.text_of(ids).rfind(text), 0)
        spans = []
        for piece, log_prob in zip(map(self.text_stream(), ids), log_probs, strict=False):
            spans.append((start, start + len(piece), log_prob))
            start += len(piece)
        return spans

    def without_thought(self, answer: str) -> str:
        return answer.rpartition(self.marks.end.strip())[2].strip()

    def save_template(self, folder: Path) -> None:
        """Saves a chat template that writes prompts as training did."""
        if self.fixed_prompt:
            return
        own, roles = own_source_of(self._processor) or "", plain_roles(self._processor)
        # From pieces, every role is stripped alike whatever the settings are, so that is no change of the run's.
        framing = self.own_framing if self.through_template else replace(self.own_framing, strips_of={})
        template = as_trained(own, framing, self.framing, self.arranger.thinking, roles)
        (folder / "chat_template.jinja").write_text(template, "utf-8")
