"""The chat template of an export: the model's own, inside one that makes the run's settings its defaults.

The first line holds those settings. seetune takes the two templates apart when it loads an export, so that no setting
is applied twice.
"""

import json
from importlib.resources import files
from typing import Any

from seetune.families.chat.template import Framing
from seetune.families.chat.thinking import Thinking

_SETTINGS = "{%- set trained = ", " -%}\n"
_AROUND_OWN = "{%- set own_prompt %}\n", "{% endset %}{#- The model's own template ends here. -#}"
_INHERITED = ("default_system", "strips", "thinks")


def taken_apart(template: Any) -> tuple[str | None, dict[str, Any]]:
    """Returns the model's own template and the changes to its `Framing`, or neither if this is not one of ours."""
    template = template.get("default") if isinstance(template, dict) else template
    if not isinstance(template, str) or not template.startswith(_SETTINGS[0]):
        return None, {}
    settings, _, rest = template.removeprefix(_SETTINGS[0]).partition(_SETTINGS[1])
    own = rest.partition(_AROUND_OWN[0])[2].rpartition(_AROUND_OWN[1])[0]
    return own + "\n", {
        key: value for key, value in json.loads(settings)["framing"].items() if key in (*_INHERITED, "strips_of")
    }


def as_trained(own_template: str, own: Framing, trained: Framing, thinking: Thinking, plain_roles: list[str]) -> str:
    """Returns a template that writes the run's prompts. That is the model's own, if the run changed nothing."""
    settings = _system(own, trained)
    strips_all_roles = not trained.strips_of and any(one != trained.strips for one in own.strips_of.values())
    if trained.strips != own.strips or strips_all_roles:
        settings["strips"] = True
    if (end := trained.frames["assistant"].footer) != (own_end := own.frames["assistant"].footer):
        settings |= {"end": end, "own_end": own_end}
    if own.served_prompt != own.generation_prompt:
        settings |= {"prompt": own.generation_prompt, "own_prompt": own.served_prompt}
    if thinking.active or own.thinks != "never":
        settings["thinking"] = _thinking(trained, thinking)
    if not settings:
        return own_template
    if plain_roles:
        settings["plain_roles"] = plain_roles
    thinks = "never" if not thinking.active else "always" if thinking.keeps_history else "last"
    settings["framing"] = dict(zip(_INHERITED, (trained.default_system, trained.strips, thinks), strict=True))
    if strips_all_roles:
        settings["framing"]["strips_of"] = {}
    around = files(__package__).joinpath("as_trained.jinja").read_text("utf-8")
    # Jinja drops a template's last line break, and would keep it in the middle of one.
    body = around.replace("OWN_TEMPLATE", own_template.removesuffix("\n"))
    # SGLang puts a line break for every backslash and n in the file, even if that backslash is itself escaped.
    stored = json.dumps(settings, ensure_ascii=False).replace("\\\\", "\\u005c")
    return _SETTINGS[0] + stored + _SETTINGS[1] + body


def _system(own: Framing, trained: Framing) -> dict[str, Any]:
    is_kept = trained.strips_of.get("system", trained.strips) == "nothing"
    system = trained.default_system if is_kept else trained.default_system.strip()
    if system == own.default_system:
        return {}
    if not own.takes_system:
        header = own.frames["user"].header
        return {"without_system": [header, header + system + own.after_system]}
    if system:
        return {"system": system}
    frame = own.frames["system"]
    return {"without_system": [frame.header + own.default_system + frame.footer, ""]}


def _thinking(framing: Framing, thinking: Thinking) -> dict[str, Any]:
    answer, marks = framing.frames["assistant"], thinking.marks
    # The template finds answers by their header. Mistral has none, so there the question's end stands for it.
    anchor = "" if framing.generation_prompt else framing.frames["user"].footer
    return {
        "active": thinking.active,
        # A prompt that thinks ends before the start mark, which the model learned to write as part of its answer.
        "by_default": bool(thinking.enabled) or not thinking.active,
        "keeps_thoughts": thinking.enabled is not False or not thinking.active,
        "keeps_history": thinking.keeps_history,
        "strips": framing.strips != "nothing",
        "start": marks.start,
        "end": marks.end,
        "empty": marks.empty,
        "empty_in_history": marks.empty_in_history and thinking.active,
        "strips_thoughts": marks.strips,
        "before_answer": anchor + framing.generation_prompt,
        "header": anchor + answer.header,
        "footer": answer.footer,
    }
