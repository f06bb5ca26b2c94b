"""The settings that a tab's Data and Train views work on. They are YAML text, of which a field changes one key."""

import re
from typing import Any

import yaml
from starlette.responses import Response

from seetune.config.dialects.arguments import key_of, merge, parsed
from seetune.config.stored_yaml import escaped
from seetune.core.errors import ConfigError
from seetune.server.ui.visit import Route, Visit

FIRST_DRAFT = "model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct\nval_size: 0.1\n"
_PLAIN = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e-?[0-9]+)?|true|false")


def settings_of(draft: str) -> dict[str, Any]:
    """Returns the settings as a command would read them from a file with that text."""
    return merge(parsed(draft, "The YAML"), {})


def with_key(draft: str, key: str, value: Any) -> str:
    """Returns the text with that key set, or without it for None. All other lines stay as they are."""
    parsed(draft, "The YAML")
    line = "" if value is None else _line(key, value)
    root = yaml.compose(draft)
    for name, node in root.value if root else ():
        if key_of(name.value) == key:
            written = draft[name.start_mark.index : node.end_mark.index].rstrip()
            before, after = draft[: name.start_mark.index], draft[name.start_mark.index + len(written) :]
            return before + line + after if line else before + after.partition("\n")[2]
    return f"{draft.rstrip()}\n{line}".strip() + "\n"


def _line(key: str, value: Any) -> str:
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return f"{key}: {value}"
    return yaml.safe_dump(escaped({key: value}), allow_unicode=True, sort_keys=False, width=2**20).rstrip()


def with_draft(visit: Visit, draft: str, go: str | None = None) -> Response:
    """Returns the answer that makes this the tab's draft, fills the fields from it, and perhaps goes to an address."""
    try:
        written = parsed(draft, "The YAML")
        values = {key_of(key): _as_typed(value) for key, value in written.items()}
    except ConfigError:  # it is being typed, and the fields keep what they have
        values = None
    return visit.render("templates/draft.html.jinja", draft=draft, values=values, go=go)


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_typed, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def edit(visit: Visit) -> Response:
    """Sets each `key` to its `value`. Without any, it only reads the draft."""
    draft = visit.draft if "draft" in visit.parameters else FIRST_DRAFT
    for key, value in zip(visit.parameters.getlist("key"), visit.parameters.getlist("value"), strict=False):
        draft = with_key(draft, key, value.strip() or None)
    return with_draft(visit, draft)


ROUTES = [Route("part", "draft", edit)]
