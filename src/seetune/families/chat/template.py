"""The text that a checkpoint's chat template puts around each turn, and what it does to the content.

The template is rendered on a few tiny conversations, with a marker word for content, and cut at the markers. Rows are
then assembled from the pieces. So labels come from a row's structure, never from searching its tokens, and no template
is retyped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from jinja2 import TemplateError

from seetune.core.conversation import Role
from seetune.core.errors import model_error
from seetune.families.chat.thought_marks import Marks, probe_thoughts, without_block

MARKER = "SEETUNE-CONTENT"
TEMPLATE_ERRORS = (ValueError, TypeError, TemplateError)
_IMAGE = {"type": "image"}

Template = Callable[..., str]
"""transformers' `apply_chat_template`, giving text."""


@dataclass(frozen=True)
class Frame:
    """The text before and after the content of one role's turn."""

    header: str
    footer: str


@dataclass(frozen=True)
class Framing:
    """All that a chat template writes around a conversation's content, and what it does to that content."""

    opening: str
    without_system: str
    """What the template writes in place of a missing system turn, if that is no plain default."""
    frames: dict[Role, Frame]
    """Without a frame for it, the system prompt starts the first question, and `after_system` follows it."""
    after_system: str
    default_system: str
    generation_prompt: str
    """The part of the assistant's header that is given, not learned."""
    image: str
    header_gap: str
    """The end of a header that is left out before an image."""
    images_first: bool
    """Whether a turn's images are moved before its text."""
    between_texts: str
    strips: Literal["nothing", "turns", "texts"]
    thinks: Literal["never", "last", "always"]
    """Which answers keep their thoughts."""
    marks: Marks | None
    """None if the template has no place for a thought."""


def message(role: str, *content: str | dict[str, str]) -> dict[str, Any]:
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content or [MARKER]]
    return {"role": role, "content": parts}


def probe_framing(template: Template, bos: str) -> Framing:
    try:
        return _probe(template, bos)
    except TEMPLATE_ERRORS as error:
        raise model_error(
            f"the model's chat template is missing or cannot frame turns one by one ({error}). "
            "Copy chat_template.json or chat_template.jinja from the family's Instruct model into its folder."
        ) from None


def takes_system(template: Template) -> bool:
    try:
        return template([message("system"), message("user")]).count(MARKER) == 2
    except TEMPLATE_ERRORS:
        return False


def _after(start: str, whole: str) -> str:
    if not whole.startswith(start):
        raise ValueError("a later turn changes the text of an earlier one")
    return whole[len(start) :]


def _probe(template: Template, bos: str) -> Framing:
    def cut(*messages: dict[str, Any], prompt: bool = False) -> list[str]:
        return template(list(messages), add_generation_prompt=prompt).split(MARKER)

    user, assistant = message("user"), message("assistant")
    start, user_footer = cut(user)
    _, to_answer, to_question, to_last_answer, answer_footer = cut(user, assistant, user, assistant)
    prompt = _after(user_footer, cut(user, prompt=True)[1])

    def leads(answer: dict[str, Any]) -> tuple[str, str] | None:
        try:
            # A template may refuse a question after a call, so the last answer is written alone.
            last = _after(user_footer, cut(user, answer)[1])
            return "" if "tool_calls" in answer else _after(user_footer, cut(user, answer, user)[1]), last
        except (*TEMPLATE_ERRORS, IndexError):
            return None

    plain = _after(user_footer, to_answer), to_last_answer.removeprefix(user_footer)
    thoughts = probe_thoughts(leads, assistant, plain, prompt)
    frames: dict[Role, Frame] = {
        "user": Frame(_after(answer_footer, to_question), user_footer),
        "assistant": Frame(thoughts.header, answer_footer),
    }
    blocks = (thoughts.marks.start, thoughts.marks.empty) if thoughts.marks else ()
    ends_in_block = prompt.strip() in [(thoughts.header + block).strip() for block in blocks if block]
    generation_prompt = thoughts.header if ends_in_block else without_block(prompt)
    _after(generation_prompt, thoughts.header)

    opening, default_system, without_system = start.removesuffix(frames["user"].header), "", ""
    try:
        before_system, after_system, _ = cut(message("system"), user)
    except TEMPLATE_ERRORS:  # it refuses or drops a system turn
        before_system, after_system = start, "\n\n"
    if before_system != start:
        if start.startswith(before_system) and start.endswith(after_system):
            default_system = start[len(before_system) : -len(after_system)]
            opening = bos if start.startswith(bos) else ""
        elif not before_system.startswith(opening):
            opening, without_system = "", opening
        frames["system"] = Frame(_after(opening, before_system), after_system.removesuffix(frames["user"].header))

    one_image, two_images = (cut(message("user", *[_IMAGE] * count, MARKER))[0] for count in (1, 2))
    if not (image := _after(one_image, two_images)):
        raise ValueError("it leaves images out")
    before_texts, between_texts, _ = cut(message("user", f"\t{MARKER}\t", f"\t{MARKER}\t"))
    return Framing(
        opening=opening,
        without_system=without_system,
        frames=frames,
        after_system=after_system,
        default_system=default_system,
        generation_prompt=generation_prompt,
        image=image,
        header_gap=_after(one_image.removesuffix(image), start),
        images_first=image in cut(message("user", MARKER, _IMAGE))[0],
        between_texts=between_texts.replace("\t", ""),
        strips="nothing" if before_texts.endswith("\t") else "turns" if "\t" in between_texts else "texts",
        thinks=thoughts.thinks,
        marks=thoughts.marks,
    )
