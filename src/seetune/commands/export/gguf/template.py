"""The chat template of model.gguf: the export's own, inside one that fits it to llama-server."""

import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from seetune.commands.export.gguf.overview import OWN_BREAK, Substitutes
from seetune.commands.export.gguf.tokenizer import lead_of
from seetune.commands.export.gguf.towers import tower_of
from seetune.families.base import Family
from seetune.families.chat.calling import on_fixed_day, plain_roles
from seetune.families.chat.template import MARKER
from seetune.families.chat.tools import QwenTools

_ESCAPE = re.compile(r"\\(?:u(00[01][0-9a-f]|005c)|.)")


def chat_template(merged: Path, family: Family, substitutes: Substitutes) -> str:
    """Returns the template with which llama-server writes training's prompts. `merged` is the ordinary export."""
    tower, arranger = tower_of(family.config), family.renderer.arranger
    settings: dict[str, Any] = {
        "image": family.renderer.own_framing.image if tower else "",
        "around_image": tower.around_image if tower else "",
        "plain_roles": plain_roles(family.processor),
        "never_thinks": arranger.thinking.active and not arranger.thinking.by_default,
        "absorbed": substitutes.absorbed,
    }
    if substitutes.joined_before:
        settings |= {"joined_before": substitutes.joined_before, "own_break": OWN_BREAK}
    if isinstance(arranger.tools, QwenTools):
        offer = arranger.tools.offer("", [MARKER]).split(MARKER)
        settings |= {"around_tools": offer, "system": arranger.framing.default_system}
    saved = on_fixed_day(_with_short_escapes((merged / "chat_template.jinja").read_text("utf-8"))) or ""
    around = files(__package__).joinpath("for_llama_server.jinja").read_text("utf-8")
    # Jinja drops a template's last line break, and would keep it in the middle of one.
    body = around.replace("SAVED_TEMPLATE", lead_of(family) + saved.removesuffix("\n"))
    return _with_short_escapes(f"{{%- set served = {json.dumps(settings, ensure_ascii=False)} -%}}\n{body}")


def _with_short_escapes(template: str) -> str:
    """llama.cpp's Jinja has no escapes by number. JSON writes them in the first line, which holds the settings."""

    def spelled(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 16)).replace("\\", "\\\\") if escape[1] else escape[0]

    settings, gap, rest = template.partition("\n")
    return _ESCAPE.sub(spelled, settings) + gap + rest if settings.startswith("{%- set ") else template
