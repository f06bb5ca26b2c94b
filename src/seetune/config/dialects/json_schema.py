"""Every key that a config file may have, described for editors."""

from typing import Any, get_args

from seetune.config.dialects.keys import NOTED, NOTED_PREFIXES, REFUSED, RENAMED, TRANSLATED, why_noted
from seetune.config.dialects.stage_names import OTHER_NAMES
from seetune.config.schema import SECTIONS
from seetune.config.stages.dpo import PreferenceSettings

_OF_PAIRS = get_args(PreferenceSettings.model_fields["pref_loss"].annotation)
OTHER_VALUES: dict[str, list[Any]] = {
    "stage": [*OTHER_NAMES],
    "loss_type": [*_OF_PAIRS, *([loss] for loss in _OF_PAIRS), "kto"],
    "scale_rewards": [True, False],
    "top_k": [-1],
}
"""The values that are translated before the schema checks them."""


def json_schema() -> dict[str, Any]:
    keys = {
        key: _as_written(about)
        for one in SECTIONS.values()
        for key, about in one.model_json_schema()["properties"].items()
    }
    for key, values in OTHER_VALUES.items():
        keys[key]["anyOf"].append({"enum": values})
    others = TRANSLATED | {old: f"Another name of `{new}`." for old, new in RENAMED.items()}
    others |= {key: f"No effect, because {reason}." for key, reason in NOTED.items()}
    others |= {key: f"Refused unless switched off: {refusal.reason}." for key, refusal in REFUSED.items()}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "seetune",
        "type": "object",
        "properties": keys | {key: {"description": text} for key, text in others.items()},
        "patternProperties": {
            f"^{prefix}": {"description": f"No effect, because {why_noted(prefix)}."} for prefix in NOTED_PREFIXES
        },
        "additionalProperties": False,
    }


def _as_written(about: dict[str, Any]) -> dict[str, Any]:
    """Widens the schema of one key to all the ways in which a file may write its value."""
    notes = {name: about.pop(name) for name in ("description", "default") if name in about}
    about.pop("title", None)
    forms = about.get("anyOf", [about])
    kinds = [form.get("type") for form in forms]
    forms.append({"type": "null"})
    if "array" in kinds:  # a list may be text with commas
        forms.append({"type": "string"})
    if "number" in kinds:  # YAML reads 1e-4 as text
        forms.append({"type": "string", "pattern": r"^[-+0-9.eE]+$"})
    if "no" in about.get("enum", ()):  # YAML reads a bare `no` as false
        forms.append({"const": False})
    return notes | {"anyOf": forms}
