"""Training's prompt as a template for Ollama, in Go's template language.

The renderer writes a few conversations with a marker for each message, and the text between the markers is copied. So
no family has a template of its own here.
"""

import json
import re
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from seetune.commands.export.gguf.overview import OWN_BREAK, substitutes_of
from seetune.commands.export.gguf.tokenizer import adds_bos
from seetune.commands.export.gguf.towers import tower_of
from seetune.core.conversation import Conversation, Role, Turn
from seetune.families.base import Family
from seetune.families.chat.tools import call_style
from seetune.inference.generation import OPEN_ANSWER, PROMPT_ORIGIN, ignore_warning

_MARKER = "SEETUNE-MESSAGE"
_TOOL = json.dumps({"type": "function", "function": {"name": "look", "description": "", "parameters": {}}})
_ESCAPES = {"\n": r"\n", "\t": r"\t", '"': r"\"", "\\": r"\\"}


@dataclass(frozen=True)
class Joints:
    """The text that stands between the messages of a prompt."""

    start: str
    """Before the first question if there is no system message. It holds the default system prompt."""
    around_system: list[str]
    """Before a system message, and from there to the first question. It is empty if prompts have no place for one."""
    around_tools: list[str]
    """Before two tools, between them, and from there to the first question. It is empty if Ollama gets no tools."""
    around_both: list[str]
    """The same with a system message, which comes after the first of these."""
    to_answer: str
    """Without any thinking block."""
    to_question: str
    end: str
    """After the last question."""
    fit: bool
    """Whether longer conversations are made of just these."""


def joints_of(family: Family) -> Joints:
    renderer = family.renderer
    first = family.tokenizer.bos_token if adds_bos(family) else ""  # Ollama adds it

    def cut(*roles: Role, tools: tuple[str, ...] = ()) -> list[str]:
        turns = (*(Turn(role, (_MARKER,)) for role in roles), OPEN_ANSWER)
        row = renderer.arrange(Conversation(PROMPT_ORIGIN, turns, tools=tools), ignore_warning)
        return renderer.prompt_text(row).removeprefix(first).replace(_TOOL, _MARKER).split(_MARKER)

    start, end = cut("user")
    *_, to_answer, to_question, _ = cut("user", "assistant", "user")
    system = cut("system", "user")[:-1]
    longer = cut("system", "user", "assistant", "user", "assistant", "user")
    around_tools, around_both = [], []
    # Ollama finds only calls in JSON.
    if len(system) == 2 and renderer.arranger.tools and call_style(renderer.arranger.tools) == "json":
        around_tools, around_both = (cut(*roles, "user", tools=(_TOOL, _TOOL))[:-1] for roles in ((), ("system",)))
    thinking = renderer.arranger.thinking
    return Joints(
        start=start,
        around_system=system if len(system) == 2 else [],
        around_tools=around_tools if len(around_tools) == 3 and around_tools[1:] == around_both[2:] else [],
        around_both=around_both,
        to_answer=to_answer.removesuffix(thinking.marks.empty) if thinking.active else to_answer,
        to_question=to_question,
        end=end,
        fit=longer == [*system, *[to_answer, to_question] * 2, end],
    )


def ollama_template(family: Family) -> str:
    framing, substitutes = family.renderer.framing, substitutes_of(family)
    gap = substitutes.absorbed + framing.header_gap  # what a header loses before a picture
    followers = "|".join(map(re.escape, substitutes.joined_before))

    def constant(text: str) -> str:
        return _go_string(re.sub(f"\n\n(?!{followers}|$)", f"\n{OWN_BREAK}", text) if followers else text)

    # Jinja's own braces are Go's too.
    environment = Environment("<%", "%>", "<<", ">>", "<#", "#>", trim_blocks=True, undefined=StrictUndefined)
    environment.filters["go"] = constant
    environment.filters["without_gap"] = lambda text: text.removesuffix(gap)
    source = files(__package__).joinpath("ollama_template.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        joints=joints_of(family),
        gap=gap,
        joined_before=[one for one in substitutes.joined_before if len(one) == 1],
        own_break=OWN_BREAK,
        strips={role: framing.strips_of.get(role, framing.strips) for role in ("system", "user", "assistant")},
        around_picture=tower.around_image if (tower := tower_of(family.config)) else None,
        thinking=family.renderer.arranger.thinking,
    )


def _go_string(text: str) -> str:
    """Writes the text as a constant in ASCII, since Ollama drops characters from a Modelfile that it cannot print."""
    return '"' + re.sub(r'[^ -~]|["\\]', lambda found: _ESCAPES.get(found[0], f"\\U{ord(found[0]):08x}"), text) + '"'
