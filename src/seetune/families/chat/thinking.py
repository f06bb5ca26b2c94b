"""Which answers have a thinking block, and whether it is learned."""

from dataclasses import dataclass, replace

from seetune.config.schema import THINKING_TEMPLATES, PromptSettings
from seetune.core.conversation import Content, Thought, Turn, Warn
from seetune.core.events import Note, Reporter
from seetune.families.chat.thought_marks import Marks


@dataclass(frozen=True)
class Thinking:
    """A run's rules for the thinking block of an answer."""

    marks: Marks
    active: bool
    """If not, answers stay as the rows have them."""
    enabled: bool | None
    keeps_history: bool

    @property
    def by_default(self) -> bool:
        """Whether a prompt leaves it to the model to write a block. Otherwise, it ends with the empty one."""
        return self.active and bool(self.enabled or not self.marks.empty)

    def split(self, content: tuple[Content, ...]) -> tuple[str | None, tuple[Content, ...]]:
        """Returns the thought that an answer starts with, if any, and the rest."""
        first = content[0] if content else None
        if self.active and isinstance(first, Thought):
            return first.text, content[1:]
        if self.active and isinstance(first, str) and self.marks.end.strip() in first:
            thought, rest = self.marks.apart(first)
            return thought, (rest, *content[1:])
        return None, content

    def before_answer(self, prefill: str) -> str:
        """Returns what a prompt has after the assistant's header, if the row starts the answer with `prefill`."""
        has_mark = any(mark.strip() in prefill for mark in (self.marks.start, self.marks.end))
        if not self.active or has_mark or (self.enabled and not prefill):
            return prefill
        return self.marks.empty + prefill

    def with_block(self, answer: Turn, thought: str | None, is_history: bool, warn: Warn) -> Turn:
        if not self.active:
            return answer
        bare = is_history and not self.keeps_history
        if bare or self.enabled is False:
            if thought and thought.strip():
                why = "it is an earlier answer's; set preserve_thinking" if bare else "enable_thinking is false"
                warn("dropped_thought", f"a thought is left out, because {why}")
            thought = None
        if bare:
            return replace(answer, given=self.marks.empty) if self.marks.empty_in_history else answer
        if thought is None and not self.enabled:
            return replace(answer, given=self.marks.empty)
        return replace(answer, content=(self.marks.around(thought or ""), *answer.content))


def choose_thinking(
    settings: PromptSettings, mask_history: bool, template: str | None, marks: Marks, thinks: str, report: Reporter
) -> Thinking:
    """Returns LLaMA-Factory's rules for a named template. Without one, the checkpoint's template decides."""
    template_thinks = thinks != "never"
    named = template in THINKING_TEMPLATES
    active = named or (template_thinks and template is None)
    if named and not template_thinks:
        text = (
            f"template: {template} puts an empty thinking block before every answer that has none, and "
            "this model's own template does not. Unless it is a Thinking model, remove the key."
        )
        report(Note(text, warning=True))
    elif template_thinks and not active:
        report(Note(f"template: {template} writes no thinking block, though this model's own does.", warning=True))
    if not active and (idle := settings.changed("enable_thinking", "preserve_thinking")):
        report(Note(f"{', '.join(idle)}: no effect, because the template has no thinking block."))
    keeps_history = settings.preserve_thinking or (not mask_history if named else thinks == "always")
    return Thinking(marks, active, settings.enable_thinking, keeps_history)
