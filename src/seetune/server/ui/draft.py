"""The settings that a tab's Data and Train views work on. They are YAML text, of which a field changes one key."""

import re
from contextlib import suppress
from typing import Any, get_args

from starlette.responses import Response

from seetune.config.dialects.arguments import key_of, merge
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import SECTION_OF, SECTIONS, RunConfig
from seetune.config.stored_yaml import escaped, unescaped
from seetune.core.errors import ConfigError
from seetune.server.ui.visit import Route, Visit
from seetune.server.ui.yaml_text import as_spelled, changed, entries, in_one_line, written_in

FIRST_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST_DRAFT = f"""\
model_name_or_path: {FIRST_MODEL}
val_size: 0.1

# For a quick start with a small model:
image_max_pixels: 65536
learning_rate: 1e-3
warmup_steps: 3
"""
"""With it a small set trains within minutes on a CPU. Unlike `image_size`, no family refuses one of these keys."""
_PLAIN = re.compile(r"-?(0|[1-9][0-9]{0,19})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?|true|false")
_KEY = re.compile(r"[a-z][a-z0-9_]*")


def settings_of(draft: str) -> dict[str, Any]:
    """Returns the settings as a command would read them from a file with that text."""
    return merge(as_spelled(draft), {})


def with_key(draft: str, key: str, value: Any) -> str:
    """Returns the text with that key set, or without it for None. All other settings and the comments stay.

    Text stays text, except that a typed number or truth value becomes one under a key that takes such values.
    """
    if not _KEY.fullmatch(key := key_of(key)):
        raise ConfigError(f"{key!r:.80} is not the name of a setting.")
    if isinstance(value, str) and _PLAIN.fullmatch(value) and not _takes_only_text(key):
        return changed(draft, key, written_in(f"{key}: {value}")[key], value)
    return changed(draft, key, escaped({key: value})[key])


def _takes_only_text(key: str) -> bool:
    def has_numbers(kind: Any) -> bool:
        return kind in (int, float, bool) or isinstance(kind, int) or any(map(has_numbers, get_args(kind)))

    return key in SECTION_OF and not has_numbers(SECTIONS[SECTION_OF[key]].model_fields[key].annotation)


def leaves_validation_unused(config: RunConfig, settings: dict[str, Any]) -> bool:
    """The first draft's `val_size` takes the place of the data's own split. Only a worker may call this."""
    with suppress(ConfigError):
        return bool(config.data.val_size and resolve(settings | {"val_size": None})[0].data.eval_dataset)
    return False


def with_draft(visit: Visit, draft: str, go: str | None = None) -> Response:
    """Returns the answer that makes this the tab's draft, fills the fields from it, and perhaps goes to an address."""
    try:
        written = unescaped(written_in(draft))
        numbers = {one.key: one.plain for one in entries(draft) if type(written.get(one.key)) is float and one.plain}
        values = {key: as_typed(value) for key, value in written.items()} | numbers  # 1e-3 stays 1e-3
    except ConfigError:  # it is being typed, and the fields keep what they have
        values = None
    return visit.render("templates/draft.html.jinja", draft=draft, values=values, go=go)


def as_typed(value: Any) -> str:
    """Returns the value as it would be typed into a field."""
    if isinstance(value, list | tuple):
        return ",".join(map(as_typed, value))
    if isinstance(value, bool | dict):
        return in_one_line(value)
    return "" if value is None else str(value)


def edit(visit: Visit) -> Response:
    """Sets each `key` to its `value`. Without any, it only reads the draft."""
    draft = visit.draft if "draft" in visit.parameters else FIRST_DRAFT
    for key, value in zip(visit.parameters.getlist("key"), visit.parameters.getlist("value"), strict=False):
        draft = with_key(draft, key, value.strip() or None)
    return with_draft(visit, draft)


ROUTES = [Route("part", "draft", edit)]
