"""The text that a checkpoint's chat template puts around each turn, and what it does to the content.

The template is rendered on a few tiny conversations, with a marker word for content, and cut at the markers. So no
template is retyped.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from jinja2 import TemplateError

from seetune.core.conversation import Role
from seetune.core.errors import model_error
from seetune.families.chat.thought_marks import Marks, probe_thoughts, without_block

MARKER = "SEETUNE-CONTENT"
TEMPLATE_ERRORS = (ValueError, TypeError, TemplateError)
_IMAGE = {"type": "image"}
_TO_FIRST_TAG = re.compile(r".*?<[^<>\s]+>\s*", re.DOTALL)
_OPEN_TAG = re.compile(r"(<[^<>]*|\[[^\[\]]*)\Z")

Strips = Literal["nothing", "turns", "texts"]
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
    """Empty if the template writes no images."""
    header_gap: str
    """The end of a header that is left out before an image."""
    images_first: bool
    """Whether a turn's images are moved before its text."""
    between_texts: str
    strips: Strips
    thinks: Literal["never", "last", "always"]
    """Which answers keep their thoughts."""
    marks: Marks | None
    """None if the template has no place for a thought."""

    # Stored runs hold a digest of the `repr`, which already covers the template that these come from.
    video: str = field(repr=False)
    served_prompt: str = field(repr=False)
    """The template's own generation prompt. It is not `generation_prompt` if finished answers start otherwise."""
    strips_of: Mapping[str, Strips] = field(repr=False)
    """By role, where the template treats other turns unlike a question."""
    takes_system: bool = field(repr=False)
    drops_system: bool = field(repr=False)
    """Whether the system prompt, though taken, is gone once the last question has its answer."""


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


def earlier_footer(text: str, last_footer: str) -> str:
    """Returns the start of the text that ends an earlier turn. Some templates end the last one otherwise."""
    if text.startswith(last_footer):
        return last_footer
    found = _TO_FIRST_TAG.match(text)
    return found[0] if found else ""


def _after(start: str, whole: str) -> str:
    if not whole.startswith(start):
        raise ValueError("a later turn changes the text of an earlier one")
    return whole[len(start) :]


def _probe(template: Template, bos: str) -> Framing:
    def cut(*messages: dict[str, Any], prompt: bool = False) -> list[str]:
        return template(list(messages), add_generation_prompt=prompt).split(MARKER)

    def tried(*messages: dict[str, Any]) -> list[str]:
        try:
            return cut(*messages)
        except TEMPLATE_ERRORS:
            return [""]

    system, user, assistant = map(message, ("system", "user", "assistant"))
    start, user_footer = cut(user)
    _, to_answer, to_question, to_last_answer, answer_footer = cut(user, assistant, user, assistant)
    user_footer = earlier_footer(to_answer, user_footer)  # Phi ends a finished conversation with one more token
    prompt = _after(user_footer, cut(user, prompt=True)[1])

    def leads(answer: dict[str, Any]) -> tuple[str, str] | None:
        try:
            # A template may refuse a question after a call, so the last answer is written alone.
            last = _after(user_footer, cut(user, answer)[1])
            return "" if "tool_calls" in answer else _after(user_footer, cut(user, answer, user, assistant)[1]), last
        except (*TEMPLATE_ERRORS, IndexError):
            return None

    plain = _after(user_footer, to_answer), to_last_answer.removeprefix(user_footer)
    thoughts = probe_thoughts(leads, assistant, plain, prompt)
    frames: dict[Role, Frame] = {
        "user": Frame(to_question.removeprefix(earlier_footer(to_question, answer_footer)), user_footer),
        "assistant": Frame(thoughts.header, answer_footer),
    }
    blocks = (thoughts.marks.start, thoughts.marks.empty) if thoughts.marks else ()
    ends_in_block = prompt.strip() in [(thoughts.header + block).strip() for block in blocks if block]
    given = thoughts.header if ends_in_block or prompt == thoughts.header else without_block(prompt)

    opening, default_system, without_system = start.removesuffix(frames["user"].header), "", ""
    takes_system = len(with_system := tried(system, user)) == 3
    before_system, after_system = with_system[:2] if takes_system else (start, "\n\n")
    if before_system != start:
        if start.startswith(before_system) and start.endswith(after_system):
            default_system = start[len(before_system) : -len(after_system)]
            starts_each_turn = frames["user"].header.startswith(bos)  # as SmolLM2's <|im_start|> does
            opening = bos if start.startswith(bos) and not starts_each_turn else ""
        elif not before_system.startswith(opening):
            opening, without_system = "", opening
        frames["system"] = Frame(before_system.removeprefix(opening), after_system.removesuffix(frames["user"].header))

    def markup(part: dict[str, str]) -> tuple[str, str]:
        """Returns what stands before a turn's first medium, and what a second one adds."""
        one, two = (tried(message("user", *[part] * count, MARKER))[0] for count in (1, 2))
        length = next((n for n, (a, b) in enumerate(zip(one, two, strict=False)) if a != b), len(one))
        same = _OPEN_TAG.sub("", one[:length])
        added = two[len(same) :][: max(len(two) - len(one), 0)]
        return same.removesuffix(added), added if added.strip() and "type" not in added else ""  # not a printed part

    before_image, image = markup(_IMAGE)
    spaced = f"\t{MARKER}\t"
    before_texts, between_texts, _ = cut(message("user", spaced, spaced))
    strips: Strips = "nothing" if before_texts.endswith("\t") else "turns" if "\t" in between_texts else "texts"
    trimmed: Strips = "turns" if strips == "nothing" else strips
    others = {
        "system": tried(message("system", spaced), user)[1:2],
        "assistant": cut(user, message("assistant", spaced))[2:],
    }
    # Ministral puts an image first only in a turn of exactly two parts, which is no rule for other turns.
    moves = [tried(message("user", MARKER, _IMAGE, *more))[0] for more in ((), (MARKER,))]
    return Framing(
        opening=opening,
        without_system=without_system,
        frames=frames,
        after_system=after_system,
        default_system=default_system,
        generation_prompt=given if thoughts.header.startswith(given) else thoughts.header,
        image=image,
        header_gap=start.removeprefix(before_image) if image and start.startswith(before_image) else "",
        images_first=bool(image) and all(image in before for before in moves),
        between_texts=between_texts.replace("\t", ""),
        strips=strips,
        thinks=thoughts.thinks,
        marks=thoughts.marks,
        video=markup({"type": "video"})[1],
        served_prompt=given if thoughts.marks else prompt,
        strips_of={role: "nothing" if "".join(after).startswith("\t") else trimmed for role, after in others.items()},
        takes_system=takes_system,
        drops_system=takes_system and len(tried(system, user, assistant)) == 3,
    )
